"""When several ranks fail together, finds the one that failed first, and what the user can do about it."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from vla_rl.runtime.worker import Worker
from vla_rl.utils.failures import Failure, ProcessFailed

_WAIT_SECONDS = 3  # a rank's peers may notice its death before we do
_LESS_MEMORY = "lower train.micro_batch_chunks (for the update) or rollout.envs_per_rank (for rollouts)"


def is_collective_error(failure: Failure) -> bool:
    """Such an error is usually caused by another rank's death."""
    return failure.kind == "exception" and bool(re.search(r"gloo|NCCL|Dist(Backend|Network|Store)Error", failure.cause))


def dead_rank(workers: Sequence[Worker]) -> Failure | None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        answered = workers[0].ready(workers, 0)
        for worker in workers:
            try:
                worker.take() if worker in answered else worker.check_alive()
            except ProcessFailed as error:
                if error.failure.kind == "death":
                    return error.failure
        time.sleep(0.05)
    return None


def hung_rank(hangs: list[Failure]) -> Failure:
    """The rank that is not waiting for the others. On a GPU that is a guess, so their stack frames are given too."""
    places = {hang.process: "".join(re.findall(r'File ".*', hang.log)[:1]) for hang in hangs}
    counts = Counter(places.values())

    def is_waiting(hang: Failure) -> tuple[bool, bool, int]:
        place = places[hang.process]
        return "no progress" in hang.cause, bool(re.search(r"torch/distributed|/sharding\.py", place)), counts[place]

    blamed = min(hangs, key=is_waiting)
    others = {place: name for name, place in places.items() if place and name != blamed.process}
    lines = [blamed.log, *(f"Meanwhile, {name}: {place}" for place, name in list(others.items())[:3])]
    return replace(blamed, log="\n".join(filter(None, lines)))


def advice(failure: Failure) -> str:
    if re.search(r"OutOfMemory|MemoryError|allocate memory|SIGKILL|out of memory", failure.cause):
        return f"If memory ran out, {_LESS_MEMORY}. `vla-rl doctor RECIPE` shows what is free, and who holds the rest."
    if failure.kind == "hang":
        return "If it is only slow, raise faults.rank_timeout. `vla-rl doctor` tests the collectives."
    if failure.cause.startswith("gave up"):
        return ""  # our own message has it
    return "`vla-rl doctor RECIPE` tests each library in a process of its own. See docs/troubleshooting.md."
