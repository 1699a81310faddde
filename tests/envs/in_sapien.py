"""RoboTwin's real code on real SAPIEN. test_robotwin.py runs this file, with ROBOTWIN_ROOT set.

The code is RLinf's fork, and nothing that only the fork has is used.
"""

import contextlib
import functools
import importlib.util
import itertools
import json
import os
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium.utils.env_checker import check_env, data_equivalence
from robotwin_replay import MODES, Replayer

from helpers import ROOT, SHARED, fingerprint, python, run
from vla_rl import InputError, UnplayableScene
from vla_rl.envs.robotwin import upstream
from vla_rl.envs.robotwin.checkout import Checkout
from vla_rl.envs.robotwin.env import RoboTwinEnv
from vla_rl.envs.robotwin.instructions import choose_instruction, find_placeholders
from vla_rl.envs.robotwin.task_config import STOCK_SCENES
from vla_rl.envs.robotwin.tasks import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ROBOTWIN_ROOT = Path(os.environ["ROBOTWIN_ROOT"])
POINTER = "version https://git-lfs.github.com/spec/v1\n"
# Actions and physics steps of the peers' own code, in chunks of 25.
SPLINES = {
    "blocks_ranking_rgb-demo_randomized-aloha-100000": (650, 9694),
    "place_container_plate-demo_clean-aloha-100000": (200, 2658),
    "place_container_plate-demo_randomized-piper-100002": (300, 4862),
    "stack_blocks_two-demo_clean-aloha-100000": (425, 6603),
}
# The goldens are from NumPy 2. With NumPy 1, RoboTwin's own code also leaves objects up to 7 mm from there.
METRES = 7e-3 if np.__version__.startswith("1.") else 1e-3
WITH_ASSETS = [
    "blocks_ranking_rgb",
    "blocks_ranking_size",
    "handover_block",
    "place_container_plate",
    "stack_blocks_three",
    "stack_blocks_two",
    "stack_bowls_three",
    "stack_bowls_two",
]


@pytest.mark.parametrize("in_ray", [False, pytest.param(True, marks=pytest.mark.long)])
def test_golden_episodes_succeed_in_both_modes(in_ray):
    """The long form replays all of them, inside a Ray actor."""
    files = [SHARED / "robotwin" / "golden" / f"{name}.json" for name in SPLINES if in_ray or name.startswith("place")]
    if in_ray:
        reports = json.loads(run(sys.executable, ROOT / "tests/robotwin_replay.py", *files).stdout.splitlines()[-1])
    else:
        reports = [[Replayer().replay(json.loads(file.read_text()), mode) for mode in MODES] for file in files]
    for file, (per_action, spline) in zip(files, reports, strict=True):
        golden = json.loads(file.read_text())
        assert per_action["success"] and spline["success"]
        assert (per_action["steps"], per_action["physics"]) == (golden["success_step"], golden["physics_steps"])
        assert (spline["steps"], spline["physics"]) == SPLINES[file.stem]
        assert (per_action["placeholders"], per_action["start"]) == (golden["placeholders"], golden["initial_state"])
        np.testing.assert_allclose(per_action["objects"], [at[1:4] for at in golden["final_objects"]], atol=METRES)


@pytest.mark.parametrize("task", WITH_ASSETS)
def test_placeholders_equal_those_that_the_fork_spells_out(task):
    with RoboTwinEnv(task, "demo_randomized", "piper", cameras=()) as env:
        seen, info = env.reset(seed=100_001)
        assert "{" not in info["instruction"] and env.task.plan_success
        assert env.step(seen["proprio"])[1:4] == (0, False, False)
        env.task.plan_success = False  # in two tasks the fork would plan and run the expert's moves
        assert info["placeholders"] == {key: str(value) for key, value in env.task.get_info().items()}


class Absent:
    """In place of an object whose files are not at hand: it has a pose, and nothing to render or touch."""

    def __init__(self, *arguments, **named):
        import sapien

        poses = [value for value in (*arguments, *named.values()) if isinstance(value, sapien.Pose)]
        ranges = [named.get(name) or [0, 0] for name in ("xlim", "ylim")]
        self.pose = poses[0] if poses else sapien.Pose([np.random.uniform(min(r), max(r)) for r in ranges] + [0.74])

    def get_pose(self):
        return self.pose

    def get_functional_point(self, _, form="list"):
        return self.pose if form == "pose" else [*self.pose.p, *self.pose.q]

    def get_qpos(self):
        return np.zeros(1)

    def get_qlimits(self):
        return np.array([[0, 1.0]])

    def __getattr__(self, name):
        return mock.MagicMock()


