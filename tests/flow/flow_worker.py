"""What each rank of test_flow_training.py does."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

import numpy as np
import torch
import torch.distributed as dist
from ranks_worker import serve

from vla_rl import Observation, Sampling
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.recipe import config_from
from vla_rl.envs.tabletop.suite import PLATFORM
from vla_rl.episode import Chunk, EpisodeSpec, Trajectory
from vla_rl.learner.micro_batches import finish
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.update import Update
from vla_rl.models.flow import modeling  # noqa: F401  (imported once, before the ranks fork)

_STATISTICS = {part: {"min": [-1] * 4, "max": [1] * 4} for part in ("action", "proprio")}


def episode(policy, number, keeps_prefix):
    rng = np.random.default_rng(number)
    trajectory = Trajectory(EpisodeSpec(number, "train", 0, 0, (number,)))
    for _ in range(1 + number % 3):
        images = rng.integers(256, size=(1, 32, 32, 3), dtype=np.uint8)
        [decision] = policy.decide([Observation(images, rng.normal(size=4), "pick " * number)], [rng], Sampling())
        record = decision.record if keeps_prefix else policy.without_cache(decision.record)
        trajectory.chunks.append(Chunk(record, decision.logprobs, 0.0, len(decision.actions)))
    return trajectory, rng.normal()


def run_case(case, device):
    """The gradient of five episodes, and how many observations this rank's VLM read in the update."""
    settings = {"env.suite": "tabletop", "precision": "float32", "rollout.temperature": 1} | case["settings"]
    config = config_from(settings)
    checkpoint = open_checkpoint(config.model, PLATFORM, statistics_for=lambda _: ("unit", _STATISTICS))
    torch.manual_seed(0)
    sharded = ShardedPolicy(checkpoint.load(), device, config.precision, config.memory)
    update, module, read = Update(sharded, config, checkpoint), sharded.policy.module, []
    sharded.gather()
    own = range(5)[dist.get_rank() :: dist.get_world_size()]
    batch = update.distribute([episode(sharded.policy, number, number not in case["dropped"]) for number in own])
    module.vlm.register_forward_hook(lambda _, inputs, output: read.append(len(inputs[0])))
    finish(update.prepare([batch]))
    metrics = finish(update.accumulate(batch))
    sharded.reshard()
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    return metrics | {"read": sum(read)}, {name: weight.grad.full_tensor().cpu() for name, weight in trained.items()}


if __name__ == "__main__":
    serve(run_case)
