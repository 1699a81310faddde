"""A rank's rollout loop: batch whichever observations are ready, and give a free env its next episode at once."""

from __future__ import annotations

import itertools
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vla_rl.config.schema import ResolvedConfig
from vla_rl.env_actor.actor import Command, Reply
from vla_rl.episode import BusySeconds, Chunk, Details, EpisodeSpec, Outcome, Trajectory, Transition
from vla_rl.learner.interface import RolloutRequest, RolloutResponse
from vla_rl.learner.rollout.pool import EnvPool
from vla_rl.learner.rollout.records import RecordStore
from vla_rl.learner.rollout.timelines import TimelineRecorder, ValueFunction
from vla_rl.normalization import key_of_suite
from vla_rl.platforms import Observation
from vla_rl.sampling import Sampling
from vla_rl.suite import open_suite
from vla_rl.utils.failures import Failure

if TYPE_CHECKING:
    from vla_rl.policy import Decision, Policy

_REPORT_SECONDS = 0.5
_POLL_SECONDS = 0.002  # for replies, while the GPU computes
_CANDIDATES = 256  # queues that a free simulator chooses from, so that many tasks do not take quadratic time
_REPORTS_PER_SECOND = 200  # from all ranks; the driver can handle about five times as many


@dataclass
class _Episode:
    trajectory: Trajectory
    rng: np.random.Generator
    decision: Decision | None = None  # the chunk being executed
    policy_version: int = 0  # of that decision
    proprio: np.ndarray | None = None  # before it
    timeline: TimelineRecorder | None = None


class _Batch(NamedTuple):
    """Observations that went to the model together."""

    slots: list[int]
    decisions: Sequence[Decision]

    def is_ready(self) -> bool:
        is_ready = getattr(self.decisions, "is_ready", None)  # only a deferred list has it
        return is_ready is None or is_ready()


