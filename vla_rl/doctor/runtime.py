"""Checks of Ray, torch and the GPUs. Each runs in its own process, and imports what it tests."""

import multiprocessing
import os
import pkgutil
import shutil
import subprocess
import tempfile
from multiprocessing.connection import Connection
from typing import Any

from vla_rl.errors import MachineError
from vla_rl.machine.gpus import count_gpus
from vla_rl.preflight.resources import check_gpus
from vla_rl.runtime.cluster import private_ray
from vla_rl.runtime.worker import Launch, worker_type
from vla_rl.suite import GPU_UUID_VARIABLE
from vla_rl.utils.checks import Finding
from vla_rl.utils.lifetime import die_with_parent


def start_ray() -> Finding:
    os.chdir("/")  # Ray's workers would import from the working folder
    with private_ray(1, 0):
        import ray

        worker = worker_type(in_process=False)("actor", dict, Launch(timeout=60))
        worker.send(dict.clear)
        worker.take()
    return Finding("ok", f"Ray {ray.__version__} started on loopback, and an actor answered.")


def list_gpus() -> Finding:
    if shutil.which("nvidia-smi") is None:
        raise MachineError("There is no nvidia-smi, so jobs run on the CPU.")
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True)
    if listing.returncode:
        raise MachineError(f"nvidia-smi fails: {(listing.stdout + listing.stderr).strip()}")
    if not count_gpus():
        raise MachineError(f"No GPU is visible (CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r}).")
    return check_gpus()


def compute(use_gpus: bool) -> Finding:
    import torch

    gpus = count_gpus() if use_gpus else 0
    if gpus and not torch.cuda.is_available():
        return Finding("failed", f"nvidia-smi lists a GPU, but torch {torch.__version__} cannot use it.")
    for device in ["cpu", *(f"cuda:{number}" for number in range(gpus))]:
        ones = torch.ones(8, 8, device=device)
        if (total := (ones @ ones).sum().item()) != 512:
            return Finding("failed", f"A product on {device} gave {total}, and not 512.")
    return Finding("ok", f"torch {torch.__version__} computes on the CPU{f' and {gpus} GPUs' if gpus else ''}.")


def reduce_over_ranks(backend: str) -> Finding:
    ranks = 2 if backend == "gloo" else count_gpus()
    if not ranks:
        return Finding("absent", "There is no GPU.")
    import torch.multiprocessing

    with tempfile.TemporaryDirectory() as folder:
        # This process has made no CUDA call, so it can fork and spare each rank the import.
        torch.multiprocessing.start_processes(_reduce, (ranks, backend, f"{folder}/store"), ranks, start_method="fork")
    return Finding("ok", f"{ranks} processes summed a tensor.")


def _reduce(rank: int, ranks: int, backend: str, store: str) -> None:
    die_with_parent()
    import torch
    import torch.distributed as dist

    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    values = torch.full((1 << 20,), rank + 1.0, device="cuda" if backend == "nccl" else "cpu")
    dist.all_reduce(values)
    if not (values == ranks * (ranks + 1) / 2).all():
        raise ArithmeticError(f"Rank {rank} received a wrong sum.")
    dist.destroy_process_group()


def beside_cuda(function: str, *arguments: Any) -> Finding:
    """Runs a rendering check while another process computes on the first GPU. Some drivers hang only then."""
    render = pkgutil.resolve_name(function)
    if not count_gpus():
        return render(*arguments)
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=_keep_busy, args=(theirs,), daemon=True).start()
    theirs.close()
    try:
        os.environ[GPU_UUID_VARIABLE], note = ours.recv(), "A CUDA workload ran beside it."
    except EOFError:  # the torch check tells why
        note = "No CUDA workload could be started beside it."
    finding = render(*arguments)
    return finding._replace(detail=f"{finding.detail} {note}")


def _keep_busy(started: Connection) -> None:
    die_with_parent()
    import torch

    values = torch.rand(2048, 2048, device="cuda")
    (values @ values).sum().item()
    started.send(str(torch.cuda.get_device_properties(0).uuid))
    while True:
        (values @ values).sum().item()
