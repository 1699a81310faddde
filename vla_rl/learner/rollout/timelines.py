"""Notes what a policy saw, did and expected in one episode. It changes nothing that the episode depends on."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vla_rl.env_actor.actor import Reply
from vla_rl.episode import Footage, Timeline, TimelineChunk
from vla_rl.normalization import Normalizer
from vla_rl.platforms import Observation, RobotPlatform
from vla_rl.sampling import Sampling

if TYPE_CHECKING:
    from vla_rl.policy import Decision, Policy

ValueFunction = Callable[[np.ndarray], np.ndarray]  # from an embedding to one value, or to one for each action
_LOSSLESS_PIXELS = 128 * 128  # larger images take a seventh of the space as JPEG


class TimelineRecorder:
    def __init__(
        self, policy: Policy, sampling: Sampling, value_function: ValueFunction | None, grippers: Sequence[int]
    ) -> None:
        self._policy, self._sampling, self._value_function = policy, sampling, value_function
        self._grippers = grippers  # the suite's
        self._chunks: list[TimelineChunk] = []
        self._observation: Observation | None = None  # the latest

    def add(self, decision: Decision | None, reply: Reply) -> None:
        """`reply` is the env's to that decision, or to the start of the episode."""
        if decision and (seen := self._observation):
            images = [self._encode(image) for image in seen.images]
            entropy, value = self._policy.entropy(seen, decision, self._sampling), self._value(seen, decision)
            self._chunks.append(TimelineChunk(images, decision.actions[: reply.steps], reply.reward, entropy, value))
        self._observation = reply.observation or self._observation

    def finish(self, footage: Footage) -> Timeline:
        assert self._observation
        policy, checkpoint = self._policy, self._policy.checkpoint
        normalizer = checkpoint.normalizers_for([self._observation]).action if checkpoint.normalizers else None
        limits = action_limits(policy.platform, normalizer, footage.action_bounds, self._grippers)
        return Timeline(self._observation.instruction, list(policy.cameras), self._chunks, limits, footage)

    def _value(self, observation: Observation, decision: Decision) -> np.ndarray | None:
        if self._value_function is None:
            return None
        if decision.embedding is None:  # a policy need not give one when it acts greedily
            [decision] = self._policy.decide([observation], None, Sampling())
        return None if decision.embedding is None else self._value_function(decision.embedding)

    def _encode(self, frame: np.ndarray) -> bytes:
        preprocessor, stream = self._policy.checkpoint.preprocessor, io.BytesIO()
        if frame.shape[:2] != (preprocessor.size,) * 2:  # this policy resizes on its device
            frame = preprocessor.resize(frame)
        if preprocessor.size**2 <= _LOSSLESS_PIXELS:
            Image.fromarray(frame).save(stream, "PNG")
        else:
            Image.fromarray(frame).save(stream, "JPEG", quality=90, subsampling=0)
        return stream.getvalue()


def action_limits(
    platform: RobotPlatform, normalizer: Normalizer | None, env_bounds: np.ndarray | None, grippers: Sequence[int]
) -> np.ndarray:
    """[2, action_size]: the policy's range, within the env's. A gripper belongs at its ends, and has none."""
    unlimited = np.array([[-np.inf], [np.inf]])
    limits = unlimited.repeat(platform.action_size, 1)
    if normalizer and normalizer.is_range:
        low, width, is_scaled = (np.ravel(part) for part in (normalizer.offset, normalizer.scale, normalizer.mask))
        limits = np.where(is_scaled, [low, low + width], limits)
    if env_bounds is not None and env_bounds.shape == limits.shape:
        limits = np.array([np.maximum(limits[0], env_bounds[0]), np.minimum(limits[1], env_bounds[1])])
    limits[:, [*platform.gripper_dims, *grippers]] = unlimited
    return np.where(limits[1] - limits[0] > 1e-6, limits, unlimited)  # a dimension that never moves has none either
