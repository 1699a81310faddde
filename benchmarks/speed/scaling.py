"""How busy 8, 64 and 512 GPUs would be in a training step. A simulation: the product's scheduling, with assumed delays.

The real sampler, filter, scheduler, rollout loops and balancing run on simulated clocks. Only the simulators, the
model and Ray are replaced, by the delays below.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from unittest import mock

import numpy as np

from benchmarks.speed.rows import Row
from vla_rl.algorithms.groups import GroupBatch
from vla_rl.algorithms.scenes import sample_groups
from vla_rl.config.recipe import load_config
from vla_rl.config.schema import Config
from vla_rl.driver.scheduler import Scheduler
from vla_rl.env_actor.actor import Reply
from vla_rl.episode import EpisodeSpec, FollowUp
from vla_rl.learner.balancing import plan_moves
from vla_rl.learner.rollout import loop
from vla_rl.platforms import Observation

# Seconds. A call is the host's work, and an observation the GPU's, for 7B on an H100. LIBERO renders on the GPU.
CALL, OBSERVATION = 0.025, 0.012
CHUNK, RESET, TASK_SWITCH = 0.06, 0.15, 1.0
RAY_CALL = 0.001  # of the driver's time
ENVS, GROUPS_PER_RANK, MINIBATCH_PER_RANK = 16, 8, 16  # as in 8x80gb, with 16 cores per GPU
TASKS, HORIZON = 10, 65  # chunks
SEEN = Observation(np.empty(0), None, "")


def simulated_outcome(spec: EpisodeSpec) -> tuple[int, bool]:
    """An episode's chunks and success. Scenes differ in their success rate, so a third of the groups is dropped."""
    chance = np.random.default_rng([spec.task, spec.trial]).beta(1, 0.6)
    luck, length = np.random.default_rng(spec.sample_seed).random(2)
    return (int(15 + 2 * spec.task + 10 * length), True) if luck < chance else (HORIZON, False)


class FakeBatch:
    """Decisions that the GPU has ready at a given time. Reading them waits until then."""

    def __init__(self, rank: "FakeRank", count: int, due: float) -> None:
        self._rank, self._count, self._due = rank, count, due

    def is_ready(self) -> bool:
        return self._due <= self._rank.now

    def __iter__(self) -> Iterator:
        self._rank.now = max(self._rank.now, self._due)
        return iter([SimpleNamespace(actions=(), record=None, logprobs=None, value=None)] * self._count)


class FakeRank:
    """The clock, the pool and the policy of one rollout loop."""

    version, checkpoint = 0, SimpleNamespace(executed_actions=8)

    def __init__(self, envs: int, overlaps: bool) -> None:
        self.now = self.inferring = self._gpu_is_free = 0.0
        self.slots, self._overlaps = [[slot] for slot in range(envs)], overlaps
        self.waiting: dict[int, tuple[float, Reply]] = {}
        self._episodes: dict[int, list] = {}

    def monotonic(self) -> float:
        return self.now

    perf_counter = monotonic

    def idle_actors(self) -> list[int]:
        return [slot for slot in range(len(self.slots)) if slot not in self.waiting]

    def send(self, slot: int, commands: dict) -> None:
        if isinstance(spec := commands[slot], EpisodeSpec):
            switch = slot in self._episodes and self._episodes[slot][0] != spec.task
            self._episodes[slot] = [spec.task, *simulated_outcome(spec)]
            self.waiting[slot] = (self.now + RESET + TASK_SWITCH * switch, Reply(SEEN))
            return
        episode = self._episodes[slot]
        episode[1] -= 1
        reply = (
            Reply(SEEN, False, 0.0, 8)
            if episode[1]
            else Reply(None, True, float(episode[2]), 8, episode[2], episode[2])
        )
        self.waiting[slot] = (self.now + CHUNK, reply)

    def receive(self, timeout: float) -> tuple[dict[int, Reply], dict]:
        self.now = max(self.now, min([self.now + timeout, *(due for due, _ in self.waiting.values())]))
        return {slot: self.waiting.pop(slot)[1] for slot, (due, _) in list(self.waiting.items()) if due <= self.now}, {}

    def cache_bytes(self, record: object) -> int:
        return 0

    def decide(self, observations: list, *_: object) -> Iterable:
        self.now, seconds = self.now + CALL, OBSERVATION * len(observations)
        self._gpu_is_free, self.inferring = max(self._gpu_is_free, self.now) + seconds, self.inferring + seconds
        batch = FakeBatch(self, len(observations), self._gpu_is_free)
        return batch if self._overlaps else list(batch)


