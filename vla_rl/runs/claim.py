"""Claims a run folder: a new one, or one that the same command began. run.json says which run it holds."""

import contextlib
import itertools
import json
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from vla_rl.config.files import read_record
from vla_rl.config.recipe import to_yaml
from vla_rl.config.roles import declared_roles, role_of
from vla_rl.config.schema import Config
from vla_rl.errors import InputError, MachineError
from vla_rl.runs.changes import changes_that_matter, spell
from vla_rl.runs.cost import HOUR, JobRecord
from vla_rl.runs.folder import CONFIG, FAILURE, FAULTS, RECORD, RunFolder
from vla_rl.runs.length import refuse_shorter_run
from vla_rl.runs.lock import FolderInUse, lock_folder
from vla_rl.storage.manifest import Manifest, read_manifest, verify
from vla_rl.utils.disk import write_whole

FORMAT_VERSION = 1


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=lambda: secrets.token_hex(6))  # the loggers' name for the run
    command: str  # "train", "sft", "eval" or "eval --val-only"
    start_sha256: str
    settings: dict[str, Any]
    changes: list[dict[str, Any]] = []  # those that allow_changes let through
    saved: str | None = None  # the latest checkpoint that it is known to have had
    finished: bool = False
    jobs: list[JobRecord] = []
    # An earlier release's defaults, which the run keeps. None if such a release wrote this record.
    inherited: dict[str, Any] | None = None

    @property
    def job_name(self) -> str:
        return self.command.partition(" ")[0]


@dataclass
class Claim:
    folder: RunFolder
    record: RunRecord
    continued: bool
    resumed: Manifest | None = None  # of the checkpoint that it resumes from
    _before: dict[str, str] = field(default_factory=dict)  # the files that claiming replaced, by name
    _work_before: tuple[object, ...] = ()
    _began: float = field(default_factory=time.monotonic)

    def begin(self, config: Config) -> None:
        files = [self.folder.path / name for name in (RECORD, CONFIG, FAILURE)] if self.continued else []
        self._before = {file.name: file.read_text("utf-8", "replace") for file in files if file.is_file()}
        self.save()
        write_whole(self.folder.path / CONFIG, to_yaml(config.model_copy(update={"output_dir": self.folder.path})))
        (self.folder.path / FAILURE).unlink(missing_ok=True)
        self.folder.rewind(self.resumed.step if self.resumed else 0)
        self._work_before = self._work()

    def undo(self, only_if_finished: bool) -> bool:
        """Puts a continued run's files back as they were, unless it has done any work since. Returns whether it did."""
        if not self._before or self._work() != self._work_before:
            return False
        if only_if_finished and not json.loads(self._before[RECORD]).get("finished"):
            return False
        with contextlib.suppress(OSError):
            for name, text in self._before.items():
                write_whole(self.folder.path / name, text)
        return True

    def _work(self) -> tuple[object, ...]:
        folder = self.folder
        return folder.saved_steps(), *(len(lines.rows) for lines in (folder.metrics, folder.episodes, folder.recorded))

    def save(self) -> None:
        write_whole(self.folder.path / RECORD, json.dumps(self.record.model_dump(), indent=1) + "\n")

    @contextlib.contextmanager
    def timing(self, job: JobRecord) -> Iterator[None]:
        """Adds this job to the run's. If it is killed, it counts up to its last `note_time`."""
        earlier = self.record.jobs or [JobRecord()] * self.continued  # an earlier release recorded none
        self.record.jobs = [*earlier, job]
        self.note_time()
        try:
            yield
        finally:
            self.note_time()

    def note_time(self, min_seconds: float = 0) -> None:
        """Does nothing if the last note is more recent than `min_seconds`."""
        job, hours = self.record.jobs[-1], (time.monotonic() - self._began) / HOUR
        if not self.record.finished and hours - (job.hours or 0) >= min_seconds / HOUR:
            job.hours = hours
            with contextlib.suppress(OSError):
                self.save()

    def note_gpus(self, models: Sequence[str]) -> None:
        """The next `note_time` saves them."""
        self.record.jobs[-1].gpu = ", ".join(sorted(set(models))) or None

    def note_checkpoint(self) -> None:
        if (latest := self.folder.latest_checkpoint()) and self.record.saved != latest.name:
            with contextlib.suppress(OSError):
                self.record.saved = latest.name
                self.save()

    def finish(self) -> None:
        self.folder.flush()
        self.record.finished = True
        self.save()
        self.folder.delete_episodes()


@contextlib.contextmanager
def claim_folder(config: Config, wanted: RunRecord) -> Iterator[Claim]:
    with contextlib.ExitStack() as stack:
        try:
            folder = _lock(config, wanted, stack)
            stack.enter_context(folder.tracked())
            wanted = wanted.model_copy(update={"settings": wanted.settings | {"output_dir": str(folder.path)}})
            found = read_run_record(folder) if folder.has_results() else None
            claim = Claim(folder, _continue(found, wanted, config, folder) if found else wanted, found is not None)
            if not claim.record.finished:
                claim.resumed = resume_point(folder)  # it may refuse the run, so nothing is written before it
            if found is None:
                (folder.path / FAULTS).unlink(missing_ok=True)
            elif claim.record.changes != found.changes:
                folder.delete_episodes()  # they were run under other settings
            if not claim.record.finished:
                claim.begin(config)
        except OSError as error:
            place = config.output_dir or Path("runs").resolve()
            raise MachineError(f"Cannot write to output_dir={place}: {error.strerror}. Choose another.") from None
        yield claim


