import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from vla_rl.config.recipe import config_from
from vla_rl.rollout.trajectory import Outcome
from vla_rl.training.groups import Batch, sample_groups


def play(batch, succeeds, order):
    """Finishes the running episodes in a random order. Returns the ids that were to be forgotten."""
    running, forgotten = batch.first_episodes(), []
    while running:
        spec = running.pop(order.randrange(len(running)))
        reaction = batch.add(Outcome(spec, succeeds(spec), float(succeeds(spec)), 1))
        running += reaction.start
        forgotten += reaction.forget
    return forgotten


def settings(**values):
    return config_from({"env.suite": "tabletop", "algorithm.group_size": 4} | values)


@given(st.integers(0, 1000), st.floats(0, 1), st.integers(1, 6), st.integers(0, 3))
def test_the_batch_is_the_samplers_first_mixed_groups_whatever_finishes_first(seed, rate, groups, top_up):
    def succeeds(spec):
        return random.Random(f"{seed} {spec.id}").random() < rate

    offered = list(itertools.islice(sample_groups([0, 2], 5, 4, seed), groups * (1 + top_up)))
    mixed = [group for group in offered if len(set(map(succeeds, group))) == 2][:groups]
    played = offered.index(mixed[-1]) + 1 if len(mixed) == groups else len(offered)

    sampler = sample_groups([0, 2], 5, 4, seed)
    batch = Batch(sampler, settings(**{"train.groups": groups, "train.top_up": top_up}))
    forgotten = play(batch, succeeds, random.Random(seed))
    kept = [episode for minibatch in batch.minibatches(3) for episode in minibatch]
    assert kept == [spec.id for group in mixed for spec in group]
    assert sorted(kept + forgotten) == list(range(4 * played))
    assert next(sampler)[0].id == 4 * played
    assert batch.has_signal == bool(mixed)
    for minibatch in batch.minibatches(3):
        assert all(
            (minibatch[spec.id] > 0) == succeeds(spec) for group in mixed for spec in group if spec.id in minibatch
        )


def test_a_policy_that_mostly_succeeds_costs_one_more_group_for_each_dropped_one():
    def succeeds(spec):
        return random.Random(spec.id).random() < 0.9

    batch = Batch(sample_groups(range(10), 1000, 8, 0), config_from({"env.suite": "tabletop"}))
    play(batch, succeeds, random.Random(0))
    assert len(batch.kept) == 64 and len(batch.outcomes) == 8 * (64 + len(batch.dropped))
    assert all(outcome.success for group in batch.dropped for outcome in group)
    assert 1.5 < len(batch.outcomes) / (64 * 8) < 2  # 57% of groups are mixed, so 1.76 is expected


def test_without_the_filter_every_group_is_kept():
    batch = Batch(sample_groups([0], 5, 4, 0), settings(**{"train.groups": 3, "algorithm.filter": False}))
    assert play(batch, lambda spec: False, random.Random(0)) == []
    assert len(batch.kept) == 3 and not batch.has_signal


@given(st.integers(0, 1000))
def test_an_epoch_visits_each_scene_once_and_each_episode_has_its_own_noise(seed):
    groups = list(itertools.islice(sample_groups([1, 3], 10, 4, seed), 40))
    scenes = [{(spec.task, spec.trial) for spec in group}.pop() for group in groups]
    assert all(len({(spec.task, spec.trial) for spec in group}) == 1 for group in groups)
    assert sorted(scenes[:20]) == sorted(scenes[20:]) == list(itertools.product([1, 3], range(10)))
    assert scenes[:20] != scenes[20:]
    assert len({spec.sample_seed for group in groups for spec in group}) == 160
