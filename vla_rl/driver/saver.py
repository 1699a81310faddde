"""Saving a run, so that it can be resumed."""

import contextlib
import errno
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vla_rl.checkpoints.opening import reopen_checkpoint
from vla_rl.config.recipe import dotted
from vla_rl.driver.job import PolicyJob
from vla_rl.driver.leaks import exposure
from vla_rl.driver.provenance import TRAINED_SHIFTS, shifts_in_training, trained_task_names
from vla_rl.errors import MachineError
from vla_rl.learner.interface import TrainingCalls
from vla_rl.protocols.variants import TRAINED_VARIANTS, trained_variants
from vla_rl.reports.results import Weights
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.retention import CheckpointBytes, best_step, count_saves, last_good_step
from vla_rl.storage.manifest import RESUME, FileHash, Manifest, hash_file, read_manifest, sync, write_manifest
from vla_rl.storage.readers import delete_unless_held
from vla_rl.suite import TRAINED_TASKS
from vla_rl.utils import console, disk
from vla_rl.utils.failures import ProcessFailed, SimulatorBroken

_SPARE_BYTES = 8 << 20  # for the config files and the logs
_TEMPORARY = "temporary"  # a manifest's list of unscheduled earlier steps, which are kept only as best or last good


class Saver:
    """The loop reports each finished training step. Until the next update, the ranks hold that step's weights."""

    def __init__(self, job: PolicyJob) -> None:
        steps, every = job.kind.schedule(job.config)
        self._job, self._every = job, every
        self._step = self._saved_step = job.resumed.step if job.resumed else 0
        self._saved_at = time.monotonic()
        self._progress = job.saved_progress
        self._overdue = False  # a save was due, and the disk was full
        sizes = job.ranks.call(TrainingCalls.checkpoint_bytes)[0]
        self._bytes = sum(sizes) + _SPARE_BYTES
        for leftover in job.folder.path.glob("checkpoints/.step_*"):
            shutil.rmtree(leftover, ignore_errors=True)
        free = shutil.disk_usage(job.folder.path).free
        self._default_keep = job.resumed.default_keep if job.resumed else sizes.default_keep(free)
        if not job.restarts:
            self._announce_retention(sizes, steps)
        self._temporary = set(job.saved_progress.get(_TEMPORARY, ()))
        if job.resumed:
            self._prune()
        elif not job.restarts:
            try:
                self._check_space(2 if 0 < every < steps else 1)  # one is pruned only after the next
            except OSError as error:
                raise MachineError(
                    f"The run could not be saved: {error.strerror}. Choose another output_dir."
                ) from None

    def step_done(self, step: int, progress: dict[str, Any], last: bool) -> None:
        self._step, self._progress = step, progress
        scheduled = last or self._overdue or (self._every > 0 and step % self._every == 0)
        minutes = self._job.config.train.save_minutes
        if last:
            disk.retry(f"save step {step}", lambda: self._save(scheduled=True), self._job.config.faults.disk_timeout)
        elif scheduled or (minutes and time.monotonic() - self._saved_at > 60 * minutes):
            self._overdue = not self._try_to_save(scheduled) and scheduled

    def step_logged(self) -> None:
        """Its scores may make it the best step, or show that the weights before it are not needed as a fallback."""
        if self._best_step() == self._step:
            self.save_to_resume()
        self._prune()

    def announce_best(self) -> None:
        folder = self._job.folder
        if (step := self._best_step(folder.saved_steps())) not in (None, self._step):
            console.say(f"Step {step} had the best validation. To use it, set model.path={folder.best}")

    @property
    def is_saved(self) -> bool:
        return self._step == self._saved_step

    def save_to_resume(self) -> None:
        if not self.is_saved:
            self._overdue = not self._try_to_save(self._overdue) and self._overdue

    def keep_as_last(self) -> None:
        """For a run that resumed at what is now its last step."""
        folder = self._job.folder.checkpoint(self._step)
        if (manifest := read_manifest(folder)) and not manifest.scheduled:
            write_manifest(folder, manifest.model_copy(update={"scheduled": True}))

    @contextlib.contextmanager
    def saving_on_exit(self) -> Iterator[None]:
        """For a signal, a broken simulator, or an error in the driver: anything after which the ranks still work."""
        try:
            with self._job.stop.deferred():
                yield
        except (KeyboardInterrupt, Exception) as error:
            rank_failed = isinstance(error, ProcessFailed) and not isinstance(error, SimulatorBroken)
            if not (self.is_saved or rank_failed or self._job.ranks.mid_step or self._job.stop.forced):
                with self._job.stop.deferred():
                    self._job.stop.announce()
                    self._try_to_save(self._overdue)
            raise

    def weights(self) -> Weights:
        """How a result identifies the current weights."""
        job = self._job
        if self._step == 0:
            return job.initial_weights
        if self._step != self._saved_step:
            return Weights(step=self._step)
        folder = job.folder.checkpoint(self._step)
        saved = reopen_checkpoint(folder, job.config.model, job.checkpoint.platform, job.checkpoint)
        return Weights(step=self._step, path=str(folder), sha256=saved.sha256())

    def _announce_retention(self, sizes: CheckpointBytes, steps: int) -> None:
        keep, saves = self._default_keep, count_saves(self._every, steps)
        if keep and keep < saves and not self._job.config.train.keep_checkpoints:
            console.say(
                f"The best and the latest {keep} of {saves} checkpoints will be kept, in up to "
                f"{sizes.peak(keep) / 1e9:.3g} GB. For another number, set train.keep_checkpoints."
            )

    def _best_step(self, among: list[int] | None = None) -> int | None:
        """With eval.held_out, scored scenes never decide: without held-out scores, only the latest score counts."""
        rows = [row for row in self._job.folder.metrics.rows if "eval/success_rate" in row]
        if self._job.config.eval.held_out and not any(row.get("eval/held_out") for row in rows):
            rows = rows[-1:]
        return best_step(rows, among)

    def _try_to_save(self, scheduled: bool) -> bool:
        try:
            self._save(scheduled)
        except OSError as error:
            console.warn(f"Step {self._step} is not saved: {disk.reason(error)}. Free some space for the next try.")
            return False
        return True

    def _save(self, scheduled: bool) -> None:
        """A checkpoint gets its name only once it is complete, and only then are older ones deleted."""
        self._job.folder.follow_move()
        job, folder = self._job, self._job.folder.checkpoint(self._step)
        self._check_space()
        job.folder.flush()
        self._temporary |= {step for step in job.folder.saved_steps()[-1:] if not _is_scheduled(job.folder, step)}
        # A name of its own, since the ranks of a killed driver may still be writing.
        partial = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}")
        (partial / RESUME).mkdir(parents=True)
        try:
            self._fill(partial, scheduled)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self._saved_step, self._saved_at = self._step, time.monotonic()
        sync(folder.parent)
        console.say(f"Saved {folder}")
        self._prune()

    def _fill(self, partial: Path, scheduled: bool) -> None:
        job = self._job
        hashed: dict[str, FileHash] = {}
        for written in job.ranks.call(TrainingCalls.save, partial):
            if written.error:
                raise OSError(written.error)
            hashed |= written.files
        keys = [f"env.{key}" for key in job.suite.saved_keys]
        trained_with = {key: value for key, value in dotted(job.config).items() if key in keys}
        if job.config.train.tasks:
            trained_with[TRAINED_TASKS] = trained_task_names(job.config, job.suite)
        if shifts := shifts_in_training(job):
            trained_with[TRAINED_SHIFTS] = shifts
        if variants := trained_variants(job.config, job.kind, job.suite, job.checkpoint):
            trained_with[TRAINED_VARIANTS] = sorted(variants)
        trained_with |= exposure(job).record()
        base = job.checkpoint.as_base(job.checkpoint_sha256) if job.config.model.lora_rank else None
        job.checkpoint.write_record(partial, trained_with, base)
        files = {
            str(file.relative_to(partial)): hashed.pop(file.name) if file.name in hashed else hash_file(file)
            for file in sorted(partial.rglob("*"))
            if file.is_file()
        }
        if hashed:
            raise OSError(f"{', '.join(hashed)} cannot be seen from the driver's node")
        manifest = Manifest(
            step=self._step,
            scheduled=scheduled,
            progress=self._progress | {_TEMPORARY: sorted(self._temporary.intersection(job.folder.saved_steps()))},
            files=files,
            default_keep=self._default_keep,
        )
        write_manifest(partial, manifest)

    def _check_space(self, checkpoints: int = 1) -> None:
        if (free := shutil.disk_usage(self._job.folder.path).free) < (needed := checkpoints * self._bytes):
            what = "a checkpoint takes" if checkpoints == 1 else "a checkpoint and the one before it take"
            message = f"{what} {needed / 1e9:.3g} GB, and the disk has {free / 1e9:.3g} GB free"
            raise OSError(errno.ENOSPC, message)

    def _prune(self) -> None:
        """Beside the latest scheduled checkpoints, it keeps the best one and the last that is known to work."""
        run = self._job.folder
        if not (steps := run.saved_steps()):
            return
        kept = [step for step in steps[:-1] if step not in self._temporary and _is_scheduled(run, step)]
        if most := self._job.config.train.keep_checkpoints or self._default_keep:
            kept = kept[max(len(kept) + 1 - most, 0) :]
        rows = [*run.metrics.rows, {"step": self._step, **self._progress.get("metrics", {})}]  # saved, then logged
        best, last_good = self._best_step(steps), last_good_step(rows, steps)
        if best is not None:
            run.link_best(best)
        for step in steps[:-1]:
            folder = run.checkpoint(step)
            obsolete = folder / RESUME if step in (*kept, best, last_good) else folder
            with contextlib.suppress(OSError):
                delete_unless_held(obsolete, folder.with_name(f".{folder.name}.pruned"))


def _is_scheduled(run: RunFolder, step: int) -> bool:
    manifest = read_manifest(run.checkpoint(step))
    return manifest is None or manifest.scheduled
