"""The driver's loop: play, filter, update, save, validate."""

import itertools
import time
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from vla_rl.errors import RunError
from vla_rl.evaluation.evaluate import evaluate
from vla_rl.resume.sources import keep_sources
from vla_rl.rollout.trajectory import Outcome, Reaction
from vla_rl.runtime.job import Job
from vla_rl.tracking import console
from vla_rl.training.checkpoints import Saver
from vla_rl.training.cutoff import Lengths, cut_off, remembered
from vla_rl.training.groups import Batch, Group, sample_groups
from vla_rl.training.progress import Updater

UpdateOn = Callable[[list[dict[int, float]], int], dict[str, float]]  # minibatches and steps done, to metrics


class Progress(BaseModel):
    """All that the loop carries from one step to the next. It is saved with each checkpoint."""

    step: int = 0
    groups: int = 0  # drawn so far, which is the sampler's whole state
    env_steps: int = 0
    verdict: str = "mixed"
    streak: int = 0  # steps in a row with that verdict
    metrics: dict[str, Any] = {}  # the last step's, before its validation
    lengths: Lengths = {}

    def after(self, batch: Batch, metrics: dict[str, Any]) -> "Progress":
        verdict = _verdict(batch)
        return Progress(
            step=self.step + 1,
            groups=self.groups + batch.drawn,
            env_steps=self.env_steps + sum(outcome.steps for outcome in batch.outcomes),
            lengths=remembered(self.lengths, batch.outcomes),
            verdict=verdict,
            streak=self.streak + 1 if verdict == self.verdict else 1,
            metrics=metrics,
        )


def train(job: Job) -> None:
    config, suite = job.config, job.suite
    keep_sources(config, job.folder.path)
    scenes = suite.scene_count("train") or config.env.train_scenes
    tasks = suite.select_tasks(config.train.tasks)
    most_groups = config.train.epochs and config.train.epochs * len(tasks) * scenes
    progress = Progress.model_validate(job.resumed.progress) if job.resumed else Progress()
    if progress.verdict == "nothing played":
        progress.streak = 0  # the simulator may have been mended since
    sampler = sample_groups(tasks, scenes, config.algorithm.group_size, config.seed)
    sampler = itertools.islice(sampler, progress.groups, most_groups)

    def ending(progress: Progress) -> str | None:
        if progress.verdict != "mixed" and progress.streak >= config.train.patience:
            return progress.verdict
        out_of_scenes = most_groups and progress.groups >= most_groups
        return "length" if progress.step >= config.train.steps or out_of_scenes else None

    saver = Saver(job, config.train.save_every, config.train.steps)
    updater = Updater(job, saver)
    if end := ending(progress):
        saver.keep_as_last()
    with saver.saving_on_the_way_out(), console.progress("training", config.train.steps, "step", progress.step) as bar:
        if end or not job.has_logged(progress.step):
            _conclude_step(job, progress, saver, end)
        while not end:
            progress = progress.after(*learn(job, sampler, progress, updater))
            end = ending(progress)
            saver.step_done(progress.step, progress.model_dump(), last=end is not None)
            _conclude_step(job, progress, saver, end)
            bar.update()
    if end == "all failed":
        raise RunError(_why_nothing_succeeds(job))
    if end == "nothing played":
        raise RunError(
            f"No group could be played in {config.train.patience} steps in a row. The warnings above say why, and "
            "faults.jsonl has each fault of the simulator."
        )
    if end == "all succeeded":
        console.say(f"Every episode of the last {config.train.patience} steps succeeded: nothing is left to learn.")


def _conclude_step(job: Job, progress: Progress, saver: Saver, end: str | None) -> None:
    step, settings = progress.step, job.config.eval
    row = {"step": step, "env_steps": progress.env_steps, **progress.metrics}
    due = settings.at_start if step == 0 else end or (settings.every > 0 and step % settings.every == 0)
    # After nothing but failures, the user should not wait for a validation to hear of it.
    if due and end not in ("all failed", "nothing played"):
        evaluate(job, saver.weights(), row, in_full=step == 0 or end is not None, final=end is not None)
    elif step:
        job.log(row)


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
    elif reason := _why_no_update(batch):
        console.warn(f"Step {steps_done + 1} makes no update: {reason}")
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


def _why_no_update(batch: Batch) -> str | None:
    """Only where the episodes did differ, and the settings kept that from the update."""
    if any(len({outcome.success for outcome in group}) > 1 for group in batch.kept):
        return "every advantage is 0, though successes differ. Check the reward and the advantage."
    if batch.dropped_signal:
        return (
            "the filter, which looks at successes alone, dropped the groups whose rewards differ. To learn from "
            "them, widen algorithm.filter_low and algorithm.filter_high, or set algorithm.filter=false."
        )
    return None


def _verdict(batch: Batch) -> str:
    successes = {outcome.success for outcome in batch.outcomes}
    if not successes:
        return "nothing played"
    if batch.has_signal or len(successes) > 1:
        return "mixed"
    return "all succeeded" if True in successes else "all failed"


def _why_nothing_succeeds(job: Job) -> str:
    config, model = job.config, job.config.model
    return (
        f"No episode succeeded in {config.train.patience} steps in a row, so there is nothing to learn from. "
        "Likely causes:\n"
        f"  - The checkpoint was not fine-tuned on this suite, or its token head was never trained ({model.path}).\n"
        f"  - It was trained with other settings than model.attention={model.attention}, "
        f"model.unnorm_key={model.unnorm_key}, model.num_images={model.num_images} and "
        f"model.use_proprio={model.use_proprio}.\n"
        f"  - env.max_steps={config.env.max_steps} is too short for the task.\n"
        f"  - rollout.temperature={config.rollout.temperature} or train.lr={config.train.lr} is too high.\n"
        "Watch the policy with `vla-rl eval --val-only RECIPE eval.videos=1`, or raise train.patience to wait longer."
    )
