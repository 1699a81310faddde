"""PPO as far as the driver goes: GAE, the ends of episodes, minibatches and recipes."""

import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from helpers import call_main
from vla_rl.algorithms.losses import clipped_loss, value_loss
from vla_rl.algorithms.ppo import EpisodeBatch, gae
from vla_rl.config.recipe import config_from, dotted, load_config, lora_learning_rates, to_yaml
from vla_rl.env_actor.actor import EnvActor
from vla_rl.envs import tabletop
from vla_rl.envs.tabletop.suite import PLATFORM
from vla_rl.episode import EpisodeSpec, Outcome, Transition
from vla_rl.jobs import TRAIN
from vla_rl.preflight.defaults import with_defaults
from vla_rl.suite import open_suite

HORIZON = 12
seeded = hypothesis_settings(derandomize=True, max_examples=40, deadline=None)


def episode(number, rewards, success=False, terminated=None, cutoff=None):
    spec, chunks = (
        EpisodeSpec(number, "train", 0, number, (number,), cutoff=cutoff),
        [Transition(r, 4) for r in rewards],
    )
    terminated = success if terminated is None else terminated
    return Outcome(spec, success, sum(rewards), 4 * len(rewards), terminated=terminated, chunks=chunks)


def estimated(outcomes, value=0.0, **settings):
    """The batch, with a critic that gives every observation the same value."""
    values = {"env.suite": "tabletop", "algorithm.name": "ppo", "algorithm.normalize_advantages": False}
    config = config_from(values | {key.replace("__", "."): own for key, own in settings.items()})
    batch = EpisodeBatch(iter(()), config, lambda task: HORIZON)
    for outcome in outcomes:
        batch.add(outcome)
    ends = {o.spec.id: value * (o.spec.id in batch.truncated()) for o in batch.outcomes}
    batch.estimate({o.spec.id: np.array([[value]] * len(o.chunks) + [[ends[o.spec.id]]]) for o in batch.outcomes})
    return batch


def test_gae_of_a_worked_example():
    advantages = gae(np.array([0, 0, 1]), np.array([0.5, 0.6, 0.7, 0]), 0.99, 0.95)
    assert advantages == pytest.approx([0.44683, 0.37515, 0.3], abs=1e-5)


@seeded
@given(st.integers(1, 20), st.floats(0, 1), st.integers(0, 99))
def test_gae_is_the_td_error_at_lambda_0_and_the_return_minus_the_value_at_1(length, gamma, seed):
    rewards, values = (np.random.default_rng([seed, n]).normal(size=n) for n in (length, length + 1))
    paid = np.append(rewards, values[-1])
    returns = [paid[i:] @ gamma ** np.arange(length + 1 - i) for i in range(length)]
    assert gae(rewards, values, gamma, 1) == pytest.approx(returns - values[:-1], abs=1e-9)
    assert gae(rewards, values, gamma, 0) == pytest.approx(rewards + gamma * values[1:] - values[:-1], abs=1e-9)


@pytest.mark.parametrize(("time_limit", "at_horizon"), [("truncates", 0.495), ("terminates", 0)])
def test_a_termination_is_never_bootstrapped_and_a_cutoff_always_is(time_limit, at_horizon):
    outcomes = [episode(0, [0, 1], success=True), episode(1, [0], terminated=True), episode(2, [0, 0], cutoff=8)]
    outcomes += [episode(3, [0] * 3), episode(4, [0] * 3, cutoff=40), episode(5, [0, 0, 1], success=True)]
    [targets] = estimated(outcomes, 0.5, algorithm__time_limit=time_limit).minibatches()
    last_returns = [own.returns[-1, 0] for own in targets.values()]
    assert last_returns == pytest.approx([1, 0, 0.495, at_horizon, at_horizon, 1])


def test_a_batch_in_which_everything_fails_is_learnt_from():
    batch = estimated([episode(i, [0] * 3) for i in range(4)], 0.5, algorithm__time_limit="terminates")
    assert batch.has_signal and all(own.advantages.max() < 0 for own in batch.minibatches()[0].values())


def test_a_lost_episode_is_never_learnt_from():
    lost = [episode(1, [])._replace(fault="crash"), episode(2, [])._replace(skipped="unplayable")]
    batch = estimated([episode(0, [1], success=True), *lost])
    assert list(batch.minibatches()[0]) == [0] and batch.num_sampled == 3 and len(list(batch.warnings())) == 2


