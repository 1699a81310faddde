"""How busy 8, 64 and 512 GPUs would be in a training step. A simulation: the product's scheduling, with made-up delays.

The real sampler, filter, dealer and streams run on clocks of their own. Only the simulators, the model and Ray are
stood in for, by the delays below.
"""

import heapq
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from unittest import mock

import numpy as np

from benchmarks.speed.rows import Row
from vla_rl.config.recipe import load_config
from vla_rl.config.schema import Config
from vla_rl.rollout import stream
from vla_rl.rollout.dealer import Dealer
from vla_rl.rollout.host import Reply
from vla_rl.rollout.trajectory import Reaction
from vla_rl.suite import EpisodeSpec
from vla_rl.training.groups import Batch, sample_groups

# Seconds. The model's are for 7B at 45% of an H100; the simulator's for LIBERO drawn on a GPU.
CALL, OBSERVATION = 0.025, 0.012
CHUNK, RESET, TASK_SWITCH = 0.06, 0.15, 1.0
RAY_CALL = 0.001  # of the driver's time
ENVS, GROUPS_A_RANK, MINIBATCH_A_RANK = 8, 8, 16  # the 8 x 80 GB recipe, grown with the ranks
TASKS, HORIZON = 10, 65  # chunks


def fate(spec: EpisodeSpec) -> tuple[int, bool]:
    """An episode's chunks and success. Scenes differ in their chance, so that a third of the groups is dropped."""
    chance = np.random.default_rng([spec.task, spec.trial]).beta(1, 0.6)
    luck, length = np.random.default_rng(spec.sample_seed).random(2)
    return (int(15 + 2 * spec.task + 10 * length), True) if luck < chance else (HORIZON, False)


class FakeRank:
    """The clock, the pool and the policy of one stream."""

    def __init__(self) -> None:
        self.now = self.inferring = 0.0
        self.slots = [[slot] for slot in range(ENVS)]
        self.waiting: dict[int, tuple[float, Reply]] = {}
        self._episodes: dict[int, list] = {}

    def monotonic(self) -> float:
        return self.now

    perf_counter = monotonic

    def idle_actors(self) -> list[int]:
        return [slot for slot in range(ENVS) if slot not in self.waiting]

    def send(self, slot: int, orders: dict) -> None:
        if isinstance(spec := orders[slot], EpisodeSpec):
            switch = slot in self._episodes and self._episodes[slot][0] != spec.task
            self._episodes[slot] = [spec.task, *fate(spec)]
            self.waiting[slot] = (self.now + RESET + TASK_SWITCH * switch, Reply("seen"))
            return
        episode = self._episodes[slot]
        episode[1] -= 1
        reply = Reply("seen", 0.0, 8) if episode[1] else Reply(None, float(episode[2]), 8, episode[2], episode[2])
        self.waiting[slot] = (self.now + CHUNK, reply)

    def receive(self, timeout: float) -> tuple[dict[int, Reply], dict]:
        self.now = max(self.now, min(self.now + timeout, *(due for due, _ in self.waiting.values())))
        return {slot: self.waiting.pop(slot)[1] for slot, (due, _) in list(self.waiting.items()) if due <= self.now}, {}

    def act(self, observations: list, *_: object) -> list:
        seconds = CALL + OBSERVATION * len(observations)
        self.now, self.inferring = self.now + seconds, self.inferring + seconds
        return [SimpleNamespace(actions=None, record=None, logprobs=None)] * len(observations)


def play(config: Config, specs: list[EpisodeSpec], react: Callable, rebalance: bool) -> SimpleNamespace:
    """As `Ranks.play`."""
    count = config.ranks
    ranks = [FakeRank() for _ in range(count)]
    streams = [stream.Stream(rank, rank, config) for rank in ranks]
    dealer = Dealer(count, ENVS, rebalance)
    dealer.follow(Reaction(specs))
    now, calls, idle, answers = 0.0, 0, set(range(count)), []
    with mock.patch.object(stream, "time"):
        while any(dealer.unfinished):
            for number in [number for number in idle if dealer.unfinished[number]]:
                idle.remove(number)
                now, calls = now + RAY_CALL, calls + 1
                stream.time, ranks[number].now = ranks[number], now
                news = streams[number].follow(dealer.errand(number))
                heapq.heappush(answers, (ranks[number].now, number, news))
            answered, number, news = heapq.heappop(answers)
            now = max(now, answered)
            idle.add(number)
            dealer.hear(number, len(news.outcomes), news.given_back)
            for outcome in news.outcomes:
                dealer.follow(react(outcome))
    busy = sum(rank.inferring for rank in ranks) / count / now
    return SimpleNamespace(seconds=now, busy=busy, driver=calls * RAY_CALL / now, streams=streams)


def configure(count: int, *settings: str) -> Config:
    sizes = [f"ranks={count}", f"train.groups={GROUPS_A_RANK * count}", f"env.max_steps={8 * HORIZON}"]
    return load_config("tabletop_plain", [*sizes, "train.top_up=3", *settings])


def training_step(count: int, seed: int, *settings: str) -> SimpleNamespace:
    config = configure(count, *settings)
    batch = Batch(sample_groups(range(TASKS), 1000, 8, seed), config)
    step = play(config, batch.first_episodes(), batch.add, rebalance=False)
    # In each minibatch, every rank makes as many passes as the one with the most chunks.
    held = {i: (rank, len(t.chunks)) for rank, one in enumerate(step.streams) for i, t in one.trajectories.items()}
    real = padded = 0
    for minibatch in batch.minibatches(MINIBATCH_A_RANK * count):
        chunks = Counter()
        for rank, length in map(held.get, minibatch):
            chunks[rank] += length
        real, padded = real + chunks.total(), padded + count * max(chunks.values())
    step.update, step.streams = real / padded, None
    return step


def evaluation_seconds(count: int, seed: int, rebalance: bool) -> float:
    trials = 50 * count // 8
    specs = [
        EpisodeSpec(i, "validation", *divmod(i, trials), (seed, i), eval_temperature=1) for i in range(10 * trials)
    ]
    return play(configure(count), specs, lambda _: Reaction(), rebalance).seconds


def measure(repeats: int) -> list[Row]:
    rows = []
    for count in (8, 64, 512):
        steps = [training_step(count, seed) for seed in range(repeats if count < 512 else 1)]
        detail = f"{steps[0].update:.0%} of the update's passes are real; the driver is {steps[0].driver:.0%} busy"
        if count < 512:
            unfiltered = training_step(count, 0, "algorithm.filter=false").busy
            gain = evaluation_seconds(count, 0, rebalance=False) / evaluation_seconds(count, 0, rebalance=True)
            detail += (
                f". Without the filter, {unfiltered:.0%}. Moving episodes makes an evaluation {gain:.2f} times as fast"
            )
        rows.append(
            Row(f"Simulated: {count} GPUs busy in a rollout", [100 * s.busy for s in steps], "%", detail=detail)
        )
    return rows
