"""The driver's loop: play, filter, update, validate, save."""

import itertools
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from vla_rl.errors import RunError
from vla_rl.evaluation.evaluate import evaluate
from vla_rl.evaluation.results import Weights
from vla_rl.rollout.trajectory import Outcome, Reaction
from vla_rl.runtime.job import Job
from vla_rl.tracking import console
from vla_rl.training.checkpoints import save_checkpoint
from vla_rl.training.groups import Batch, Group, sample_groups


def train(job: Job) -> None:
    config, suite = job.config, job.suite
    scenes = suite.scene_count("train") or config.env.train_scenes
    tasks = suite.select_tasks(config.train.tasks)
    most_groups = config.train.epochs and config.train.epochs * len(tasks) * scenes
    sampler = itertools.islice(sample_groups(tasks, scenes, config.algorithm.group_size, config.seed), most_groups)
    if config.eval.at_start:
        job.log({"step": 0, "env_steps": 0, **evaluate(job, Weights.at_start(job))})

    env_steps = groups = 0
    verdicts: list[str] = []
    with console.progress("training", config.train.steps, "step") as bar:
        for step in range(1, config.train.steps + 1):
            batch, metrics = _learn(job, sampler)
            env_steps += sum(outcome.steps for outcome in batch.outcomes)
            groups += len(batch.kept) + len(batch.dropped) + len(batch.skipped)
            verdicts.append(_verdict(batch))
            hopeless, solved = (
                verdicts[-config.train.patience :] == [verdict] * config.train.patience
                for verdict in ("all failed", "all succeeded")
            )
            last = step == config.train.steps or groups == most_groups or hopeless or solved
            weights = save_checkpoint(job, step) if last or _is_due(step, config.train.save_every) else Weights(step)
            # After nothing but failures, the user should not wait for a validation to hear of it.
            if not hopeless and (last or _is_due(step, config.eval.every)):
                metrics |= evaluate(job, weights, in_full=last)
            job.log({"step": step, "env_steps": env_steps, **metrics})
            bar.update()
            if hopeless:
                raise RunError(_why_nothing_succeeds(job))
            if solved:
                console.say(
                    f"Every episode of the last {config.train.patience} steps succeeded: nothing is left to learn."
                )
            if last:
                break


def _learn(job: Job, sampler: Iterator[Group]) -> tuple[Batch, dict[str, Any]]:
    config = job.config
    batch = Batch(sampler, config)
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
    means: dict[str, list[float]] = {
        "rollout/success_rate": [o.success for o in batch.outcomes],
        "rollout/reward": [o.reward for o in batch.outcomes],
    }
    update = job.ranks.call("update", batch.minibatches(config.train.minibatch_episodes))[0] if batch.has_signal else {}
    return batch, {
        **{name: fmean(values) for name, values in means.items() if values},
        "rollout/episodes": len(batch.outcomes),
        "groups/kept": len(batch.kept),
        "groups/dropped": len(batch.dropped),
        "groups/skipped": len(batch.skipped),
        **{f"update/{name}": value for name, value in update.items()},
        "time/rollout": played - began,
        "time/simulator": busy.simulator,
        "time/inference": busy.inference,
        "time/update": time.perf_counter() - played,
    }


def _verdict(batch: Batch) -> str:
    successes = {outcome.success for outcome in batch.outcomes}
    if batch.has_signal or len(successes) > 1:
        return "mixed"
    return "all succeeded" if True in successes else "all failed"


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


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
