"""The tutorial in docs/new-robot.md, on the real gym-aloha."""

import importlib.util
import shutil
import sys

from helpers import ROOT, SHIPPED, need, read_metrics, read_results, run, vla_rl


def test_a_separately_installed_plugin_is_checked_trained_and_scored(tmp_path):
    need(importlib.util.find_spec("gym_aloha"), "gym-aloha is not installed")
    plugin = shutil.copytree(ROOT / "examples" / "new_robot", tmp_path / "plugin", ignore=shutil.ignore_patterns("__*"))
    assert sum(len(file.read_text().splitlines()) for file in plugin.iterdir() if file.is_file()) < 60
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", plugin)
    options = {"env": {"PYTHONPATH": tmp_path / "site"}, "cwd": tmp_path}

    policy = [f"model.path={SHIPPED}", "model.adapt=true"]
    assert "All checks passed" in vla_rl("check", "gym_aloha", *policy, **options).stdout
    small = ["env.max_steps=10", "eval.trials=1", "rollout.envs_per_rank=1"]
    # As in the tutorial, the filter stays on: the shaped reward must be enough for the group to be kept.
    learning = ["algorithm.group_size=2", "train.groups=1", "train.steps=1", "eval.at_start=false"]
    vla_rl("train", "gym_aloha", *policy, *small, *learning, "output_dir=run", **options)
    assert read_metrics(tmp_path / "run")[0]["update/grad_norm"] > 0
    vla_rl(
        "eval", "--val-only", "gym_aloha", "model.path=run", *small, "in_process=true", "output_dir=score", **options
    )
    assert read_results(tmp_path / "score")["protocol"]["platform"]["name"] == "viperx"
