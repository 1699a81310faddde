"""A kind of model with keys of its own, which takes all else from the base classes."""

import numpy as np
import torch
from torch import nn

from vla_rl import Checkpoint, Decision, Evaluation, ModelSettings, Policy
from vla_rl.config import roles


class SmallSettings(ModelSettings):
    width: int = 8
    """Size of the hidden layer."""
    verbose: roles.Operation[bool] = False
    """It changes no result."""


class SmallPolicy(Policy):
    def act(self, observations, rngs, sampling):
        means = self._means(observations).numpy()
        return [
            Decision(self.unnormalize(mean), seen, 0 * mean) for seen, mean in zip(observations, means, strict=True)
        ]

    def evaluate(self, records, sampling):
        return Evaluation(*[0 * self._means(records)] * 2)

    def imitation_loss(self, observations, actions, rngs, smoothing):
        return (self._means(observations) - torch.tensor(self.normalize(actions)).float()).abs().mean((1, 2))

    def _means(self, observations):
        states = np.stack([self.checkpoint.proprio_normalizer.normalize(seen.proprio) for seen in observations])
        return self.module(torch.tensor(states).float()).view(len(states), -1, self.platform.action_size)


class Small(Checkpoint):
    settings_type = SmallSettings
    file_patterns = ("*.small",)

    @classmethod
    def recognizes(cls, location):
        return (location.folder / "small.json").exists()

    def load(self, random_weights=False):
        width, robot = self.settings.width, self.platform
        layers = nn.Linear(robot.proprio_size, width), nn.Linear(width, robot.chunk_length * robot.action_size)
        return SmallPolicy(self.load_weights(nn.Sequential(*layers), random_weights), self)
