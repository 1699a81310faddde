import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given
from hypothesis import strategies as st

from vla_rl import InputError
from vla_rl.envs.tabletop import camera
from vla_rl.envs.tabletop.env import StackEnv, TabletopEnv
from vla_rl.envs.tabletop.expert import expert_action
from vla_rl.envs.tabletop.suite import TabletopSettings, TabletopSuite

seeds = st.integers(0, 2**32)


@pytest.mark.filterwarnings("error")
def test_gymnasiums_checker():
    check_env(gymnasium.make("vla_rl/Tabletop-v0", task="pick_green", render_mode="rgb_array").unwrapped)


@given(seeds, st.integers(0, 3))
def test_the_expert_lifts_the_block_that_was_asked_for(seed, task):
    env = TabletopEnv(task)
    _, info = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        _, reward, terminated, truncated, _ = env.step(expert_action(env))
    assert terminated and reward == 1
    mujoco.mj_kinematics(env.model, env.data)
    assert env.data.body(info["instruction"].split()[-2]).xpos[2] > 0.07


@pytest.mark.parametrize("env", [TabletopEnv(0), StackEnv(0, 48)])
def test_a_chunk_ends_at_its_first_success(env):
    env.reset(seed=0)
    actions = [expert_action(env)]
    while not any(env.step(actions[-1])[2:4]):
        actions.append(expert_action(env))
    env.reset(seed=0)
    _, reward, terminated, _, info = env.step_chunk([*actions, *[np.array([1, 1, -1, -1])] * 8])
    assert (reward, terminated, info["success"], info["steps"]) == (1, True, True, len(actions))


@given(seeds, st.integers(0, 1))
def test_the_expert_stacks_and_the_stack_stands(seed, task):
    env = StackEnv(task, 48)
    _, info = env.reset(seed=seed)
    terminated = truncated = False
    while not (terminated or truncated):
        _, _, terminated, truncated, info = env.step(expert_action(env))
    assert terminated
    for _ in range(10):
        env.step([0, 0, 1, -1])
    _, _, top, _, _, _, base, _ = info["instruction"].split()
    assert env.data.body(top).xpos - env.data.body(base).xpos == pytest.approx([0, 0, 0.04], abs=0.015)


def test_a_block_that_is_still_held_is_not_stacked():
    env = StackEnv(0, 48)
    env.reset(seed=0)
    while (action := expert_action(env))[3] > 0 or env.target[2] < 0.05:
        env.step(action)
    assert not any(env.step([0, 0, -0.2, 1])[2] for _ in range(5))
    assert env.target - env.base == pytest.approx([0, 0, 0.04], abs=0.01)
    assert any(env.step([0, 0, 0, -1])[2] for _ in range(3))


@given(seeds, st.integers(1, 12))
def test_a_chunk_equals_its_steps_and_ignores_earlier_episodes(seed, horizon):
    actions = np.random.default_rng(seed).uniform(-1, 1, (8, 4))
    used, new = TabletopEnv(max_steps=horizon), TabletopEnv(max_steps=horizon)
    used.reset(seed=1)
    used.step_chunk(-actions)
    assert data_equivalence(used.reset(seed=seed), new.reset(seed=seed), exact=True)
    *chunked, info = used.step_chunk(actions)
    stepped = [new.step(action) for action in actions[:horizon]]
    assert info["steps"] == len(stepped) and chunked[3] == (horizon <= 8)
    assert data_equivalence(tuple(chunked), stepped[-1][:4], exact=True)


@pytest.mark.parametrize(("task", "colour"), [(0, (1, 0, 0)), (1, (0, 1, 0)), (2, (0, 0, 1)), (3, (1, 1, 0))])
def test_the_camera_shows_each_block_where_it_is(task, colour):
    env = TabletopEnv(task)
    for seed in range(20):
        env.reset(seed=seed)
        image = camera.wrist_view(env.model, env.data, np.array([0, 0, 0.19]), 32)
        x, y = env.target[:2] / 0.15 / np.tan(np.radians(42.5))  # its top face is 0.15 below the camera
        pixel = image[int(16 - 16 * y), int(16 + 16 * x)]
        assert tuple(pixel > pixel.max() / 2) == colour


def test_no_scene_is_in_both_splits():
    suite = TabletopSuite(TabletopSettings(suite="tabletop"))
    sampled = [
        suite.scene(split, task, trial).seed
        for split in ("train", "validation")
        for task in range(4)
        for trial in range(500)
    ]
    assert len(set(sampled)) == len(sampled)


@pytest.mark.parametrize(("action", "cause"), [([0, 0, np.nan, 0], "NaN"), ([0] * 7, "4 numbers")])
def test_bad_actions_are_refused(action, cause):
    env = TabletopEnv()
    env.reset()
    with pytest.raises(InputError, match=cause):
        env.step(action)