@seeded
@given(st.lists(st.integers(1, 6), min_size=2, max_size=9), st.integers(1, 30), st.randoms())
def test_each_epoch_has_every_chunk_once_in_whatever_order_episodes_finish(lengths, size, random):
    outcomes = [episode(i, [0] * (n - 1) + [i % 3], success=i % 3 > 0) for i, n in enumerate(lengths)]
    settings = {"train__minibatch_chunks": size, "algorithm__passes": 3, "algorithm__normalize_advantages": True}

    def rows(finished):
        return [
            [(i, j, a) for i, own in minibatch.items() for j, [a] in zip(own.chunks, own.advantages, strict=True)]
            for minibatch in estimated(finished, 0.2, **settings).minibatches()
        ]

    minibatches = rows(outcomes)
    assert minibatches == rows(random.sample(outcomes, len(outcomes)))
    assert max(map(len, minibatches)) <= min(size, min(map(len, minibatches)) + 1)
    count = len(minibatches) // 3
    epochs = [sorted(itertools.chain(*minibatches[i * count : (i + 1) * count])) for i in range(3)]
    assert epochs[0] == epochs[1] == epochs[2] and Counter(i for i, _, _ in epochs[0]) == dict(enumerate(lengths))
    advantages = [advantage for _, _, advantage in epochs[0]]
    assert (np.mean(advantages), np.std(advantages, ddof=1)) == pytest.approx((0, 1), abs=1e-3)
    if count > 1 and sum(lengths) > 12:
        assert minibatches[:count] != minibatches[count : 2 * count]


@pytest.mark.parametrize("subtracted", [True, False])
def test_a_dense_reward_does_not_pay_for_delaying_success(subtracted):
    outcomes = [episode(0, [2, 3], success=True), episode(1, [2, 2, 2]), episode(2, [2, 2, 3], success=True)]
    [targets] = estimated(outcomes, algorithm__subtract_idle_reward=subtracted).minibatches()
    quick, failed, slow = (own.returns[0, 0] for own in targets.values())
    assert (quick > slow > failed) if subtracted else (slow > failed > quick)


def test_a_success_that_the_env_does_not_pay_is_worth_1():
    assert estimated([episode(0, [0, 0], success=True)]).minibatches()[0][0].returns[-1, 0] == 1


def test_the_value_clip_fraction_counts_values_that_moved_too_far():
    values, old, returns = torch.tensor([[0.1, 0.5, -0.5, 30.0]]), torch.zeros(1, 4), torch.ones(1, 4)
    loss, clipped = value_loss(values, old, returns, 0.2, 10)
    assert loss[0].tolist() == pytest.approx([0.9**2 / 2, 0.8**2 / 2, 1.5**2 / 2, 10 * (29 - 5)])
    assert clipped.tolist() == [[False, True, True, True]]


def test_the_dual_clip_caps_only_a_negative_advantages_loss():
    loss, _ = clipped_loss(torch.tensor([[5.0], [5.0], [2.0]]).log(), torch.tensor([-2.0, 2.0, -2.0]), 0.2, 0.2, 3)
    assert loss.flatten().tolist() == pytest.approx([6, -2.4, 4])


def test_a_reset_in_one_slot_does_not_step_the_others():
    def states(with_resets):
        settings = dotted(load_config("tabletop+ppo", ["model.num_images=1"]))
        actor, spec = EnvActor(settings, PLATFORM, PLATFORM.preprocessor), EpisodeSpec(0, "train", 0, 0, (0,))
        commands = [spec, *np.random.default_rng(0).uniform(-1, 1, (5, 4, 4))]
        others = [{1: replace(spec, id=i, trial=i)} if with_resets else {} for i in range(1, 7)]
        replies = [actor.serve(other | {0: own})[0][0] for own, other in zip(commands, others, strict=True)]
        return [(reply.steps, *reply.observation.proprio) for reply in replies]

    assert states(True) == states(False)


def test_ppo_takes_each_recipes_published_settings():
    oft, pi05 = load_config("libero_10+ppo+8x80gb"), load_config("libero_10_pi05+8x80gb+ppo")
    assert (oft.model.lora_rank, oft.critic.level, oft.critic.lr, oft.memory.trajectory_gib) == (32, "action", 3e-3, 16)
    assert (pi05.algorithm.ratio, pi05.algorithm.passes, pi05.critic.lr, pi05.train.lr) == ("chunk", 4, 1e-4, 5e-6)
    assert load_config("robotwin2_lift_pot+ppo").train.episodes == 1024
    assert lora_learning_rates(load_config("libero_130+ppo"))["train.lr"] == 1e-4


