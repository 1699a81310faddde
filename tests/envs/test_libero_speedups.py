"""LIBERO's speed-ups (the cache, the split model, triangle culling and others) do not change any result."""

import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import mujoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from helpers import SHARED, need
from vla_rl import InputError
from vla_rl.envs.libero import benchmark, cache
from vla_rl.envs.libero.suite import LiberoSettings, LiberoSuite
from vla_rl.suite import GPU_UUID_VARIABLE

pytestmark = pytest.mark.usefixtures("libero")
ARRAYS = {"odd": np.arange(5, dtype=np.uint8), "none": np.zeros((0, 3)), "turned": np.arange(6.0).reshape(2, 3).T}


def make(*arguments, **options):
    from vla_rl.envs.libero.env import LiberoEnv

    return LiberoEnv(*arguments, **options)


def goldens():
    folder = SHARED / "libero" / "golden"
    need(folder.is_dir(), "the reference data in ../shared is absent")
    return {file: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}


def is_made_again(key):
    calls = []
    arrays = cache.cached(key, lambda: calls.append(key) or ARRAYS)
    assert list(arrays) == list(ARRAYS)
    for name, array in ARRAYS.items():
        assert_array_equal(arrays[name], array, strict=True)
    return bool(calls)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture(scope="module")
def stove(libero):
    with make("libero_goal", "turn_on_the_stove", cameras=["agentview"], fast_frame_size=128) as env:
        yield env


def test_a_damaged_entry_is_made_again(empty_cache):
    assert [is_made_again(key) for key in "aa"] == [True, False]
    [file] = cache.folder().iterdir()
    intact = file.read_bytes()
    flipped = [intact[:i] + bytes([intact[i] ^ 4]) + intact[i + 1 :] for i in range(len(intact))]
    for content in [*flipped, *(intact[:i] for i in range(len(intact))), bytes(len(intact))]:
        file.write_bytes(content)
        assert is_made_again("a") and file.read_bytes() == intact


def test_the_cache_drops_what_was_used_longest_ago(empty_cache, monkeypatch):
    for age, key in enumerate("abc", 1):
        is_made_again(key)
        newest = max(cache.folder().iterdir(), key=os.path.getmtime)
        os.utime(newest, (age, age))
    monkeypatch.setattr(cache, "MOST_BYTES", 3 * newest.stat().st_size)
    assert [is_made_again(key) for key in "adacb"] == [False, True, False, False, True]
    assert len(list(cache.folder().iterdir())) == 3


