"""The commands on the real RoboTwin, with a tiny ALOHA checkpoint in the published layout."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from helpers import PLUGINS, example, published_checkpoint, read_metrics, read_results, simplevla_line, vla_rl
from vla_rl.cli import main
from vla_rl.config.recipe import load_config
from vla_rl.jobs import EVAL
from vla_rl.preflight.choosing import open_policy_for
from vla_rl.preflight.plan import Plan
from vla_rl.preflight.warnings import find_versions_and_warnings
from vla_rl.suite import open_suite

pytestmark = pytest.mark.usefixtures("robotwin")
TASK = "place_container_plate"


@pytest.fixture
def checkpoint(tmp_path):
    return published_checkpoint(tmp_path / "an sft", "aloha_discrete")


@pytest.mark.long
def test_screened_seeds_are_scored_and_recorded_on_video(tmp_path, checkpoint, refusal):
    file, out = tmp_path / "my seeds.json", tmp_path / "my results"
    file.write_text('{"another_task": {"success_seeds": [1]}}')
    screen = ["seeds", f"robotwin2_{TASK}", "--count", 3, "--first", 40, "--workers", 2, "--output", file]
    assert "stability alone" in vla_rl(*screen).stdout
    lists = json.loads(file.read_text())
    assert lists[TASK]["success_seeds"] == [40, 41, 42] and lists["another_task"] == {"success_seeds": [1]}
    assert "already has seeds" in refusal(*screen)

    settings = [f"model.path={checkpoint}", f"env.eval_seeds={file}", "rollout.envs_per_rank=1", "env.max_steps=3"]
    assert "  trials: 3\n" in vla_rl("eval", "--dry-run", f"robotwin2_{TASK}", *settings).stdout
    done = example("eval_robotwin.sh", TASK, *settings, "eval.trials=2", "eval.videos=1", f"output_dir={out}")
    results = read_results(out)
    expected = {
        "embodiment": ["aloha-agilex"],
        "chunk_mode": "per_action",
        "max_steps": 3,
        "validation_seeds": [40, 41],
    }
    assert results["protocol"].items() >= expected.items() and results["protocol"]["shader"] in ("default", "rt")
    assert results["protocol"]["seed_screening"]["validation"] == "stability"
    assert results["warnings"][0] in done.stdout and "expert has not screened" in results["warnings"][0]
    assert results["protocol"]["name"] == "custom"
    assert [episode["steps"] for episode in results["episodes"]] == [3, 3] and len(
        list(out.glob("videos/*/*.mp4"))
    ) == 1


def test_a_training_step_with_14_by_25_actions_and_proprio(tmp_path, checkpoint):
    settings = [f"env.suite={PLUGINS / 'suites.py'}:RoboTwinElbow", "algorithm.filter=false", "algorithm.group_size=2"]
    settings += ["env.chunk_mode=spline", "env.max_steps=25", "train.groups=1", "train.steps=1", "train.weight_decay=0"]
    settings += ["eval.trials=1", "eval.at_start=false", "rollout.envs_per_rank=1", "model.num_images=3"]
    example(
        "train_robotwin.sh", "stack_blocks_two", f"model.path={checkpoint}", *settings, f"output_dir={tmp_path / 'out'}"
    )
    [row] = read_metrics(tmp_path / "out")
    assert row["env_steps"] == 50 and row["update/grad_norm"] > 0
    before = torch.load(next(checkpoint.glob("proprio_projector--*")), weights_only=True)["module.fc1.weight"]
    after = load_file(tmp_path / "out/checkpoints/step_000001/model.safetensors")["proprio_projector.fc1.weight"]
    config = load_config("robotwin2_stack_blocks_two", [f"model.path={tmp_path / 'out'}", "env.shader=default"])
    suite = open_suite(config.env)
    warning = "The checkpoint was trained with env.chunk_mode=spline, and this run has per_action."
    checkpoint = open_policy_for(config, suite)
    assert warning in find_versions_and_warnings(Plan(EVAL, config, checkpoint.platform, checkpoint, None, 0, []))[1]
    assert 0 < (after - before).abs().max() < 1e-4


@pytest.mark.long
def test_simplevla_rls_evaluation_line_runs(tmp_path, checkpoint):
    changes = {"path": checkpoint, "pretrained_checkpoint": checkpoint, "unnorm_key": "robotwin2_tiny_aloha"}
    line = simplevla_line("robotwin_eval", **changes, n_gpus_per_node=1, val_micro_batch_size=1)
    done = vla_rl("eval", "--val-only", *line, "eval.trials=1", "env.max_steps=50", "eval.videos=1", cwd=tmp_path)
    results = read_results(tmp_path / "results/demo/plate_eval")
    assert (
        results["episodes"]
        == results["training_scenes"]["episodes"]
        == [{"task": 0, "trial": 0, "success": False, "steps": 50}]
    )
    assert results["mean_success_rate"] == 0 and "the mean of validation and training" in done.stdout
    assert (results["protocol"]["embodiment"], results["protocol"]["chunk_mode"]) == (["piper", "piper", 0.6], "spline")


def test_a_foreign_checkpoint_needs_its_robot_named(tmp_path, refusal):
    foreign = published_checkpoint(tmp_path / "foreign", "aloha_discrete", record=False)
    stated = ["kind=openvla_oft", "attention=bidirectional", "stop_token=true", "num_images=1", "platform=aloha"]
    command = ["eval", "--dry-run", f"robotwin2_{TASK}", f"model.path={foreign}"]
    assert "env.embodiment=piper" in refusal(*command, *(f"model.{key}" for key in stated))
    assert main(["export", str(foreign), str(tmp_path / "export"), *(f"model.{key}" for key in stated)]) == 0
    assert "env.embodiment=piper" in refusal(*command, f"model.path={tmp_path / 'export'}")
    env = yaml.safe_load(vla_rl(*command, "model.preset=simplevla").stdout)["env"]
    assert (env["embodiment"], env["chunk_mode"], env["max_steps"]) == (["piper", "piper", "0.6"], "spline", 150)


def test_a_missing_vulkan_driver_is_named_before_any_worker_starts(tmp_path, checkpoint):
    env = {"VK_ICD_FILENAMES": tmp_path / "none.json", "VK_DRIVER_FILES": tmp_path / "none.json"}
    assert "Vulkan driver" in vla_rl("eval", f"robotwin2_{TASK}", f"model.path={checkpoint}", env=env, code=2).stderr
