"""Several suites as one: their settings, tasks, protocols, statistics and weights. No episode is run."""

import inspect
import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest

from helpers import PLUGINS, SHIPPED, call_main, random_checkpoint
from vla_rl.algorithms.scenes import SceneSampler
from vla_rl.algorithms.weighting import scene_order, turns
from vla_rl.config.recipe import config_from, dotted, load_config, mixed_recipes
from vla_rl.demonstrations.order import Order, WeightedOrder
from vla_rl.errors import InputError
from vla_rl.mix import Mix
from vla_rl.preflight.choosing import open_policy_for
from vla_rl.protocols.naming import name_protocol
from vla_rl.suite import Shift, Suite, open_suite

FOUR = ("libero_spatial", "libero_object", "libero_goal", "libero_10")


def suite_of(recipe, *settings):
    return open_suite(load_config(recipe, settings).env)


def planned(tmp_path, *arguments):
    """The config that a dry run prints, read back as a recipe."""
    (file := tmp_path / "planned.yaml").write_text(call_main("eval", "--dry-run", *arguments).stdout)
    return load_config(str(file))


def checkpoint_with(folder, *keys):
    random_checkpoint(folder)
    [statistics] = json.loads((folder / "dataset_statistics.json").read_text()).values()
    (folder / "dataset_statistics.json").write_text(json.dumps(dict.fromkeys(keys, statistics)))
    return f"model.path={folder}"


def test_a_mix_overrides_every_hook_that_takes_a_task():
    hooks = {name: hook for name, hook in vars(Suite).items() if inspect.isfunction(hook)}
    assert {name for name, hook in hooks.items() if "task" in inspect.signature(hook).parameters} <= set(vars(Mix))


def test_each_task_is_as_in_its_own_suite():
    mix = suite_of("tabletop_mixed", "env.camera_offset=0.02,-0.01", "env.train_scenes=[7,9]")
    alone = [suite_of("tabletop_stack", "env.camera_offset=0.02"), suite_of("tabletop", "env.camera_offset=-0.01")]
    places = [(suite, index) for suite in alone for index in range(len(suite.tasks))]
    assert mix.tasks == [suite.tasks[index] for suite, index in places] and mix.max_steps == 48
    assert mix.grippers == [3]
    shift = Shift(mix.shift_kinds, (1, 2))
    for task, (suite, index) in enumerate(places):
        assert mix.horizon(task) == suite.horizon(index) and mix.task_labels(task)["suite"] == suite.settings.suite
        assert (scene := mix.scene("validation", task, 3)) == suite.scene("validation", index, 3)
        assert mix.demonstration_scene(task, 3) == suite.demonstration_scene(index, 3)
        assert repr(mix.shifted(scene, task, shift)) == repr(suite.shifted(scene, index, shift))


def test_tasks_are_chosen_by_index_name_or_suite():
    mix = suite_of("tabletop", "env.suite=tabletop_stack,tabletop,tabletop_flow")
    assert mix.select_tasks(["tabletop"]) == [2, 3, 4, 5]
    assert mix.select_tasks(["0", "stack_blue_on_yellow", "tabletop/1", "tabletop_flow/pick_red"]) == [0, 1, 3, 6]
    with pytest.raises(InputError, match="Did you mean 'tabletop/pick_red'"):
        mix.select_tasks(["table/pick_red"])
    config = load_config("tabletop", ["env.suite=tabletop_stack,tabletop,tabletop_flow", "eval.tasks=[1,3]"])
    assert [mix.config_of(member, config).eval.tasks for member in mix.members] == [["1"], ["1"], []]


def test_each_suite_gets_its_own_protocol_and_the_result_reads_back(tmp_path):
    config = planned(tmp_path, "tabletop_mixed")
    assert (config.env.max_steps, config.env.camera_offset) == ([48, 32], [0.01, 0.0175])
    assert dotted(config_from(dotted(config))) == dotted(config)
    assert name_protocol(config, open_suite(config.env)) == ("default", [])
    config = planned(tmp_path, "tabletop_mixed", "env.max_steps=null,20")
    assert config.env.max_steps == [48, 20]
    assert name_protocol(config, open_suite(config.env)) == ("custom", ["env.max_steps=20"])


