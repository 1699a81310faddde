"""One FSDP rank of tests/model/test_update.py, without Ray: `python update_worker.py FOLDER RANK WORLD`."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from vla_rl.checkpoint import open_checkpoint
from vla_rl.config.recipe import config_from
from vla_rl.training.sharding import ShardedPolicy
from vla_rl.training.update import Update


def run_case(case, rank, device):
    config = config_from({"env.suite": "tabletop", "precision": "float32"} | case["settings"])
    sharded = ShardedPolicy(open_checkpoint(config.model).load(), device, config.precision)
    update = Update(sharded, config, sharded.policy.checkpoint)
    module = sharded.policy.module
    owned = [
        [episode for owner, episode in batch if owner % dist.get_world_size() == rank] for batch in case["batches"]
    ]

    # As in a rollout: gathered, and rank 0 alone acts.
    sharded.gather()
    if rank == 0:
        sharded.policy.act([sharded.filler.record.observation])
    if case.get("step"):
        measures = update(owned)
        tensors = dict(module.named_parameters())
    else:
        sharded.reshard()
        measures = update.accumulate(update.split(owned[0]))
        tensors = {name: parameter.grad for name, parameter in module.named_parameters() if parameter.requires_grad}
    return measures, {name: tensor.detach().full_tensor().cpu() for name, tensor in tensors.items()}


if __name__ == "__main__":
    folder, rank, world = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    device_type, cases = pickle.loads((folder / "cases").read_bytes())
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False
    backend = "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(folder / "store"), world), rank=rank, world_size=world)
    results = [run_case(case, rank, device) for case in cases]
    if rank == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()