def roll_out(config: Config, specs: list[EpisodeSpec], react: Callable, rebalance: bool, overlaps: bool = True):
    """As `Ranks.roll_out`."""
    count, envs = config.ranks, config.rollout.envs_per_rank
    ranks = [FakeRank(envs, overlaps) for _ in range(count)]
    loops = [loop.RolloutLoop(rank, rank, config) for rank in ranks]
    scheduler = Scheduler(count, envs, rebalance)
    scheduler.submit(FollowUp(specs))
    now, calls, idle, answers = 0.0, 0, set(range(count)), []
    with mock.patch.object(loop, "time"):
        while any(scheduler.unfinished):
            for number in [number for number in idle if scheduler.unfinished[number]]:
                idle.remove(number)
                now, calls = now + RAY_CALL, calls + 1
                loop.time, ranks[number].now = ranks[number], now
                response = loops[number].advance(scheduler.request(number))
                heapq.heappush(answers, (ranks[number].now, number, response))
            answered, number, response = heapq.heappop(answers)
            now = max(now, answered)
            idle.add(number)
            scheduler.acknowledge(number, len(response.outcomes), response.given_back)
            for outcome in response.outcomes:
                scheduler.submit(react(outcome))
    busy = sum(rank.inferring for rank in ranks) / count / now
    return SimpleNamespace(seconds=now, busy=busy, driver=calls * RAY_CALL / now, loops=loops)


def configure(count: int, *settings: str) -> Config:
    sizes = [f"ranks={count}", f"train.groups={GROUPS_PER_RANK * count}", f"env.max_steps={8 * HORIZON}"]
    sizes += [f"train.minibatch_episodes={MINIBATCH_PER_RANK * count}", f"rollout.envs_per_rank={ENVS}"]
    return load_config("tabletop_plain", [*sizes, "train.top_up=3", *settings])


def training_step(count: int, seed: int, *settings: str, overlaps: bool = True) -> SimpleNamespace:
    config = configure(count, *settings)
    batch = GroupBatch(sample_groups(range(TASKS), 1000, 8, seed), config, lambda task: config.env.max_steps)
    step = roll_out(config, batch.first_episodes(), batch.add, rebalance=False, overlaps=overlaps)
    # Each optimiser step lasts as long as the rank with the most chunks takes.
    held = {i: (rank, len(t.chunks)) for rank, one in enumerate(step.loops) for i, t in one.trajectories.items()}
    real = longest = longest_unbalanced = 0
    for minibatch in batch.minibatches():
        owners, lengths = zip(*map(held.get, minibatch), strict=True)
        chunks = np.bincount(owners, lengths, count).astype(int)
        moves = plan_moves(chunks)
        real, longest_unbalanced = real + chunks.sum(), longest_unbalanced + chunks.max()
        longest += (chunks - moves.sum(1) + moves.sum(0)).max()
    step.update, step.unbalanced, step.loops = real / count / longest, real / count / longest_unbalanced, None
    return step


def evaluation_seconds(count: int, seed: int, rebalance: bool) -> float:
    trials = 50 * count // 8
    specs = [
        EpisodeSpec(i, "validation", *divmod(i, trials), (seed, i), eval_temperature=1) for i in range(10 * trials)
    ]
    return roll_out(configure(count), specs, lambda _: FollowUp(), rebalance).seconds


def measure(repeats: int) -> list[Row]:
    rows = []
    for count in (8, 64, 512):
        steps = [training_step(count, seed) for seed in range(repeats if count < 512 else 1)]
        detail = f"The driver is {steps[0].driver:.0%} busy"
        if count < 512:
            waiting, fewer = (training_step(count, 0, f"rollout.envs_per_rank={n}", overlaps=False) for n in (ENVS, 8))
            overlapped = training_step(count, 0, "rollout.envs_per_rank=8")
            gain = evaluation_seconds(count, 0, rebalance=False) / evaluation_seconds(count, 0, rebalance=True)
            detail += (
                f". Without overlap {waiting.busy:.0%}. With 8 envs {overlapped.busy:.0%}, and {fewer.busy:.0%} "
                f"without overlap. Moving episodes makes an evaluation {gain:.2f} times as fast"
            )
        rows += [
            Row(f"Simulated: {count} GPUs busy in a rollout", [100 * s.busy for s in steps], "%", detail=detail),
            Row(
                f"Simulated: real passes in the update on {count} GPUs",
                [100 * step.update for step in steps],
                "%",
                at_least={8: 97, 64: 95}.get(count),
                detail=f"Without balancing {steps[0].unbalanced:.0%}",
            ),
        ]
    return rows
