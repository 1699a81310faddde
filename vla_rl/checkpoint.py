"""What the core asks of a kind of model before it is loaded. It needs no torch, so bad input fails quickly."""

from __future__ import annotations

import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from vla_rl.config.files import read_json
from vla_rl.config.model import ModelSettings
from vla_rl.errors import InputError, MissingSettings, UnknownStatistics
from vla_rl.normalization import Normalizer, Normalizers, split_keys, statistics_of
from vla_rl.platforms import Observation, RobotPlatform
from vla_rl.preprocessing import Preprocessor
from vla_rl.sizes import Sizes
from vla_rl.storage import readers
from vla_rl.storage.hashes import SavedHashes, hash_weights
from vla_rl.storage.headers import read_header
from vla_rl.storage.location import NO_FOLDER, Location
from vla_rl.storage.record import LORA, PLATFORM, Base, Record
from vla_rl.utils.text import spell

MERGED_LORA = "merged_lora.factors"  # in a LoRA run's export: safetensors, named so that no loader takes it for a shard
STATISTICS = "dataset_statistics.json"
NO_STATE = "The model reads the robot's state, and the demonstrations have none. Set model.use_proprio=false."
USE_FALLBACK = "Copy it from the checkpoint that this one was trained from, or name that folder as model.fallback_path."


class Known(NamedTuple):
    """What the user, the suite and a checkpoint's record say, before its kind has looked at its files."""

    location: Location
    given: Any  # the user's keys, in the kind's `settings_type`
    record: Record
    values: dict[str, Any]  # the user's keys, over those of the record that still hold
    platform: RobotPlatform | None  # the one that the user or the checkpoint states
    saved_platform: RobotPlatform | None
    suite_platform: RobotPlatform | None
    download: bool
    from_scratch: bool


class Inferred(NamedTuple):
    values: dict[str, Any]
    platform: RobotPlatform
    preset: str | None = None  # for the protocol, and for the checkpoints that are trained from this one
    adapter_base: str | None = None  # if the files are a LoRA adapter that other code saved, and the kind merges it


