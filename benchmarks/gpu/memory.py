"""Limits and measures the memory of a job that runs in other processes."""

import contextlib
import threading
from collections.abc import Iterator

import psutil
import torch

from vla_rl.machine.gpus import read_gpus
from vla_rl.utils.limits import GIB


@contextlib.contextmanager
def gpu_limited_to(size: int) -> Iterator[None]:
    """Allocates the rest of the first GPU. So the limit holds for all other processes together, renderers included."""
    filler = None
    # A smaller GPU has no memory left for our context.
    if torch.cuda.get_device_properties(0).total_memory > size + GIB:
        free, _ = torch.cuda.mem_get_info(0)
        filler = torch.empty(max(free - size, 0), dtype=torch.uint8, device="cuda:0")
    try:
        yield
    finally:
        del filler
        torch.cuda.empty_cache()


class PeakMemory(contextlib.AbstractContextManager["PeakMemory"]):
    """Samples how far the first GPU's used memory rises or, on the CPU, the memory of this process's descendants."""

    def __init__(self, device: str) -> None:
        # Reading the memory maps of a large process takes much of a core.
        self._used, self._interval = (_used_on_gpu, 0.25) if device == "cuda" else (_used_by_descendants, 2.0)
        self._before = self._peak = self._used()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    @property
    def gib(self) -> float | None:
        """None if nvidia-smi does not report the GPU's memory."""
        return (self._peak - self._before) / GIB or None

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        while not self._done.wait(self._interval):
            self._peak = max(self._peak, self._used())


def _used_on_gpu() -> int:
    return sum(gpu.used for gpu in read_gpus(1))


def _used_by_descendants() -> int:
    """Pages that several of them share count once."""
    used = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            used += process.memory_full_info().pss
    return used
