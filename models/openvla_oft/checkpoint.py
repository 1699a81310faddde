"""Reads the small files of a checkpoint in the published layout, and checks it against the robot."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tokenizers import Tokenizer

from vla_rl.checkpoint import NO_STATE, Checkpoint
from vla_rl.checkpoints.locating import Location
from vla_rl.checkpoints.resolving import Dataset, Evidence
from vla_rl.config.files import read_json
from vla_rl.config.model import ModelSettings
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform
from vla_rl.sizes import Sizes
from vla_rl.storage import readers
from vla_rl.storage.hashes import SavedHashes
from vla_rl.utils.importing import hidden, without_collecting
from vla_rl.utils.limits import JSON_BYTES, read_limited

from .files import STATISTICS, Files
from .normalization import Bounds, choose_statistics, statistics_of
from .schemas import Architecture, Llama, Preprocessor
from .sizes import sizes_of

if TYPE_CHECKING:
    from vla_rl.policy import Policy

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
    required: ClassVar[tuple[str, ...]] = ("kind", "attention", "stop_token", "num_images")

    def __init__(
        self,
        folder: Path,
        settings: ModelSettings,
        platform: RobotPlatform,
        new_statistics: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(folder, settings, platform, new_statistics)
        self.files = Files(self.location, settings, under_adapter=self.is_under_adapter)
        if self.files.adapter:
            self.saved_hashes.append(SavedHashes(self.files.base.folder))
        self.config = self.files.config
        Architecture.check(self.config, self.files.config_file)
        self.image_config = self._read_preprocessor()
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
        has_projector = self.files.has("proprio_projector")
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

    @classmethod
    def read_evidence(cls, location: Location, settings: ModelSettings, download: bool) -> Evidence:
        """Only OpenVLA-OFT has these parts. Its official code, which appends STOP, saves L1 and FiLM in side files."""
        files = Files(location, settings, download)
        shown: dict[str, Any] = {}
        if files.has("proprio_projector") or files.has("action_head") or files.has_film():
            shown |= {"kind": "openvla_oft"}
        if files.side_file("action_head") or files.side_file("vision_backbone"):
            shown |= {"stop_token": True}
        if files.has("action_head"):
            shown |= {"head": "l1"}
        return Evidence(shown, files.base.path if files.adapter else None, files.has_unused_adapter)

    @classmethod
    def read_dataset(cls, location: Location, settings: ModelSettings) -> Dataset | None:
        files = Files(location, settings)
        file = files.small_file(STATISTICS) or (settings.fallback_path or location.folder) / STATISTICS
        key, statistics = _saved_statistics(file, files.config, settings.unnorm_key)
        match statistics[key]:
            case {"action": {"q01": list(low)} | {"min": list(low)}}:
                return Dataset(key, len(low))
        raise InputError(f"The statistics {key!r} have no list q01 or min under 'action'. Use the checkpoint's own.")

    def load(self, random_weights: bool = False) -> Policy:
        with without_collecting(), hidden("wandb"):  # timm would spend most of a second on it
            from .policy import AutoregressivePolicy, GaussianPolicy, OFTPolicy

        with readers.reading(self.folder):
            if self.autoregressive:
                return AutoregressivePolicy(self, random_weights)
            return (GaussianPolicy if self.settings.head == "l1" else OFTPolicy)(self, random_weights)

    def describe(self) -> str:
        base = f"\n  a LoRA adapter, merged on loading into {self.files.base.path}" if self.files.adapter else ""
        if self.files.has_unused_adapter:
            base = (
                "\n  lora_adapter/ is not applied: the weights beside it are taken to include it. "
                f"If they do not, add model.base_path={self.settings.path}"
            )
        return super().describe() + base

    def file(self, name: str) -> Path:
        if self.files.adapter and name == "config.json":
            return self.files.config_file
        return (self.files.adapter and self.files.small_file(name)) or super().file(name)

    def export(self, folder: Path, precision: str | None) -> None:
        from .publishing import publish

        publish(self, folder, precision)

    def sizes(self, number_bytes: int) -> Sizes | None:
        return sizes_of(self, number_bytes)

    def has_film(self) -> bool:
        return self.files.has_film()

    def shards(self) -> list[str]:
        return self.files.shards()

    def optional_parts(self) -> dict[str, bool]:
        """Whether each is in use. They are in the shards or in side files."""
        return {"proprio_projector": bool(self.settings.use_proprio), "action_head": self.settings.head == "l1"}

    def weight_files(self) -> list[str]:
        parts = ["vision_backbone", *(part for part, used in self.optional_parts().items() if used)]
        return self.shards() + list(filter(None, [*map(self.files.side_file, parts), self.files.adapter_file()]))

    def fetch_and_check_files(self) -> None:
        self.files.fetch_and_check(self.weight_files())

    def small_files(self) -> dict[str, bytes]:
        """What a saved checkpoint needs beside its weights."""
        files = {"config.json": self._read("config.json"), **self._tokenizer_files}
        in_use = {_PREPROCESSOR: self.image_config, STATISTICS: self.statistics}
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
        return _saved_statistics(self.file(STATISTICS), self.config, self.settings.unnorm_key)

    def _decoding(self) -> dict[str, Any]:
        """The settings of the sequence and its head, filled in."""
        given, trained = self.settings, "l1" if self.files.has("action_head") else "tokens"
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
            "head": head,
            "action_std": (given.action_std or _ACTION_STD) if head == "l1" else None,
        }


def _saved_statistics(file: Path, config: dict[str, Any], wanted: str | None) -> tuple[str, dict[str, Any]]:
    statistics = read_json(file) if file.exists() else config.get("norm_stats") or {}
    hint = "" if file.exists() else f" It has no {STATISTICS}, which a fine-tuned checkpoint needs. {_FALLBACK}"
    return choose_statistics(statistics, wanted, hint), statistics


class OpenVLACheckpoint(OFTCheckpoint):
    """The same files, decoded one token after another."""

    autoregressive = True
    correlates_noise = False
    required = ("kind",)  # its attention and sequence are fixed, and OpenVLA's own code reads one image
    platform_as_published: ClassVar[dict[str, Any]] = {"chunk_length": 1, "bounds": "quantiles"}

    def _decoding(self) -> dict[str, Any]:
        only = {"attention": "causal", "head": "tokens", "stop_token": False}
        for key, value in only.items():
            if (given := getattr(self.settings, key)) not in (None, value):
                raise InputError(
                    f"model.kind=openvla always has model.{key}={value}, and not {given}. Leave it out or, to "
                    "fine-tune it into an OpenVLA-OFT, set model.kind=openvla_oft model.adapt=true."
                )
        self.settings = self.settings.model_copy(update=only)
        return super()._decoding()
