"""Reads the small files of a checkpoint in the published layout, and checks it against the robot."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tokenizers import Tokenizer

from vla_rl.checkpoint import NO_STATE, Checkpoint
from vla_rl.config.files import read_json
from vla_rl.config.model import ModelSettings
from vla_rl.errors import InputError
from vla_rl.importing import hidden, without_collecting
from vla_rl.limits import JSON_BYTES, read_limited
from vla_rl.platforms import RobotPlatform
from vla_rl.sizes import Sizes

from .normalization import Bounds, choose_statistics, statistics_of
from .schemas import Architecture, Llama, Preprocessor
from .shards import shard_names
from .side_files import side_file_shapes
from .sizes import sizes_of

if TYPE_CHECKING:
    from vla_rl.policy import Policy

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"[^/\0]{1,200}\.safetensors")
_STATISTICS = "dataset_statistics.json"
_PREPROCESSOR = "preprocessor_config.json"
_FALLBACK = "Copy it from the checkpoint that this one was trained from, or name that folder as model.fallback_path."
_OPENVLA_PIXELS = [  # DINOv2's, rounded to bf16, and SigLIP's
    {"mean": [0.484375, 0.455078125, 0.40625], "std": [0.228515625, 0.2236328125, 0.224609375]},
    {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]},
]
_ACTION_STD = 0.1
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class OFTCheckpoint(Checkpoint):
    autoregressive = False
    correlates_noise = True

    def __init__(
        self,
        folder: Path,
        settings: ModelSettings,
        platform: RobotPlatform,
        new_statistics: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(folder, settings, platform, new_statistics)
        self.config = read_json(folder / "config.json")
        self._check_kind()
        Architecture.check(self.config, folder / "config.json")
        self.preprocessor = self._read_preprocessor()
        if not self.file("tokenizer.json").is_file():
            raise InputError(f"{folder} has no tokenizer.json. {_FALLBACK}")
        self._tokenizer_files = {
            name: self._read(name) for name in ("tokenizer.json", *_TOKENIZER_EXTRAS) if self.file(name).exists()
        }
        self.tokenizer = self._read_tokenizer()
        image_size = self.config.get("image_sizes", [224])[0]
        if image_size != platform.image_size:
            raise InputError(
                f"The checkpoint does not fit this robot: it reads images of {image_size} pixels, and the "
                f"{platform.name!r} platform has image_size={platform.image_size}. Change it, or model.path."
            )

        key, self.statistics = self._read_statistics()
        self.action_bounds = Bounds.read(self.statistics, key, "action", platform)
        has_projector = self._has("proprio_projector")
        use_proprio = (
            has_projector and platform.proprio_size > 0 if settings.use_proprio is None else settings.use_proprio
        )
        if use_proprio and not (platform.proprio_size and (has_projector or settings.adapt)):
            raise InputError(
                f"model.use_proprio=true, but {settings.path} has no proprio projector for {platform.name!r}. "
                "Set it to false."
            )
        if use_proprio and self.new_statistics and "proprio" not in self.new_statistics:
            raise InputError(NO_STATE)
        self.proprio_bounds = Bounds.read(self.statistics, key, "proprio", platform) if use_proprio else None
        self.settings = settings.model_copy(update={"unnorm_key": key, "use_proprio": use_proprio} | self._decoding())

    def load(self, random_weights: bool = False) -> Policy:
        with without_collecting(), hidden("wandb"):  # timm would spend most of a second on it
            from .policy import AutoregressivePolicy, GaussianPolicy, OFTPolicy

        if self.autoregressive:
            return AutoregressivePolicy(self, random_weights)
        return (GaussianPolicy if self.settings.head == "l1" else OFTPolicy)(self, random_weights)

    def export(self, folder: Path, precision: str | None) -> None:
        from .publishing import publish

        publish(self, folder, precision)

    def sizes(self, number_bytes: int) -> Sizes | None:
        return sizes_of(self, number_bytes)

    def has_film(self) -> bool:
        return bool(self.side_file("vision_backbone")) or self._has("vision_backbone.featurizer.blocks.0.scale")

    def shards(self) -> list[str]:
        if not (self.folder / _INDEX).exists():
            return ["model.safetensors"]
        return sorted(set(self._weight_map().values()))

    def side_file(self, part: str) -> str | None:
        """The name of `<part>--<step>_checkpoint.pt`, if there is one."""
        names = sorted(file.name for file in self.folder.glob(f"{part}--*_checkpoint.pt"))
        if len(names) > 1:
            raise InputError(f"{self.settings.path} has several {part} files: {', '.join(names)}. Keep one.")
        return names[0] if names else None

    def optional_parts(self) -> dict[str, bool]:
        """Whether each is in use. They are in the shards or in side files."""
        return {"proprio_projector": bool(self.settings.use_proprio), "action_head": self.settings.head == "l1"}

    def weight_files(self) -> list[str]:
        parts = ["vision_backbone", *(part for part, used in self.optional_parts().items() if used)]
        return self.shards() + [name for part in parts if (name := self.side_file(part))]

    def fetch_weights(self) -> None:
        super().fetch_weights()
        shards = self.shards()
        for name in self.weight_files():
            (shard_names if name in shards else side_file_shapes)(self.folder / name)

    def small_files(self) -> dict[str, bytes]:
        """What a saved checkpoint needs beside its weights."""
        files = {"config.json": self._read("config.json"), **self._tokenizer_files}
        in_use = {_PREPROCESSOR: self.preprocessor, _STATISTICS: self.statistics}
        return files | {name: (json.dumps(content, indent=2) + "\n").encode() for name, content in in_use.items()}

    def _read(self, name: str) -> bytes:
        try:
            return read_limited(self.file(name), JSON_BYTES)
        except OSError as error:
            raise InputError(f"Cannot read {self.file(name)}: {error.strerror}.") from None

    def _read_tokenizer(self) -> Tokenizer:
        file = self.file("tokenizer.json")
        try:
            tokenizer = Tokenizer.from_buffer(self._tokenizer_files[file.name])
            vocabulary = tokenizer.get_vocab()
            vocabulary["▁"]  # every prompt ends with it
        except Exception as error:  # the library raises plain exceptions
            raise InputError(f"{file} is damaged, or is not OpenVLA's ({error}). Download it again.") from None
        if max(vocabulary.values()) >= Llama(**self.config.get("text_config") or {}).vocab_size:
            raise InputError(f"{file} has more tokens than the vocab_size in config.json. Use the model's own.")
        # A tokenizer saved in the middle of training keeps the padding and truncation of its last call.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def _read_preprocessor(self) -> dict[str, Any]:
        if not self.file(_PREPROCESSOR).exists():
            return {"tvf_normalize_params": _OPENVLA_PIXELS}  # SimpleVLA-RL does not save the file
        content = read_json(self.file(_PREPROCESSOR))
        if "tvf_normalize_params" not in content:
            raise InputError(f"{self.file(_PREPROCESSOR)} has no tvf_normalize_params. Copy OpenVLA's over it.")
        Preprocessor.check(content, self.file(_PREPROCESSOR))
        return content

    def _read_statistics(self) -> tuple[str, dict[str, Any]]:
        if self.new_statistics:
            return str(self.settings.unnorm_key), {str(self.settings.unnorm_key): self.new_statistics}
        if self.settings.adapt and self.platform.action_low is not None and not self.is_under_adapter:
            return self.platform.name, {self.platform.name: statistics_of(self.platform)}
        has_file = self.file(_STATISTICS).exists()
        statistics = read_json(self.file(_STATISTICS)) if has_file else self.config.get("norm_stats") or {}
        hint = "" if has_file else f" It has no {_STATISTICS}, which a fine-tuned checkpoint needs. {_FALLBACK}"
        return choose_statistics(statistics, self.settings.unnorm_key, hint), statistics

    def _check_kind(self) -> None:
        if self.config.get("model_type") != "openvla":
            raise InputError(f"config.json of {self.settings.path} is not OpenVLA's. Choose another model.path.")
        if projector := self.side_file("noisy_action_projector"):
            raise InputError(
                f"{self.settings.path} was trained with a diffusion head ({projector}), which is not built. "
                "Use a checkpoint with the token head or the L1 head."
            )

    def _decoding(self) -> dict[str, Any]:
        """The settings of the sequence and its head, filled in."""
        given, trained = self.settings, "l1" if self._has("action_head") else "tokens"
        head = given.head or trained
        if head != trained and not given.adapt:
            cause = (
                "was trained through its L1 head, and its token head would score about 0%"
                if trained == "l1"
                else "has no L1 head, in its shards or as action_head--*_checkpoint.pt"
            )
            raise InputError(
                f"model.kind={given.kind} is to use the head {head!r}, but {given.path} {cause}. "
                "To fine-tune a new head, set model.adapt=true."
            )
        return {
            "attention": given.attention or "bidirectional",
            "head": head,
            "stop_token": given.stop_token is not False,
            "action_std": (given.action_std or _ACTION_STD) if head == "l1" else None,
        }

    def _weight_map(self) -> dict[str, str]:
        files = read_json(self.folder / _INDEX).get("weight_map")
        if not (isinstance(files, dict) and files and all(_SHARD.fullmatch(str(name)) for name in files.values())):
            raise InputError(f"{self.folder / _INDEX} should list files of its own folder. Download it again.")
        return files

    def _has(self, part: str) -> bool:
        if self.side_file(part):
            return True
        if (self.folder / _INDEX).exists():
            names = list(self._weight_map())
        else:
            self.fetch(self.shards())
            names = shard_names(self.folder / self.shards()[0])
        return any(name.startswith(f"{part}.") for name in names)


class OpenVLACheckpoint(OFTCheckpoint):
    """The same files, decoded one token after another."""

    autoregressive = True
    correlates_noise = False
    platform_as_published: ClassVar[dict[str, Any]] = {"chunk_length": 1, "bounds": "quantiles"}

    def _decoding(self) -> dict[str, Any]:
        only = {"attention": "causal", "head": "tokens", "stop_token": False}
        for key, value in only.items():
            if (given := getattr(self.settings, key)) not in (None, value):
                raise InputError(f"model.kind=openvla always has model.{key}={value}, and not {given}. Leave it out.")
        self.settings = self.settings.model_copy(update=only)
        return super()._decoding()
