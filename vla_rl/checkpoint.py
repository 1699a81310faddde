"""Finding a checkpoint and learning what it is, without torch: bad input should fail before any worker starts."""

from __future__ import annotations

import hashlib
import json
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_rl import plugins
from vla_rl.config.schema import ModelSettings
from vla_rl.config.validation import validate
from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform

if TYPE_CHECKING:
    from vla_rl.policy import Policy

FORMAT_VERSION = 1
RECORD = "vla_rl.json"  # the settings that no published file records
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Checkpoint(ABC):
    """What a model plugin provides. Its constructor checks the small files, and fills in `settings`."""

    def __init__(self, folder: Path, settings: ModelSettings, platform: RobotPlatform) -> None:
        self.folder = folder
        self.settings = settings
        self.platform = platform

    @abstractmethod
    def weight_files(self) -> list[str]:
        """Names in `folder`."""

    @abstractmethod
    def load(self, random_weights: bool = False) -> Policy:
        """The policy on the CPU, with its weights in the type they were stored in."""

    @property
    def from_hub(self) -> bool:
        return self.settings.path != str(self.folder)

    def fetch_weights(self) -> None:
        if self.from_hub:
            # A snapshot's folder is named after its commit.
            download(str(self.settings.path), self.weight_files(), revision=self.folder.name)
        if missing := [name for name in self.weight_files() if not (self.folder / name).is_file()]:
            raise InputError(f"The checkpoint {self.folder} lacks {', '.join(missing)}. Download or copy it again.")

    def sha256(self) -> str:
        """Of the weight files, end to end in the order of their names."""
        digest = hashlib.sha256()
        for name in sorted(self.weight_files()):
            with (self.folder / name).open("rb") as file:
                while block := file.read(1 << 24):
                    digest.update(block)
        return digest.hexdigest()

    def describe(self) -> str:
        settings = " ".join(f"{key}={value}" for key, value in self.settings if key != "path")
        return f"Model: {self.settings.path}\n  {settings}"

    def write_record(self, folder: Path) -> None:
        record = {"format_version": FORMAT_VERSION, **self.settings.model_dump(exclude={"path"})}
        (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n")


def open_checkpoint(given: ModelSettings) -> Checkpoint:
    """Settings that were not given come from the checkpoint's record, or else take their default."""
    assert given.path is not None
    if given.kind is not None:
        _plugin(given.kind)
    folder, path = _locate(given.path)
    saved = _read_record(folder / RECORD)
    if given.platform and saved.get("platform", given.platform) != given.platform:
        raise InputError(
            f"The checkpoint {path} does not fit this robot: it was trained for the {saved['platform']!r} platform, "
            f"not for {given.platform!r}. Choose another model.path, or a suite of that platform."
        )
    defaults: dict[str, Any] = {"kind": "openvla_oft", "platform": "libero", "num_images": 1}
    values = defaults | saved | given.model_dump(exclude_none=True) | {"path": path}
    for key in ("kind", "platform"):
        if plugins.in_file(values[key]) and getattr(given, key) is None:
            raise InputError(f"{path} asks for the code in {values[key]}. If you trust it, name it as model.{key}.")
    settings = validate(ModelSettings, values)
    platform: RobotPlatform = plugins.load("platform", values["platform"])
    if (settings.num_images or 1) > len(platform.cameras):
        raise InputError(
            f"model.num_images={settings.num_images}, but the {platform.name!r} platform has only these cameras: "
            f"{', '.join(platform.cameras)}. Set it to {len(platform.cameras)} or fewer."
        )
    return _plugin(values["kind"])(folder, settings, platform)


def reopen_checkpoint(folder: Path, settings: ModelSettings) -> Checkpoint:
    """In a worker: the very files that the driver checked, with no call to the Hub."""
    if not folder.is_dir():
        raise InputError(
            f"A rank's node cannot see {folder}. Put the checkpoint on a file system that all nodes share."
        )
    return open_checkpoint(settings.model_copy(update={"path": str(folder)}))


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{file.parent} has no {file.name}. Is model.path a whole checkpoint folder?") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file} as JSON: {error}. Download or copy it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} should hold a JSON object. Download or copy it again.")
    return content


def download(repo: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, allow_patterns=patterns, revision=revision))
    except Exception as error:  # the client's errors have no common base
        raise InputError(
            f"model.path={repo} is not a folder here, and the Hugging Face Hub did not give it. Check the name, or "
            f"download it on a machine with a network and name the folder.\n{type(error).__name__}: {error}"
        ) from None


def _plugin(kind: str) -> type[Checkpoint]:
    if not plugins.in_file(kind) and kind not in (built := plugins.names("model kind")):
        raise InputError(f"Models of kind {kind!r} are not built yet. model.kind can be: {', '.join(built)}.")
    return plugins.load("model kind", kind)


def _locate(path: str) -> tuple[Path, str]:
    """The folder, and the name under which to record it."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        folder = max(folder.glob("checkpoints/step_*"), default=folder).resolve()
        return folder, str(folder)
    if folder.exists():
        raise InputError(f"model.path={path} is a file. Name the folder that holds config.json.")
    if not _HUB_ID.fullmatch(path) or folder.parent.is_dir():
        raise InputError(f"model.path={path} does not exist. Name a checkpoint folder, or a Hub id as owner/name.")
    # The shards come later, once all that is quick to check has been checked.
    return download(path, ["*.json", "*_checkpoint.pt"]), path


def _read_record(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    record = read_json(file)
    if record.pop("format_version", None) != FORMAT_VERSION:
        raise InputError(f"{file} has a format_version that this release does not know. Upgrade vla-rl.")
    return validate(ModelSettings, record).model_dump(exclude_none=True)
