"""Reads the small files of a checkpoint in the published layout, and checks it against the robot."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from vla_rl.checkpoint import Checkpoint, download, read_json
from vla_rl.config.schema import ModelSettings
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform

from .normalization import Bounds, choose_statistics

if TYPE_CHECKING:
    from vla_rl.policy import Policy

_INDEX = "model.safetensors.index.json"
_STATISTICS = "dataset_statistics.json"
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class OFTCheckpoint(Checkpoint):
    def __init__(self, folder: Path, settings: ModelSettings, platform: RobotPlatform) -> None:
        super().__init__(folder, settings, platform)
        self.config = read_json(folder / "config.json")
        self._check_kind()
        self.preprocessor = read_json(folder / "preprocessor_config.json")
        if "tvf_normalize_params" not in self.preprocessor:
            raise InputError(f"preprocessor_config.json in {folder} has no tvf_normalize_params. Copy OpenVLA's.")
        if not (folder / "tokenizer.json").is_file():
            raise InputError(f"{folder} has no tokenizer.json. Copy it from the checkpoint this one was trained from.")

        has_own_statistics = (folder / _STATISTICS).exists()
        statistics = read_json(folder / _STATISTICS) if has_own_statistics else self.config.get("norm_stats") or {}
        key = choose_statistics(statistics, settings.unnorm_key, has_own_statistics)
        has_projector = self.side_file("proprio_projector") is not None or self._shards_hold("proprio_projector.")
        if settings.use_proprio and not has_projector:
            raise InputError(f"model.use_proprio=true, but {settings.path} has no proprio projector. Set it to false.")
        use_proprio = has_projector if settings.use_proprio is None else settings.use_proprio
        self.settings = settings.model_copy(
            update={"unnorm_key": key, "attention": settings.attention or "bidirectional", "use_proprio": use_proprio}
        )
        self.action_bounds = Bounds.read(statistics, key, "action", platform)
        self.proprio_bounds = Bounds.read(statistics, key, "proprio", platform) if use_proprio else None
        image_size = self.config.get("image_sizes", [224])[0]
        if image_size != platform.image_size:
            raise InputError(
                f"The checkpoint does not fit this robot: it reads images of {image_size} pixels, and the "
                f"{platform.name!r} platform gives {platform.image_size}. Choose another model.path."
            )

    def load(self, random_weights: bool = False) -> Policy:
        from .policy import OFTPolicy

        return OFTPolicy(self, random_weights)

    def shards(self) -> list[str]:
        if not (self.folder / _INDEX).exists():
            return ["model.safetensors"]
        names = sorted(set(read_json(self.folder / _INDEX).get("weight_map", {}).values()))
        if not names or any(Path(name).name != name for name in names):
            raise InputError(f"{self.folder / _INDEX} should list files of its own folder. Download it again.")
        return names

    def side_file(self, part: str) -> str | None:
        """The name of `<part>--<step>_checkpoint.pt`, if there is one."""
        names = sorted(file.name for file in self.folder.glob(f"{part}--*_checkpoint.pt"))
        if len(names) > 1:
            raise InputError(f"{self.settings.path} has several {part} files: {', '.join(names)}. Keep one.")
        return names[0] if names else None

    def weight_files(self) -> list[str]:
        parts = ["vision_backbone", "proprio_projector"] if self.settings.use_proprio else ["vision_backbone"]
        return self.shards() + [name for part in parts if (name := self.side_file(part))]

    def fetch_weights(self) -> None:
        super().fetch_weights()
        for name in self.shards():
            self._tensor_names(name)

    def small_files(self) -> dict[str, bytes]:
        """What a saved checkpoint needs beside its weights."""
        names = ("config.json", "preprocessor_config.json", "tokenizer.json", _STATISTICS, *_TOKENIZER_EXTRAS)
        return {name: (self.folder / name).read_bytes() for name in names if (self.folder / name).exists()}

    def _check_kind(self) -> None:
        if self.config.get("model_type") != "openvla" or len(self.config.get("timm_model_ids", ())) != 2:
            raise InputError(f"config.json of {self.settings.path} is not OpenVLA's. Choose another model.path.")
        if head := self.side_file("action_head"):
            raise InputError(
                f"{self.settings.path} was trained with a continuous action head ({head}), a kind of model that is "
                "not built yet. Its token head is untrained and would score about 0%. Use a token-head checkpoint, "
                "such as those of Haozhan72 on the Hub."
            )

    def _shards_hold(self, prefix: str) -> bool:
        if (self.folder / _INDEX).exists():
            names = read_json(self.folder / _INDEX).get("weight_map", {})
        else:
            if self.from_hub:
                download(str(self.settings.path), self.shards(), revision=self.folder.name)
            names = self._tensor_names(self.shards()[0])
        return any(name.startswith(prefix) for name in names)

    def _tensor_names(self, shard: str) -> list[str]:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.folder / shard, framework="numpy") as file:
                return list(file.keys())
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"Cannot read weights from {self.folder / shard} ({error}). It may be missing, cut short or a Git "
                "LFS pointer. Download it again."
            ) from None
