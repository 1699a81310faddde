"""An episode: its specification, the trajectory that its rank keeps, and the outcome that the driver receives."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vla_rl.sampling import GREEDY, Sampling
from vla_rl.suite import Scenes, Shift


def scene_seed(split: Scenes, task: int, trial: int) -> tuple[int, ...]:
    """Seeds the noise of a greedy episode. A client of `vla-rl serve` can send it, to repeat an evaluation."""
    return zlib.crc32(split.encode()), task, trial


@dataclass(frozen=True, eq=False)
class Demonstration:
    """Actions that lead from a training scene to a success. A curriculum starts episodes part-way along them."""

    name: str  # for messages
    trial: int
    actions: np.ndarray  # as the env takes them
    options: dict[str, Any]  # added to the scene's, if it has an initial state of its own
    proprio: np.ndarray | None = None  # after each action, once it has been traced in the simulator


@dataclass(frozen=True)
class EpisodeSpec:
    """All that determines an episode, apart from the weights."""

    id: int  # unique within a rollout; also the episode's place in the batch
    split: Scenes
    task: int
    trial: int
    sample_seed: tuple[int, ...] | None = None  # None acts greedily
    video: Path | None = None  # where to save its video; the outcome and ".mp4" are appended
    eval_temperature: float | None = None  # of a sampled evaluation; the same for all episodes of a rollout
    recording: Path | None = None  # where to record its frames and actions
    by_expert: bool = False  # the suite's scripted expert acts, and not the policy
    cutoff: int | None = None  # actions after which it ends, if that is before the horizon
    shift: Shift | None = None
    demonstration: Demonstration | None = None
    replayed: int = 0  # of its actions, before the policy's first. They count towards the horizon and the cutoff
    traced: bool = False  # the demonstration or the expert acts to the end, and the outcome has what happened
    timeline: bool = False  # the outcome has its `Timeline`

    @property
    def is_learnt_from(self) -> bool:
        return self.sample_seed is not None and not (self.eval_temperature or self.recording or self.traced)

    def generator(self) -> np.random.Generator:
        """For the policy. A greedy episode's follows from its scene, for policies that need noise even then."""
        return np.random.default_rng(self.sample_seed or scene_seed(self.split, self.task, self.trial))

    def sampling(self, in_training: Sampling) -> Sampling:
        if self.sample_seed is None:
            return GREEDY
        temperature = self.eval_temperature or in_training.temperature
        return in_training if self.is_learnt_from else Sampling(temperature=temperature)


Group = list[EpisodeSpec]  # episodes that share a scene


class Details(NamedTuple):
    """What a user's own reward or advantage can see of a chunk."""

    actions: np.ndarray  # those that were executed, unnormalised
    proprio: np.ndarray | None  # before them
    next_proprio: np.ndarray | None
    info: dict[str, Any]  # the env's, after them


class Transition(NamedTuple):
    """A chunk as the driver sees it."""

    reward: float
    steps: int
    details: Details | None = None


class Chunk(NamedTuple):
    record: Any  # the policy's
    logprobs: np.ndarray  # as sampled
    reward: float
    steps: int  # actions that were executed, which may be fewer than were predicted
    embedding: np.ndarray | None = None  # of its observation, if there is a critic
    policy_version: int = 0  # `Policy.version` when it was sampled


class Footage(NamedTuple):
    """The env's side of a timeline. It has a first frame, and then one after each action, or else after each chunk."""

    video: bytes  # MP4, or empty if it could not be encoded
    fps: int
    proprio: np.ndarray  # [frames, proprio_size]
    action_bounds: np.ndarray | None  # [2, action_size], of the env's action space


class TimelineChunk(NamedTuple):
    """Its last three fields have one number, or one for each action."""

    images: list[bytes]  # as the model read them, in PNG or JPEG
    actions: np.ndarray  # those that were executed, unnormalised
    reward: float
    entropy: np.ndarray | None
    value: np.ndarray | None
    advantage: np.ndarray | None = None


class Timeline(NamedTuple):
    """What a person needs to see why an episode went as it did."""

    instruction: str
    cameras: list[str]
    chunks: list[TimelineChunk]
    action_limits: np.ndarray  # [2, action_size]: where an action is saturated, or infinite
    footage: Footage


class Outcome(NamedTuple):
    spec: EpisodeSpec
    success: bool
    reward: float
    steps: int
    skipped: str | None = None  # why the scene could not be run; such an episode is never scored
    fault: str | None = None  # the last simulator fault, if the episode was abandoned; it is not scored either
    peak_reward: float = 0.0  # the highest reward per action among its chunks, the last one excepted
    terminated: bool = False
    chunks: Sequence[Transition] = ()  # if it is learnt from
    demonstration: Demonstration | None = None  # of a traced episode
    timeline: Timeline | None = None

    @property
    def is_scored(self) -> bool:
        return not (self.skipped or self.fault)


@dataclass
class Trajectory:
    spec: EpisodeSpec
    chunks: list[Chunk] = field(default_factory=list)
    transitions: list[Transition] = field(default_factory=list)  # if it is learnt from
    last_observation: Any = None  # after the last chunk, for a critic. `records.recall` opens it, as it does a record
    terminated: bool = False  # by the env or a success. Otherwise it was truncated, by a time limit or a cutoff
    success: bool = False
    skipped: str | None = None
    demonstration: Demonstration | None = None

    @property
    def steps(self) -> int:
        return sum(chunk.steps for chunk in self.chunks)

    def outcome(self) -> Outcome:
        reward = sum(chunk.reward for chunk in self.chunks)
        peak = max((chunk.reward / max(chunk.steps, 1) for chunk in self.chunks[:-1]), default=0.0)
        return Outcome(
            self.spec,
            self.success,
            reward,
            self.steps,
            self.skipped,
            peak_reward=peak,
            terminated=self.terminated,
            chunks=self.transitions,
            demonstration=self.demonstration,
        )


class FollowUp(NamedTuple):
    """The driver's response to a finished episode."""

    start: Sequence[EpisodeSpec] = ()
    forget: Sequence[int] = ()  # finished episodes that will not be learnt from


class BusySeconds(NamedTuple):
    """Seconds of work in one rollout."""

    simulator: float  # mean over env actors
    inference: float  # mean over ranks
