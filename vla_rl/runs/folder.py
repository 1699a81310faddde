"""The files of a run. docs/outputs.md describes them."""

import contextlib
import glob
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from vla_rl.config.plugins import split_names
from vla_rl.config.schema import Config
from vla_rl.errors import MachineError, RunError
from vla_rl.runs.json_lines import JsonLines
from vla_rl.storage.location import looks_like_checkpoint
from vla_rl.storage.record import RUN_RECORD
from vla_rl.utils.failures import Failure

RECORD, FAILURE = RUN_RECORD, "failure.txt"
CONFIG, METRICS, _EPISODES = "config.yaml", "metrics.jsonl", ".episodes.jsonl"
RESULTS, INCOMPLETE, FAULTS = "results.json", "results.incomplete.json", "faults.jsonl"
START_RESULTS, START_INCOMPLETE = "results.start.json", "results.start.incomplete.json"
PAGE = "report.html"
TABLE = "table.md"  # of a sweep, beside its runs and its page
REPLAYS, GROUPS = "replays", "groups"  # folders of pages
_RECORDINGS, _RECORDED = ".tapes", ".tapes/played.jsonl"
_PRODUCTS = (METRICS, _EPISODES, _RECORDED, RESULTS, "checkpoints")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.moved_from: Path | None = None
        self._descriptor: int | None = None

    @classmethod
    def choose(cls, config: Config) -> "RunFolder":
        """Checks the folder, and writes nothing yet."""
        folder = cls(config.output_dir or Path(f"{_default_stem(config)}{time.strftime('%Y%m%d-%H%M%S')}"))
        if not folder._present(RECORD) and (found := folder._present(CONFIG, *_PRODUCTS, "videos")):
            hint = f" To train on from its weights, add model.path={folder.path}." if "checkpoints" in found else ""
            raise MachineError(
                f"output_dir={folder.path} already holds another run ({', '.join(found)}), which has no {RECORD} and "
                f"so cannot be continued. Choose a new output_dir, or move that one away.{hint}"
            )
        nearest = next(path for path in (folder.path, *folder.path.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise MachineError(
                f"Cannot write to output_dir={folder.path}: {nearest} is not a writable folder. Choose another."
            )
        if looks_like_checkpoint(folder.path):
            raise MachineError(
                f"output_dir={folder.path} looks like a checkpoint, which is never written to. Choose another."
            )
        return folder

    @classmethod
    def named_like(cls, config: Config) -> list["RunFolder"]:
        """The suite's runs that were given no output_dir, latest first."""
        stem = _default_stem(config)
        return [cls(path) for path in sorted(stem.parent.glob(f"{glob.escape(stem.name)}[0-9]*"), reverse=True)]

    def check_shared(self, who: str) -> None:
        """For a worker that is going to write here, after the driver has claimed the folder."""
        if not self._present(RECORD):
            raise MachineError(
                f"{who} runs on {socket.gethostname()}, which cannot see output_dir={self.path}. Put it on a file "
                "system that all nodes share."
            )

    @contextlib.contextmanager
    def tracked(self) -> Iterator[None]:
        """Meanwhile, `follow_move` finds the folder if it is renamed."""
        self._descriptor = os.open(self.path, os.O_RDONLY)
        try:
            yield
        finally:
            os.close(self._descriptor)
            self._descriptor = None

    def follow_move(self) -> None:
        """From here on, files are written where the folder is now."""
        if self._descriptor is None or os.path.lexists(self.path / RECORD):
            return
        with contextlib.suppress(OSError):
            now = Path(f"/proc/self/fd/{self._descriptor}").readlink()
            if (now / RECORD).exists() and now != self.path:
                for lines in filter(lambda value: isinstance(value, JsonLines), vars(self).values()):
                    lines.file = now / lines.file.relative_to(self.path)
                self.moved_from, self.path = self.moved_from or self.path, now

    def check_in_place(self) -> None:
        """Workers and loggers know only the path that the run began with."""
        self.follow_move()
        if self.moved_from:
            raise RunError(
                f"output_dir={self.moved_from} was moved to {self.path} while the job ran. To continue the run, set "
                "output_dir to the new place."
            )
        if self._descriptor is not None and not os.path.lexists(self.path):
            raise RunError(f"output_dir={self.path} was deleted, or moved to another disk, while the job ran.")

    def has_results(self) -> bool:
        """A job that produced nothing leaves its folder free for any other."""
        return bool(self._present(*_PRODUCTS))

    @cached_property
    def metrics(self) -> JsonLines:
        return JsonLines(self.path / METRICS)

    @cached_property
    def faults(self) -> JsonLines:
        return JsonLines(self.path / FAULTS)

    @cached_property
    def episodes(self) -> JsonLines:
        """The finished episodes of the current evaluation."""
        return JsonLines(self.path / _EPISODES)

    @cached_property
    def recorded(self) -> JsonLines:
        """The episodes of `collect` or `sft`. A file counts only once it is listed: its actor may die while writing."""
        return JsonLines(self.path / _RECORDED)

    @property
    def recordings(self) -> Path:
        return self.path / _RECORDINGS

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06d}"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = (path for path in self.path.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name))
        return sorted(found, key=lambda path: int(path.name.removeprefix("step_")))

    def latest_checkpoint(self) -> Path | None:
        return next(reversed(self.checkpoints()), None)

    def saved_steps(self) -> list[int]:
        return [int(path.name.removeprefix("step_")) for path in self.checkpoints()]

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best"

    def link_best(self, step: int) -> None:
        """The link is relative, so it also works in a copy of the run."""
        target, partial = Path(self.checkpoint(step).name), self.best.with_name(".best.partial")
        with contextlib.suppress(OSError):  # the checkpoint is kept on a file system without links too
            if self.best.is_symlink() and self.best.readlink() == target:
                return
            partial.unlink(missing_ok=True)
            partial.symlink_to(target)
            if self.best.is_dir() and not self.best.is_symlink():  # from a copy that followed links
                shutil.rmtree(self.best)
            partial.replace(self.best)

    def videos(self, step: int) -> Path:
        return self.path / "videos" / f"step_{step:06d}"

    def recorded_groups(self, step: int) -> Path:
        return self.path / GROUPS / f"step_{step:06d}.html"

    def rewind(self, step: int) -> None:
        """Drops what was logged of later steps, whose weights are lost."""
        self.metrics.keep(lambda row: row["step"] <= step)
        self.episodes.keep(lambda row: row["step"] == step)
        self.flush()

    def flush(self) -> None:
        for lines in (self.metrics, self.faults, self.episodes):
            lines.flush()

    def record_fault(self, failure: Failure, replaced: str | None) -> None:
        """`replaced` is "simulator" or "ranks", or None if the fault ended the job."""
        step = self.metrics.rows[-1]["step"] if self.metrics.rows else 0
        self.faults.append({"step": step, "time": time.time(), "replaced": replaced, **failure.as_row()})

    def delete_episodes(self) -> None:
        """Those of an unfinished evaluation, and those that were recorded."""
        (self.path / _EPISODES).unlink(missing_ok=True)
        shutil.rmtree(self.recordings, ignore_errors=True)

    def _present(self, *names: str) -> list[str]:
        return [name for name in names if (self.path / name).exists()]


def _default_stem(config: Config) -> Path:
    first, *others = split_names(config.env.suite)
    return Path("runs", first.rpartition(":")[2] + f"_and_{len(others)}_more" * bool(others) + "-").resolve()
