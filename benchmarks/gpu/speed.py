"""Speed and peak memory of the 7B shape's acting and update, eager and compiled.

Compiling takes minutes of one core. So it has stages of its own, which run beside others and fill torch's cache.
"""

import torch

from benchmarks.gpu.rank import BareRank
from benchmarks.gpu.stage import Context, Skipped
from vla_rl.machine.gpus import read_gpus
from vla_rl.preflight.memory import CUDA_BYTES
from vla_rl.utils.limits import GIB

_FULL, _LORA = "8x80gb", "1x24gb"  # recipes


def compile_full(context: Context) -> None:
    _compile(context, _FULL)


def compile_lora(context: Context) -> None:
    _compile(context, _LORA)


def measure_full(context: Context) -> None:
    """The whole 7B would need 120 GB. A quarter of its blocks run the same kernels, in the same proportions."""
    _measure(context, "7b-quarter", _FULL, batches=16)


def measure_lora(context: Context) -> None:
    _measure(context, "7b", _LORA, batches=4)


def _compile(context: Context, recipe: str) -> None:
    if not context.options.compile:
        raise Skipped("--no-compile was given.")
    BareRank(context, "7b-blocks", recipe, batches=1).compile()


def _measure(context: Context, shape: str, recipe: str, batches: int) -> None:
    used_before = sum(gpu.used for gpu in read_gpus(1))
    rank = BareRank(context, shape, recipe, batches)
    context.record(eager=rank.measure())
    if context.options.device == "cuda":
        outside = sum(gpu.used for gpu in read_gpus(1)) - used_before - torch.cuda.memory_reserved()
        context.record(cuda_context_gib=outside / GIB if outside > 0 else None, planned_context_gib=CUDA_BYTES / GIB)
    if context.options.compile:
        rank.compile()
        context.record(compiled=rank.measure())
