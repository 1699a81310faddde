"""`vla-rl sft`: supervised fine-tuning on demonstrations."""

import functools
import math
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from vla_rl.demonstrations.base import Demonstrations
from vla_rl.demonstrations.joined import open_all
from vla_rl.demonstrations.recordings import RecordedEpisodes
from vla_rl.demonstrations.statistics import compute_statistics
from vla_rl.driver.evaluate import validate
from vla_rl.driver.job import PolicyJob
from vla_rl.driver.recording import record
from vla_rl.driver.saver import Saver
from vla_rl.jobs import SFT
from vla_rl.learner.interface import SftCalls
from vla_rl.preflight.scale import keep_scale
from vla_rl.utils import console

_STEPS_PER_REPORT = 100


class Progress(BaseModel):
    step: int = 0
    # Of the steps since the last report:
    losses: list[float] = []
    seconds: float = 0.0
    waited: float = 0.0  # for the loaders


class SftJob(PolicyJob):
    kind = SFT

    def start_ranks(self) -> None:
        super().start_ranks()
        self.ranks.size_micro_batch()

    def run(self) -> None:
        sft = self.config.sft
        progress = Progress.model_validate(self.saved_progress)
        saver = Saver(self)
        if progress.step < sft.steps:
            self._open_demonstrations()
        with saver.saving_on_exit(), console.progress("fine-tuning", sft.steps, "step", progress.step) as bar:
            while progress.step < sft.steps:
                validates = sft.eval_every > 0 and progress.step % sft.eval_every == 0
                if progress.step and (validates or progress.step % _STEPS_PER_REPORT == 0):
                    self._report(progress, saver, validates)
                    progress = Progress(step=progress.step)
                self.stop.check()
                self.folder.check_in_place()
                began = time.perf_counter()
                answers = self.ranks.call(SftCalls.imitate, progress.step)
                self.ranks.note_micro_batch(min(answer.micro_batch for answer in answers))
                loss, waited = answers[0].loss, max(answer.waited for answer in answers)
                progress.step += 1
                progress.losses += [] if loss is None else [loss]
                progress.seconds += time.perf_counter() - began
                progress.waited += waited
                saver.step_done(progress.step, progress.model_dump(), last=progress.step == sft.steps)
                bar.update()
            self._report(progress, saver, validates=True)

    def _open_demonstrations(self) -> None:
        config, platform, found = self.config, self.checkpoint.platform, self.plan.dataset
        open_data: Callable[[], Demonstrations] = functools.partial(open_all, config.demos, platform)
        if found is None:
            tasks, members = record(self, config.sft.episodes, by_expert=True), self.suite.members
            suites = {file: members.index(self.suite.locate(task)[0]) for file, task in tasks.items()}
            recorded = functools.partial(
                RecordedEpisodes, "the scripted expert's", platform.cameras[: config.model.num_images]
            )
            open_data = functools.partial(recorded, list(tasks))
            sft = config.sft.model_copy(update={"pad_chunks": True})
            found = compute_statistics(open_data(), sft, platform)._replace(suites=dict(enumerate(suites.values())))
            for suite in sorted(set(suites.values())):
                own = [file for file in suites if suites[file] == suite]
                part = found if len(own) == len(suites) else compute_statistics(recorded(own), sft, platform)
                for warning in keep_scale(self.checkpoint, part, suite).warnings:
                    console.warn(warning)
        console.say(found.describe())
        self.ranks.call(SftCalls.open_demonstrations, open_data, found)

    def _report(self, progress: Progress, saver: Saver, validates: bool) -> None:
        losses = {
            "sft/loss": fmean(progress.losses) if progress.losses else None,
            "sft/held_out_loss": self.ranks.call(SftCalls.held_out_loss)[0],
        }
        row: dict[str, Any] = {
            "step": progress.step,
            **{name: loss for name, loss in losses.items() if loss is not None and math.isfinite(loss)},
            "time/update": progress.seconds - progress.waited,
            "time/loading": progress.waited,
        }
        if validates and self.config.sft.evaluate:
            validate(
                self, saver.weights(), row, self.config.sft.eval_every, last=progress.step == self.config.sft.steps
            )
            saver.step_logged()
        else:
            self.log(row)