class RolloutLoop:
    def __init__(self, policy: Policy | None, pool: EnvPool, config: ResolvedConfig, cache_budget: float = 0) -> None:
        self._policy, self._pool, self._config = policy, pool, config
        self._suite = suite = open_suite(config.env)
        self._unnorm_keys = {one: key_of_suite(config.model.unnorm_key, i) for i, one in enumerate(suite.members)}
        self._sampling = Sampling(False, config.rollout.temperature, config.rollout.noise_correlation)
        self._executed = policy.checkpoint.executed_actions if policy else None  # of each chunk
        self._queues: dict[int, deque[EpisodeSpec]] = defaultdict(deque)  # by the task whose env runs them
        self._running: dict[int, _Episode] = {}  # by slot
        self._computing: deque[_Batch] = deque()  # on the GPU: one that runs, and at most one that is queued
        self._loaded: dict[int, int] = {}  # the task of each slot's simulator
        self._faults: Counter[int] = Counter()  # by episode id
        self._retries: list[EpisodeSpec] = []  # retried last, so that a second crash does not end healthy episodes
        self._lengths: dict[int, float] = {}  # a running mean of each task's episode length
        self._report_interval = max(_REPORT_SECONDS, config.ranks / _REPORTS_PER_SECOND)
        self._inference_seconds = 0.0
        self._records = RecordStore(config.memory.trajectory_gib, cache_budget)
        self.trajectories: dict[int, Trajectory] = {}  # finished sampled episodes, by id
        self.value_function: ValueFunction | None = None  # for timelines

    def begin(self) -> None:
        self.trajectories.clear()
        self._records.clear()
        self._faults.clear()

    def advance(self, request: RolloutRequest) -> RolloutResponse:
        """Runs episodes until there is something to report. Envs keep working between calls."""
        for episode in request.forget:
            self.trajectories.pop(episode, None)  # an abandoned episode has none
            self._records.forget(episode)
        self._enqueue(request.start)
        if request.give_back and (spare := self._give_back(request.give_back)):
            return RolloutResponse([], [], spare)  # at once: other ranks are waiting for them
        deadline = time.monotonic() + self._report_interval
        outcomes: list[Outcome] = []
        faults: dict[int, Failure] = {}
        self._dispatch()
        while self.is_busy and time.monotonic() < deadline and (self._queues or not outcomes) and not faults:
            replies, faults = self._pool.receive(timeout=_POLL_SECONDS if self._computing else _REPORT_SECONDS)
            replies = {slot: self._with_unnorm_key(slot, reply) for slot, reply in replies.items()}
            outcomes += [outcome for actor, fault in faults.items() for outcome in self._requeue(actor, fault)]
            outcomes += [outcome for slot, reply in replies.items() if (outcome := self._record_reply(slot, reply))]
            self._decide(
                {slot: reply.observation for slot, reply in replies.items() if reply.observation and not reply.done}
            )
            self._take_decisions()
            self._dispatch()
        return RolloutResponse(outcomes, list(faults.values()), [])

    @property
    def is_busy(self) -> bool:
        return bool(self._pool.waiting or self._computing)

    def take_busy_time(self) -> BusySeconds:
        busy = BusySeconds(self._pool.busy_seconds, self._inference_seconds)
        self._pool.busy_seconds = self._inference_seconds = 0.0
        return busy

    def _enqueue(self, specs: Iterable[EpisodeSpec]) -> None:
        for spec in specs:
            self._queues[self._suite.env_task(spec.task)].append(spec)

    def _give_back(self, count: int) -> list[EpisodeSpec]:
        """Queued episodes of the task that would finish last. One that had a fault stays where its attempts count."""
        self._dispatch()
        spare: list[EpisodeSpec] = []
        while self._queues and len(spare) < count:
            task = self._longest_queue()
            if self._faults[self._queues[task][-1].id]:
                break
            spare.append(self._take(task, last=True))
        return spare

    def _take(self, task: int, last: bool = False) -> EpisodeSpec:
        spec = self._queues[task].pop() if last else self._queues[task].popleft()
        if not self._queues[task]:
            del self._queues[task]
        return spec

    def _longest_queue(self) -> int:
        return max(itertools.islice(self._queues, _CANDIDATES), key=self._backlog)

    def _backlog(self, task: int) -> float:
        """The task's queued actions per simulator, if it had one more simulator. So long episodes start early."""
        length = self._lengths[task] if task in self._lengths else self._suite.horizon(task)
        return len(self._queues[task]) * length / (1 + list(self._loaded.values()).count(task))

    def _with_unnorm_key(self, slot: int, reply: Reply) -> Reply:
        key = self._unnorm_keys[self._suite.locate(self._running[slot].trajectory.spec.task)[0]]
        if not (key and reply.observation):
            return reply
        return reply._replace(observation=reply.observation._replace(unnorm_key=key))

    def _record_reply(self, slot: int, reply: Reply) -> Outcome | None:
        episode = self._running[slot]
        trajectory, learnt_from = episode.trajectory, episode.trajectory.spec.is_learnt_from
        if episode.decision is not None:
            self._keep_chunk(episode, episode.decision, reply)
        if episode.timeline:
            episode.timeline.add(episode.decision, reply)
        episode.proprio = reply.observation.proprio if reply.observation else None
        if not reply.done:
            return None
        del self._running[slot]
        trajectory.terminated, trajectory.success, trajectory.skipped = reply.terminated, reply.success, reply.skipped
        trajectory.demonstration = reply.demonstration
        task, steps = self._suite.env_task(trajectory.spec.task), trajectory.steps
        self._lengths[task] = 0.8 * self._lengths.get(task, steps) + 0.2 * steps
        if learnt_from:
            trajectory.last_observation = self._records.keep(trajectory.spec.id, reply.observation)
            self.trajectories[trajectory.spec.id] = trajectory
        if episode.timeline and reply.footage:
            return trajectory.outcome()._replace(timeline=episode.timeline.finish(reply.footage))
        return trajectory.outcome()

    def _keep_chunk(self, episode: _Episode, decision: Decision, reply: Reply) -> None:
        assert self._policy
        trajectory, record, embedding, details = episode.trajectory, None, None, None
        if trajectory.spec.is_learnt_from:
            record = self._records.keep_with_cache(trajectory.spec.id, decision.record, self._policy)
            embedding = decision.embedding if self._config.algorithm.has_critic else None
            if reply.info is not None and reply.observation:
                actions = decision.actions[: reply.steps]
                details = Details(actions, episode.proprio, reply.observation.proprio, reply.info)
            trajectory.transitions.append(Transition(reply.reward, reply.steps, details))
        chunk = Chunk(record, decision.logprobs, reply.reward, reply.steps, embedding, episode.policy_version)
        trajectory.chunks.append(chunk)

    def _requeue(self, actor: int, fault: Failure) -> list[Outcome]:
        """Puts a lost actor's episodes back in the queue. Returns the outcomes of those that are abandoned instead."""
        lost = [self._running.pop(slot).trajectory.spec for slot in self._pool.slots[actor] if slot in self._running]
        for slot in self._pool.slots[actor]:
            self._loaded.pop(slot, None)
        for spec in reversed(lost):
            self._records.forget(spec.id)
            self._queues[self._suite.env_task(spec.task)].appendleft(spec)
        blamed = next((spec for spec in lost if _is_about(fault, spec)), None)
        if blamed is None or fault.kind == "leak":
            return []
        # The rest of its group shares its scene, and would most likely fail in the same way.
        queue = self._queues.pop(task := self._suite.env_task(blamed.task))
        scene = [s for s in queue if (s.split, s.task, s.trial) == (blamed.split, blamed.task, blamed.trial)]
        if rest := [spec for spec in queue if spec not in scene]:
            self._queues[task] = deque(rest)
        self._faults[blamed.id] += 1
        if self._faults[blamed.id] < self._config.faults.attempts:
            self._retries += scene
            return []
        return [Outcome(spec, False, 0.0, 0, fault=fault.headline) for spec in scene]

    def _decide(self, observations: dict[int, Observation]) -> None:
        if not observations:
            return
        assert self._policy
        began = time.perf_counter()
        # A row's last bits depend on the shape of its batch, on any hardware. Alone, it always gets the same ones.
        for slots in [[slot] for slot in observations] if self._config.deterministic else [list(observations)]:
            episodes = [self._running[slot] for slot in slots]
            sampling = episodes[0].trajectory.spec.sampling(self._sampling)  # the same throughout a rollout
            batch, rngs = [observations[slot] for slot in slots], [episode.rng for episode in episodes]
            self._computing.append(_Batch(slots, self._policy.decide(batch, rngs, sampling)))
            for episode in episodes:
                episode.policy_version = self._policy.version
        self._inference_seconds += time.perf_counter() - began

    def _take_decisions(self) -> None:
        """Waits for a batch only if another is queued behind it, so that the GPU always has work."""
        began = time.perf_counter()
        while self._computing and (len(self._computing) > 1 or self._computing[0].is_ready()):
            for slot, decision in zip(*self._computing.popleft(), strict=True):
                self._running[slot].decision = decision
        self._inference_seconds += time.perf_counter() - began

    def _idle_actors(self) -> dict[int, Sequence[int]]:
        """With their slots. Those that wait for the model are not idle."""
        undecided = {slot for batch in self._computing for slot in batch.slots}
        slots = self._pool.slots
        return {actor: slots[actor] for actor in self._pool.idle_actors() if undecided.isdisjoint(slots[actor])}

    def _dispatch(self) -> None:
        if not (self._queues or self._running):
            self._enqueue(self._retries)
            self._retries.clear()
        idle = self._idle_actors()
        # Slot by slot across the actors, so that a few episodes spread over all of them.
        started = self._start_episodes(sorted(s for slots in idle.values() for s in slots if s not in self._running))
        for actor, slots in idle.items():
            episodes = {slot: self._running[slot] for slot in slots if slot in self._running}
            commands: dict[int, Command] = {
                slot: started[slot] if episode.decision is None else episode.decision.actions[: self._executed]
                for slot, episode in episodes.items()
            }
            if commands:
                self._pool.send(actor, commands)

    def _start_episodes(self, free_slots: list[int]) -> dict[int, EpisodeSpec]:
        started = {}
        # Loading a task takes seconds, so simulators that already have a wanted task choose first.
        for slot in sorted(free_slots, key=lambda slot: self._loaded.get(slot) not in self._queues):
            if not self._queues:
                break
            if self._loaded.get(slot) not in self._queues:
                self._loaded[slot] = self._longest_queue()
            spec = started[slot] = self._take(self._loaded[slot])
            in_own_suite = replace(spec, task=self._suite.locate(spec.task)[1])  # so a mix does not change its noise
            self._running[slot] = episode = _Episode(Trajectory(spec), in_own_suite.generator())
            if spec.timeline and self._policy:
                sampling = spec.sampling(self._sampling)
                episode.timeline = TimelineRecorder(self._policy, sampling, self.value_function, self._suite.grippers)
        return started


def _is_about(fault: Failure, spec: EpisodeSpec) -> bool:
    episode = fault.episode or {}
    return all(episode.get(key) == getattr(spec, key) for key in ("id", "split", "task", "trial"))
