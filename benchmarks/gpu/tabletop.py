"""The shipped tabletop policy learns in bf16, through Ray and, on GPUs, NCCL."""

from benchmarks.gpu.stage import Context, read_metrics, require
from vla_rl.machine.gpus import count_gpus

_LEAST_GAIN = 0.1  # in the success rate


def run(context: Context) -> None:
    device, folder = context.options.device, context.scratch / "tabletop"
    ranks = min(count_gpus(), 2) if device == "cuda" else 1
    hardware = [f"device={device}", f"ranks={ranks}", "precision=bf16", "compile=false"]
    schedule = [f"train.steps={3 if context.options.small else 5}", "train.groups=24", "eval.every=0", "eval.trials=30"]
    context.vla_rl("train", "tabletop", *hardware, *schedule, f"output_dir={folder}")

    first, *_, last = read_metrics(folder)
    before, after = first["eval/success_rate"], last["eval/success_rate"]
    context.record(ranks=ranks, success_before=before, success_after=after, last_step=last)
    require(after > before + _LEAST_GAIN, f"The policy did not learn: success went from {before:.0%} to {after:.0%}.")
    require(not last["faults/ranks"], "A rank was lost and restarted.")
