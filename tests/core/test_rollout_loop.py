"""The rollout loop with the real policy and simulators, all in this process."""

import itertools
import random
from types import SimpleNamespace

from helpers import SHIPPED
from vla_rl import load_policy
from vla_rl.config.recipe import dotted, load_config
from vla_rl.driver.evaluate import _specs
from vla_rl.driver.scheduler import Scheduler
from vla_rl.env_actor.actor import EnvActor
from vla_rl.episode import EpisodeSpec, Reaction
from vla_rl.learner.rollout.loop import RolloutLoop
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.plan import resolve_for
from vla_rl.suite import open_suite
from vla_rl.utils.failures import Failure


def tabletop(settings):
    config = load_config("tabletop", settings)
    return resolve_for(config, Hardware(2, 0), open_suite(config.env), {})


class UnevenPool:
    """`EnvPool` without Ray. Its hosts answer in a random order, as simulators of uneven speed do."""

    def __init__(self, config, platform, count):
        self.slots = [[actor] for actor in range(count)]
        self.hosts = [EnvActor(dotted(config), platform, platform.preprocessor) for _ in range(count)]
        self.waiting, self.order = {}, random.Random(0)

    def idle_actors(self):
        return [actor for actor in range(len(self.hosts)) if actor not in self.waiting]

    def send(self, actor, orders):
        self.waiting[actor] = orders

    def receive(self, timeout):
        ready = [actor for actor in self.waiting if self.order.random() < 0.8]
        return {actor: self.hosts[actor].serve(self.waiting.pop(actor))[0][actor] for actor in ready}, {}


def evaluate(*settings):
    """The outcomes on seven simulators, and how many observations went through the model."""
    config, policy = tabletop([*settings, "model.num_images=1"]), load_policy(SHIPPED)
    act, rows = policy.act, []
    policy.act = lambda observations, *rest: (rows.append(len(observations)), act(observations, *rest))[1]
    suite = open_suite(config.env)
    pool = UnevenPool(config, suite.platform, 7)
    stream = RolloutLoop(policy, pool, config)
    outcomes = stream.advance(_specs(SimpleNamespace(config=config, suite=suite), ["validation"], None))[0]
    while pool.waiting:
        outcomes += stream.advance([])[0]
    assert not stream.trajectories
    return outcomes, sum(rows), suite.platform.chunk_length


def test_500_trials_on_7_simulators_are_each_played_once():
    outcomes, _, _ = evaluate("eval.trials=125", "env.max_steps=1")
    assert sorted((o.spec.task, o.spec.trial) for o in outcomes) == list(itertools.product(range(4), range(125)))


def test_a_sampled_evaluation_follows_from_its_scenes_and_temperature_alone(monkeypatch):
    def first_chunks(*settings):
        chunks = set()
        monkeypatch.setattr(UnevenPool, "send", lambda pool, actor, orders: spy(chunks, pool, actor, orders))
        evaluate("eval.trials=1", "env.max_steps=1", "deterministic=true", *settings)
        return chunks

    def spy(chunks, pool, actor, orders):
        chunks.update(order.tobytes() for order in orders.values() if not isinstance(order, EpisodeSpec))
        pool.waiting[actor] = orders

    sampled = first_chunks("eval.temperature=1", "eval.tasks=[1,2]")
    training = ["seed=5", "rollout.temperature=9", "rollout.noise_correlation=0.1"]
    assert set() < first_chunks("eval.temperature=1", "eval.tasks=[2]", *training) < sampled
    assert not first_chunks("eval.temperature=9", "eval.tasks=[2]") & sampled


def test_scenes_that_always_fault_do_not_hold_up_those_in_their_actor():
    class OneActor(UnevenPool):
        def receive(self, timeout):
            orders = self.waiting.pop(0)
            for spec in orders.values():
                if getattr(spec, "trial", None) == 1:
                    events.append("fault")
                    episode = {"name": "a task"} | vars(spec)
                    return {}, {0: Failure("env actor 0", "death", "died", "resetting", episode=episode)}
            events.append("served")
            return self.hosts[0].serve(orders)[0], {}

    config, events = tabletop(["model.num_images=1", "eval.trials=3", "env.max_steps=4"]), []
    suite = open_suite(config.env)
    pool = OneActor(config, suite.platform, 1)
    pool.slots = [range(64)]
    stream = RolloutLoop(load_policy(SHIPPED), pool, config)
    outcomes = stream.advance(_specs(SimpleNamespace(config=config, suite=suite), ["validation"], None))[0]
    while pool.waiting:
        outcomes += stream.advance([])[0]
    assert len(outcomes) == 12 and all(bool(o.fault) == (o.spec.trial == 1) for o in outcomes)
    assert events == ["fault"] * 4 + ["served"] * 2 + ["fault"] * 8


def test_queued_episodes_move_to_idle_ranks_and_end_as_they_would_have():
    def play(rebalance):
        pools = [UnevenPool(config, suite.platform, 2) for _ in range(3)]
        streams, scheduler, outcomes = (
            [RolloutLoop(policy, pool, config) for pool in pools],
            Scheduler(3, 2, rebalance),
            [],
        )
        scheduler.follow(Reaction([EpisodeSpec(3 * i, "validation", i % 4, i) for i in range(10)]))  # all for rank 0
        while any(scheduler.unfinished):
            for rank in filter(scheduler.unfinished.__getitem__, range(3)):
                response = streams[rank].follow(scheduler.request(rank))
                scheduler.hear(rank, len(response.outcomes), response.given_back)
                outcomes += [(outcome.spec.id, outcome, rank) for outcome in response.outcomes]
        return list(zip(*sorted(outcomes), strict=True))[1:]

    config, policy = tabletop(["model.num_images=1", "deterministic=true"]), load_policy(SHIPPED)
    suite = open_suite(config.env)
    (fixed, on_one), (moved, on_three) = play(rebalance=False), play(rebalance=True)
    assert moved == fixed and len(fixed) == 10 and set(on_one) == {0} and set(on_three) == {0, 1, 2}


def test_batches_that_the_gpu_has_not_finished_change_no_episode():
    class Late(list):
        def is_ready(self):
            answers.append(order.random() < 0.2)
            return answers[-1]

    def play(kind):
        policy = load_policy(SHIPPED)
        policy.act = lambda *arguments, act=policy.act: kind(act(*arguments))
        stream = RolloutLoop(policy, UnevenPool(config, suite.platform, 5), config)
        outcomes = stream.advance(EpisodeSpec(i, "train", i % 4, i, sample_seed=(i,)) for i in range(12))[0]
        while stream.is_busy:
            outcomes += stream.advance([])[0]
        logprobs = {i: [c.logprobs.tobytes() for c in episode.chunks] for i, episode in stream.trajectories.items()}
        return sorted(outcomes, key=lambda outcome: outcome.spec.id), logprobs

    config = tabletop(["model.num_images=1", "deterministic=true", "rollout.noise_correlation=0"])
    suite, order, answers = open_suite(config.env), random.Random(0), []
    outcomes, logprobs = play(list)
    assert play(Late) == (outcomes, logprobs) and len(logprobs) == 12 and set(answers) == {True, False}


def test_the_model_sees_live_chunks_alone():
    outcomes, rows, chunk_length = evaluate("eval.trials=5")
    chunks = [-(-outcome.steps // chunk_length) for outcome in outcomes]
    assert rows == sum(chunks) and min(chunks) < max(chunks)
