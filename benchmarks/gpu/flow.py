"""Speed and peak memory of pi0.5, pi0 and SmolVLA at full size with a frozen VLM, beside RLinf's procedure."""

import gc
import time
from typing import Any

import torch

from benchmarks.gpu.rank import open_device
from benchmarks.gpu.stage import Context, Skipped
from benchmarks.speed.flow_baseline import CASES, TINY, Case, open_case, prepare_work
from vla_rl.utils.limits import GIB

_CASES = ("pi0.5, RLinf's LIBERO", "pi0, RLinf's LIBERO", "SmolVLA, LIBERO")
_BATCH, _BATCHES = 16, 4
_NEEDED = 18 * GIB  # a guess: pi's random weights start as 14 GiB of float32


def run(context: Context) -> None:
    if not (context.options.device == "cuda" or context.options.small):
        raise Skipped("On the CPU, this stage needs --small.")
    device = open_device(context)
    if not context.options.small and (free := torch.cuda.mem_get_info()[0]) < _NEEDED:
        raise Skipped(f"It needs about {_NEEDED / GIB:.0f} GiB, and {free / GIB:.0f} GiB are free.")
    for name in _CASES:
        context.record(**{CASES[name].family: _measure(CASES[name], device, context.options.small)})
        gc.collect()  # FSDP's hooks hold the last model in cycles


def _measure(case: Case, device: torch.device, is_small: bool) -> dict[str, Any]:
    sizes, batch, batches = (TINY, 2, 1) if is_small else ({}, _BATCH, _BATCHES)
    config, checkpoint = open_case(case, sizes, "bf16", batch)
    on_gpu, measured = device.type == "cuda", {}
    for name, work in prepare_work(config, checkpoint, device, batches).items():
        work()  # creates Adam's state, and lets the libraries load and choose their kernels
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        measured[name] = {
            "chunks_per_second": batch * batches / (time.perf_counter() - began),
            "peak_gib": torch.cuda.max_memory_allocated() / GIB if on_gpu else None,
        }
    return measured
