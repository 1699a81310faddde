"""`vla-rl train libero_goal+1x24gb` on the real simulator and within 24 GB, then `vla-rl eval` of its checkpoint."""

import contextlib
import json
import time
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.gpu.memory import PeakMemory, gpu_limited_to
from benchmarks.gpu.stage import Context, read_metrics, require
from vla_rl.runs.folder import RunFolder
from vla_rl.utils.limits import GIB

_GPU_GIB = 24
_USABLE = int(23.5 * GIB)  # the driver keeps the rest of such a GPU
_ADVANTAGE = f"{Path(__file__).with_name('advantage.py')}:alternating"
# 2 groups of 8 episodes, of 4 chunks each. The job chooses its envs and its micro-batch, as it would for a user.
_SHORT_STEPS = ["train.groups=2", "env.max_steps=32"]
# Two episodes of one chunk. Their observations are equal, so they share one pass in the update.
_FEWEST_CHUNKS = ["train.groups=1", "algorithm.group_size=2", "env.max_steps=8", "train.micro_batch_chunks=2"]
_ONE_ENV = "rollout.envs_per_rank=1"


def run(context: Context) -> None:
    options, folder = context.options, context.scratch / "libero"
    on_gpu = options.device == "cuda"
    steps = 2 if on_gpu or options.small else 1
    job = ["libero_goal+1x24gb", f"device={options.device}", "ranks=1", "precision=bf16", "model.unnorm_key=null"]
    job += ["eval.tasks=0", "eval.trials=1", "eval.videos=0"]
    training = [f"model.path={context.checkpoint('tiny' if options.small else '7b')}", f"train.steps={steps}"]
    training += ["algorithm.filter=false", f"algorithm.advantage={_ADVANTAGE}", "eval.at_start=false"]
    training += [f"compile={'auto' if options.compile else 'false'}", "faults.restarts=0"]
    training += _SHORT_STEPS if on_gpu else [*_FEWEST_CHUNKS, _ONE_ENV, "faults.rank_timeout=86400"]

    with gpu_limited_to(_USABLE) if on_gpu else contextlib.nullcontext():
        began = time.monotonic()
        try:
            with PeakMemory(options.device) as peak:
                context.vla_rl("train", *job, *training, f"output_dir={folder}")
        finally:
            context.record(train_seconds=time.monotonic() - began, peak_gib=peak.gib, steps=read_metrics(folder))
        # LoRA's B matrices start at zero, and only a gradient moves them.
        adapter = load_file(RunFolder(folder).checkpoints()[-1] / "adapter_model.safetensors")
        matrices = [weight for name, weight in adapter.items() if ".lora_B." in name]
        moved = sum(bool(matrix.any() and matrix.isfinite().all()) for matrix in matrices)
        context.record(adapted_layers=len(matrices), moved_layers=moved)

        began, again = time.monotonic(), context.scratch / "libero-eval"
        scoring = [f"model.path={folder}", "env.max_steps=8", _ONE_ENV, "compile=false", "faults.rank_timeout=86400"]
        context.vla_rl("eval", "--val-only", *job, *scoring, f"output_dir={again}")
    trained, scored = (json.loads((path / "results.json").read_text()) for path in (folder, again))
    context.record(eval_seconds=time.monotonic() - began, eval_episodes=scored["episodes"])

    rows = read_metrics(folder)
    updated = [row for row in rows if row.get("update/grad_norm", 0) > 0 and not row["update/skipped"]]
    require(len(updated) == steps, f"Only {len(updated)} of {steps} training steps updated the weights.")
    require(not any(row.get("update/eager_calls") for row in rows), "Some calls fitted no compiled graph.")
    require(not rows[-1]["faults/simulator"], "A simulator crashed or hung, and was restarted.")
    require(0 < moved == len(matrices), f"The adapter moved in only {moved} of its {len(matrices)} layers.")
    require(scored["checkpoint"]["sha256"] == trained["checkpoint"]["sha256"], "`eval` scored other weights.")
    require(not on_gpu or (peak.gib or 0) <= _GPU_GIB, f"The job took {peak.gib} GiB, which is over {_GPU_GIB}.")
