"""Reads the config files of a checkpoint in the published layout, and checks it against the robot."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tokenizers import Tokenizer

from vla_rl.checkpoint import STATISTICS, USE_FALLBACK, Checkpoint, Inferred, Known
from vla_rl.config.files import read_json
from vla_rl.config.model import ModelSettings
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform
from vla_rl.sizes import Sizes
from vla_rl.storage import readers
from vla_rl.storage.hashes import SavedHashes
from vla_rl.storage.location import Location
from vla_rl.utils.importing import hidden, without_collecting
from vla_rl.utils.limits import JSON_BYTES, read_limited

from . import inferring
from .files import HEAD_FILES, Files, is_openvla
from .presets import PRESETS, family_of, preset_of_path
from .schemas import Architecture, Llama, Preprocessor
from .settings import OpenVLASettings
from .sizes import sizes_of

if TYPE_CHECKING:
    from vla_rl.policy import Policy

_PREPROCESSOR = "preprocessor_config.json"
_OPENVLA_PIXELS = [  # DINOv2's, rounded to bf16, and SigLIP's
    {"mean": [0.484375, 0.455078125, 0.40625], "std": [0.228515625, 0.2236328125, 0.224609375]},
    {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.5, 0.5]},
]
_ACTION_STD = 0.1
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


class OFTCheckpoint(Checkpoint):
    settings: OpenVLASettings
    settings_type = OpenVLASettings
    file_patterns = HEAD_FILES
    needs_folder = True
    preset_protocols: ClassVar[dict[str, str]] = {name: preset.protocol for name, preset in PRESETS.items()}
    correlates_noise = True
    returns_embeddings = True
    mixes_statistics = True
    autoregressive = False
    # Settings that change its actions, and so are never left to a default.
    required: ClassVar[tuple[str, ...]] = ("kind", "attention", "stop_token", "num_images")
    # A platform's keys that this kind's published checkpoints have on every robot.
    platform_as_published: ClassVar[dict[str, Any]] = {}

    @classmethod
    def recognizes(cls, location: Location) -> bool:
        """Both kinds have the same files, so this one answers for both, and `infer` tells them apart."""
        return not cls.autoregressive and is_openvla(location.folder)

    @classmethod
    def preset_of(cls, settings: ModelSettings, recorded: str | None = None) -> str | None:
        return family_of(settings, recorded)

    @classmethod
    def published_settings(cls, path: str, platform: RobotPlatform) -> dict[str, Any]:
        """Those of a Hub id's family, for translating SimpleVLA-RL's command lines."""
        return PRESETS[family].settings_on(platform) if (family := preset_of_path(path)) else {}

    @classmethod
    def infer(cls, known: Known) -> Inferred:
        return inferring.infer(known)

    def read_files(self) -> None:
        settings, platform = self.settings, self.platform
        self.files = Files(self.location, settings, under_adapter=bool(self.adapter_folder))
        if self.files.adapter:
            self.saved_hashes.append(SavedHashes(self.files.base.folder))
        self.config = self.files.config
        Architecture.check(self.config, self.files.config_file)
        self.image_config = self._read_preprocessor()
        if not self.file("tokenizer.json").is_file():
            raise InputError(f"{self.folder} has no tokenizer.json. {USE_FALLBACK}")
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

        has_projector = self.files.has("proprio_projector")
        use_proprio = (
            has_projector and platform.proprio_size > 0 if settings.use_proprio is None else settings.use_proprio
        )
        if use_proprio and not (platform.proprio_size and (has_projector or settings.adapt)):
            raise InputError(
                f"model.use_proprio=true, but {settings.path} has no proprio projector for {platform.name!r}. "
                "Set it to false."
            )
        self.read_statistics(use_proprio)
        decoding = self._decoding()
        if decoding["head"] == "tokens" and platform.bounds == "mean_std":
            raise InputError(
                f"The {platform.name!r} platform has bounds=mean_std, and OpenVLA's action tokens cover only -1 to 1. "
                "Use quantiles or min_max, or model.head=l1."
            )
        self.settings = self.settings.model_copy(update=decoding)

    def saved_statistics(self) -> dict[str, Any]:
        return self.files.statistics(self.file(STATISTICS))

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
        return (self.files.adapter and self.files.config_path(name)) or super().file(name)

    def export(self, folder: Path, precision: str | None) -> None:
        from .exporting import write_published

        write_published(self, folder, precision)

    def sizes(self, number_bytes: int) -> Sizes | None:
        return sizes_of(self, number_bytes)

    def optional_parts(self) -> dict[str, bool]:
        """Whether each is in use. They are in the shards or in .pt files of their own."""
        return {"proprio_projector": bool(self.settings.use_proprio), "action_head": self.settings.head == "l1"}

    def weight_files(self) -> list[str]:
        parts = ["vision_backbone", *(part for part, used in self.optional_parts().items() if used)]
        return self.files.shards() + list(filter(None, [*map(self.files.pt_file, parts), self.files.adapter_file()]))

    def fetch_and_check_files(self) -> None:
        self.files.fetch_and_check(self.weight_files())

    def config_files(self) -> dict[str, bytes]:
        image_config = (json.dumps(self.image_config, indent=2) + "\n").encode()
        own = {"config.json": self._read("config.json"), **self._tokenizer_files, _PREPROCESSOR: image_config}
        return own | super().config_files()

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
        return {"head": head, "action_std": (given.action_std or _ACTION_STD) if head == "l1" else None}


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
