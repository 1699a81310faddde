"""The real LIBERO: it equals the stock env, and leaves the caller's process and home folder alone."""

import json
import os
import sys
import uuid
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.utils.passive_env_checker import env_render_passive_checker
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from helpers import PLUGINS, ROOT, SHARED, need, python, run
from vla_rl import InputError
from vla_rl.envs.libero import assets, benchmark, gl
from vla_rl.envs.libero.suite import LiberoSettings, LiberoSuite

pytestmark = pytest.mark.usefixtures("libero")
GOLDEN_EPISODES = [
    "libero_10_task0_init0_success",
    "libero_goal_task7_init1_success",
    "libero_goal_task8_init2_success",
    "libero_object_task0_init3_success",
    "libero_object_task1_init0_failure",
    "libero_spatial_task0_init0_success",
]


@pytest.fixture(scope="module")
def stove(libero):
    with gymnasium.make("vla_rl/Libero-v0", suite="libero_goal", task="turn_on_the_stove", max_steps=12) as env:
        yield env


@pytest.fixture(scope="module")
def ramekin(libero):
    with gymnasium.make("vla_rl/Libero-v0", task=5, cameras=["agentview"], render_mode="rgb_array") as env:
        yield env.unwrapped
    env.close()  # a second time


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.long] * n.startswith(("libero_10", "libero_goal", "libero_object_task1")))
        for n in GOLDEN_EPISODES
    ],
)
def test_golden_episodes_replay_on_a_new_and_on_a_used_simulator(name):
    folder = SHARED / "libero" / "golden"
    need(folder.is_dir(), "the reference data in ../shared is absent")
    episode = json.loads((folder / f"{name}.json").read_text())
    actions = episode["actions"]
    env = gymnasium.make("vla_rl/Libero-v0", suite=episode["suite"], task=episode["task_id"], max_steps=600).unwrapped
    with env:
        for used in (False, True):
            if used:
                env.reset(seed=99)
                env.step_chunk([[0.5, 0.2, -0.3, 0.1, 0, 0.2, 1]] * 8)
            seen = {"first": env.reset(seed=episode["env_seed"], options={"trial": episode["init_state_index"]})[0]}
            assert_array_equal(env.data.qpos, episode["settled_qpos"])
            assert_array_equal(seen["first"]["proprio"], episode["first_proprio"])
            steps = 0
            for chunk in (actions[:5], actions[5:] + actions[-3:] * bool(episode["success_step"])):
                seen["last"], _, terminated, _, info = env.step_chunk(chunk)
                steps += info["steps"]
                assert_array_equal(seen["last"]["proprio"], episode["proprio_after_each_action"][steps - 1])
            assert (steps if terminated else None) == episode["success_step"]
            assert_array_equal(env.data.qpos, episode["final_qpos"])
            for key, file in episode["frames"].items():
                when, camera = key.removesuffix("_image").split("/")
                assert_array_equal(seen[when]["images"][camera], np.asarray(Image.open(folder / file))[::-1, ::-1])


@pytest.mark.parametrize("size", [256, pytest.param(360, marks=pytest.mark.long)])
def test_states_and_pixels_equal_the_stock_envs(size):
    """This task has a drawer that starts open, which shifts the fixtures' sampled positions."""
    done = run(sys.executable, ROOT / "tests" / "libero_stock_worker.py", size)
    assert "states and pixels are identical" in done.stdout


@pytest.mark.long
def test_each_suite_loads():
    done = run(sys.executable, ROOT / "benchmarks" / "libero_tasks.py", "--every", 45)
    assert "6 tasks loaded" in done.stdout


def test_tasks_prompts_and_initial_states_equal_hf_liberos_own(tmp_path):
    (tmp_path / "config.yaml").write_text("{}")
    source = """
import numpy as np, torch
from libero.libero.benchmark import get_benchmark
from vla_rl.envs.libero import benchmark as ours
from vla_rl.platforms import libero_instruction
count = 0
for suite in ours.HORIZONS:
    for name, task in zip(ours.task_names(suite), get_benchmark(suite)().tasks, strict=True):
        assert (name, libero_instruction(name)) == (task.name, task.language)
        states = torch.load(ours.package_folder() / "init_files" / suite / task.init_states_file, weights_only=False)
        assert np.array_equal(ours.initial_states(suite, name), states)
        count += 1
assert count == 130
"""
    python(source, env={"LIBERO_CONFIG_PATH": tmp_path})


