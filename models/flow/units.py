"""Between a robot's states and actions and the model's: units, deltas and normalisation. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl.normalization import Normalizer

ALOHA_SIZE = 14
_ALOHA_GRIPPERS = [6, 13]
# An action in the units of pi's base models is ALOHA's times the scale, plus the offset.
_ALOHA_SCALE = np.tile([1, -1, -1, 1, 1, 1, 2.1123], 2)
_ALOHA_OFFSET = np.tile([0, 0, 0, 0, 0, 0, -1.1689], 2)


def unclipped(normalizer: Normalizer, extra_divisor: float) -> Normalizer:
    """Flow policies normalise every dimension, the gripper too, and never clip."""
    scale, every = normalizer.scale + extra_divisor, np.ones_like(normalizer.mask)
    if normalizer.is_range:
        return Normalizer(normalizer.offset + scale / 2, scale / 2, every, is_range=False)
    return Normalizer(normalizer.offset, scale, every, is_range=False)


@dataclass(frozen=True)
class Units:
    """A chunk is [actions, action_size]. `state` is always in the robot's units."""

    action_normalizer: Normalizer
    state_normalizer: Normalizer | None
    delta_dims: Sequence[int]
    is_aloha: bool

    def state_to_model(self, state: np.ndarray | None) -> np.ndarray:
        """Empty for a model that does not read the state."""
        if self.state_normalizer is None:
            return np.zeros(0, np.float32)
        return self.state_normalizer.normalize(self._converted(state)).astype(np.float32)

    def chunk_to_model(self, chunk: np.ndarray, state: np.ndarray | None) -> np.ndarray:
        chunk = chunk * _ALOHA_SCALE + _ALOHA_OFFSET if self.is_aloha else chunk
        return self.action_normalizer.normalize(chunk - self._origin(state))

    def chunk_to_robot(self, chunk: np.ndarray, state: np.ndarray | None) -> np.ndarray:
        chunk = self.action_normalizer.unnormalize(chunk) + self._origin(state)
        return (chunk - _ALOHA_OFFSET) / _ALOHA_SCALE if self.is_aloha else chunk

    def _origin(self, state: np.ndarray | None) -> np.ndarray:
        """What the model's actions are relative to."""
        origin = np.zeros_like(self.action_normalizer.scale)
        if dims := list(self.delta_dims):
            origin[dims] = self._converted(state)[dims]
        return origin

    def _converted(self, state: np.ndarray | None) -> np.ndarray:
        converted = np.array(state, np.float64)
        if self.is_aloha:
            converted *= np.sign(_ALOHA_SCALE)
            # From the fingers' opening, 0 to 1, through their distance in metres to the motor's angle.
            distance = 0.01844 + 0.03956 * converted[_ALOHA_GRIPPERS]
            angle = np.arcsin(((distance**2 - 0.000812) / (0.044 * distance)).clip(-1, 1))
            converted[_ALOHA_GRIPPERS] = (angle - 0.5476) / 1.082
        return converted
