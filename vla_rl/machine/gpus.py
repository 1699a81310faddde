"""The GPUs that CUDA_VISIBLE_DEVICES shows this process, as nvidia-smi reports them. Nothing here calls CUDA."""

import itertools
import os
from typing import NamedTuple

from vla_rl.machine.torch_build import nvidia_smi


class VisibleGpu(NamedTuple):
    number: str
    uuid: str
    name: str
    used: int  # bytes
    free: int


def count_gpus() -> int:
    return len(_visible(sum(line.startswith("GPU ") for line in nvidia_smi("-L").splitlines())))


def read_gpus(most: int | None = None) -> list[VisibleGpu]:
    """The first `most` visible ones. MIG slices, and GPUs that do not report their memory, are left out."""
    listing = nvidia_smi("--query-gpu=index,uuid,memory.used,memory.free,name", "--format=csv,noheader,nounits")
    rows = [row for line in listing.splitlines() if len(row := line.split(", ", 4)) == 5]
    return [
        VisibleGpu(number, uuid, name, int(used) << 20, int(free) << 20)
        for entry in _visible(len(rows))[:most]
        for number, uuid, used, free, name in rows
        if (entry == number or uuid.startswith(entry)) and used.isdecimal() and free.isdecimal()
    ]


def _visible(present: int) -> list[str]:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None or not present:
        return [str(number) for number in range(present)]

    def is_valid(entry: str) -> bool:
        return int(entry) < present if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    # CUDA ignores the mask from its first invalid entry on.
    return list(itertools.takewhile(is_valid, map(str.strip, mask.split(","))))
