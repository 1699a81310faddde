"""Finds usable scene seeds, in parallel: for `vla-rl seeds`, and for a job that has no seed lists."""

import collections
import contextlib
import fcntl
import functools
import hashlib
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from vla_rl.config.files import read_json
from vla_rl.errors import InputError, MachineError, RunError, UnplayableScene
from vla_rl.utils import console
from vla_rl.utils.disk import cache_home, write_whole
from vla_rl.utils.lifetime import die_with_parent

from .checkout import Checkout
from .seeds import FORMAT_VERSION, read_seeds

_TRIES_PER_SEED = 20  # so that screening ends even if no seed can pass
_CHILD = f"import sys; from {__name__} import main; main(*sys.argv[1:])"


def has_planner() -> bool:
    return importlib.util.find_spec("curobo") is not None


def cache_folder() -> Path:
    return cache_home() / "vla-rl" / "robotwin"


def cache_file(env_arguments: dict[str, Any], split: str) -> Path:
    """Named by all that decides which scene a seed gives, and whether the expert solves it."""
    checkout, task, robot = Checkout.find(env_arguments["root"]), env_arguments["task"], env_arguments["embodiment"]
    config = checkout.task_config(env_arguments["task_config"])
    key = json.dumps([config.file.stem, config.sha256, robot, checkout.sha256(task, config, robot)])
    return cache_folder() / f"{task}-{split}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def screen(
    python: str | None, env_arguments: dict[str, Any], first: int, count: int, workers: int, output: Path, cached: bool
) -> None:
    """Writes to `output` the first `count` seeds from `first` on that pass, whatever the number of workers.

    A `cached` list is screened by the expert, and continues from the seeds that it already has.
    """
    task = env_arguments["task"]
    if not cached and task in _lists(output):
        raise InputError(f"{output} already has seeds for {task}. Choose another file, or remove them.")
    if cached and len(_cached_entry(output, task).get("success_seeds", ())) >= count:
        return
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()  # now, and not after hours of screening
    except OSError as error:
        fix = "Point XDG_CACHE_HOME at a folder that you can write to" if cached else "Choose another file"
        raise InputError(f"Cannot write {output}: {error.strerror}. {fix}.") from None
    arguments = env_arguments, first, count, workers, str(output), cached
    if python is None:
        return _screen_here(*arguments)
    try:  # -P keeps the working folder, which may be a checkpoint's, out of the imports
        child = subprocess.run([python, "-P", "-c", _CHILD, str(os.getpid()), json.dumps(arguments)], check=False)
    except OSError as error:
        raise MachineError(f"Cannot run env.python={python}: {error.strerror}. Name an interpreter.") from None
    if child.returncode:
        raise RunError(f"Screening seeds in env.python={python} failed, for the cause that it printed above.")


def main(parent: str, arguments: str) -> None:
    """In env.python."""
    die_with_parent(int(parent))
    try:
        _screen_here(*json.loads(arguments))
    except (InputError, RunError) as error:
        sys.exit(str(error))


def _screen_here(env_arguments: dict[str, Any], first: int, count: int, workers: int, file: str, cached: bool) -> None:
    output, task = Path(file), env_arguments["task"]
    if not cached:
        console.say(f"Screening {'with the expert' if has_planner() else 'for stability alone: cuRobo is absent'}")
        return _extend(output, {}, env_arguments, first, count, workers)
    console.say(f"RoboTwin's expert screens {count} seeds, once, into {output}. env.screen_seeds=false skips this.")
    with output.with_suffix(".lock").open("a") as lock:
        with contextlib.suppress(OSError):  # some file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)  # jobs that start together get the same list
        if not (entry := _cached_entry(output, task)):
            output.unlink(missing_ok=True)
        _extend(output, entry, env_arguments, first, count, workers)


def _extend(
    output: Path, entry: dict[str, Any], env_arguments: dict[str, Any], first: int, count: int, workers: int
) -> None:
    task, by_expert = env_arguments["task"], has_planner()
    passed: list[int] = entry.get("success_seeds", [])
    failures = collections.Counter[str](entry.get("failures", {}))
    if len(passed) >= count:
        return
    entry = {
        "format_version": FORMAT_VERSION,
        "task_name": task,
        "screening": "expert" if by_expert else "stability",
        "task_config": env_arguments["task_config"],
        "embodiment": env_arguments["embodiment"],
        "success_seeds": passed,
        "failures": failures,
    }
    seeds = range(passed[-1] + 1 if passed else first, min(first + count * _TRIES_PER_SEED, 2**32))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), die_with_parent)
    try:
        with console.progress("screening", count, "seed", len(passed)) as bar:
            verdicts = pool.map(functools.partial(_verdict, json.dumps(env_arguments), by_expert), seeds)
            for seed, failure in zip(seeds, verdicts, strict=True):
                if failure:
                    failures[failure] += 1
                    continue
                passed.append(seed)
                entry["total_tried"] = len(passed) + failures.total()
                # After every seed, so that hours of screening survive an interruption.
                write_whole(output, json.dumps(_lists(output) | {task: entry}, indent=1) + "\n")
                bar.update()
                if len(passed) == count:
                    break
    except BrokenProcessPool:
        console.say("A simulator died, perhaps for lack of memory. Try `vla-rl seeds` with fewer --workers.")
    finally:
        pool.shutdown(cancel_futures=True)
    if passed:
        console.say(f"{output} has {len(passed)} seeds, of {len(passed) + failures.total()} tried")
    if len(passed) < count:
        raise RunError(f"Only {len(passed)} of the {count} seeds wanted passed. Failures: {dict(failures)}.")


def _lists(output: Path) -> dict[str, Any]:
    return read_json(output) if output.exists() else {}


def _cached_entry(file: Path, task: str) -> dict[str, Any]:
    """Empty if the list is absent or damaged."""
    try:
        read_seeds(file, task)
    except InputError:
        return {}
    return read_json(file)[task]


@functools.cache
def _env(arguments: str) -> Any:
    from .env import RoboTwinEnv

    return RoboTwinEnv(**json.loads(arguments), cameras=())


def _verdict(arguments: str, by_expert: bool, seed: int) -> str | None:
    """Why the seed fails, if it does."""
    env = _env(arguments)
    try:
        env.reset(seed=seed)
        return "expert failed" if by_expert and not env.expert_succeeds(seed) else None
    except UnplayableScene:
        return "unstable"
    except Exception as error:  # cuRobo has many kinds, such as for a GPU that is absent or full
        raise RunError(
            f"Screening the seed {seed} failed: {type(error).__name__}: {error}\nRoboTwin's expert needs a working "
            "cuRobo and a GPU. To run without it, give seed lists, or set env.screen_seeds=false."
        ) from None
