"""What this process may use, which on a shared node is far less than the host has."""

import contextlib
import os
import re
import resource
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vla_rl.machine import cgroups

OBJECT_STORE_BYTES = 512 << 20  # it holds only the observations in flight
_SMALLEST_OBJECT_STORE = 80 << 20  # Ray refuses less than 75 MiB


class Allowance(NamedTuple):
    amount: int
    source: str  # the tightest limit


@dataclass(frozen=True)
class Machine:
    cores: Allowance
    free_memory: Allowance  # bytes
    threads_left: Allowance | None  # None if nothing limits them
    open_files: int  # per process: the hard limit, to which Ray raises the soft one
    free_shared_memory: int  # bytes

    @classmethod
    def read(cls, root: Path = Path("/")) -> "Machine":
        """`root` holds proc, sys and dev."""
        cores = [Allowance(len(os.sched_getaffinity(0)), "the affinity mask")]
        cores += [Allowance(max(int(quota), 1), "the cgroup's CPU quota") for quota in cgroups.cpu_quotas(root)]
        memory = [Allowance(_field((root / "proc/meminfo").read_text(), "MemAvailable") << 10, "on the host")]
        memory += [Allowance(left, "within the cgroup's limit") for left in cgroups.memory_left(root)]
        threads = [Allowance(left, "the cgroup's pids.max") for left in cgroups.tasks_left(root)]
        most, _ = resource.getrlimit(resource.RLIMIT_NPROC)
        if most != resource.RLIM_INFINITY and os.getuid():  # root is exempt
            threads.append(Allowance(max(most - _threads_of_user(root), 0), "`ulimit -u`"))
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        return cls(min(cores), min(memory), min(threads, default=None), files, _free_shared_memory(root))


def object_store_bytes(free_shared_memory: int | None = None) -> int:
    """For a private Ray. It leaves half of /dev/shm to NCCL and to others."""
    free = _free_shared_memory(Path("/")) if free_shared_memory is None else free_shared_memory
    return max(min(OBJECT_STORE_BYTES, free // 2), _SMALLEST_OBJECT_STORE)


def _free_shared_memory(root: Path) -> int:
    try:
        return shutil.disk_usage(root / "dev/shm").free
    except OSError:
        return 0


def _threads_of_user(root: Path) -> int:
    total = 0
    for process in (root / "proc").iterdir():
        if process.name.isdecimal():
            with contextlib.suppress(OSError):  # it has just ended
                status = (process / "status").read_text(errors="replace")
                total += _field(status, "Threads") if _field(status, "Uid") == os.getuid() else 0
    return total


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+)", text, re.M)
    return int(found[1]) if found else 0
