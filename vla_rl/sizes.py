"""A model's parameter and activation sizes, which its plugin gives `vla-rl plan` without loading it."""

from collections.abc import Sequence
from dataclasses import dataclass

FILE_BYTES = 2_000_000_000  # of a checkpoint's shard, which is also what a rank holds in host memory as it saves


@dataclass(frozen=True)
class Block:
    """One of `count` equal modules. Activations are in bytes for one chunk."""

    count: int
    parameters: int
    adapted_widths: int = 0  # inputs plus outputs of the layers that LoRA adapts: an adapter's parameters at rank 1
    kept: int = 0  # activations saved for the backward pass
    kept_under_lora: int = 0  # the same, when its own weights are frozen
    input: int = 0  # all that activation checkpointing keeps
    working: int = 0  # peak activations of a forward pass without gradients
    is_vision: bool = False
    is_new: bool = False  # the checkpoint lacks it, so all its weights train, even with LoRA
    is_trained: bool = True
    is_frozen: bool = False  # it is in `Policy.frozen_modules`


def linear_layers(*shapes: tuple[int, int], bias: bool = True) -> Block:
    """Each is given as its numbers of inputs and outputs."""
    return Block(1, sum((inputs + bias) * outputs for inputs, outputs in shapes), sum(map(sum, shapes)))


@dataclass(frozen=True)
class Sizes:
    units: Sequence[Block]  # those of `Policy.fsdp_units`
    rest: Sequence[Block] = ()
    features: int = 0  # bytes that a frozen vision backbone adds to a chunk's record
    cache: int = 0  # bytes of KV cache per chunk, during decoding
    unmapped: int = 0  # bytes of weights that each rank reads into memory of its own as it loads
    flops: int = 0  # of a chunk's forward pass
    vision_flops: int = 0  # the vision backbone's part of those
    update_flops: int = 0  # of the update's forward pass with gradients, if that is not the pass of acting
    frozen_flops: int = 0  # of the update's forward pass through frozen modules, which a record's cache saves
    record_cache: int = 0  # bytes of that cache, as `Policy.cache_bytes` gives them
