"""RoboTwin's seed lists and its checks of the machine, which need no simulator."""

import json
from dataclasses import replace

import hypothesis
import pytest
from hypothesis import strategies as st

from helpers import SHARED, need, random_checkpoint
from vla_rl import InputError
from vla_rl.config.recipe import load_config
from vla_rl.envs import vulkan
from vla_rl.envs.robotwin import probes
from vla_rl.errors import MachineError
from vla_rl.jobs import EVAL
from vla_rl.machine.hardware import Hardware
from vla_rl.machine.host import Machine
from vla_rl.preflight import plan as preflight
from vla_rl.suite import held_out_count, open_suite, training_count

TASK = "stack_blocks_two"


@pytest.fixture(autouse=True, scope="module")
def no_checkout():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ROBOTWIN_ROOT", raising=False)
        yield


def suite_with(*keys):
    return open_suite(load_config(f"robotwin2_{TASK}", ["env.embodiment=piper", *keys]).env)


def counts(suite, trials):
    """Held-out scenes and training scenes."""
    config = load_config(f"robotwin2_{TASK}", [f"eval.trials={trials}"])
    return held_out_count(config, suite), training_count(config, suite)


def write(file, seeds, **more):
    file.write_text(json.dumps({TASK: {"success_seeds": seeds, **more}}))
    return file


def test_simplevla_rls_own_lists():
    lists = [SHARED / "simplevla" / f"robotwin2_{split}_seeds.json" for split in ("train", "eval")]
    need(lists[0].is_file(), "the reference data in ../shared is absent")
    suite = suite_with(f"env.train_seeds={lists[0]}", f"env.eval_seeds={lists[1]}", "env.instruction_type=unseen")
    assert (suite.scene_count("train"), suite.scene_count("validation")) == (1000, 200)
    assert suite.scene("validation", 0, 7).seed == json.loads(lists[1].read_text())[TASK]["success_seeds"][7]
    assert suite.protocol(100)["seed_screening"] == {"train": "expert", "validation": "expert"}
    assert suite.warnings(100) == suite.departures() == []
    assert counts(suite, 128) == (128, 872)
    assert [suite.scene(split, 0, 0).options["instruction_type"] for split in ("train", "validation")] == [
        "seen",
        "unseen",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_windows_saves_it(tmp_path, monkeypatch, encoding):
    text = json.dumps({TASK: {"success_seeds": [9, 4]}}, indent=2).replace("\n", "\r\n")
    (tmp_path / "seeds.json").write_bytes(text.encode(encoding))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert suite_with("env.eval_seeds=~/seeds.json").protocol(100)["validation_seeds"] == [9, 4]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"stack_blocks_2": {}}', "Did you mean 'stack_blocks_2'"),
        ('{"stack_blocks_two": [1, 2]}', "success_seeds"),
        ('{"stack_blocks_two": {"success_seeds": [1, "2"]}}', "whole numbers"),
        ('{"stack_blocks_two": {"success_seeds": [1, 2, 1]}}', "seed 1 twice"),
        ('{"stack_blocks_two": {"success_seeds": [1, 2,]}}', "line 1"),
        ('{"stack_blocks_two": {}, "stack_blocks_two": {}}', "there twice"),
        ('{"stack_blocks_two": {"format_version": 2}}', "Upgrade"),
    ],
)
def test_bad_lists(tmp_path, text, cause):
    (tmp_path / "seeds.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        suite_with(f"env.eval_seeds={tmp_path / 'seeds.json'}").scene_count("validation")


def test_a_training_list_counts_by_its_content(tmp_path):
    files = [write(tmp_path / f"{name}.json", seeds) for name, seeds in (("a", [1]), ("moved", [1]), ("b", [2]))]
    first, moved, other = (suite_with(f"env.train_seeds={file}").protocol(1) for file in files)
    assert first == moved != other


def test_overlapping_seeds_are_refused_or_else_reported(tmp_path):
    settings = [f"env.eval_seeds={write(tmp_path / 'eval.json', [5, 100_003])}", "eval.trials=2"]
    with pytest.raises(InputError, match=r"such as 100003.*allow_seed_overlap"):
        suite_with(*settings).prepare(load_config(f"robotwin2_{TASK}", settings), download=False)
    allowed = "env.allow_seed_overlap=true"
    assert "1 validation seeds are training seeds too." in suite_with(*settings, allowed).warnings(2)
    assert suite_with(*settings, allowed).trains_on_scored_scenes(2) and not suite_with().trains_on_scored_scenes(2)


@hypothesis.given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 30), st.integers(0, 60))
@hypothesis.settings(max_examples=60, derandomize=True, deadline=None)
def test_held_out_seeds_are_neither_trained_on_nor_scored(tmp_path_factory, listed, pool, wanted, scored_place):
    folder = tmp_path_factory.mktemp("seeds")
    train, scored = (
        write(folder / "train.json", list(range(listed))),
        write(folder / "eval.json", [pool + scored_place]),
    )
    suite = suite_with(f"env.train_seeds={train}", f"env.eval_seeds={scored}", f"env.train_scenes={pool}")
    count, remaining = counts(suite, wanted)
    held_out = {suite.held_out_scene(0, trial).seed for trial in range(count)}
    trained = {suite.scene("train", 0, trial).seed for trial in range(remaining)}
    assert len(held_out) == count <= wanted and (count or listed < 6)
    assert trained and not held_out & (trained | {pool + scored_place})