@pytest.mark.parametrize("recipe", ["maniskill_push_cube", "robotwin2_lift_pot", "libero_spatial"])
@pytest.mark.parametrize("added", ["+ppo", "+ppo+1x24gb", "+1x24gb+ppo"])
def test_ppo_follows_the_kind_that_the_user_names(recipe, added, tmp_path):
    def method(config):
        sections = ("algorithm.", "critic.", "rollout.", "train.", "model.lora", "model.freeze", "model.noise")
        return {key: value for key, value in dotted(config).items() if key.startswith(sections)}

    (tmp_path / "under.yaml").write_text(f"base: {recipe}\nmodel.kind: flow")
    (tmp_path / "over.yaml").write_text(f"base: {recipe}{added}\nmodel.kind: flow")
    flow = method(load_config(f"libero_spatial_pi05{added}"))
    assert method(load_config(recipe + added, ["model.kind=flow"])) == flow
    assert method(load_config(f"{tmp_path}/under.yaml{added}")) == method(load_config(f"{tmp_path}/over.yaml")) == flow
    assert method(load_config(recipe + added, ["model.kind=openvla"])) == method(load_config(recipe + added)) != flow


def test_a_users_own_kind_gets_no_settings_of_openvla_oft():
    config = load_config("robotwin2_lift_pot+ppo", ["model.kind=own.py:Kind"])
    assert (config.algorithm.name, config.model.lora_rank, config.rollout.temperature) == ("ppo", None, 1)


def test_openvla_ofts_settings_are_refused_for_a_checkpoint_of_another_kind(refusal):
    flow = Path(tabletop.__file__).with_name("flow_checkpoint")
    job = ["maniskill+ppo", "env.suite=tabletop", "device=cpu", f"model.path={flow}"]
    assert "Add model.kind=flow" in refusal("train", *job)
    assert "Add model.kind=flow" in refusal("plan", "--gpus", "1", *job)
    assert "critic:\n  level: chunk" in call_main("train", "--dry-run", *job, "model.kind=flow").stdout


@pytest.mark.parametrize(
    ("settings", "subtracted"),
    [("", False), ("env.reward=dense", True), ("env.reward=dense env.success_at_end=true", False)],
)
def test_the_idle_reward_is_subtracted_only_where_delaying_a_success_would_pay(settings, subtracted):
    config = load_config("maniskill_push_cube+ppo", settings.split())
    assert with_defaults(config, TRAIN, open_suite(config.env), None).algorithm.subtract_idle_reward == subtracted


def test_a_users_file_keeps_its_settings_under_ppo(tmp_path):
    (tmp_path / "own.yaml").write_text("base: tabletop\ntrain.lr: 7e-4\nalgorithm.advantage: rloo")
    config = load_config(f"{tmp_path}/own.yaml+ppo")
    assert (config.algorithm.name, config.algorithm.advantage, config.train.lr) == ("ppo", "gae", 7e-4)
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert dotted(load_config(f"{tmp_path}/config.yaml")) == dotted(config)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("ppo", "as in tabletop+ppo"),
        ("tabletop critic.lr=1e-3", "GRPO does not read critic.lr. Add +ppo"),
        ("tabletop algorithm.advantage=gae", "needs a critic"),
        ("tabletop+ppo train.groups=4", "train.episodes"),
        ("tabletop+ppo algorithm.advantage=rloo", "needs groups"),
        ("tabletop+ppo critic.level=action algorithm.ratio=chunk", "critic.level=chunk"),
        ("tabletop+ppo algorithm.gamma=1.5", "algorithm.gamma"),
    ],
)
def test_settings_that_contradict_the_algorithm_are_refused(refusal, words, cause):
    assert cause in refusal("train", *words.split())


def test_a_policy_without_embeddings_is_refused(monkeypatch, refusal):
    monkeypatch.setattr("vla_rl.models.openvla_oft.checkpoint.OFTCheckpoint.returns_embeddings", False)
    assert "docs/new-policy.md" in refusal("train", "tabletop+ppo")