@pytest.mark.filterwarnings("error::UserWarning")
def test_gymnasiums_checker(ramekin):
    """Its checks of `render` and `close` would each build another simulator, so they are made on this one."""
    check_env(ramekin, skip_render_check=True, skip_close_check=True)
    assert env_render_passive_checker(ramekin).shape == (256, 256, 3)


def test_the_dropped_bowl_settles_on_its_ramekin(ramekin, monkeypatch):
    """On newer MuJoCo it lands on the rim, and the task's score falls from 98% to 12%."""
    monkeypatch.setattr(ramekin, "cameras", ())
    bowl, base = (ramekin.data.body(f"{name}_1_main") for name in ("akita_black_bowl", "glazed_rim_porcelain_ramekin"))
    for trial in (0, 25, 49):
        ramekin.reset(options={"trial": trial})
        assert_allclose(bowl.xpos - base.xpos, [-0.0145, 0.0005, 0.035], atol=0.002)


def test_a_trial_does_not_depend_on_the_episodes_before_it(stove):
    """A stored initial state leaves out where the stove stands."""
    env = stove.unwrapped
    images, places = env.reset(options={"trial": 7})[0]["images"], env.model.body_pos.copy()
    for seed in range(1, 6):
        env.simulation.reset(seed, None)
        env.simulation.step(np.ones(7), lambda: None)
        assert not np.array_equal(env.model.body_pos, places)
    assert data_equivalence(env.reset(options={"trial": 7})[0]["images"], images, exact=True)
    assert_array_equal(env.model.body_pos, places)


def test_before_it_settles_a_trial_is_its_stored_row(stove, monkeypatch):
    env, stored = stove.unwrapped, benchmark.initial_states("libero_goal", "turn_on_the_stove")
    monkeypatch.setattr(env, "_settle_steps", 0)
    monkeypatch.setattr(env, "cameras", ())
    for trial in (0, 49):
        env.reset(options={"trial": trial})
        assert_array_equal([env.data.time, *env.data.qpos, *env.data.qvel], stored[trial])
    assert len(np.unique(stored, axis=0)) == 50


def test_a_chunk_ends_at_its_first_success_even_if_that_would_not_last(stove, monkeypatch):
    stove.reset(options={"trial": 3})
    monkeypatch.setattr(stove.unwrapped.simulation, "succeeded", iter([False, False, True, False]).__next__)
    _, reward, terminated, truncated, info = stove.unwrapped.step_chunk([[0, 0, -1, 0, 0, 0, -1]] * 8)
    assert (reward, terminated, truncated, info["success"], info["steps"]) == (1, True, False, True, 3)


def test_an_episode_ends_at_its_horizon_and_does_not_reset_itself(stove):
    seen, info = stove.reset(options={"trial": 3})
    assert info["instruction"] == "turn on the stove"
    assert seen in stove.observation_space and set(seen["images"]) == {"agentview", "robot0_eye_in_hand"}
    last, reward, terminated, truncated, info = stove.unwrapped.step_chunk([[0, 0, -1, 0, 0, 0, -1]] * 16)
    assert (reward, terminated, truncated, info["steps"]) == (0, False, True, 12)
    assert last["proprio"][2] < seen["proprio"][2] - 0.05


def test_fresh_initial_states_are_seeded_new_and_spread_like_the_benchmarks(stove):
    simulation = stove.unwrapped.simulation

    def start(seed):
        simulation.reset(seed, None)
        return simulation.data.qpos.copy()

    np.random.seed(5)
    fresh = np.array([start(seed) for seed in range(50)])
    assert np.random.rand() == np.random.RandomState(5).rand()  # the caller's generator is untouched
    assert_array_equal(start(7), fresh[7])
    stored = benchmark.initial_states("libero_goal", "turn_on_the_stove")[:, 1 : 1 + fresh.shape[1]]
    assert np.abs(fresh[:, None] - stored).max(-1).min() > 1e-3
    assert_allclose(fresh.mean(0), stored.mean(0), atol=0.015)
    assert_allclose(fresh.std(0), stored.std(0), atol=0.008)


