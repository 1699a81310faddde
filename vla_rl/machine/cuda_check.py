"""Whether the installed torch can use this machine's GPUs. The process that asks does not import torch."""

import shlex
import sys

from vla_rl.errors import MachineError
from vla_rl.machine.gpus import count_gpus, read_gpus
from vla_rl.machine.torch_build import best_build, installed_build, list_gpus, mismatch
from vla_rl.utils.checks import Check, Finding


def check_cuda(most: int | None = None) -> Finding:
    """For the first `most` visible GPUs, which are those that the ranks get.

    The versions alone can be too strict: a container may bring NVIDIA's forward compatibility package, or a torch with
    more kernels. So a mismatch counts only if torch then fails, in a process of its own.
    """
    if not (count := count_gpus() if most is None else min(most, count_gpus())):
        return Finding("ok", "No GPU is used, so any build of torch will do.")
    present, visible = list_gpus(), {gpu.uuid for gpu in read_gpus(count)}
    gpus = [gpu for gpu in present if gpu.uuid in visible] or present  # `read_gpus` leaves out MIG slices
    if (build := installed_build()) is None or not gpus:
        return Finding("warning", "The versions of torch and the NVIDIA driver cannot be read.")
    reason = next(filter(None, (mismatch(build, gpu) for gpu in gpus)), None)
    if reason is None:
        return Finding("ok", f"torch's {build} build fits driver {gpus[0].driver} and the {gpus[0].name}.")

    trial = Check("cuda", f"{__name__}:run_kernels", "", (count,), deadline=100).run()
    if trial.status == "ok":
        return Finding("ok", f"torch's {build} build runs here, although PyTorch's own wheel of it {reason}.")
    if (better := best_build(gpus)) in (None, build):
        fix = "No build of torch fits. Update the NVIDIA driver, or choose other GPUs with CUDA_VISIBLE_DEVICES."
    else:
        fix = f"To install a build that fits, run: {shlex.quote(sys.executable)} -m vla_rl.machine.torch_build {better}"
    return Finding("failed", f"The installed torch ({build}) {reason}.", fix, trial.detail)


def require_cuda(most: int | None = None) -> None:
    if (finding := check_cuda(most)).status == "failed":
        raise MachineError(str(finding))


def run_kernels(count: int) -> Finding:
    import torch

    for number in range(count):
        torch.ones(8, device=f"cuda:{number}").sum().item()
    return Finding("ok", f"torch computes on {count} GPUs.")
