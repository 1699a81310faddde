"""Finding a checkpoint and learning what it is, without torch: bad input should fail before any worker starts."""

from __future__ import annotations

import functools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, Field, ValidationError

from vla_rl import plugins
from vla_rl.config.files import read_json, sha256_of
from vla_rl.config.model import ModelSettings
from vla_rl.config.validation import expand_home, validate
from vla_rl.errors import InputError, MachineError, unknown_version
from vla_rl.network import from_hub
from vla_rl.platforms import LIBERO, RobotPlatform, default_platform, find_platform, read_platform
from vla_rl.published import HORIZONS, known_of
from vla_rl.tracking.run_folder import RunFolder

if TYPE_CHECKING:
    from vla_rl.policy import Policy
    from vla_rl.sizes import Sizes

FORMAT_VERSION = 1
_ADAPTER_VERSION = 2  # of a LoRA checkpoint, which releases that know only the first refuse
_RECORD, _PLATFORM = "vla_rl.json", "platform.yaml"  # what no published file records
_RECORDED = ("kind", "attention", "unnorm_key", "num_images", "use_proprio", "head", "stop_token", "action_std")
_LORA = ("lora_rank", "lora_alpha")
NO_STATE = "The model reads the robot's state, and the demonstrations have none. Set model.use_proprio=false."
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Base(BaseModel):
    """What a LoRA checkpoint records of the weights under it."""

    path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4000)]
    revision: Annotated[str, Field(pattern=r"^\w{1,64}$")] | None = None  # the commit, if the path is a Hub id
    files: list[Annotated[str, Field(pattern=r"^[^/\x00][^\x00]{0,250}$")]]
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    adapt: bool  # they were opened with model.adapt


class _UnderAdapter(ModelSettings):
    adapter: Path


class Checkpoint(ABC):
    """What a model plugin provides. Its constructor checks the small files, and fills in `settings`."""

    # A platform's keys that this kind's published checkpoints have on every robot.
    platform_as_published: ClassVar[dict[str, Any]] = {}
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
    def base(self) -> Checkpoint:
        """The one with the model's own weights, which differs only for a LoRA checkpoint."""
        return self

    def as_base(self, sha256: str) -> Base:
        """For the record of an adapter that is trained from here. `sha256` is this checkpoint's."""
        return Base(**self.whereabouts(), files=self.weight_files(), sha256=sha256, adapt=self.settings.adapt)

    def whereabouts(self) -> dict[str, Any]:
        on_hub = self.settings.path != str(self.folder)
        return {"path": self.settings.path, "revision": self.folder.name if on_hub else None}

    @property
    def is_under_adapter(self) -> bool:
        return isinstance(self.settings, _UnderAdapter)

    def file(self, name: str) -> Path:
        """A small file of this checkpoint, or of `model.fallback_path` if only that has it."""
        if isinstance(self.settings, _UnderAdapter) and (self.settings.adapter / name).exists():
            return self.settings.adapter / name  # as it was trained, whatever became of the base's
        own, fallback = self.folder / name, self.settings.fallback_path
        return fallback / name if fallback and not own.exists() and (fallback / name).exists() else own

    def fetch(self, names: list[str]) -> None:
        if self.settings.path != str(self.folder):
            # A snapshot's folder is named after its commit.
            _from_hub(str(self.settings.path), names, revision=self.folder.name)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise InputError(f"The checkpoint {self.folder} lacks {', '.join(missing)}. Download or copy it again.")

    def fetch_weights(self) -> None:
        self.fetch(self.weight_files())

    def sha256(self) -> str:
        """Of the weight files, end to end in the order of their names."""
        return hash_files(self.folder, self.weight_files())

    def recorded_settings(self) -> dict[str, Any]:
        return {key: getattr(self.settings, key) for key in _RECORDED}

    def describe(self) -> str:
        shown = self.recorded_settings() | self.settings.model_dump(include=set(_LORA))
        settings = " ".join(f"{key}={value}" for key, value in shown.items() if value is not None)
        platform = f"platform={self.platform.name} chunk_length={self.platform.chunk_length}"
        return f"Model: {self.settings.path}\n  {settings} {platform}"

    def trained_with(self) -> dict[str, Any]:
        """The suite's settings that this checkpoint remembers from its training, as dotted keys, and its horizons."""
        remembered = read_json(self.folder / _RECORD).get("trained_with") if (self.folder / _RECORD).exists() else None
        return known_of(self.settings.path) | (remembered if isinstance(remembered, dict) else {})

    @property
    def protocol(self) -> str | None:
        """That of the published scores of this checkpoint, or of the one that it was trained from."""
        return "simplevla" if self.trained_with().get(HORIZONS) else None

    def write_record(self, folder: Path, trained_with: dict[str, Any] | None = None, base: Base | None = None) -> None:
        """With `base`, the folder holds an adapter."""
        inherited = {key: value for key, value in self.trained_with().items() if key == HORIZONS}
        trained_with = inherited | (trained_with or {})
        record = {"format_version": FORMAT_VERSION, **self.recorded_settings(), "trained_with": trained_with}
        if base:
            record |= self.settings.model_dump(include=set(_LORA))
            record |= {"format_version": _ADAPTER_VERSION, "base": base.model_dump()}
        (folder / _RECORD).write_text(json.dumps(record, indent=2) + "\n")
        (folder / _PLATFORM).write_text(self.platform.to_yaml(), encoding="utf-8")


