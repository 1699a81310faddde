"""Opening a checkpoint and learning what it is, without torch: bad input should fail before any worker starts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from vla_rl.checkpoints.locating import Location
from vla_rl.checkpoints.presets import PRESETS, family_of
from vla_rl.checkpoints.resolving import Dataset, Evidence
from vla_rl.config.model import ModelSettings
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform
from vla_rl.preprocessing import Preprocessor
from vla_rl.storage import readers
from vla_rl.storage.hashes import SavedHashes, hash_weights
from vla_rl.storage.record import LORA, PLATFORM, RECORDED, Base, Record

if TYPE_CHECKING:
    from vla_rl.policy import Policy
    from vla_rl.sizes import Sizes

MERGED_LORA = (
    "merged_lora.factors"  # in a LoRA run's export. Safetensors, under a name that no loader takes for a shard
)
NO_STATE = "The model reads the robot's state, and the demonstrations have none. Set model.use_proprio=false."


class _UnderAdapter(ModelSettings):
    adapter: Path


class Checkpoint(ABC):
    """What a model plugin provides. Its constructor checks the small files, and fills in `settings`."""

    # A platform's keys that this kind's published checkpoints have on every robot.
    platform_as_published: ClassVar[dict[str, Any]] = {}
    required: ClassVar[tuple[str, ...]] = ()  # settings that change its actions, and so are never left to a default
    correlates_noise: ClassVar[bool] = False  # its policy has an `explore` of its own

    def __init__(
        self,
        folder: Path,
        settings: ModelSettings,
        platform: RobotPlatform,
        new_statistics: dict[str, Any] | None = None,
    ) -> None:
        """`new_statistics` replace the folder's own: those of the demonstrations that it is to be fine-tuned on."""
        self.new_statistics = new_statistics
        self.folder = folder
        self.settings = settings
        self.platform = platform
        self.hold: readers.Hold | None = None  # keeps the run that saved it from pruning it
        self._record = Record.read(folder)
        self.preset = family_of(settings, self._record.preset)
        self.saved_hashes = [SavedHashes(folder)]
        self._hashes: dict[tuple[str, ...], str] = {}

    @classmethod
    def read_evidence(cls, location: Location, settings: ModelSettings, download: bool) -> Evidence:
        """`settings` are those that the user and the record give."""
        return Evidence({})

    @classmethod
    def read_dataset(cls, location: Location, settings: ModelSettings) -> Dataset | None:
        """It may show the platform, where nothing else names one."""
        return None

    @abstractmethod
    def weight_files(self) -> list[str]:
        """Names in `folder`."""

    @abstractmethod
    def load(self, random_weights: bool = False) -> Policy:
        """The policy on the CPU, with its weights in the type they were stored in."""

    def export(self, folder: Path, precision: str | None) -> None:
        """Fills an empty folder, in the layout of the model's original code. None keeps the weights' types."""
        raise InputError(f"Models of kind {self.settings.kind!r} have no published layout. Copy {self.folder} instead.")

    def sizes(self, number_bytes: int) -> Sizes | None:
        """For `vla-rl plan`, in a precision of that many bytes. With None, only the weights' files are counted."""
        return None

    @property
    def preprocessor(self) -> Preprocessor:
        """How a camera frame becomes the image that this model reads."""
        return self.platform.preprocessor

    @property
    def base(self) -> Checkpoint:
        """The one with the model's own weights, which differs only for a LoRA checkpoint."""
        return self

    @property
    def location(self) -> Location:
        return Location(self.folder, str(self.settings.path))

    def as_base(self, sha256: str) -> Base:
        """For the record of an adapter that is trained from here. `sha256` is this checkpoint's."""
        return Base(**self.whereabouts(), files=self.weight_files(), sha256=sha256, adapt=self.settings.adapt)

    def whereabouts(self) -> dict[str, Any]:
        return {"path": self.settings.path, "revision": self.folder.name if self.location.is_on_hub else None}

    @property
    def is_under_adapter(self) -> bool:
        return isinstance(self.settings, _UnderAdapter)

    def file(self, name: str) -> Path:
        """A small file of this checkpoint, or of `model.fallback_path` if only that has it."""
        if isinstance(self.settings, _UnderAdapter) and (self.settings.adapter / name).exists():
            return self.settings.adapter / name  # as it was trained, whatever became of the base's
        own, fallback = self.folder / name, self.settings.fallback_path
        return fallback / name if fallback and not own.exists() and (fallback / name).exists() else own

    def fetch_weights(self) -> None:
        """Downloads them if need be, and checks them, also against the hashes that they were saved with."""
        with readers.reading(self.folder):
            self.fetch_and_check_files()
            if any(saved.files for saved in self.saved_hashes):
                self.sha256()
            if self.folder / MERGED_LORA in self.saved_hashes[0].files:
                self.location.fetch([MERGED_LORA])
                self.hash_of([MERGED_LORA])

    def fetch_and_check_files(self) -> None:
        """A kind adds the checks of its own formats."""
        self.location.fetch(self.weight_files())

    def load_for_acting(self) -> Policy:
        """Fetches, checks and loads. The policy outlives its files, so their run may then prune them."""
        try:
            with readers.reading(self.folder):
                self.fetch_weights()
                return self.load()
        finally:
            self.hold = self.base.hold = None

    def sha256(self) -> str:
        """Of the weight files, end to end in the order of their names."""
        with readers.reading(self.folder):
            return self.hash_of(self.weight_files())

    def hash_of(self, names: list[str]) -> str:
        """The files are read once, however often this is asked."""
        if (key := tuple(sorted(names))) not in self._hashes:
            self._hashes[key] = hash_weights((self.folder / name for name in key), self.saved_hashes)
        return self._hashes[key]

    def recorded_settings(self) -> dict[str, Any]:
        return {key: getattr(self.settings, key) for key in RECORDED}

    def describe(self) -> str:
        shown = {"preset": self.preset} | self.recorded_settings() | self.settings.model_dump(include=set(LORA))
        settings = " ".join(f"{key}={value}" for key, value in shown.items() if value is not None)
        platform = f"platform={self.platform.name} chunk_length={self.platform.chunk_length}"
        steps = f"image_steps=[{','.join(self.platform.image_steps)}]"
        return f"Model: {self.settings.path}\n  {settings} {platform} {steps}"

    def trained_with(self) -> dict[str, Any]:
        """The suite's settings that this checkpoint remembers from its training, as dotted keys."""
        return dict(self._record.trained_with)

    @property
    def protocol(self) -> str | None:
        """That of the published scores of this checkpoint, or of the one that it was trained from."""
        return PRESETS[self.preset].protocol if self.preset else None

    def write_record(self, folder: Path, trained_with: dict[str, Any] | None = None, base: Base | None = None) -> None:
        """With `base`, the folder holds an adapter."""
        settings = self.recorded_settings() | (self.settings.model_dump(include=set(LORA)) if base else {})
        Record(settings, self.preset, trained_with or {}, base).write(folder)
        (folder / PLATFORM).write_text(self.platform.to_yaml(), encoding="utf-8")