class Checkpoint(ABC):
    """A kind of model. A subclass needs only `load`; the defaults fit any model whose files vla-rl itself saves."""

    settings_type: ClassVar[type[ModelSettings]] = ModelSettings  # a subclass adds the kind's own model.* keys
    file_patterns: ClassVar[tuple[str, ...]] = ()  # fetched from the Hub before the checks, besides *.json
    needs_folder: ClassVar[bool] = False  # its architecture is in its files, so even random weights need a model.path
    preset_protocols: ClassVar[dict[str, str]] = {}  # the protocol of the published scores of each preset
    defaults: ClassVar[dict[str, Any]] = {}  # for dotted keys whose usual default is wrong for this kind
    returns_embeddings: ClassVar[bool] = False  # its policy gives the embeddings that PPO's value head reads
    correlates_noise: ClassVar[bool] = False  # its policy follows `Sampling.noise_correlation`
    mixes_statistics: ClassVar[bool] = False  # its policy follows `Observation.unnorm_key`

    action_normalizer: Normalizer
    proprio_normalizer: Normalizer | None = None  # None if the model does not read the robot's state

    def __init__(
        self,
        folder: Path,
        settings: ModelSettings,
        platform: RobotPlatform,
        new_statistics: dict[str, Any] | None = None,
        adapter_folder: Path | None = None,
    ) -> None:
        """`new_statistics` replace the folder's own. With `adapter_folder`, this is the base of that LoRA adapter."""
        self.folder, self.settings, self.platform = folder, settings, platform
        self.new_statistics, self.adapter_folder = new_statistics, adapter_folder
        self.statistics: dict[str, Any] = {}  # by data set
        self.normalizers: dict[str, Normalizers] = {}  # of those that model.unnorm_key names
        self.hold: readers.Hold | None = None  # keeps the run that saved it from pruning it
        self.record = Record.read(folder)
        self.preset = self.preset_of(settings, self.record.preset)
        self.saved_hashes = [SavedHashes(folder)]
        self._hashes: dict[tuple[str, ...], str] = {}
        self.read_files()

    @abstractmethod
    def load(self, random_weights: bool = False) -> Any:
        """A `Policy` on the CPU. With `random_weights`, the saved weights are not read."""

    @classmethod
    def recognizes(cls, location: Location) -> bool:
        """Whether a folder that other code saved is of this kind. Only its JSON files have been fetched."""
        return False

    @classmethod
    def preset_of(cls, settings: ModelSettings, recorded: str | None = None) -> str | None:
        """The published family of a checkpoint, which need not be on this machine."""
        return recorded

    @classmethod
    def infer(cls, known: Known) -> Inferred:
        """Adds what the files and presets show. Raises `MissingSettings` for what would otherwise be a guess."""
        given, values, path = known.given, known.values, known.location.path
        if not (platform := known.platform or known.suite_platform or known.saved_platform):
            raise MissingSettings(f"{path} does not record its robot. Name it, as in model.platform=libero")
        guesses = {key: getattr(given, key) for key in given.recorded_keys() if key not in values}
        line = " ".join(f"model.{key}={spell(value)}" for key, value in guesses.items() if value is not None)
        if line and given.path and not (known.record.settings or known.from_scratch):
            raise MissingSettings(f"{path} does not record its settings. Add those that it was trained with: {line}")
        preset = values.get("preset") or cls.preset_of(given, known.record.preset)
        return Inferred(values | ({"preset": preset} if hasattr(given, "preset") else {}), platform, preset)

    def read_files(self) -> None:
        """Reads and checks all but the weights, and fills in `settings`. The constructor ends with it."""
        given = self.settings.use_proprio
        if given and not self.platform.proprio_size:
            raise InputError(f"model.use_proprio=true, but {self.platform.name!r} has no state. Set it to false.")
        self.read_statistics(use_proprio=self.platform.proprio_size > 0 if given is None else given)

    def read_statistics(self, use_proprio: bool) -> None:
        """Sets `statistics` and the normalisers."""
        platform, keys = self.platform, split_keys(self.settings.unnorm_key)
        if self.new_statistics:
            keys = keys or [platform.name]
            self.statistics = self.new_statistics if len(set(keys)) > 1 else {keys[0]: self.new_statistics}
            if use_proprio and not all("proprio" in self.statistics[key] for key in keys):
                raise InputError(NO_STATE)
        elif self.settings.adapt and platform.action_low is not None and not self.adapter_folder:
            self.statistics, keys = {platform.name: statistics_of(platform)}, [platform.name]
        else:
            self.statistics = self.saved_statistics()
            keys = [choose_key(self.statistics, key, self.file(STATISTICS)) for key in keys or [""]]
        read = functools.partial(Normalizer.read, self.statistics, platform=platform)
        self.normalizers = {
            key: Normalizers(read(key, "action"), read(key, "proprio") if use_proprio else None) for key in keys
        }
        if len(self.normalizers) > 1 and not self.mixes_statistics:
            raise InputError(
                f"Models of kind {self.settings.kind!r} cannot use different statistics for each suite. Set "
                f"model.unnorm_key to one of {', '.join(self.normalizers)}, or run one job for each suite."
            )
        self.action_normalizer, self.proprio_normalizer = self.normalizers[keys[0]]
        key = ",".join(keys if len(self.normalizers) > 1 else keys[:1])
        self.settings = self.settings.model_copy(update={"unnorm_key": key, "use_proprio": use_proprio})

    def saved_statistics(self) -> dict[str, Any]:
        """Those in its files, by data set."""
        return read_json(file) if (file := self.file(STATISTICS)).exists() else {}

    def config_files(self) -> dict[str, bytes]:
        """What a saved checkpoint needs beside its weights and its record, by file name."""
        return {STATISTICS: (json.dumps(self.statistics, indent=2) + "\n").encode()} if self.statistics else {}

    def other_config(self) -> bytes:
        """What it read from anywhere but its weights and its folder's JSON files. A change stops a run's resuming."""
        return b""

    def weight_files(self) -> list[str]:
        """Names in `folder`."""
        return [] if self.is_new else self.location.shards()

    def read_weights(self) -> dict[str, Any]:
        """The saved tensors by name, memory-mapped."""
        from safetensors.torch import load_file

        with readers.reading(self.folder):
            return {key: w for name in self.weight_files() for key, w in load_file(self.folder / name).items()}

    def load_weights(self, module: Any, random_weights: bool = False, assign: bool = False) -> Any:
        """Reads the saved weights into a torch module, and returns it. `assign` is that of `load_state_dict`."""
        if not (random_weights or self.is_new):
            weights = self.read_weights()
            try:
                module.load_state_dict(weights, assign=assign)
            except RuntimeError as error:
                raise InputError(
                    f"The weights in {self.folder} do not fit the model that model.kind={self.settings.kind} builds. "
                    "Use the config files, the code and the model.* keys that they were trained with. "
                    f"{error!s:.1000}"
                ) from None
        return module

    def fetch_and_check_files(self) -> None:
        """A kind adds the checks of its own formats."""
        self.location.fetch(names := self.weight_files())
        for name in names:
            if name.endswith(".safetensors"):
                read_header(self.folder / name)

    def export(self, folder: Path, precision: str | None) -> None:
        """Fills an empty folder, in the layout of the model's original code. None keeps the weights' types."""
        raise InputError(f"Models of kind {self.settings.kind!r} have no published layout. Copy {self.folder} instead.")

    def sizes(self, number_bytes: int) -> Sizes | None:
        """For `vla-rl plan`, with that many bytes per number. With None, only the weight files are counted."""
        return None

    @property
    def preprocessor(self) -> Preprocessor:
        """How a camera frame becomes the image that this model reads."""
        return self.platform.preprocessor

    @property
    def executed_actions(self) -> int:
        """How many actions of each predicted chunk a rollout executes."""
        return self.platform.chunk_length

    # A kind has no need to override what follows.

    def normalizers_for(self, observations: Sequence[Observation]) -> Normalizers:
        """For arrays with one row per observation: chunks, and states."""
        if len(self.normalizers) < 2:
            return Normalizers(self.action_normalizer, self.proprio_normalizer)
        actions, states = zip(*(self.normalizers[self.key_of(one)] for one in observations), strict=True)
        return Normalizers(Normalizer.of_rows(actions, 3), states[0] and Normalizer.of_rows(states, 2))

    def key_of(self, observation: Observation | None) -> str:
        """The data set whose statistics apply. With several, the observation has to name one."""
        keys = list(self.base.normalizers) or [str(self.settings.unnorm_key)]
        if (key := keys[0] if len(keys) == 1 else observation and observation.unnorm_key) not in keys:
            raise InputError(f"Each suite has its own statistics. Set model.unnorm_key to one of: {', '.join(keys)}.")
        return str(key)

    @property
    def is_new(self) -> bool:
        """It has no folder, and starts from random weights."""
        return self.folder == NO_FOLDER

    @property
    def base(self) -> Checkpoint:
        """The one with the model's own weights, which differs only for a LoRA checkpoint."""
        return self

    @property
    def location(self) -> Location:
        return Location(self.folder, self.settings.path or str(self.folder))

    @property
    def protocol(self) -> str | None:
        """That of the published scores of this checkpoint, or of the one that it was trained from."""
        return self.base.preset_protocols.get(self.preset or "")

    def as_base(self, sha256: str) -> Base:
        """For the record of an adapter that is trained from here. `sha256` is this checkpoint's."""
        return Base(**self.path_and_revision(), files=self.weight_files(), sha256=sha256, adapt=self.settings.adapt)

    def path_and_revision(self) -> dict[str, Any]:
        return {"path": self.settings.path, "revision": self.folder.name if self.location.is_on_hub else None}

    def file(self, name: str) -> Path:
        """A config file of this checkpoint, or of `model.fallback_path` if only that has it."""
        if self.adapter_folder and (self.adapter_folder / name).exists():
            return self.adapter_folder / name  # the one used in training, even if the base's has changed since
        own, fallback = self.folder / name, self.settings.fallback_path
        return fallback / name if fallback and not own.exists() and (fallback / name).exists() else own

    def fetch_weights(self) -> None:
        """Downloads them if needed, and checks them, also against the hashes that they were saved with."""
        with readers.reading(self.folder):
            self.fetch_and_check_files()
            if any(saved.files for saved in self.saved_hashes):
                self.sha256()
            if self.folder / MERGED_LORA in self.saved_hashes[0].files:
                self.location.fetch([MERGED_LORA])
                self.hash_of([MERGED_LORA])

    def load_for_acting(self) -> Any:
        """Fetches, checks and loads. The policy no longer needs its files, so their run may then prune them."""
        try:
            with readers.reading(self.folder):
                self.fetch_weights()
                return self.load()
        finally:
            self.hold = self.base.hold = None

    def sha256(self) -> str:
        """Of the weight files, concatenated in the order of their names."""
        with readers.reading(self.folder):
            return self.hash_of(self.weight_files())

    def hash_of(self, names: list[str]) -> str:
        """The files are read only once, however often this is called."""
        if (key := tuple(sorted(names))) not in self._hashes:
            self._hashes[key] = hash_weights((self.folder / name for name in key), self.saved_hashes)
        return self._hashes[key]

    def recorded_settings(self) -> dict[str, Any]:
        values = self.settings.model_dump(mode="json")
        return {key: values[key] for key in self.settings.recorded_keys()}

    def describe(self) -> str:
        shown = {"preset": self.preset} | self.recorded_settings() | self.settings.model_dump(include=set(LORA))
        settings = " ".join(f"{key}={value}" for key, value in shown.items() if value is not None)
        platform = f"platform={self.platform.name} chunk_length={self.platform.chunk_length}"
        steps = f"image_steps=[{','.join(self.platform.image_steps)}]"
        return f"Model: {self.settings.path or 'new, with random weights'}\n  {settings} {platform} {steps}"

    def trained_with(self) -> dict[str, Any]:
        """The suite's settings that this checkpoint recorded in its training, as dotted keys."""
        return dict(self.record.trained_with)

    def write_record(self, folder: Path, trained_with: dict[str, Any] | None = None, base: Base | None = None) -> None:
        """With `base`, the folder holds an adapter."""
        settings = self.recorded_settings() | (self.settings.model_dump(include=set(LORA)) if base else {})
        Record(settings, self.preset, trained_with or {}, base).write(folder)
        (folder / PLATFORM).write_text(self.platform.to_yaml(), encoding="utf-8")


def choose_key(statistics: dict[str, Any], wanted: str | None, file: Path) -> str:
    """The data set that model.unnorm_key means. `file` is where the statistics should be."""
    if not wanted and len(statistics) == 1:
        return next(iter(statistics))
    for key in (wanted, f"{wanted}_no_noops"):
        if key in statistics:
            return key
    cause = "model.unnorm_key is not set" if not wanted else f"The checkpoint has no unnorm_key {wanted!r}"
    hint = "" if file.exists() else f" It has no {STATISTICS}, which a fine-tuned checkpoint needs. {USE_FALLBACK}"
    present = ", ".join(statistics) or "none"
    raise UnknownStatistics(f"{cause}. Set model.unnorm_key to one of those present: {present}.{hint}")