def test_all_50_scripts_give_their_placeholders_and_an_instruction_without_a_planner():
    with RoboTwinEnv("handover_block", cameras=()) as env:
        env.reset(seed=0)
        for name, seed in itertools.product(TASKS, range(4)):
            module = importlib.import_module(f"robotwin.envs.{name}")
            task = getattr(module, name)()
            vars(task).update(vars(env.task), info={"info": {}}, add_prohibit_area=mock.Mock(), delay=mock.Mock())
            makers = dict.fromkeys([n for n in vars(module) if n.startswith(("create_", "rand_create_"))], Absent)
            makers |= {n: mock.MagicMock() for n in vars(module) if n == "Reward"}  # the fork's own, broken in one task
            with mock.patch.multiple(module, **makers), mock.patch("glob.glob", return_value=["model_data1.json"]):
                np.random.seed(seed)
                task.load_actors()
            placeholders = find_placeholders(task)
            assert "{" not in choose_instruction(env._upstream, name, placeholders, "seen", seed)
            assert name not in ("open_laptop", "place_object_scale", "put_object_cabinet") or task.arm_tag
            task.plan_success = False
            assert placeholders == {key: str(value) for key, value in task.get_info().items()}, name


@pytest.mark.filterwarnings("ignore:.*Box")  # actions are joint angles, and not normalised
@pytest.mark.long
def test_gymnasiums_checker_and_frames_equal_robotwins_own():
    arguments = {"task": "stack_blocks_two", "shader": "default", "chunk_mode": "spline", "max_steps": 30}
    with gymnasium.make("vla_rl/RoboTwin-v0", **arguments, cameras=["head_camera"]) as env:
        check_env(env.unwrapped, skip_render_check=True)
    with gymnasium.make("vla_rl/RoboTwin-v0", **arguments) as made:
        env = made.unwrapped
        start = made.reset(seed=5)[0]["proprio"]
        assert env.step_chunk([start + 0.05] * 25)[3:] == (
            False,
            {"instruction": env._instruction, "success": False, "steps": 25},
        )
        seen, _, _, truncated, info = env.step_chunk([start + 0.1] * 25)
        assert truncated and info["steps"] == 5
        stock = type(env.task).get_obs(env.task)
        assert np.array_equal(seen["proprio"], stock["joint_action"]["vector"]) and len(seen["images"]) == 3
        for camera, frame in seen["images"].items():
            assert np.array_equal(frame, stock["observation"][camera]["rgb"]) and frame.shape == (240, 320, 3)
        with pytest.raises(InputError, match="NaN"):
            env.step([np.nan] * 14)


def test_a_seed_fixes_the_episode_and_its_instruction_and_nothing_of_the_callers():
    import torch

    def globals_now():
        return Path.cwd(), random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def episode(env, seed):
        seen, info = env.reset(seed=seed)
        env.step_chunk([seen["proprio"]] * 3)  # an idle arm samples noise
        return info["instruction"], env.task.robot.get_left_arm_real_jointState()

    seen, unseen = (
        RoboTwinEnv("place_container_plate", chunk_mode="spline", instruction_type=pool, cameras=())
        for pool in ("seen", "unseen")
    )
    before = globals_now()
    first, other, held_out, again = episode(seen, 7), episode(seen, 8), episode(unseen, 7), episode(seen, 7)
    assert globals_now() == before
    assert data_equivalence(first, again, exact=True) and len({first[0], other[0], held_out[0]}) == 3


@pytest.mark.parametrize(("mode", "flickers"), [("per_action", True), ("spline", False)])
def test_the_shortcuts_change_no_state_and_no_random_number(monkeypatch, mode, flickers):
    def episode(env):
        start = env.reset(seed=3)[0]["proprio"]
        env.task.crazy_random_light = flickers
        left_arm = np.arange(14) < 7
        env.step_chunk([start - 0.02 * left_arm, start - 0.04 * left_arm, start - 0.05])
        arms = env.task.robot.left_entity, env.task.robot.right_entity
        return [[arm.get_qpos(), arm.get_qvel(), arm.get_qf()] for arm in arms], env._random_state[1:3]

    with RoboTwinEnv("handover_block", embodiment="piper", chunk_mode=mode, cameras=()) as env:
        found = episode(env)
        monkeypatch.setattr(sys.modules[RoboTwinEnv.__module__], "without_repeats", contextlib.nullcontext)
        assert data_equivalence(found, episode(env), exact=True)


