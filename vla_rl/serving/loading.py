"""Puts a checkpoint on its device, as a rank of `vla-rl eval` would."""

import os

import torch

from vla_rl.checkpoint import Checkpoint
from vla_rl.checkpoints.placing import place
from vla_rl.errors import MachineError
from vla_rl.policy import Policy


def load_for_serving(checkpoint: Checkpoint, device: str, precision: str | None, deterministic: bool) -> Policy:
    checkpoint.key_of(None)  # a server has one set of statistics
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.set_num_threads(1)  # the number of threads decides the order of sums
    if precision == "float32":
        torch.backends.cudnn.allow_tf32 = False  # by default, convolutions round their inputs to 10 bits
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    if device != "cpu" and int(device.partition(":")[2] or 0) >= gpus:
        raise MachineError(f"--device {device} is not available: torch sees {gpus} GPUs. Choose one of them, or cpu.")
    policy = checkpoint.load_for_acting()
    try:
        place(policy, device, precision or ("float32" if device == "cpu" else "bf16"))
        # A warm-up: the first forward pass is slow, and reveals broken weights before a robot connects.
        policy.predict_batch([policy.blank_observation("wait")])
    except torch.OutOfMemoryError:
        raise MachineError(f"The model does not fit on {device}. Use --precision bf16, or another --device.") from None
    return policy
