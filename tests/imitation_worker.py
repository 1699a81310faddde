"""What each rank of tests/model/test_imitation.py does."""

import numpy as np
import torch
import torch.distributed as dist
from ranks_worker import serve
from torch import nn

from helpers import SHIPPED
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.recipe import config_from
from vla_rl.learner.imitation import Imitation
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.platforms import Observation
from vla_rl.policy import Decision, Policy


class NoisyPolicy(Policy):
    def act(self, observations, rngs, sampling):
        return [Decision(chunk, None, chunk) for chunk in self._chunks(observations).numpy()]

    def imitation_loss(self, observations, actions, rngs, smoothing):
        self.noise += [rng.random() for rng in rngs]
        return (self._chunks(observations) - self.tensor(actions)).abs().mean((1, 2))

    evaluate = None

    def _chunks(self, observations):
        return self.module(self.tensor([seen.proprio for seen in observations])).view(-1, 4, 4)


def run_case(case, device):
    config = config_from({"env.suite": "tabletop", "model.path": str(SHIPPED), "sft.steps": 10} | case["settings"])
    checkpoint = open_checkpoint(config.model)
    torch.manual_seed(0)
    noisy = NoisyPolicy(nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.5)), checkpoint)
    noisy.noise = []
    policy = checkpoint.load() if case.get("built in") else noisy
    torch.manual_seed(case.get("earlier noise", 0))
    sharded = ShardedPolicy(policy, device, "float32")
    learner, modes = Imitation(sharded, config), []
    policy.module.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    states = np.random.default_rng(dist.get_rank()).normal(3, 1, (8 // dist.get_world_size(), 4))
    examples = [(Observation(policy.blank_observation().images, state, "pick"), np.zeros((4, 4))) for state in states]

    found = {"loss": learner(case.get("step", 2), examples), "beta1": learner.optimizer.param_groups[0]["betas"][0]}
    found["noise"] = [None] * dist.get_world_size()
    dist.all_gather_object(found["noise"], noisy.noise)
    found["held out"] = [learner.loss(examples), learner.loss(examples)]
    found["modes"], found["means"] = modes, [None] * dist.get_world_size()
    dist.all_gather_object(found["means"], noisy.module[1].running_mean.tolist())
    return found


if __name__ == "__main__":
    serve(run_case)
