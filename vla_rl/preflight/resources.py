"""Whether a job fits this machine. These checks are quick, and safe to run in the driver."""

import contextlib
import shutil
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from vla_rl.config.schema import ResolvedConfig
from vla_rl.machine.cuda_check import check_cuda
from vla_rl.machine.gpus import read_gpus
from vla_rl.machine.host import OBJECT_STORE_BYTES, Machine, object_store_bytes
from vla_rl.preflight.memory import MemoryEstimator, actors_per_rank
from vla_rl.utils.checks import Finding
from vla_rl.utils.limits import GIB

_SAFETY_FACTOR = 3  # the counts were measured on two cores, and thread pools grow with the number of cores
_IDLE_GPU = 1 * GIB  # a display may use this much
_SPARE_DISK = 1 * GIB  # for logs and videos


@dataclass(frozen=True)
class Requirements:
    job: str = "the smallest job"
    ranks: int = 1
    actors: int = 1  # over all ranks
    memory: int = 2 * GIB
    disk: int = _SPARE_DISK
    output_dir: Path = field(default_factory=Path.cwd)
    gpus: int | None = None  # None for all that are visible

    @classmethod
    def of(cls, config: ResolvedConfig, estimator: MemoryEstimator) -> "Requirements":
        kind, estimate = estimator.kind, estimator.estimate(config)
        saves = kind.learns + kind.learns_from_rollouts  # RL keeps one checkpoint until the next is complete
        return cls(
            "the job",
            config.ranks,
            config.ranks * actors_per_rank(config),
            estimate.host_peak,
            _SPARE_DISK + sum(estimate.tensors.checkpoint) * saves,
            config.output_dir or Path("runs").resolve(),
            config.ranks if config.device == "cuda" else 0,
        )

    # Both are somewhat below what was measured, so that no job is refused that could have run.

    @property
    def threads(self) -> int:
        return 100 + 30 * self.ranks + 18 * self.actors

    @property
    def open_files(self) -> int:
        """In the raylet, which has the most."""
        return 50 + 2 * (self.ranks + self.actors)


def check_threads(machine: Machine, needs: Requirements) -> Finding:
    if machine.threads_left is None:
        return Finding("ok", f"No limit, and {needs.job} takes at least {needs.threads}.")
    (left, source), workers = machine.threads_left, needs.ranks + needs.actors
    return _against_limit(
        left,
        needs.threads,
        f"{source} leaves {left} threads, and {needs.job} takes at least {needs.threads} for {workers} workers.",
        f"Raise {source}, end other processes of yours, or lower rollout.envs_per_rank or ranks.",
    )


def check_open_files(machine: Machine, needs: Requirements) -> Finding:
    return _against_limit(
        machine.open_files,
        needs.open_files,
        f"`ulimit -Hn` allows {machine.open_files} open files, and {needs.job} takes at least {needs.open_files}.",
        "Have it raised to 8192 or more; in Docker, with --ulimit nofile=8192.",
    )


def check_memory(machine: Machine, needs: Requirements) -> Finding:
    free, source = machine.free_memory
    detail = f"{_size(free)} of memory is free {source}, and {needs.job} may take {_size(needs.memory)}."
    if needs.memory <= free:
        return Finding("ok", detail)
    return Finding(
        "warning",
        f"{detail} The largest processes here: {'; '.join(_largest_processes())}.",
        "End any that an earlier run left behind, ask for more memory, or lower rollout.envs_per_rank or train.groups.",
    )


def check_shared_memory(machine: Machine, needs: Requirements) -> Finding:
    free = machine.free_shared_memory
    if (store := object_store_bytes(free)) == OBJECT_STORE_BYTES:
        return Finding("ok", f"/dev/shm has {_size(free)} free.")
    outcome = f"shrinks to {_size(store)}" if store <= free else "goes to disk, which is slow"
    return Finding(
        "warning",
        f"/dev/shm has only {_size(free)} free, so Ray's object store {outcome}.",
        "Remove old files of yours from it; in Docker, pass --shm-size=2g.",
    )


def check_disk(machine: Machine, needs: Requirements) -> Finding:
    places = [
        (needs.output_dir, needs.disk, "Free some space, or choose another output_dir."),
        (Path(tempfile.gettempdir()), _SPARE_DISK, "Free some space, or set TMPDIR."),
    ]
    found = []
    for folder, wanted, fix in places:
        free = _free_disk(folder)
        if free < wanted:
            return Finding("warning", f"The disk of {folder} has {_size(free)} free, but needs {_size(wanted)}.", fix)
        found.append(f"{_size(free)} free for {folder}")
    return Finding("ok", f"{', and '.join(found)}.")


def check_gpus(most: int | None = None) -> Finding:
    """The first `most` visible GPUs, which are those that the ranks get."""
    gpus = read_gpus(most)
    if held := [gpu for gpu in gpus if gpu.used > _IDLE_GPU]:
        each = (f"{_size(gpu.used)} of GPU {gpu.number} ({_size(gpu.free)} free)" for gpu in held)
        return Finding(
            "warning",
            f"Other processes hold {', '.join(each)}.",
            "nvidia-smi names them. End any that an earlier run left, or choose other GPUs with CUDA_VISIBLE_DEVICES.",
        )
    each = (f"GPU {gpu.number}: {gpu.name}, {_size(gpu.free)} free" for gpu in gpus)
    return Finding("ok", "\n".join(each) or "nvidia-smi does not report their memory.")


HOST_CHECKS = {
    "memory": check_memory,
    "threads": check_threads,
    "open files": check_open_files,
    "shared memory": check_shared_memory,
    "disk": check_disk,
}
CHECKS = HOST_CHECKS | {"cuda": lambda _, needs: check_cuda(needs.gpus)}  # a job checks CUDA before it downloads


def _against_limit(allowed: int, needed: int, detail: str, fix: str) -> Finding:
    if allowed < needed:
        return Finding("failed", detail, fix)
    if allowed < _SAFETY_FACTOR * needed:
        return Finding("warning", f"{detail} That may be too few.", fix)
    return Finding("ok", detail)


def _largest_processes() -> list[str]:
    """By name, since a command line may hold a secret."""
    known = (p.info for p in psutil.process_iter(["pid", "name", "username", "memory_info", "create_time"]))
    largest = sorted((p for p in known if p["memory_info"] and p["create_time"]), key=lambda p: -p["memory_info"].rss)
    return [
        f"{p['name']} (pid {p['pid']}, {p['username']}, {(time.time() - p['create_time']) / 3600:.1f} h old) "
        f"{_size(p['memory_info'].rss)}"
        for p in largest[:5]
    ]


def _free_disk(folder: Path) -> int:
    for nearest in (folder, *folder.parents):
        with contextlib.suppress(OSError):  # it has not been made yet
            return shutil.disk_usage(nearest).free
    return 0


def _size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count >> 20} MiB"
