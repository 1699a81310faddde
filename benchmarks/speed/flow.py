"""Flow policies against RLinf's procedure: counted FLOPs at full size, and CPU seconds of one thread at a small size.

flow_baseline.py describes the procedure, the models and the inputs. The targets are for RLinf's own LIBERO recipes.
"""

import os
import time
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.speed.flow_baseline import CASES, count_flops, cpu_size, open_case, prepare_work
from benchmarks.speed.rows import Row

BATCH = 4  # observations when acting, and chunks in an optimiser step
# By title: our work, theirs, and the targets in FLOPs and in seconds.
_COMPARISONS = {
    "acting": ("acting_ours", "acting_rlinf", 1.5, 1.3),
    "update": ("update_ours", "update_rlinf", 10, 5),
    "update with no room for the cache": ("update_uncached", "update_rlinf", None, None),
}


def measure(repeats: int) -> list[Row]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rows = []
    for name, case in CASES.items():
        flops = count_flops(open_case(case, {})[1])
        work = prepare_work(*open_case(case, cpu_size(case.family), batch=BATCH), torch.device("cpu"), batches=1)
        work["update_ours"]()  # makes Adam's state
        seconds: dict[str, list[float]] = {key: [] for key in work}
        for _ in range(repeats):
            for key, run in work.items():
                began = time.process_time()
                run()
                seconds[key].append((time.process_time() - began) / BATCH)
        for title, (ours, theirs, *targets) in _COMPARISONS.items():
            in_flops, in_seconds = targets if "RLinf's LIBERO" in name else (None, None)
            detail = f"{flops[ours] / 1e9:.1f} against {flops[theirs] / 1e9:.0f} GFLOP per chunk"
            rows.append(Row(f"{name}: {title}, FLOPs", [flops[theirs] / flops[ours]], at_least=in_flops, detail=detail))
            ratios = [slow / fast for slow, fast in zip(seconds[theirs], seconds[ours], strict=True)]
            detail = f"{1e3 * median(seconds[ours]):.0f} against {1e3 * median(seconds[theirs]):.0f} ms per chunk"
            rows.append(Row(f"{name}: {title}, seconds", ratios, at_least=in_seconds, detail=detail))
    dist.destroy_process_group()
    return rows
