"""The driver's loop: play, filter, update, save, validate."""

import itertools
import time
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from vla_rl.algorithms.cutoff import Lengths, cut_off, remembered
from vla_rl.algorithms.groups import Batch, Group, sample_groups
from vla_rl.algorithms.stalling import Stall, why_no_update
from vla_rl.driver.evaluate import validate
from vla_rl.driver.job import Job
from vla_rl.driver.saver import Saver
from vla_rl.driver.updater import Updater
from vla_rl.episode import Outcome, Reaction
from vla_rl.errors import RunError
from vla_rl.runs.sources import keep_sources
from vla_rl.suite import training_count
from vla_rl.utils import console

UpdateOn = Callable[[list[dict[int, float]], int], dict[str, float]]  # minibatches and steps done, to metrics


class Progress(BaseModel):
    """All that the loop carries from one step to the next. It is saved with each checkpoint."""

    step: int = 0
    groups: int = 0  # drawn so far, which is the sampler's whole state
    env_steps: int = 0
    stall: Stall = Stall()
    metrics: dict[str, Any] = {}  # the last step's, before its validation
    lengths: Lengths = {}

    def after(self, batch: Batch, metrics: dict[str, Any]) -> "Progress":
        return Progress(
            step=self.step + 1,
            groups=self.groups + batch.drawn,
            env_steps=self.env_steps + sum(outcome.steps for outcome in batch.outcomes),
            lengths=remembered(self.lengths, batch.outcomes),
            stall=self.stall.after(batch),
            metrics=metrics,
        )


def train(job: Job) -> None:
    config, suite = job.config, job.suite
    keep_sources(config, job.folder.path)
    scenes, tasks = training_count(config, suite), suite.select_tasks(config.train.tasks)
    most_groups = config.train.epochs and config.train.epochs * len(tasks) * scenes
    progress = Progress.model_validate(job.resumed.progress) if job.resumed else Progress()
    sampler = sample_groups(tasks, scenes, config.algorithm.group_size, config.seed)
    sampler = itertools.islice(sampler, progress.groups, most_groups)

    def is_complete() -> bool:
        return progress.step >= config.train.steps or bool(most_groups and progress.groups >= most_groups)

    def has_stalled() -> bool:
        return progress.stall.steps >= config.train.patience

    def conclude_step(last: bool) -> None:
        step, every = progress.step, config.eval.every
        row = {"step": step, "env_steps": progress.env_steps, **progress.metrics}
        due = config.eval.at_start if step == 0 else last or (every > 0 and step % every == 0)
        # After nothing but failures, the user should not wait for a validation to hear of it.
        if due and not (has_stalled() and not progress.stall.successes):
            validate(job, saver.weights(), row, every, last)
        elif step:
            job.log(row)
        saver.step_logged()

    if has_stalled() and not (progress.stall.is_solved or is_complete()):
        progress.stall = Stall()  # the user has been told, and may have fixed the cause
    saver = Saver(job, config.train.save_every, config.train.steps)
    updater = Updater(job, saver)
    if last := is_complete() or has_stalled():
        saver.keep_as_last()
    with saver.saving_on_the_way_out(), console.progress("training", config.train.steps, "step", progress.step) as bar:
        if last or not job.has_logged(progress.step):
            conclude_step(last)
        while not last:
            progress = progress.after(*learn(job, sampler, progress, updater))
            last = is_complete() or has_stalled()
            saver.step_done(progress.step, progress.model_dump(), last)
            conclude_step(last)
            bar.update()
    if has_stalled() and not progress.stall.is_solved:
        raise RunError(progress.stall.explain(config))
    if has_stalled():
        console.say(progress.stall.explain(config))
    saver.announce_best()


def learn(job: Job, sampler: Iterator[Group], progress: Progress, updater: UpdateOn) -> tuple[Batch, dict[str, Any]]:
    config, steps_done = job.config, progress.step
    batch = Batch(cut_off(sampler, progress.lengths, config.algorithm), config)
    began = time.perf_counter()
    with console.progress("rollout", config.train.groups * config.algorithm.group_size, "episode", brief=True) as bar:

        def react(outcome: Outcome) -> Reaction:
            reaction = batch.add(outcome)
            bar.total = (bar.total or 0) + len(reaction.start)
            bar.update()
            return reaction

        busy = job.ranks.play(batch.first_episodes(), react)
    played = time.perf_counter()
    for outcome in batch.skipped:
        console.warn(f"Skipped task {outcome.spec.task}, training trial {outcome.spec.trial}: {outcome.skipped}")
    for outcome in batch.faulted:
        console.warn(f"Gave up a group after {config.faults.attempts} faults. The last: {outcome.fault}")
    means: dict[str, list[float]] = {
        "rollout/success_rate": [o.success for o in batch.outcomes],
        "rollout/reward": [o.reward for o in batch.outcomes],
        "rollout/custom_reward": list(batch.rewards.values()) if config.algorithm.reward else [],
    }
    update = {}
    if batch.has_signal:
        update = updater(batch.minibatches(config.train.minibatch_episodes), steps_done)
    else:
        console.warn(f"Step {steps_done + 1} makes no update: {why_no_update(batch)}")
    if update.get("skipped"):
        console.warn(f"{update['skipped']} optimiser steps were skipped: their loss or gradient was not finite.")
    return batch, {
        **{name: fmean(values) for name, values in means.items() if values},
        "rollout/episodes": len(batch.outcomes),
        "groups/kept": len(batch.kept),
        "groups/dropped": len(batch.dropped),
        "groups/skipped": len(batch.skipped),
        "groups/faulted": len(batch.faulted),
        **{f"update/{name}": value for name, value in update.items()},
        "time/rollout": played - began,
        "time/simulator": busy.simulator,
        "time/inference": busy.inference,
        "time/update": time.perf_counter() - played,
    }
