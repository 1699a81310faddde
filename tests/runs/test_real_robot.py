"""Fine-tuning for a robot that has no simulator, from a platform file and demonstrations."""

import importlib.util
import json

import numpy as np
import pytest
import yaml
from data import layouts

from helpers import SHIPPED, vla_rl
from vla_rl import load_policy
from vla_rl.cli import main
from vla_rl.config.recipe import load_config
from vla_rl.demonstrations.lerobot_writer import write_lerobot
from vla_rl.doctor.checkup import choose_checks
from vla_rl.envs.libero import benchmark
from vla_rl.platforms import find_platform

SETTINGS = ["model.platform=arm.yaml", "model.adapt=true", "demos.path=bench", "sft.evaluate=false"]


@pytest.fixture
def arm(tmp_path, monkeypatch):
    """Its joints are in degrees, from 10 to 90."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "arm.yaml").write_text("{action_size: 6, proprio_size: 6, chunk_length: 4, cameras: [front]}")
    platform = find_platform("arm.yaml")
    truths = [truth._replace(actions=50 + 40 * truth.actions) for truth in layouts.episodes(platform)]
    (tmp_path / "bench").mkdir()
    write_lerobot(tmp_path / "bench", layouts.recordings(truths), platform, 30)
    return platform


def test_a_real_robots_policy_has_nothing_of_the_recipes_suite(arm, tiny_checkpoint, tmp_path, capsys):
    short = ["sft.steps=2", "sft.batch_chunks=2", "sft.loaders=1", "output_dir=run"]
    # Through Ray, so that the data set is read by a loader in another process.
    output = vla_rl("sft", "libero_10", f"model.path={tiny_checkpoint}", *SETTINGS, *short).stdout
    assert "Suite:" not in output and main(["export", "run", "policy"]) == 0
    for name in ("vla_rl.json", "platform.yaml", "dataset_statistics.json"):
        assert "libero" not in (tmp_path / "policy" / name).read_text()
    assert list(json.loads((tmp_path / "policy/vla_rl.json").read_text())["trained_with"]) == ["scored_scenes"]

    policy = load_policy("policy")
    actions = policy.predict({"front": layouts.image(0, 48, 64)}, "open the drawer", np.zeros(6))
    assert policy.platform == arm and policy.checkpoint.settings.unnorm_key == "bench"
    assert actions.shape == (4, 6) and (np.abs(actions - 50) <= 40).all()
    np.testing.assert_array_equal(policy.to_env(actions), actions)

    capsys.readouterr()
    assert main(["sft", "--dry-run", "tabletop", "model.path=policy", "demos.path=bench", "sft.evaluate=false"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["env"]["suite"] == "real_robot"


def test_the_suites_extra_is_not_needed(arm, tiny_checkpoint, monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "libero" else find_spec(name))
    for cached in (benchmark.package_folder, benchmark.task_names):
        cached.cache_clear()
    arguments = ["libero_10", f"model.path={tiny_checkpoint}", *SETTINGS]
    assert main(["plan", *arguments]) == main(["check", *arguments]) == 0
    output = capsys.readouterr()
    assert "Job: sft" in output.out and "demonstrations: bench, 3 episodes" in output.out and "extra" not in output.err
    assert [check.name for check in choose_checks(load_config(arguments[0], arguments[1:]))][-3:] == [
        "settings",
        "checkpoint",
        "demonstrations",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "real_robot"], "has no simulator"),
        (["eval", "real_robot", *SETTINGS], "has no simulator"),
        (["collect", "real_robot"], "has no simulator"),
        (["sft", "real_robot", *SETTINGS, "sft.evaluate=true"], "has no simulator"),
        (["sft", "real_robot", "model.platform=arm.yaml"], "demos.path"),
        (["sft", "real_robot", "demos.path=bench"], "model.platform=arm.yaml"),
        (["sft", "tabletop", f"model.path={SHIPPED}", *SETTINGS[:3]], "sft.evaluate=false"),
    ],
)
def test_what_needs_a_simulator_says_so(arm, refusal, arguments, message):
    assert message in refusal(*arguments)