def hash_files(folder: Path, names: list[str]) -> str:
    return sha256_of(*(folder / name for name in sorted(names)))


def open_checkpoint(
    given: ModelSettings,
    robot: RobotPlatform | None = None,
    download: bool = True,
    statistics_for: Callable[[RobotPlatform], tuple[str, dict[str, Any]]] | None = None,
) -> Checkpoint:
    """Settings that were not given come from the checkpoint's record, or else take their default.

    The platform is the first there is of: the given one, the saved one, ROBOT_PLATFORM, the suite's `robot`, LIBERO.
    `statistics_for` gives the name and the content of new statistics.
    """
    if given.path is None:
        raise InputError("No checkpoint is named. Give a folder or a Hub id as the path.")
    check_kind(given.kind)
    folder, path = _locate(given.path, download)
    settings = _with_record(given, folder, path)
    check_kind(settings.kind)
    kind = plugins.load("model kind", settings.kind)
    saved = read_platform(folder / _PLATFORM) if (folder / _PLATFORM).exists() else None
    binding = None if given.adapt else saved
    platform = find_platform(given.platform) if given.platform else binding or default_platform() or robot or LIBERO
    if not given.adapt:
        fixed = getattr(kind, "platform_as_published", {})
        platform = platform.model_copy(update={key: getattr(saved, key, value) for key, value in fixed.items()})
    if robot and (reason := platform.misfit(robot)):
        raise InputError(
            f"The checkpoint {path} does not fit this robot: it was trained for {platform.name!r}, and {reason}. "
            "Choose another model.path, or set model.adapt=true."
        )
    for key in ("action_size", "chunk_length", "proprio_size", "bounds") if binding else ():
        if getattr(platform, key) != getattr(binding, key):
            raise InputError(
                f"The checkpoint {path} does not fit this robot: it was trained with {key}={getattr(binding, key)}, "
                f"and the {platform.name!r} platform has {getattr(platform, key)}. "
                "To go on from it, set model.adapt=true."
            )

    if (settings.num_images or 1) > len(platform.cameras):
        raise InputError(
            f"model.num_images={settings.num_images}, but the {platform.name!r} platform has only these cameras: "
            f"{', '.join(platform.cameras)}. Set it to {len(platform.cameras)} or fewer."
        )
    if statistics_for is None:
        return _build(folder, settings, platform, download)
    name, statistics = statistics_for(platform)
    # A recipe's key has to find them again when it trains on from here.
    settings = settings.model_copy(update={"unnorm_key": given.unnorm_key or name})
    return _build(folder, settings, platform, download, statistics)


def reopen_checkpoint(
    folder: Path,
    settings: ModelSettings,
    platform: RobotPlatform,
    first: Checkpoint | None = None,
    statistics: dict[str, Any] | None = None,
) -> Checkpoint:
    """In a worker: the very files and settings that the driver checked, with no call to the Hub.

    `first` is where the run that saved it began. If it is an adapter, that tells where its base is now.
    """
    if not folder.is_dir():
        raise InputError(
            f"A rank's node cannot see {folder}. Put the checkpoint on a file system that all nodes share."
        )
    places = {"path": str(folder)} | ({"base_path": str(first.base.folder)} if first else {})
    return _build(folder, settings.model_copy(update=places), platform, False, statistics)


def _build(
    folder: Path,
    settings: ModelSettings,
    platform: RobotPlatform,
    download: bool,
    statistics: dict[str, Any] | None = None,
) -> Checkpoint:
    from vla_rl.adapter import AdapterCheckpoint

    kind, trained_on = plugins.load("model kind", settings.kind), _read_base(folder)
    if statistics:
        kind = functools.partial(kind, new_statistics=statistics)
    if trained_on is None:
        return kind(folder, settings, platform)
    wanted, revision = (settings.base_path, None) if settings.base_path else (trained_on.path, trained_on.revision)
    try:
        base_folder, path = _locate(wanted, download, revision)
        if _read_base(base_folder):
            raise InputError("It is an adapter too.")
        own = dict(settings) | {"path": path, "adapt": trained_on.adapt, "adapter": folder}
        base = kind(base_folder, _UnderAdapter(**own), platform)
    except InputError as error:
        raise type(error)(
            f"{settings.path} is a LoRA adapter, and its base cannot be opened at {wanted}. If those weights (sha256 "
            f"{trained_on.sha256}) have moved, name them as model.base_path.\n"
            f"{str(error).replace('model.path', 'model.base_path')}"
        ) from None
    return AdapterCheckpoint(folder, settings, base, trained_on)


