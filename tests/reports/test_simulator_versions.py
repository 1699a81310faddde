"""The simulator of a suite that names no `packages` is found from its source."""

import importlib.util
import os
import sys

import pytest

from helpers import ROOT, need
from vla_rl.config.recipe import load_config
from vla_rl.errors import InputError
from vla_rl.protocols import simulator
from vla_rl.protocols.naming import name_protocol
from vla_rl.suite import open_suite

SUITE = """
import json
import numpy, gymnasium
from vla_rl import Suite
from vla_rl.platforms import LIBERO

class Mine(Suite):
    platform, tasks, default_max_steps = LIBERO, ("Pusher",), 9
    {member}

    def make_env(self, task, cameras):
        {body}
"""


@pytest.fixture
def versions(tmp_path):
    def find(body, member=""):
        (tmp_path / "mine.py").write_text(SUITE.format(body=body, member=member))
        return simulator.describe(load_config(f"{tmp_path}/mine.py:Mine")).versions

    return find


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A distribution whose module fails if it is imported."""

    def make(name, module, *requirements):
        (info := tmp_path / "site" / f"{name.replace('-', '_')}-1.2.dist-info").mkdir(parents=True)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.2"]
        (info / "METADATA").write_text("\n".join([*lines, *(f"Requires-Dist: {line}" for line in requirements)]))
        (info / "top_level.txt").write_text(module)
        (info.parent / f"{module}.py").write_text("raise SystemExit('imported')")
        monkeypatch.syspath_prepend(info.parent)

    return make


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("import mujoco, torch, yaml, PIL.Image, not_installed", {"mujoco"}),
        ("return gymnasium.make('Pusher-v5')", {"mujoco"}),
        ("return gymnasium.make(f'{self.tasks[task]}-v5')", {"mujoco"}),
        ("return gymnasium.make('CartPole-v1')", set()),
        ("from gymnasium.envs.mujoco.pusher_v5 import PusherEnv", {"mujoco"}),
        ("import importlib; importlib.import_module('mujoco')", {"mujoco"}),
        ("from vla_rl.envs.tabletop.env import TabletopEnv", {"mujoco"}),
        ("pass", set()),
    ],
)
def test_only_simulators_are_recorded(versions, body, expected):
    assert versions(body).keys() == expected


@pytest.mark.parametrize("body", ["from farm.tasks import Barn", "return gymnasium.make('farm:Barn-v0')"])
def test_a_simulator_comes_with_the_engine_under_it(versions, install, body):
    install("farm-tools", "farm_tools", "mujoco>=3", "pillow")
    install("Farm-Sim", "farm", "farm_tools (>=1)", "numpy", "sapien; extra == 'other'", "absent")
    found = versions(body)
    assert found.keys() == {"farm-sim", "mujoco"} and found["farm-sim"] == "1.2" and "farm" not in sys.modules


def test_local_files_are_followed(versions, tmp_path):
    (tmp_path / "my_world").mkdir()
    (tmp_path / "my_world" / "__init__.py").write_text("from . import physics")
    (tmp_path / "my_world" / "physics.py").write_text("def step():\n    import mujoco, my_env")
    (tmp_path / "my_env.py").write_text("import my_world")
    assert versions("from my_env import Env").keys() == {"mujoco"}


def test_the_tutorials_suite_records_its_simulator():
    need(importlib.util.find_spec("gym_aloha"), "gym-aloha is not installed")
    config = load_config(f"{ROOT}/examples/new_robot/vla_rl_gym_aloha.py:GymAlohaSuite")
    assert simulator.describe(config).versions.keys() == {"gym-aloha", "dm-control", "mujoco"}


def test_a_suites_own_list_stands(versions):
    assert versions("import mujoco", "packages = ('pillow',)").keys() == {"pillow"}


def test_another_interpreter_answers_for_its_own_installation(tmp_path):
    member = "def departures(self): return [f'asked in {__import__(\"os\").getpid()}']"
    (tmp_path / "mine.py").write_text(SUITE.format(body="import mujoco", member=member))
    config = load_config(f"{tmp_path}/mine.py:Mine", [f"env.python={sys.executable}"])
    [departure] = name_protocol(config, open_suite(config.env)).departures
    assert departure != f"asked in {os.getpid()}" and simulator.describe(config).versions.keys() == {"mujoco"}


def test_a_listed_package_that_is_absent_is_named(versions):
    with pytest.raises(InputError, match="lists 'no-such-sim' in its `packages`"):
        versions("pass", "packages = ('no-such-sim',)")