def test_the_training_protocols():
    fresh, peers = (LiberoSuite(LiberoSettings(suite="libero_10", train_starts=s)) for s in ("fresh", "benchmark"))
    assert fresh.scene("train", 2, 7).options == {} and fresh.scene_count("train") == 1000
    assert peers.scene("train", 2, 7) == fresh.scene("validation", 2, 7) and peers.scene_count("train") == 50
    assert fresh.max_steps == 520


def test_evaluating_fresh_initial_states_uses_neither_the_benchmarks_nor_trainings():
    suite = LiberoSuite(LiberoSettings(suite="libero_goal", eval_starts="fresh"))
    scenes = [suite.scene(split, 7, trial) for split in ("train", "validation") for trial in range(60)]
    assert len({scene.seed for scene in scenes}) == 120 and not any(scene.options for scene in scenes)
    assert suite.fit_trials(60) == 60 and suite.protocol(60)["eval_starts"] == "fresh"


@pytest.mark.parametrize("task", [7, 8])
def test_the_expert_solves_its_tasks(task):
    """Its actions are noisy, and about one episode in ten fails, so a majority must succeed."""
    suite, successes = LiberoSuite(LiberoSettings(suite="libero_goal", fidelity="fast", max_steps=120)), 0
    with suite.make_env(task, []) as env:
        for trial in range(5):
            suite.demonstration_scene(task, trial).reset(env)
            expert, terminated, truncated = suite.expert(env, np.random.default_rng(trial)), False, False
            while not (terminated or truncated):
                _, _, terminated, truncated, _ = env.step(suite.platform.to_env(expert()[1]))
            if (successes := successes + terminated) == 3:
                break
    assert successes == 3


def test_tasks_without_an_expert_are_refused(refusal):
    assert "only for train.tasks=[7,8]" in refusal("collect", "libero_goal", "collect.source=expert", "train.tasks=6,7")


def test_a_users_own_task_has_its_own_instruction_and_seeded_states_apart_from_training(tmp_path):
    file = PLUGINS / "bowl_on_plate.bddl"
    suite = LiberoSuite(LiberoSettings(suite="libero_goal", bddl=file))
    with suite.make_env(0, []) as env:
        starts = []
        for split in ("validation", "train", "validation"):
            assert suite.scene(split, 0, 60).reset(env)[1]["instruction"] == "Put the bowl on the plate"
            starts.append(env.data.qpos.copy())
        assert np.array_equal(starts[0], starts[2]) and not np.allclose(starts[0], starts[1], atol=1e-3)
        with pytest.raises(InputError, match="no stored trials"):
            env.reset(options={"trial": 0})
    for old, new, cause in [
        ("(:goal", "(:aim", "no \\(:goal"),
        ("(:domain robosuite)", "(:domain robosuite", "opening brackets"),
        ("- plate", "- saucer", "object type in mine.bddl.*saucer"),
    ]:
        (tmp_path / "mine.bddl").write_text(file.read_text().replace(old, new))
        with pytest.raises(InputError, match=cause):
            gymnasium.make("vla_rl/Libero-v0", bddl=tmp_path)


def test_bad_arguments(stove, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="trials 0 to 49"):
        stove.reset(options={"trial": 50})
    for arguments, cause in [
        ({"suite": "libero_spacial"}, "Did you mean 'libero_spatial'"),
        ({"task": 10}, "numbered 0 to 9"),
        ({"cameras": ["wrist"]}, "robot0_eye_in_hand"),
        ({"assets": tmp_path}, "lacks articulated_objects"),
    ]:
        with pytest.raises(InputError, match=cause):
            gymnasium.make("vla_rl/Libero-v0", **arguments)
    monkeypatch.setattr(benchmark, "version", lambda _: "3.8.1")
    with pytest.raises(InputError, match=r"needs MuJoCo 3\.3\.2, and 3\.8\.1"):
        gymnasium.make("vla_rl/Libero-v0")
    with pytest.raises(InputError, match=r"env\.allow_other_mujoco=true"):
        LiberoSuite(LiberoSettings(suite="libero_10")).prepare(None, download=False)
    assert LiberoSuite(LiberoSettings(suite="libero_10", allow_other_mujoco=True)).prepare(None, download=False)