def _read_base(folder: Path) -> Base | None:
    file = folder / _RECORD
    if not file.exists() or (record := read_json(file)).get("format_version") != _ADAPTER_VERSION:
        return None
    try:
        base = Base.model_validate(record.get("base"))
    except ValidationError:
        base = None
    if not (base and all(record.get(key) for key in _LORA)) or any(".." in Path(name).parts for name in base.files):
        raise InputError(f"{file} does not say what the adapter was trained on. Download or copy it again.")
    return base


def check_kind(kind: str | None) -> None:
    if kind and not plugins.in_file(kind) and kind not in (built := plugins.names("model kind")):
        raise InputError(f"Models of kind {kind!r} are not built yet. model.kind can be: {', '.join(built)}.")


def _locate(path: str, download: bool, revision: str | None = None) -> tuple[Path, str]:
    """The folder, and the name under which to record it."""
    folder = expand_home(path)
    if folder.is_dir():
        folder = [folder, *RunFolder(folder).checkpoints()][-1].resolve()
        return folder, str(folder)
    if folder.exists():
        raise InputError(f"model.path={path} is a file. Name the folder that holds config.json.")
    repo = path.rstrip("/")
    if not _HUB_ID.fullmatch(repo) or folder.parent.is_dir():
        raise MachineError(f"model.path={path} does not exist. Name a checkpoint folder, or a Hub id as owner/name.")
    # The shards come later, once all that is quick to check has been checked.
    return _from_hub(repo, ["*.json", _PLATFORM, "*_checkpoint.pt"], download=download, revision=revision), repo


def _from_hub(repo: str, patterns: list[str], **options: Any) -> Path:
    try:
        return from_hub(repo, patterns, **options)
    except ConnectionError as error:
        raise MachineError(
            f"model.path={repo} is not a folder here, and the Hugging Face Hub did not give it: {error}\nCheck the "
            "name. If this machine is offline, run `vla-rl download` with the same arguments on one that shares its "
            "home folder or HF_HOME."
        ) from None


def _with_record(given: ModelSettings, folder: Path, path: str) -> ModelSettings:
    record = _read_record(folder / _RECORD)
    if plugins.in_file(record.get("kind", "")) and given.kind is None:
        raise InputError(f"{path} asks for the code in {record['kind']}. If you trust it, name it as model.kind.")
    if given.adapt:
        record.pop("use_proprio", None)
    if given.kind in plugins.names("model kind") and given.kind != record.get("kind", given.kind):
        if given.adapt:
            record = {key: value for key, value in record.items() if key not in ("attention", "head", "stop_token")}
        elif record["kind"] in plugins.names("model kind"):
            raise InputError(
                f"model.kind={given.kind}, but {path} was trained as {record['kind']}. Leave model.kind out or, "
                "to fine-tune it into the other kind, set model.adapt=true."
            )
    values = {"kind": "openvla_oft", "num_images": 1} | record | given.model_dump(exclude_none=True) | {"path": path}
    return validate(ModelSettings, values | _lora_settings(given, record, folder, path))


def _lora_settings(given: ModelSettings, record: dict[str, Any], folder: Path, path: str) -> dict[str, Any]:
    if _read_base(folder):
        changed = [key for key in _LORA if getattr(given, key) not in (None, record[key])] + ["adapt"] * given.adapt
        if changed:
            raise InputError(
                f"{path} is a LoRA adapter of rank {record['lora_rank']} and alpha {record['lora_alpha']:g}, and goes "
                f"on as it is. Leave model.{changed[0]} out, or first merge the adapter with `vla-rl export`."
            )
        return {}
    if given.base_path:
        raise InputError(f"model.base_path is for a LoRA checkpoint, and {path} is none. Set model.path alone.")
    if given.lora_alpha and given.lora_rank is None:
        raise InputError("model.lora_alpha has no effect without model.lora_rank. Set both, or neither.")
    rank = given.lora_rank or None
    return {"lora_rank": rank, "lora_alpha": rank and (given.lora_alpha or rank)}


def _read_record(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    record = read_json(file)
    if record.get("format_version") not in (FORMAT_VERSION, _ADAPTER_VERSION):
        raise unknown_version(file)
    keys = _RECORDED + _LORA
    recorded = validate(ModelSettings, {key: record.get(key) for key in keys})
    return recorded.model_dump(include=set(keys), exclude_none=True)