def test_seen_textures_change_the_background_and_nothing_else():
    def scene(env, **options):
        import sapien

        with mock.patch.object(sapien.render, "RenderTexture2D", wraps=sapien.render.RenderTexture2D) as load:
            env.reset(seed=100_001, options=options)
        poses = [(actor.get_name(), actor.get_pose().p.tolist()) for actor in env.task.scene.get_all_actors()]
        return [Path(call.args[0]).parts[-2:] for call in load.call_args_list], poses

    with RoboTwinEnv("stack_blocks_two", "demo_randomized", cameras=()) as env:
        (seen, poses), (unseen, scored_poses) = scene(env, textures="seen"), scene(env)
        assert scene(env, textures="seen")[0] == seen
    assert [folder for folder, _ in seen + unseen] == ["seen", "seen", "unseen", "unseen"] and poses == scored_poses


@pytest.mark.parametrize("mode", ["per_action", "spline"])
def test_a_success_that_lasts_one_physics_step_ends_the_episode(mode):
    with RoboTwinEnv("handover_block", chunk_mode=mode, cameras=()) as env:
        for step in (env.step, lambda action: env.step_chunk([action] * 4)):
            start = env.reset(seed=0)[0]["proprio"]
            env.task.check_success = functools.partial(next, iter([False, False, True]), False)
            _, reward, terminated, truncated, info = step(start + 0.05)
            assert (reward, terminated, truncated, info["success"]) == (1, True, False, True)
            assert info["steps"] == 1 or mode == "spline"


def test_an_unstable_scene_is_unplayable_and_the_env_goes_on(monkeypatch):
    with RoboTwinEnv("handover_block", cameras=()) as env:
        env.reset(seed=0)
        with monkeypatch.context() as patch, pytest.raises(UnplayableScene, match="box"):
            patch.setattr(type(env.task), "check_stable", lambda _: (False, ["box"]))
            env.reset(seed=1)
        env.reset(seed=2)


@pytest.mark.long
def test_an_actors_memory_is_flat():
    """The benchmark's short form."""
    assert "memory is flat" in run(sys.executable, ROOT / "benchmarks" / "robotwin_memory.py", "--episodes", 11).stdout