def test_a_cache_that_cannot_be_written_costs_only_time(empty_cache, tmp_path):
    (tmp_path / "vla-rl").touch()  # in the folder's way, which stops even root
    assert is_made_again("a") and is_made_again("a")
    (tmp_path / "vla-rl").unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))  # as a full disk would
    try:
        made = is_made_again("a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert made and not list(cache.folder().iterdir())


def test_many_can_write_read_and_drop_entries_at_once(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 500)
    with ThreadPoolExecutor(6) as threads:
        assert any(list(threads.map(is_made_again, "aaabbbcccddd" * 10)))


@pytest.mark.parametrize("mujocos_cache_is_on", [False, True])
def test_an_asset_that_changes_is_read_again(empty_cache, tmp_path, monkeypatch, mujocos_cache_is_on):
    """Also with the same size and modification time, which MuJoCo's own cache takes for the same file."""
    from vla_rl.envs.libero import models
    from vla_rl.envs.libero.cameras import Cameras

    if mujocos_cache_is_on:  # as in a process that has compiled other models
        monkeypatch.setattr(models, "_cache_resizer", lambda: lambda size: None)
    xml = f"""<mujoco><asset><mesh name="m" file="{tmp_path}/m.obj"/><material name="paint" texture="t"/>
      <texture name="t" type="cube" file="{tmp_path}/t.png"/></asset><worldbody><camera name="eye" pos="0 0 9"/>
      <geom type="mesh" mesh="m" material="paint" group="1" contype="0" conaffinity="0"/></worldbody></mujoco>"""
    frames = []
    for side, colour in (1, "red"), (3, "blue"):
        corners, unique = f"v 0 0 0\nv {side} 0 0\nv 0 {side} 0\nv 0 0 1\n", tmp_path / colour
        unique.mkdir()
        for folder in tmp_path, unique:
            (folder / "m.obj").write_text(corners + "f 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
            Image.new("RGB", (4, 4), colour).save(folder / "t.png", compress_level=0)
            for name in "m.obj", "t.png":
                os.utime(folder / name, (1, 1))
        plain = mujoco.MjModel.from_xml_string(xml.replace(str(tmp_path), str(unique)))
        for model, visuals in (plain, None), models.load_model(xml), models.load_model(xml):
            data, cameras = mujoco.MjData(model), Cameras(model, ["eye"], visuals)
            mujoco.mj_forward(model, data)
            cameras.capture(data)
            frames.append(cameras.render("eye"))
            cameras.close()
    assert [np.array_equal(frame, frames[0]) for frame in frames] == [True] * 3 + [False] * 3
    assert np.array_equal(frames[3], frames[4]) and np.array_equal(frames[3], frames[5])


@pytest.mark.long
@pytest.mark.parametrize(
    ("suite", "task"), [("libero_spatial", 4), ("libero_object", 3), ("libero_10", 2), ("libero_90", 75)]
)
def test_the_split_model_and_its_culled_frames_equal_the_whole_models(suite, task):
    from vla_rl.envs.libero.cameras import Cameras

    with make(suite, task) as env:
        whole = mujoco.MjModel.from_xml_string(env.simulation.task.model.get_xml())
        for name in dir(whole):
            of_assets = name.startswith(("mesh_", "tex_", "bvh_", "name", "paths", "body_bvhadr", "_"))
            if isinstance(values := getattr(whole, name), np.ndarray) and not of_assets:
                as_built = env.simulation._as_built.get(name, getattr(env.model, name))
                assert name in ("body_pos", "body_quat") or np.array_equal(as_built, values), (
                    name
                )  # fixtures are sampled
        assert whole.stat == env.model.stat and whole.opt == env.model.opt
        plain, rng = Cameras(whole, benchmark.CAMERAS), np.random.default_rng(task)

        def sense(own=env._sense):
            own()
            whole.site_rgba[:] = env.model.site_rgba
            plain.capture(env.data)

        env._sense = sense
        for seed in range(2):
            seen = env.reset(seed=seed)[0]
            for _ in range(5):
                for camera, frame in seen["images"].items():
                    assert_array_equal(frame, plain.render(camera))
                seen = env.step_chunk([rng.uniform(-1, 1, 7) - [0, 0, 0.4, 0, 0, 0, 0]] * 6)[0]
        plain.close()


def test_culling_changes_no_pixel(stove, monkeypatch):
    cameras = stove._renderer
    stove.reset(seed=3)
    stove.step_chunk([[-0.5, 1, -0.6, 0.2, 0, 0, 1]] * 8)  # over the stove, which is a mirror
    views = [(camera, side) for camera in benchmark.CAMERAS for side in (None, 100)]
    cameras.forget_frames()
    culled = [cameras.render(*view) for view in views]
    monkeypatch.setattr(cameras, "_culls_triangles", False)
    cameras.forget_frames()
    for view, frame in zip(views, culled, strict=True):
        assert (frame != cameras.render(*view)).any(-1).sum() <= (0 if view[1] is None else 3)


@pytest.mark.parametrize("side", [None, 100])
def test_redrawing_what_changed_gives_the_whole_frame(stove, side, monkeypatch):
    cameras, model, data, areas = stove._renderer, stove.model, stove.data, []
    scissor = cameras._scissor.set

    def measure(rows, columns):
        areas.append((rows.stop - rows.start) * (columns.stop - columns.start) / (side or 256) ** 2)
        scissor(rows, columns)

    def changed_area():
        mujoco.mj_forward(model, data)
        cameras.capture(data)
        partial = cameras.render("agentview", side)
        cameras.forget_frames()
        assert_array_equal(partial, cameras.render("agentview", side))
        return areas[-2]

    monkeypatch.setattr(cameras._scissor, "set", measure)
    stove.reset(seed=3)
    changed_area()
    assert changed_area() == 0
    bottle, stove_top = data.joint("wine_bottle_1_joint0").qpos, data.geom("flat_stove_1_base_vis").xpos
    for offset in [-0.12, 0.07, 0.05], [-0.12, 0.04, 0.08], [0, 5, 0]:  # twice in the mirror, and then out of view
        bottle[:3] = stove_top + offset
        assert 0 < changed_area() < 0.5
    data.qpos[:7] += 0.1
    assert 0 < changed_area() < 1
    model.site("flat_stove_1_burner").rgba[3] = 1  # as when the stove is turned on
    assert changed_area() == 1
    for values in model.light_diffuse, model.cam_pos:
        original = values.copy()
        values *= 0.99
        assert changed_area() == 1
        values[:] = original
        changed_area()


def test_compiled_substeps_equal_those_in_python(stove, monkeypatch):
    actions = np.random.default_rng(0).uniform(-1, 1, (30, 7)) * 2 - [0, 0, 1.5, 0, 0, 0, 0]  # into the table
    simulation, arm = stove.simulation, stove.simulation._arm

    def trace():
        simulation.reset(4, None)
        sensed = []
        for action in actions:
            simulation.step(action, lambda: sensed.extend([*simulation.proprio(), *stove.data.qacc_warmstart]))
            sensed.extend([*stove.data.qpos, *stove.data.qvel, *simulation.controls.ravel()])
        return sensed

    assert arm.can_compile_exactly
    compiled = trace()
    monkeypatch.setattr(arm, "can_compile_exactly", False)
    assert_array_equal(compiled, trace())


@pytest.mark.parametrize(
    "chosen", [pytest.param(slice(3, 6, 2), id="two"), pytest.param(slice(6), id="all", marks=pytest.mark.long)]
)
def test_an_actor_that_moves_between_tasks_and_fidelities_stays_exact(chosen, monkeypatch):
    from vla_rl.envs.libero import cameras

    monkeypatch.setenv(GPU_UUID_VARIABLE, "")
    devices = set()
    for file, golden in list(goldens().items())[chosen][::-1]:
        with make(golden["suite"], golden["task_id"], cameras=["agentview"], fidelity="fast", max_steps=600) as env:
            devices.add(env._renderer._device)
            start = {"trial": golden["init_state_index"]}
            env.reset(seed=golden["env_seed"], options=start)
            _, _, succeeded, _, info = env.step_chunk(golden["actions"])
            assert (info["steps"] if succeeded else None) == golden["success_step"]
            assert_allclose(env.data.qpos, golden["final_qpos"], atol=0.02)
            seen = env.reset(seed=golden["env_seed"], options=start | {"fidelity": "exact"})[0]
            assert_array_equal(env.data.qpos, golden["settled_qpos"])
            first = Image.open(file.with_name(golden["frames"]["first/agentview_image"]))
            assert_array_equal(seen["images"]["agentview"], np.asarray(first)[::-1, ::-1])
    assert len(devices) == 1
    monkeypatch.delenv(GPU_UUID_VARIABLE)
    vars(cameras._spare).pop("device").release()


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 2**32))
def test_the_compiled_control_law_gives_robosuites_torques(stove, seed):
    from vla_rl.envs.libero.fast_substeps import arm_torques

    simulation, rng = stove.simulation, np.random.default_rng(seed)
    stock = simulation.task.robots[0].controller
    stove.data.qpos[:7], stove.data.qvel[:7] = rng.uniform(*stove.model.jnt_range[:7].T), rng.normal(size=7)
    stock.new_update = True
    stock.set_goal(rng.uniform(-1, 1, 6))
    expected = stock.run_controller()
    assert_array_equal(simulation._arm.torques(), expected)
    assert_allclose(arm_torques(*simulation._arm._inputs()), expected, atol=1e-6 * np.abs(expected).max())


