"""`vla-rl seeds`: finds scene seeds that can be played, in parallel."""

import collections
import functools
import importlib.util
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from vla_rl.config.files import read_json, write_whole
from vla_rl.errors import InputError, RunError, UnplayableScene
from vla_rl.runtime.lifetime import die_with_parent
from vla_rl.tracking import console

from .checkout import parse_embodiment
from .seeds import FORMAT_VERSION

_TRIES_A_SEED = 20  # so that a task that can never pass ends


def screen(env_arguments: dict[str, Any], first: int, count: int, workers: int, output: Path) -> None:
    """Adds to `output` the first `count` seeds from `first` on that pass, whatever the number of workers."""
    task = env_arguments["task"]
    if task in _lists(output):
        raise InputError(f"{output} already has seeds for {task}. Choose another file, or remove them.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()  # now, and not after hours of screening
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another file.") from None
    by_expert = importlib.util.find_spec("curobo") is not None
    console.say("Screening with RoboTwin's expert" if by_expert else "cuRobo is absent: screening for stability alone")

    passed: list[int] = []
    failures: collections.Counter[str] = collections.Counter()
    seeds = range(first, min(first + count * _TRIES_A_SEED, 2**32))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), die_with_parent)
    try:
        with console.progress("screening", count, "seed") as bar:
            verdicts = pool.map(functools.partial(_verdict, json.dumps(env_arguments), by_expert), seeds)
            for seed, failure in zip(seeds, verdicts, strict=True):
                if failure:
                    failures[failure] += 1
                    continue
                passed.append(seed)
                bar.update()
                if len(passed) == count:
                    break
    except BrokenProcessPool:
        console.say("A simulator died, perhaps for lack of memory. Try fewer --workers.")
    finally:
        pool.shutdown(cancel_futures=True)
        entry = {
            "format_version": FORMAT_VERSION,
            "task_name": task,
            "screening": "expert" if by_expert else "stability",
            "task_config": env_arguments["task_config"],
            "embodiment": parse_embodiment(env_arguments["embodiment"]),
            "success_seeds": passed,
            "failures": failures,
            "total_tried": len(passed) + failures.total(),
        }
        if passed:  # hours of screening survive an interruption
            write_whole(output, json.dumps(_lists(output) | {task: entry}, indent=1) + "\n")
            console.say(f"Wrote {len(passed)} seeds of {entry['total_tried']} tried to {output}")
    if len(passed) < count:
        raise RunError(f"Only {len(passed)} of the {count} seeds wanted passed. Failures: {dict(failures)}.")


def _lists(output: Path) -> dict[str, Any]:
    return read_json(output) if output.exists() else {}


@functools.cache
def _env(arguments: str) -> Any:
    from .env import RoboTwinEnv

    return RoboTwinEnv(**json.loads(arguments), cameras=())


def _verdict(arguments: str, by_expert: bool, seed: int) -> str | None:
    """Why the seed fails, if it does."""
    env = _env(arguments)
    try:
        env.reset(seed=seed)
    except UnplayableScene:
        return "unstable"
    return "expert failed" if by_expert and not env.expert_succeeds(seed) else None
