"""What LIBERO-Pro and LIBERO-Plus have in common: tasks that are read from a fork's files, without running its code."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, get_args

from vla_rl.config.validation import expand_home
from vla_rl.errors import MachineError, NotDownloaded, unknown
from vla_rl.storage.digests import digest_of

from .additions import NewObject, Room
from .assets import find_assets, fingerprint
from .tasks import Task

ForkInstructions = Literal["intended", "file_name"]
Folder = str | os.PathLike[str] | None
Addition = TypeVar("Addition", Room, NewObject)


class MissingFile(MachineError):
    def __init__(self, file: Path | str) -> None:
        super().__init__(f"{file} is missing. Run `vla-rl download` with this suite, or see docs/libero-variants.md.")
        self.file = file


class Fork(ABC):
    """One suite of a fork. Making it is cheap: a task's files are read when the task is asked for."""

    title: ClassVar[str]
    variable: ClassVar[str]  # the environment variable that names its folder
    trials: ClassVar[int]  # stored initial states per task
    base: str  # LIBERO's suite
    names: Sequence[str]

    def __init__(self, suite: str, root: Folder, assets: Folder, instructions: ForkInstructions) -> None:
        if instructions not in get_args(ForkInstructions):
            raise unknown("instructions", instructions, get_args(ForkInstructions))
        self.suite, self._assets, self._from_file_name = suite, assets, instructions == "file_name"
        self._named_root = root or os.environ.get(self.variable)

    @abstractmethod
    def __getitem__(self, task: int) -> Task:
        """Raises `MissingFile`."""

    @abstractmethod
    def kind(self, task: int) -> str:
        """The task's kind of shift."""

    @abstractmethod
    def digest_tasks(self) -> str:
        """A hash of the task files, which are known to differ between mirrors."""

    @abstractmethod
    def fetch_tasks(self, download: bool) -> Path:
        """The task files' folder in the cache. Raises `ConnectionError`, as does `fetch_assets`."""

    @abstractmethod
    def fetch_assets(self, download: bool) -> Path: ...

    def original(self, task: int) -> int:
        """The task of `base` that it is made from."""
        return task

    def env_task(self, task: int) -> int:
        return task

    def options(self, task: int) -> dict[str, Any]:
        """The task's options of `LiberoEnv.reset`."""
        return {}

    def digest_assets(self) -> str | None:
        """A hash of the rooms and objects that the suite adds, or None if it adds none. Raises `MissingFile`."""
        tasks = (self[task] for task in range(len(self.names)) if self.env_task(task) == task)
        files = [file for task in tasks for new in (task.room, *task.objects) if new for file in new.files()]
        fingerprints = {file: fingerprint(file) for file in set(files)}
        return digest_of(ascii([fingerprints[file] for file in files]).encode()) if files else None

    def find_root(self, download: bool) -> Path:
        """The named folder, or else the downloaded one."""
        if self._named_root:
            folder = expand_home(self._named_root).resolve()
            for root in (folder, folder / "libero" / "libero"):
                if (root / "bddl_files").is_dir():
                    return root
            raise MachineError(
                f"{folder} has no bddl_files/. Point {self.variable} (or env.root) at the folder of {self.title} that "
                "has it, or unset that and run `vla-rl download RECIPE`."
            )
        try:
            return self.fetch_tasks(download)
        except ConnectionError as error:
            raise NotDownloaded(
                f"The task files of {self.title} are not here: {error}\nRun `vla-rl download RECIPE` on a machine "
                f"with a network, or set {self.variable} to a folder that holds its bddl_files/.",
                lambda: self.find_root(download=True),
            ) from None

    @functools.cached_property
    def root(self) -> Path:
        return self.find_root(download=False)

    def asset_folders(self) -> Iterator[Path]:
        """The fork's own, LIBERO's, and the downloaded one."""
        yield self.root / "assets"
        yield self._liberos_assets
        yield from self.downloaded_assets

    @functools.cached_property
    def _liberos_assets(self) -> Path:
        return find_assets(self._assets, download=False)

    @functools.cached_property
    def downloaded_assets(self) -> list[Path]:
        try:
            return [self.fetch_assets(download=False)]
        except ConnectionError:
            return []

    def _file(self, *parts: str) -> Path:
        if not (file := self.root.joinpath(*parts)).exists():
            raise MissingFile(file)
        return file

    def _complete(self, xml: str, make: Callable[[Path], Addition]) -> Addition:
        """From the first folder that has the XML file and all that it names."""
        missing = xml
        for folder in self.asset_folders():
            if (folder / xml).exists():
                addition = make(folder / xml)
                if not (absent := [file for file in addition.files() if not file.exists()]):
                    return addition
                missing = os.path.relpath(absent[0], folder)
        raise MissingFile(f"assets/{missing}")
