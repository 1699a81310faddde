"""A job screens its seeds on real scenes. cuRobo needs a GPU, so a rule stands in for the expert's verdict."""

import json
import sys

import pytest

from vla_rl import InputError
from vla_rl.config.recipe import changed, load_config
from vla_rl.envs.robotwin import screening
from vla_rl.jobs import KINDS
from vla_rl.suite import open_suite

pytestmark = pytest.mark.usefixtures("robotwin")
# Only the pool's workers have this argument.
EXPERT = """
import sys
if "--multiprocessing-fork" in sys.argv:
    from vla_rl.envs.robotwin.env import RoboTwinEnv
    RoboTwinEnv.expert_succeeds = lambda env, seed: seed % 2 == 1
"""


@pytest.fixture
def planner(tmp_path, monkeypatch):
    (tmp_path / "curobo").mkdir()
    (tmp_path / "curobo" / "__init__.py").touch()
    (tmp_path / "sitecustomize.py").write_text(EXPERT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delitem(sys.modules, "curobo", raising=False)


def filled(config, values):
    return changed(config, {f"env.{key}": value for key, value in values.items()})


def prepared(*settings, download=True):
    config = load_config("robotwin2_handover_block", ["eval.trials=1", "env.train_scenes=1", *settings])
    return filled(config, open_suite(config.env).prepare(config, download))


def screened(job, *settings):
    config = prepared(*settings)
    return open_suite(filled(config, open_suite(config.env).prepare_scenes(config, KINDS[job])).env)


def test_with_the_planner_a_job_screens_what_it_needs_once(planner, tmp_path):
    assert prepared(download=False).env.screen_seeds is None and not (tmp_path / "cache").exists()
    suite = screened("eval")
    assert suite.protocol(1)["seed_screening"] == {"train": "none", "validation": "expert"}
    assert suite.protocol(1)["validation_seeds"] == [100_100_001] and suite.departures() == []

    file = suite.settings.eval_seeds
    written = file.stat().st_mtime_ns
    assert screened("eval").settings.eval_seeds == file and file.stat().st_mtime_ns == written
    assert screened("train", "env.screen_seeds=false").departures() != []
    assert screened("collect").settings.train_seeds is None


@pytest.mark.long
def test_in_another_python_an_interrupted_list_goes_on_and_a_damaged_one_starts_again(planner):
    arguments = open_suite(prepared().env)._screening_arguments()
    train, scored = (screening.cache_file(arguments, split) for split in ("train", "validation"))
    train.parent.mkdir(parents=True)
    train.write_text(json.dumps({"handover_block": {"success_seeds": [100_004]}}))
    scored.write_text('{"handover_bl')
    suite = screened("train", f"env.python={sys.executable}")
    scenes = suite.scene("train", 0, 0), suite.held_out_scene(0, 0), suite.scene("validation", 0, 0)
    assert [scene.seed for scene in scenes] == [100_004, 100_005, 100_100_001]


def test_each_robot_and_task_config_has_its_own_list():
    variants = [], ["env.embodiment=piper"], ["env.task_config=demo_randomized"], ["env.task=stack_blocks_two"]
    suites = [open_suite(prepared(*settings).env) for settings in (*variants, ["env.chunk_mode=spline"])]
    files = [screening.cache_file(suite._screening_arguments(), "train") for suite in suites]
    assert len(set(files)) == 4 and files[0] == files[-1]


def test_without_the_planner_nothing_is_screened(monkeypatch):
    monkeypatch.setitem(sys.modules, "curobo", None)
    assert screened("train").settings.screen_seeds is False
    with pytest.raises(InputError, match="screen_seeds=true needs cuRobo"):
        prepared("env.screen_seeds=true")
