"""Which of RoboTwin's robots a fine-tuned checkpoint records."""

import json

import pytest
from data import layouts

from helpers import random_checkpoint
from vla_rl import InputError
from vla_rl.config.recipe import load_config
from vla_rl.jobs import SFT
from vla_rl.machine.hardware import Hardware
from vla_rl.platforms import ALOHA
from vla_rl.preflight.plan import plan_job
from vla_rl.suite import open_suite

PIPERS = ["piper", "piper", "0.6"]


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.delenv("ROBOTWIN_ROOT", raising=False)
    start = random_checkpoint(tmp_path / "start", 14, 14, "aloha", platform="aloha")

    def plan(robot, *settings):
        demos = layouts.write_robotwin_pairs(tmp_path / robot, layouts.episodes(ALOHA, (16, 16)), robot=robot)
        keys = [f"model.path={start}", f"demos.path={demos}", "sft.evaluate=false", "sft.pad_chunks=true", *settings]
        return plan_job(load_config("robotwin2_lift_pot", keys), SFT, Hardware(2, 0)).config.env

    return plan


def test_it_is_that_of_the_demonstrations_and_never_a_default(plan):
    piper, unknown = plan("piper"), plan("mine")
    assert piper.embodiment == PIPERS and "embodiment" in open_suite(piper).saved_keys
    assert unknown.embodiment is None and "embodiment" not in open_suite(unknown).saved_keys
    assert json.dumps(open_suite(unknown).protocol(1))  # a run can be described without a checkout
    assert plan("aloha_agilex", "model.preset=simplevla").embodiment == ["aloha-agilex"]


@pytest.mark.parametrize(
    ("robot", "settings", "cause"),
    [
        ("piper", ["env.embodiment=aloha-agilex"], "robot piper.*env.embodiment has aloha-agilex"),
        ("arx_x5", ["model.preset=simplevla"], r"robot arx_x5.*env.embodiment=\[left,right,metres\]"),
    ],
)
def test_a_conflict_or_an_unknown_distance_is_refused(robot, settings, cause):
    config = load_config("robotwin2_lift_pot", settings)
    with pytest.raises(InputError, match=cause):
        open_suite(config.env).robot_of_policy(config.model.model_extra.get("preset"), {}, robot)
