"""`vla-rl train`: each step rolls out a batch, updates the policy, saves, and validates."""

import math
import time
from typing import Any

from pydantic import BaseModel

from vla_rl.algorithms.algorithm import Algorithm
from vla_rl.algorithms.batch import Batch
from vla_rl.algorithms.custom import METRICS
from vla_rl.algorithms.ppo import EpisodeBatch
from vla_rl.algorithms.stalling import why_no_update
from vla_rl.driver.curriculum import trace_demonstrations
from vla_rl.driver.evaluate import validate
from vla_rl.driver.job import PolicyJob
from vla_rl.driver.recorded_groups import groups_to_record, with_timelines, write_groups
from vla_rl.driver.saver import Saver
from vla_rl.driver.updater import Updater
from vla_rl.episode import FollowUp, Outcome
from vla_rl.jobs import TRAIN
from vla_rl.learner.interface import RLCalls
from vla_rl.protocols.naming import DEFAULT, name_protocol
from vla_rl.reports.plots.learning_curve import plot_learning_curve
from vla_rl.runs.changes import keep_sources
from vla_rl.runs.loggers import never_fatal
from vla_rl.utils import console


class Progress(BaseModel):
    """With the algorithm's state, all that a checkpoint needs to continue the loop."""

    step: int = 0
    env_steps: int = 0
    metrics: dict[str, Any] = {}  # the last step's, before its validation


class TrainJob(PolicyJob):
    kind = TRAIN

    def run(self) -> None:
        keep_sources(self.config, self.folder.path)
        try:
            self._train()
        finally:
            self._plot()

    def _train(self) -> None:
        steps, progress = self.config.train.steps, Progress.model_validate(self.saved_progress)
        algorithm = Algorithm(self.config, self.suite, self.saved_progress, has_steps_left=self._has_budget(progress))
        saver = Saver(self)
        updater = Updater(self, saver)
        if last := not self._has_budget(progress) or algorithm.is_finished:
            saver.keep_as_last()
        else:
            demonstrations, traced_steps = trace_demonstrations(self)
            algorithm.scenes.use_demonstrations(demonstrations)
            progress.env_steps = progress.env_steps or traced_steps  # a resumed run has counted them

        with saver.saving_on_exit(), console.progress("training", steps, "step", progress.step) as bar:
            if last or not self.has_logged(progress.step):
                self._validate_and_log(progress, saver, last, algorithm.never_succeeds)
            while not last:
                batch, recorded = algorithm.next_batch(), groups_to_record(self, progress.step + 1)
                metrics = self.roll_out(batch, recorded)
                if recorded:
                    write_groups(self, batch, progress.step + 1, recorded)
                metrics |= self.update(batch, updater, progress.step)
                metrics |= algorithm.scenes.metrics(batch.outcomes)
                algorithm.record(batch)
                progress = Progress(step=progress.step + 1, env_steps=progress.env_steps + batch.steps, metrics=metrics)

                last = not self._has_budget(progress) or algorithm.is_finished
                saver.step_done(progress.step, progress.model_dump() | algorithm.state(), last)
                self._validate_and_log(progress, saver, last, algorithm.never_succeeds)
                bar.update()
        algorithm.explain_end()
        saver.announce_best()

    def _has_budget(self, progress: Progress) -> bool:
        train = self.config.train
        return progress.step < train.steps and progress.env_steps < (train.env_steps or math.inf)

    def roll_out(self, batch: Batch, recorded_groups: int = 0) -> dict[str, Any]:
        """Fills the batch. Only outcomes come to the driver: each rank keeps its own trajectories."""
        began, size = time.perf_counter(), self.config.algorithm.episodes_per_scene
        specs = with_timelines(batch.first_episodes(), recorded_groups * size)
        with console.progress("rollout", len(specs), "episode", brief=True) as bar:

            def on_outcome(outcome: Outcome) -> FollowUp:
                follow_up = batch.add(outcome)
                if outcome.spec.timeline:  # so is the group that replaces a recorded one
                    follow_up = follow_up._replace(start=with_timelines(follow_up.start, size))
                bar.total = (bar.total or 0) + len(follow_up.start)
                bar.update()
                return follow_up

            busy = self.ranks.roll_out(specs, on_outcome)
        if isinstance(batch, EpisodeBatch) and batch.has_signal:
            by_rank = self.ranks.call(RLCalls.estimate_values, batch.truncated())
            batch.estimate({episode: values for own in by_rank for episode, values in own.items()})
        for warning in batch.warnings():
            console.warn(warning)
        seconds = {"rollout": time.perf_counter() - began, **busy._asdict()}
        return batch.metrics() | {f"time/{phase}": value for phase, value in seconds.items()}

    def update(self, batch: Batch, updater: Updater, steps_done: int) -> dict[str, Any]:
        began, metrics = time.perf_counter(), {}
        if batch.has_signal:
            metrics = updater(batch.minibatches(), steps_done)
        else:
            console.warn(f"Step {steps_done + 1} makes no update: {why_no_update(batch)}")
        if metrics.get("skipped"):
            console.warn(f"{metrics['skipped']} optimiser steps were skipped: their loss or gradient was not finite.")
        named = {name if name.startswith(METRICS) else f"update/{name}": value for name, value in metrics.items()}
        return named | {"time/update": time.perf_counter() - began}

    def _validate_and_log(self, progress: Progress, saver: Saver, last: bool, never_succeeds: bool) -> None:
        step, every = progress.step, self.config.eval.every
        row = {"step": step, "env_steps": progress.env_steps, **progress.metrics}
        due = self.config.eval.at_start if step == 0 else last or (every > 0 and step % every == 0)
        if due and not never_succeeds:  # the user should be told without waiting for a validation
            validate(self, saver.weights(), row, every, last)
        elif step:
            self.log(row)
        saver.step_logged()

    def _plot(self) -> None:
        if (rows := self.folder.metrics.rows) and not self.stop.forced:
            with never_fatal("Plotting the learning curve"):
                title = f"{self.config.algorithm.name.upper()} on {self.config.env.suite.rpartition(':')[2]}"
                if (protocol := name_protocol(self.config, self.suite).name) != DEFAULT:
                    title += f" ({protocol} protocol)"
                plot_learning_curve(rows, title, self.folder.path / "learning_curve.png")
