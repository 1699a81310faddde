"""What Ray and FSDP cost, on the lightest suite: training, start-up, and ten times the work."""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.speed.rows import Row
from vla_rl import open_run
from vla_rl.config.recipe import load_config

STEPS = 5  # the first is not timed, on either side
LIBRARIES = "import timm, torch; from transformers import LlamaForCausalLM"
EPISODES, ENVS = 256, 64  # each episode is one chunk, so that what it costs to manage them shows


def in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def command(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def trained_through_ray(seed: int) -> float:
    """Actions per second."""
    with tempfile.TemporaryDirectory() as out:
        settings = [f"train.steps={STEPS}", "eval.at_start=false", "eval.every=0", "eval.trials=1", f"seed={seed}"]
        command("-m", "vla_rl", "train", "tabletop_plain", *settings, f"output_dir={out}")
        first, *rows = open_run(out).metrics
    return (rows[-1]["env_steps"] - first["env_steps"]) / sum(row["time/rollout"] + row["time/update"] for row in rows)


def trained_in_a_plain_loop(seed: int) -> float:
    """The same recipe, model and simulators in one process, with one thread per core and one batch of all envs."""
    import torch

    from vla_rl import load_policy
    from vla_rl.algorithms.groups import GroupBatch
    from vla_rl.algorithms.losses import clipped_loss
    from vla_rl.algorithms.scenes import sample_groups
    from vla_rl.episode import Outcome
    from vla_rl.platforms import Observation
    from vla_rl.sampling import Sampling
    from vla_rl.suite import open_suite

    config = load_config("tabletop_plain")
    suite = open_suite(config.env)
    policy = load_policy(suite.default_checkpoint)
    optimizer = torch.optim.AdamW(policy.module.parameters(), config.train.lr, fused=True)
    sampler, free = sample_groups(range(4), 1000, 8, seed), [[] for _ in range(4)]
    for step in range(STEPS):
        if step <= 1:
            began, actions = time.perf_counter(), 0
        batch, live, chunks = GroupBatch(sampler, config, lambda task: config.env.max_steps), {}, {}
        waiting = batch.first_episodes()
        while waiting or live:
            for spec in waiting:
                env = free[spec.task].pop() if free[spec.task] else suite.make_env(spec.task, ["wrist"])
                seen, info = suite.scene("train", spec.task, spec.trial).reset(env)
                live[spec.id], chunks[spec.id] = [spec, env, spec.generator(), info, seen], []
            waiting, episodes = [], list(live.values())
            inputs = [Observation(s["images"]["wrist"][None], s["proprio"], i["instruction"]) for *_, i, s in episodes]
            rngs = [episode[2] for episode in episodes]
            for episode, decision in zip(episodes, policy.decide(inputs, rngs, Sampling()), strict=True):
                spec, env = episode[:2]
                episode[-1], reward, success, timeout, info = env.step_chunk(decision.actions)
                chunks[spec.id].append((decision, info["steps"]))
                actions += info["steps"]
                if success or timeout:
                    free[spec.task].append(live.pop(spec.id)[1])
                    waiting += batch.add(Outcome(spec, success, reward, 0)).start
        for minibatch in batch.minibatches():
            rows = [
                (decision.record, decision.logprobs, advantage, (np.arange(4) < steps) / sum(n for _, n in chunks[i]))
                for i, advantage in minibatch.items()
                for decision, steps in chunks[i]
            ]
            records, *columns = zip(*rows, strict=True)
            old, advantages, weights = (torch.tensor(np.array(column), dtype=torch.float32) for column in columns)
            loss, _ = clipped_loss(policy.evaluate(records, Sampling()).logprobs - old, advantages, 0.2, 0.28)
            ((loss.mean(-1) * weights).sum() / len(minibatch)).backward()
            torch.nn.utils.clip_grad_norm_(policy.module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return actions / (time.perf_counter() - began)


def seconds_to_import() -> float:
    began = time.time()
    done = subprocess.check_output(
        [sys.executable, "-c", f"{LIBRARIES}; import os, time; print(time.time(), flush=True); os._exit(0)"]
    )
    return float(done) - began


def seconds_to_first_action() -> float:
    """Until the first episode, of one action, has been logged."""
    with tempfile.TemporaryDirectory() as out:
        settings = ["eval.trials=1", "env.max_steps=1", f"output_dir={out}"]
        began, words = time.time(), [sys.executable, "-m", "vla_rl", "eval", "--val-only", "tabletop", *settings]
        with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
            while not any(Path(out, name).exists() for name in (".episodes.jsonl", "results.json")):
                assert job.poll() is None, "the job failed"
                time.sleep(0.02)
            return time.time() - began


def evaluations(envs: int, sizes: list[int]) -> list[tuple[float, float]]:
    """In one job, after a warm-up: the milliseconds per episode, and the driver's peak MiB so far, for each size."""

    from vla_rl.driver.evaluate import EvalJob, validate
    from vla_rl.driver.supervisor import run_job
    from vla_rl.reports.results import Weights

    found = []

    def work(job: Any) -> None:
        for step, size in enumerate([max(envs, EPISODES), *sizes]):
            job.config = job.config.model_copy(
                update={"eval": job.config.eval.model_copy(update={"trials": size // 4})}
            )
            began = time.perf_counter()
            validate(job, Weights(step=step), {"step": step}, every=0, last=False)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            found.append((1000 * (time.perf_counter() - began) / size, peak))

    with tempfile.TemporaryDirectory() as out:
        settings = [f"rollout.envs_per_rank={envs}", "env.max_steps=4", f"output_dir={out}"]
        run_job(load_config("tabletop", settings), type("Timed", (EvalJob,), {"run": work}))
    return found[1:]


def ratio(name: str, numerators: Any, denominators: Any, unit: str, **target: float) -> Row:
    detail = f"{median(numerators):.3g} against {median(denominators):.3g} {unit}"
    return Row(name, [a / b for a, b in zip(numerators, denominators, strict=True)], detail=detail, **target)


def training(repeats: int) -> list[Row]:
    pairs = [
        (trained_through_ray(seed) / 1000, in_subprocess(trained_in_a_plain_loop, seed) / 1000)
        for seed in range(repeats)
    ]
    name = "Tabletop training through Ray, against a plain loop"
    return [ratio(name, *zip(*pairs, strict=True), "thousand actions per second", at_least=1)]


def start_up(repeats: int) -> list[Row]:
    pairs = [(seconds_to_first_action(), seconds_to_import()) for _ in range(repeats)]
    name = "From command to first action, against importing the model's libraries"
    return [ratio(name, *zip(*pairs, strict=True), "s", at_most=1.5)]


def growth(repeats: int) -> list[Row]:
    few_and_many = in_subprocess(evaluations, ENVS, [EPISODES] * repeats + [10 * EPISODES] * repeats)
    few, many = few_and_many[:repeats], few_and_many[repeats:]
    wide = in_subprocess(evaluations, 10 * ENVS, [10 * EPISODES] * repeats)
    return [
        ratio(f"Ten times the {what}: {measure}", [a[i] for a in more], [b[i] for b in base], unit, at_most=1.2)
        for what, more, base in (("episodes", many, few), ("envs", wide, many))
        for i, (measure, unit) in enumerate((("time per episode", "ms"), ("the driver's peak memory", "MiB")))
    ]


def measure(repeats: int) -> list[Row]:
    return [*training(repeats), *start_up(repeats), *growth(repeats)]
