"""Real FSDP ranks without Ray. A worker file calls `serve`, and its tests call `on_ranks`."""

import gc
import os
import pickle
import sys
from collections import ChainMap
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from helpers import run


def most_ranks(device, wanted=2):
    return wanted if device == "cpu" else min(torch.cuda.device_count(), wanted)


def on_ranks(worker, folder, device, two, one, ranks=2):
    """Rank 0's result for each case of `two`, on two ranks, and then of `one`. With a single GPU, both are on one."""
    folder.mkdir()
    (folder / "cases").write_bytes(pickle.dumps((device, most_ranks(device, ranks), {"two": two, "one": one})))
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    env["PYTORCH_NVML_BASED_CUDA_CHECK"] = 1  # or an import that asks for a GPU would spoil CUDA for the forks
    run(sys.executable, Path(__file__).with_name(worker), folder, env=env)

    def results(name):
        return ChainMap(*(pickle.loads(file.read_bytes()) for file in folder.glob(f"{name} *.results")))

    return SimpleNamespace(two=results("two"), one=results("one"), world=most_ranks(device, ranks))


def serve(run_case):
    """The ranks are forks, so that the libraries are imported once."""
    import vla_rl.models.openvla_oft.policy  # noqa: F401

    folder = Path(sys.argv[1])
    device_type, world, cases = pickle.loads((folder / "cases").read_bytes())

    def work(rank):
        device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
        if device_type == "cuda":
            torch.cuda.set_device(device)
            torch.backends.cudnn.allow_tf32 = False
        backend = "nccl" if device_type == "cuda" else "gloo"
        # Together, and then each as a world of its own.
        for name, size, own in (("two", world, list(cases["two"])), ("one", 1, list(cases["one"])[rank::world])):
            store = dist.FileStore(str(folder / f"store {name} {rank // size}"), size)
            dist.init_process_group(backend, store=store, rank=rank % size, world_size=size)
            results = {case: run_case(cases[name][case], device) for case in own}
            if dist.get_rank() == 0:
                (folder / f"{name} {rank}.results").write_bytes(pickle.dumps(results))
            dist.destroy_process_group()

    gc.freeze()  # the collector would walk, and so copy, all that was imported
    torch.multiprocessing.start_processes(work, nprocs=world, start_method="fork")
    os._exit(0)  # torch takes seconds to unload
