"""Copies to a device that do not make the host wait for it."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU waits for all earlier work, so the next batch could not be prepared meanwhile.

    torch keeps the pinned buffer until the copy is done. On the CPU the result shares the memory of `values`.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