def resume_point(folder: RunFolder) -> Manifest | None:
    """The manifest of its latest checkpoint, whose files are checked."""
    if (latest := folder.latest_checkpoint()) is None:
        return None
    if (manifest := read_manifest(latest)) is None:
        raise InputError(
            f"Cannot resume from {latest}: it holds weights alone, as only a run's latest checkpoint keeps the "
            f"optimiser's state. To train on from those, set model.path={latest} and a new output_dir."
        )
    verify(latest, manifest)
    return manifest


def _lock(config: Config, wanted: RunRecord, stack: contextlib.ExitStack) -> RunFolder:
    """Without an output_dir: the latest unfinished run of this same command, or else a new folder."""
    folder = RunFolder.choose(config)
    if config.output_dir:
        folder.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock_folder(folder.path))
        return folder
    for earlier in RunFolder.named_like(config):
        with contextlib.suppress(InputError, OSError):
            found = read_run_record(earlier)
            if not found.finished and earlier.has_results() and same_command(found, wanted, config):
                stack.enter_context(lock_folder(earlier.path))
                return earlier
    for number in itertools.count(1):
        path = folder.path if number == 1 else Path(f"{folder.path}-{number}")
        with contextlib.suppress(FileExistsError, FolderInUse):
            path.mkdir(parents=True)
            stack.enter_context(lock_folder(path))
            break
    return RunFolder(path)


def same_command(found: RunRecord, wanted: RunRecord, config: Config) -> bool:
    """Stricter than for a named folder: a short trial must not take over a long run."""
    declared = declared_roles(type(config))
    same = all(
        found.settings[key] == wanted.settings[key]
        for key in declared.keys() & found.settings.keys() & wanted.settings.keys()
        if declared[key].effect != "machine" and declared[key].is_read(wanted.job_name, wanted.settings)
    )
    # Keys that an earlier release lacked count only if they change the run.
    same = same and not changes_that_matter(found.settings, wanted.settings, config, wanted.job_name)
    return same and (found.command, found.start_sha256) == (wanted.command, wanted.start_sha256)


def read_run_record(folder: RunFolder) -> RunRecord:
    return read_record(folder.path / RECORD, RunRecord, FORMAT_VERSION)


def _continue(found: RunRecord, wanted: RunRecord, config: Config, folder: RunFolder) -> RunRecord:
    holds = f"output_dir={folder.path} already holds another run"
    if found.command != wanted.command:
        raise InputError(f"{holds}, of `vla-rl {found.command}`. Choose a new output_dir.")
    if found.start_sha256 != wanted.start_sha256:
        raise InputError(
            f"{holds}, which started from other weights (model.path={found.settings.get('model.path')}). To continue "
            "it, name those again; otherwise choose a new output_dir."
        )
    job_name = wanted.job_name
    changes = changes_that_matter(found.settings, wanted.settings, config, job_name)
    # One score from episodes under two protocols would mean nothing, and other weights would not load.
    declared = declared_roles(type(config))
    fixed = [key for key in changes if job_name in ("eval", "collect") or role_of(key, declared).effect == "model"]
    if fixed or set(changes) - set(config.allow_changes):
        allow = "" if fixed else f" To go on with the new values, add allow_changes=[{','.join(changes)}]."
        raise InputError(
            f"{holds}, with other settings:\n{spell(changes)}\nSet them back to continue it, or choose a new "
            f"output_dir.{allow}"
        )
    lengths = [key for key, role in declared.items() if role.effect == "length" and job_name in role.commands]
    finished = found.finished and all(found.settings.get(key) == wanted.settings[key] for key in lengths)
    if found.saved and not folder.checkpoints() and not finished:
        raise InputError(
            f"The run in {folder.path} had saved checkpoints/{found.saved}, and now has no checkpoint. Put it back to "
            "continue the run, or choose a new output_dir."
        )
    if not finished:
        refuse_shorter_run(folder, config, job_name)
    step = max(folder.saved_steps(), default=0)
    allowed = [{"key": key, "before": old, "now": new, "step": step} for key, (old, new) in changes.items()]
    # A copy must not log into its original's run in wandb.
    place = Path(str(found.settings.get("output_dir") or folder.path))
    is_copy = os.path.isfile(place / RECORD) and not place.samefile(folder.path)  # noqa: PTH113
    history = {"changes": found.changes + allowed, "finished": finished, "saved": found.saved}
    return wanted.model_copy(update=history | {"jobs": found.jobs, "id": wanted.id if is_copy else found.id})