@pytest.mark.parametrize(
    ("suites", "trained"),
    [
        ("tabletop", ["pick_red", "pick_blue"]),
        ("tabletop_stack,tabletop_flow", ["stack_red_on_green", "pick_red"]),
        ("tabletop,tabletop_flow", ["tabletop/pick_red", "tabletop/pick_blue", "tabletop_flow/pick_red"]),
    ],
)
def test_a_checkpoints_trained_tasks_are_found_in_any_other_mix(tmp_path, suites, trained):
    record = shutil.copytree(SHIPPED, tmp_path / "model") / "vla_rl.json"
    names = {"trained_tasks": ["stack_red_on_green", "pick_red", "tabletop/pick_blue"]}
    record.write_text(json.dumps(json.loads(record.read_text()) | {"trained_with": names}))
    assert planned(tmp_path, "tabletop", f"env.suite={suites}", f"model.path={record.parent}").train.tasks == trained


def test_a_key_of_only_one_suite_goes_to_that_suite(tmp_path):
    (folder := tmp_path / "a,b").mkdir()
    (folder / "suites.py").write_text((PLUGINS / "suites.py").read_text())
    mix = suite_of("tabletop", f"env.suite=tabletop_stack,{folder}/suites.py:Quirky", "env.quirk=noisy")
    assert [getattr(member.settings, "quirk", None) for member in mix.members] == [None, "noisy"]
    assert mix.task_labels(2) == {"suite": "Quirky"}


@pytest.mark.usefixtures("libero")
def test_the_libero_recipes_keep_each_suites_horizon_and_statistics(tmp_path):
    four = checkpoint_with(tmp_path / "four", *(f"{name}_no_noops" for name in sorted(FOUR)))
    config = planned(tmp_path, "libero", four)
    assert config.env.max_steps == [220, 280, 300, 520] and config.eval.protocol == "openvla"
    assert config.model.unnorm_key == ",".join(f"{name}_no_noops" for name in FOUR)
    mix = open_suite(config.env)
    assert [mix.task_labels(task)["suite"] for task in range(0, 40, 10)] == ["Spatial", "Object", "Goal", "Long"]
    assert planned(tmp_path, "libero", four, "eval.protocol=simplevla").env.max_steps == 512
    assert len(set(suite_of("libero_130").tasks)) == 130

    def key(*settings):
        config = load_config(settings[0], settings[1:])
        return open_policy_for(config, open_suite(config.env)).settings.unnorm_key

    assert key("libero_goal", four, "env.suite=libero_10,libero_goal") == "libero_10_no_noops,libero_goal_no_noops"
    assert key("libero", checkpoint_with(tmp_path / "one", "everything")) == "everything"
    with pytest.raises(InputError, match="one per suite"):
        key("libero", checkpoint_with(tmp_path / "two", "libero_goal", "other"))


@pytest.mark.usefixtures("robotwin")
def test_robotwin_tasks_keep_their_horizons_and_seeds(tmp_path):
    seeds = {"lift_pot": {"success_seeds": [5, 6, 7]}, "handover_block": {"success_seeds": [8]}}
    (file := tmp_path / "seeds.json").write_text(json.dumps(seeds))
    model = random_checkpoint(tmp_path / "model", 14, 14, "all", platform="aloha")
    settings = ["env.task=lift_pot,handover_block", f"env.eval_seeds={file}", f"model.path={model}"]
    config = planned(tmp_path, "robotwin2_mixed", *settings, "eval.protocol=simplevla")
    mix = open_suite(config.env)
    assert (mix.tasks, config.env.max_steps, config.eval.trials) == (["lift_pot", "handover_block"], [200, 400], 3)
    assert [mix.scene("validation", task, 0).seed for task in (0, 1)] == [5, 8]
    assert config.env.embodiment[:2] == ["piper", "piper"] and len(suite_of("robotwin2_mixed").tasks) == 7


