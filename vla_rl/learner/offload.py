"""Keeping memory off the device, and giving freed memory back."""

import contextlib
import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

_BATCH_NUMBERS = 1 << 28  # of whole parameters, whose Adam moments are moved to the device together
_M_MMAP_THRESHOLD = -3


def step_from_host(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> None:
    """`optimizer.step()` for Adam moments in host memory. Only a few parameters have their gradient at a time."""
    waiting = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    optimizer.zero_grad()
    while waiting:
        batch: list[Tensor] = []
        while waiting and sum(parameter.numel() for parameter in batch) < _BATCH_NUMBERS:
            parameter, gradient = waiting.pop()
            parameter.grad = gradient
            batch.append(parameter)
        _move_moments(optimizer, batch, batch[0].device)
        optimizer.step()
        optimizer.zero_grad()
        _move_moments(optimizer, batch, torch.device("cpu"))


def _move_moments(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor], device: torch.device) -> None:
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        state.update({key: value.to(device) for key, value in state.items() if key != "step"})


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, whose fragments add to the peak of a rank on the CPU."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)
