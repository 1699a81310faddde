"""Reads the small files of a checkpoint in the published layout, and checks it against the robot."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_rl.checkpoint import Checkpoint
from vla_rl.config.files import read_json
from vla_rl.config.model import ModelSettings
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform

from .normalization import Bounds, choose_statistics, statistics_of

if TYPE_CHECKING:
    from vla_rl.policy import Policy

_INDEX = "model.safetensors.index.json"
_STATISTICS = "dataset_statistics.json"
_PREPROCESSOR = "preprocessor_config.json"
_FALLBACK = "Copy it from the checkpoint that this one was trained from, or name that folder as model.fallback_path."
_OPENVLA_PIXELS = [  # DINOv2's, rounded to bf16, and SigLIP's
    {"mean": [0.484375, 0.455078125, 0.40625], "std": [0.228515625, 0.2236328125, 0.224609375]},
    {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]},
]
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class OFTCheckpoint(Checkpoint):
    def __init__(self, folder: Path, settings: ModelSettings, platform: RobotPlatform) -> None:
        super().__init__(folder, settings, platform)
        self.config = read_json(folder / "config.json")
        self._check_kind()
        self.preprocessor = self._read_preprocessor()
        if not self.file("tokenizer.json").is_file():
            raise InputError(f"{folder} has no tokenizer.json. {_FALLBACK}")
        image_size = self.config.get("image_sizes", [224])[0]
        if image_size != platform.image_size:
            raise InputError(
                f"The checkpoint does not fit this robot: it reads images of {image_size} pixels, and the "
                f"{platform.name!r} platform has image_size={platform.image_size}. Change it, or model.path."
            )

        key, self.statistics = self._read_statistics()
        self.action_bounds = Bounds.read(self.statistics, key, "action", platform)
        has_projector = self.side_file("proprio_projector") is not None or self._shards_hold("proprio_projector.")
        use_proprio = (
            has_projector and platform.proprio_size > 0 if settings.use_proprio is None else settings.use_proprio
        )
        if use_proprio and not (platform.proprio_size and (has_projector or settings.adapt)):
            raise InputError(
                f"model.use_proprio=true, but {settings.path} has no proprio projector for {platform.name!r}. "
                "Set it to false."
            )
        self.proprio_bounds = Bounds.read(self.statistics, key, "proprio", platform) if use_proprio else None
        self.settings = settings.model_copy(
            update={"unnorm_key": key, "attention": settings.attention or "bidirectional", "use_proprio": use_proprio}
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
        names = ("config.json", "tokenizer.json", *_TOKENIZER_EXTRAS)
        files = {name: self.file(name).read_bytes() for name in names if self.file(name).exists()}
        in_use = {_PREPROCESSOR: self.preprocessor, _STATISTICS: self.statistics}
        return files | {name: (json.dumps(content, indent=2) + "\n").encode() for name, content in in_use.items()}

    def _read_preprocessor(self) -> dict[str, Any]:
        if not self.file(_PREPROCESSOR).exists():
            return {"tvf_normalize_params": _OPENVLA_PIXELS}  # SimpleVLA-RL does not save the file
        content = read_json(self.file(_PREPROCESSOR))
        if "tvf_normalize_params" not in content:
            raise InputError(f"{self.file(_PREPROCESSOR)} has no tvf_normalize_params. Copy OpenVLA's over it.")
        return content

    def _read_statistics(self) -> tuple[str, dict[str, Any]]:
        if self.settings.adapt and self.platform.action_low is not None:
            return self.platform.name, {self.platform.name: statistics_of(self.platform)}
        has_file = self.file(_STATISTICS).exists()
        statistics = read_json(self.file(_STATISTICS)) if has_file else self.config.get("norm_stats") or {}
        hint = "" if has_file else f" It has no {_STATISTICS}, which a fine-tuned checkpoint needs. {_FALLBACK}"
        return choose_statistics(statistics, self.settings.unnorm_key, hint), statistics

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
            self.fetch(self.shards())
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