def test_every_mixed_recipe_is_listed_and_loads():
    assert {"libero", "libero_130", "robotwin2_mixed", "tabletop_mixed"} <= mixed_recipes().keys()
    for name in mixed_recipes():
        assert len(load_config(name).env.members()) > 1
    assert "on_yellow\n    tabletop:\n     2 pick_red\n" in call_main("list", "tabletop_mixed").stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["env.suite=tabletop,real_robot"], "different robots: 'tabletop' has action_size=4, and 'any' has 1"),
        (["env.suite=tabletop,OTHER"], "one needs MUJOCO_GL=disable, and the other MUJOCO_GL=egl"),
        (["env.python=/a/python,/b/python"], "cannot have different interpreters"),
        (["env.suite=tabletop,tabletop"], "names a suite twice"),
        (["env.suite=tabletop,tabletop_stak"], "Did you mean 'tabletop_stack'"),
        (["env.max_steps=1,2,3"], "env.max_steps has 3 values"),
        (["env.max_steps=4,-1"], "env.max_steps='-1': Input should be greater than 0"),
        (["model.unnorm_key=a,b,c"], "model.unnorm_key has 3 values for 2 suites"),
        (["train.weights=1,2,3"], "one for each of the 2 suites, or one for each of the 6 training tasks"),
        (["train.weights=1,0"], "train.weights='0'"),
    ],
)
def test_what_cannot_share_a_job_is_refused_before_it_starts(tmp_path, settings, message):
    (tmp_path / "other.py").write_text(
        "from vla_rl.envs.tabletop.suite import StackSuite\n"
        "class Other(StackSuite):\n"
        "    def actor_environment(self): return {'MUJOCO_GL': 'egl'}\n"
    )
    settings = [setting.replace("OTHER", f"{tmp_path}/other.py:Other") for setting in settings]
    done = call_main("train", "tabletop_mixed", *settings, f"output_dir={tmp_path / 'out'}", code=2)
    assert message in done.stderr and not (tmp_path / "out").exists()


def test_without_weights_the_order_of_scenes_is_that_of_stored_runs():
    first = list(itertools.islice(scene_order([3, 5], 4, seed=1), 8))
    assert first == [([3, 5][n % 2], n // 2) for n in np.random.default_rng([1, 0]).permutation(8)]


@pytest.mark.parametrize(
    ("weights", "shares"),
    [("3,1", [6, 6, 1, 1, 1, 1]), ("1,1,1,1,2,4", [1, 1, 1, 1, 2, 4]), ("null", [1] * 6)],
)
def test_tasks_are_drawn_by_weight_and_each_goes_through_its_own_scenes(weights, shares):
    config = load_config("tabletop_mixed", [f"train.weights={weights}", "env.train_scenes=7,11"])

    def draw(count, saved):
        groups = SceneSampler(config, open_suite(config.env), saved).groups()
        return [(group[0].task, group[0].trial) for group in itertools.islice(groups, count)]

    drawn = draw(4000, {})
    assert draw(50, {"groups": 1500}) == drawn[1500:1550]
    for task, scenes in enumerate([7, 7, 11, 11, 11, 11]):
        trials = [trial for one, trial in drawn if one == task]
        assert len(trials) / 4000 == pytest.approx(shares[task] / sum(shares), abs=0.025)
        assert sorted(trials[:scenes]) == list(range(scenes))


def test_turns_stay_in_proportion_at_every_length():
    assert turns([2, 2, 2], 7) == [(n % 3, n // 3) for n in range(7)]
    for seed in range(20):
        weights = np.random.default_rng(seed).uniform(0.1, 5, 4)
        counts = Counter(index for index, _ in turns(weights.tolist(), 50 + seed))
        np.testing.assert_allclose([counts[i] for i in range(4)], weights / weights.sum() * (50 + seed), atol=2)


def test_data_sets_are_visited_by_weight_whatever_their_size():
    order = WeightedOrder([Order([(0, 8)], 0), Order([(index, 40) for index in range(1, 9)], 0)], [3, 1])
    episodes = Counter(order[position].episode for position in range(320))
    assert episodes == {0: 240} | dict.fromkeys(range(1, 9), 10)