def test_what_a_downgrade_leaves_of_mujoco_4_is_named(tmp_path, monkeypatch):
    (tmp_path / "mujoco_core-4.2.0.dist-info").mkdir()
    (tmp_path / "mujoco_core-4.2.0.dist-info" / "METADATA").write_text("Name: mujoco-core\nVersion: 4.2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="pip uninstall -y mujoco mujoco-core"):
        gymnasium.make("vla_rl/Libero-v0")


def test_assets_come_from_the_hubs_cache_or_the_error_says_how_to_get_them(tmp_path):
    env = {"HOME": tmp_path, "HF_HOME": tmp_path / "hf", "LIBERO_ASSETS": ""}
    source = "from vla_rl.envs.libero.assets import find_assets; print(find_assets())"
    assert "LIBERO_ASSETS=FOLDER" in python(source, env=env, code=1).stderr
    repo = tmp_path / "hf" / "hub" / f"datasets--{assets.HUB_DATASET.replace('/', '--')}"
    for part in ("refs", "snapshots"):
        (repo / part).mkdir(parents=True)
    (repo / "refs" / "main").write_text("a" * 40)
    (repo / "snapshots" / ("a" * 40)).symlink_to(os.environ["LIBERO_ASSETS"])
    assert Path(python(source, env=env).stdout.strip()).samefile(os.environ["LIBERO_ASSETS"])


def test_a_first_use_is_silent_leaves_home_alone_and_can_be_followed_by_a_model(tmp_path, tiny_checkpoint):
    source = f"""
import gymnasium, sys, vla_rl
env = gymnasium.make("vla_rl/Libero-v0", suite="libero_goal", task=7)
seen, info = env.reset(seed=0)
assert "torch" not in sys.modules
policy = vla_rl.load_policy({str(tiny_checkpoint)!r})
env.step(policy.to_env(policy.predict(seen["images"], info["instruction"]))[0])
"""
    log = Path("/tmp/robosuite.log")
    logged = log.exists() and log.stat().st_mtime_ns
    done = python(source, env={"HOME": tmp_path})
    assert done.stdout == "" and len(done.stderr.splitlines()) == 2, done.stderr  # the model's settings
    assert {entry.name for entry in tmp_path.iterdir()} <= {".cache"}
    assert (log.exists() and log.stat().st_mtime_ns) == logged


def test_a_missing_gl_driver_is_named_with_its_fix(tmp_path):
    source = "import gymnasium, vla_rl; gymnasium.make('vla_rl/Libero-v0', suite='libero_goal', task=7)"
    done = python(source, env={"__EGL_VENDOR_LIBRARY_DIRS": tmp_path}, code=1)
    assert "Cannot render with egl" in done.stderr and "apt-get install libegl1" in done.stderr


def test_a_ranks_gpu_is_found_by_uuid_whatever_egls_order():
    gpus = [uuid.UUID(int=i) for i in range(8)]
    listed = [gpus[i] for i in (2, 1, 0, 5, 7, 6, 4, 3)] + [None]
    for gpu in gpus:
        assert listed[gl.match_device(str(gpu), listed)] == listed[gl.match_device(f"GPU-{gpu}", listed)] == gpu
    assert gl.match_device(str(uuid.UUID(int=99)), listed) is None


@pytest.mark.parametrize("listed", [True, False])
def test_the_real_egl_opens_the_named_device_or_warns(listed):
    source = f"""
import os, uuid
from vla_rl.envs.libero import gl
os.environ[gl.GPU_UUID_VARIABLE] = str(uuid.UUID(int=1))
if {listed}:  # Mesa's software device has no UUID, so it is given one
    real = gl._device_uuid
    gl._device_uuid = lambda device: (real(device), uuid.UUID(int=1))[1]
gl.create_context().free()
"""
    assert ("does not list this rank's GPU" in python(source).stderr) != listed