def test_only_scored_scenes_have_the_unseen_textures_and_instructions():
    suite = suite_with("env.instruction_type=unseen")
    assert counts(suite, 100) == (100, 1000)
    scenes = [suite.scene("train", 0, 0), suite.held_out_scene(0, 0), suite.demonstration_scene(0, 1)]
    assert [scene.seed for scene in scenes] == [100_000, 101_000, 100_001]
    assert all(scene.options == {"instruction_type": "seen", "textures": "seen"} for scene in scenes)
    assert suite.scene("validation", 0, 0).options == {"instruction_type": "unseen"}


def test_the_shader_follows_the_device_and_the_gpu_follows_the_rank(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    suite = suite_with()
    assert [suite.defaults(device)["shader"] for device in ("cuda", "cpu")] == ["rt", "default"]
    assert suite.actor_environment() == {"CUDA_VISIBLE_DEVICES": "5"}


@pytest.mark.parametrize("is_cluster", [False, True])
def test_a_denoiser_error_stops_a_ray_traced_job_on_a_gpu(tmp_path, monkeypatch, is_cluster):
    """The stand-in for SAPIEN's probes renders a frame, and prints what the real one prints on an RTX 5090."""
    (tmp_path / "rtx_5090.py").write_text(
        "from vla_rl.utils.checks import Finding\n"
        "def render_frame(shader):\n"
        "    print('[svulkan2] [error] OIDN Error: invalid handle' * (shader == 'rt'))\n"
        "    return Finding('ok', 'A frame.')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    real = probes.frame_check
    monkeypatch.setattr(probes, "frame_check", lambda shader: replace(real(shader), function="rtx_5090:render_frame"))
    monkeypatch.setattr(preflight, "count_gpus", lambda: 1)
    monkeypatch.setattr(preflight.simulator, "prepare", lambda *_, **__: {})  # it needs RoboTwin's assets
    checkpoint = random_checkpoint(tmp_path / "policy", actions=14, proprio=14, key="aloha", platform="aloha")
    settings = [f"model.path={checkpoint}", "device=cuda", f"output_dir={tmp_path / 'run'}"]
    hardware = Hardware(2, 1, is_cluster, None if is_cluster else Machine.read())
    with pytest.raises(MachineError, match=r"OIDN Error.*2\.3\.3"):
        preflight.plan_job(load_config(f"robotwin2_{TASK}", settings), EVAL, hardware)
    for device, shader in (("cuda", "default"), ("cpu", "rt")):
        assert suite_with(f"env.shader={shader}").graphics_check(device, thorough=False) is vulkan.SCENE_CHECK