def test_contacts_are_found_as_robosuite_finds_them(stove):
    task = stove.simulation.task
    things, bowl, plate = task.objects + task.fixtures, *(f"{n}_1_joint0" for n in ("akita_black_bowl", "plate"))
    stove.simulation.reset(0, None)
    stove.data.joint(bowl).qpos = stove.data.joint(plate).qpos
    mujoco.mj_forward(stove.model, stove.data)
    found = [task.check_contact(a, b) for a in things for b in things]
    assert any(found) and found == [type(task).check_contact(task, a, b) for a in things for b in things]


def test_fast_is_repeatable_and_close_to_exact(stove):
    def run(**options):
        stove.reset(options={"trial": 2, **options})
        seen = stove.step_chunk([[0.3, -0.4, -0.5, 0.1, 0.2, 0, 1]] * 8)[0]
        assert seen in stove.observation_space
        return stove.data.qpos.copy(), seen["images"]["agentview"]

    (state, frame), (exact_state, exact_frame), again = run(fidelity="fast"), run(), run(fidelity="fast")
    assert np.array_equal(state, again[0]) and np.array_equal(frame, again[1])
    assert_allclose(state, exact_state, atol=1e-5)
    assert np.abs(frame - exact_frame.reshape(128, 2, 128, 2, 3).mean((1, 3))).mean() < 6  # of 255
    with pytest.raises(InputError, match="Did you mean 'fast'"):
        stove.reset(options={"fidelity": "fats"})
    for arguments, cause in ({"fidelity": None}, "exact"), ({"fast_frame_size": 512}, "from 16 to 256"):
        with pytest.raises(InputError, match=cause):
            make(**arguments)


def test_validation_stays_exact_unless_told_and_then_says_so():
    plain, trains_fast, scores_fast = (
        LiberoSuite(LiberoSettings(suite="libero_goal", **keys))
        for keys in ({}, {"fidelity": "fast"}, {"eval_fidelity": "fast"})
    )
    assert trains_fast.scene("train", 1, 2).options == {"fidelity": "fast"}
    assert trains_fast.scene("validation", 1, 2) == plain.scene("validation", 1, 2)
    assert trains_fast.protocol(50) == plain.protocol(50) and "fidelity" not in plain.protocol(50)
    assert scores_fast.scene("validation", 1, 2).options == {"trial": 2, "fidelity": "fast"}
    assert scores_fast.protocol(50)["fidelity"] == "fast"