@pytest.mark.parametrize("configs", ["env_cfg/task_config", pytest.param("task_config", marks=pytest.mark.long)])
def test_a_checkout_is_used_in_place_and_left_untouched(tmp_path, configs):
    """The fork, laid out as a clone of RoboTwin is, and run by a program that has an `envs` and a `data` of its own."""
    fork, checkout = Path(importlib.util.find_spec("robotwin").origin).parent, tmp_path / "RoboTwin"
    for source, target in (("envs", "envs"), ("configs/task", configs), ("description", "description")):
        shutil.copytree(fork / source, checkout / target, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (checkout / "envs").rglob("*.py"):
        file.write_text(file.read_text().replace("robotwin.envs", "envs").replace("def get_info(", "def _absent("))
    (checkout / "description" / "utils").mkdir()
    (checkout / "description" / "instructions.py").rename(
        checkout / "description/utils/generate_episode_instructions.py"
    )
    (checkout / "configs").mkdir()  # where the fork's own code looks
    (checkout / "configs" / "task").symlink_to(checkout / configs)
    (checkout / "assets").symlink_to(ROBOTWIN_ROOT / "assets")
    if configs.startswith("env_cfg"):  # such a clone extends sys.path, and imports from its `data` folder
        (checkout / "data").mkdir()
        (checkout / "data" / "decode_image_bit.py").write_text("images_encoding = None\n")
        with (checkout / "envs" / "utils" / "__init__.py").open("a") as code:
            code.write(f"\nimport sys\nsys.path.insert(0, {str(checkout)!r})\nimport data.decode_image_bit\n")
    before = fingerprint(checkout)
    source = """
import gymnasium, sys, vla_rl
from vla_rl.envs.robotwin.env import RoboTwinEnv
sys.modules["data"], first = gymnasium, sys.path[0]
env = RoboTwinEnv("stack_blocks_two", cameras=())
assert sys.modules["data"] is gymnasium and sys.path[0] == first
seen, info = env.reset(seed=100000)
env.step(seen["proprio"])
print(sys.modules[type(env.task).__module__].__file__, info["instruction"])
"""
    shown = python(source, env={"ROBOTWIN_ROOT": f"{checkout}/", "ASSETS_PATH": checkout}, cwd=ROOT).stdout
    assert shown.startswith(str(checkout / "envs" / "stack_blocks_two.py")) and "red block" in shown
    assert len(shown.splitlines()) == 1 and fingerprint(checkout) == before


@pytest.mark.parametrize("loader", ["Loader", "UnsafeLoader", "CLoader"])
def test_no_yaml_loader_calls_python_while_robotwins_code_runs(tmp_path, loader):
    text, loader = f"!!python/object/apply:os.mkdir [{tmp_path / 'ran'}]", getattr(yaml, loader, yaml.Loader)
    with upstream.load(Checkout.find()).inside(), pytest.raises(yaml.YAMLError, match="python/object"):
        yaml.load(text, loader)
    assert not (tmp_path / "ran").exists()
    yaml.load(text, loader)  # the caller's own loaders are as they were
    assert (tmp_path / "ran").exists()


def test_an_actor_that_has_the_checkouts_variables_does_not_write_them(monkeypatch):
    loaded = upstream.load(Checkout.find())
    assert loaded.checkout.environment().items() <= os.environ.items()
    with monkeypatch.context() as patch, loaded.inside():
        patch.setattr(os, "putenv", mock.Mock(side_effect=AssertionError("the environment was written")))
        loaded._import_robots()


@pytest.mark.parametrize("name", ["config.yml", "curobo_left.yml", "collision_left.yml"])
def test_a_robots_yaml_that_names_python_is_refused_unrun(tmp_path, name):
    robot = tmp_path / "assets" / "embodiments" / "aloha-agilex"
    robot.mkdir(parents=True)
    (tmp_path / "assets" / "objects").symlink_to(ROBOTWIN_ROOT / "assets" / "objects")
    shutil.copy(ROBOTWIN_ROOT / robot.relative_to(tmp_path) / "config.yml", robot)
    for text, cause in [(f"a: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]", "plain YAML"), (POINTER, "LFS")]:
        (robot / name).write_text(text)
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            RoboTwinEnv("stack_blocks_two", root=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_object_that_is_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "assets" / "objects" / "objaverse").mkdir(parents=True)
    for name in ("objaverse/list.json", "same.json"):
        (tmp_path / "assets" / "objects" / name).write_text(POINTER)
    with pytest.raises(InputError, match=r"list\.json is a Git LFS pointer"):
        RoboTwinEnv("stack_blocks_two", root=tmp_path)


def test_the_tasks_and_horizons_are_robotwins():
    folder = Path(importlib.util.find_spec("robotwin").origin).parent
    assert {file.stem for file in (folder / "envs").glob("[!_]*.py")} >= set(TASKS)
    assert yaml.safe_load((SHARED / "robotwin" / "step_limits.yml").read_text()) == TASKS
    assert all(Checkout.find().task_config(name).is_stock for name in STOCK_SCENES)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"task": "stack_block_two"}, "Did you mean 'stack_blocks_two'"),
        ({"task": "lift_pot"}, "lacks assets/objects/060_kitchenpot"),
        ({"task_config": "clean"}, "demo_clean"),
        ({"embodiment": "franka-panda"}, "lacks the robot"),
        ({"embodiment": ["piper", "piper"]}, "left, right, metres"),
        ({"chunk_mode": "splines"}, "Did you mean 'spline'"),
        ({"root": os.devnull}, "has no envs/_base_task.py"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(InputError, match=cause):
        gymnasium.make("vla_rl/RoboTwin-v0", **{"task": "stack_blocks_two"} | arguments)


def test_the_doctors_probes():
    from vla_rl.envs.robotwin import probes

    assert probes.check_installation().status == "ok"
    assert probes.render_frame("default").detail.startswith("Rendered a frame on")
