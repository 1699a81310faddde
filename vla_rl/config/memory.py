"""The `memory.*` keys, and the micro-batch's size."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PlainSerializer, PositiveInt, ValidatorFunctionWrapHandler, WrapValidator

from vla_rl.config import roles
from vla_rl.config.validation import Settings

AUTO = 0  # the micro-batch's size until the ranks have measured it


def _number_or_auto(value: Any, as_number: ValidatorFunctionWrapHandler) -> int:
    return AUTO if value == "auto" else as_number(value)


MicroBatchChunks = Annotated[PositiveInt, WrapValidator(_number_or_auto), PlainSerializer(lambda size: size or "auto")]


class MemorySettings(Settings):
    freeze_vision: roles.TrainedWeights[bool] = False
    """Freeze the vision backbone, and reuse each frame's features from the rollout in the update."""
    activation_checkpointing: roles.Operation[bool] = False
    """Recompute each block's activations in the backward pass instead of storing them (gradient checkpointing)."""
    offload: roles.Operation[Literal["none", "optimizer", "all"]] = "none"
    """Offloaded to host memory: none, optimizer (Adam's moments) or all (float32 weights and gradients too)."""
    shard_group: roles.Operation[PositiveInt | None] = None
    """Ranks that shard one copy of the weights and of Adam's state (HSDP). Default: one node's, if that fits."""
    zero_stage: roles.Operation[Annotated[int, Field(ge=1, le=3)] | None] = None
    """ZeRO stage: 1 shards Adam's state, 2 also gradients, 3 also weights. Default: the lowest stage that fits."""
    trajectory_gib: roles.Operation[NonNegativeFloat | None] = None
    """GiB of trajectories that a rank keeps in memory. The rest goes to a file in $TMPDIR. Default: no limit."""
    check: roles.Operation[bool] = True
    """Refuse a job that, by the estimate of `vla-rl plan`, is far too large for the memory. With false, only warn."""
