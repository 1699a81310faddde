"""Copies to and from a device that do not make the host wait for it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU waits for all earlier work, so the next batch could not be prepared meanwhile.

    torch keeps the pinned buffer until the copy is done. On the CPU the result shares the memory of `values`.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Deferred(Sequence[T]):
    """A list that a GPU is still computing. Reading it waits, so until then the host can prepare the next batch."""

    def __init__(self, tensors: Sequence[Tensor], build: Callable[..., list[T]]) -> None:
        """`build` gets the tensors, on the host."""
        self._build = build
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._copied = torch.cuda.Event(blocking=True)  # a wait that spins would take a core from the simulators
        self._copied.record(torch.cuda.current_stream(tensors[0].device))

    def is_ready(self) -> bool:
        return self._copied.query()

    @functools.cached_property
    def _items(self) -> list[T]:
        self._copied.synchronize()
        return self._build(*map(_unpinned, self._copies))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]


def from_device(tensors: Sequence[Tensor], build: Callable[..., list[T]]) -> Sequence[T]:
    """`build(*tensors)` with the tensors on the host: at once on the CPU, and deferred on a GPU."""
    return Deferred(tensors, build) if tensors[0].is_cuda else build(*tensors)


def _unpinned(tensor: Tensor) -> Tensor:
    """Results are kept for a whole training step, and pinned memory is scarce."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
