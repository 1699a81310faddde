"""Which protocol a LIBERO score has, and which scenes training may see."""

import pytest

from helpers import PLUGINS
from vla_rl import InputError
from vla_rl.config.recipe import changed, load_config
from vla_rl.envs.libero import benchmark
from vla_rl.envs.libero.names import check_names
from vla_rl.envs.libero.tasks import Task, find_tasks
from vla_rl.protocols.naming import choose_protocol, name_protocol
from vla_rl.suite import held_out_count, open_suite, training_count

pytestmark = pytest.mark.usefixtures("libero")
OWN = (PLUGINS / "bowl_on_plate.bddl").read_text()


def chosen(recipe, *settings):
    config = load_config(recipe, settings)
    config = changed(config, choose_protocol(config, open_suite(config.env), None))
    return config, open_suite(config.env)


@pytest.mark.parametrize(
    ("name", "horizon", "settling"),
    [("openvla", 220, (10, "open")), ("simplevla", 512, (10, "open")), ("rlinf", 512, (15, "idle"))],
)
def test_the_published_protocols(name, horizon, settling):
    config, suite = chosen("libero_spatial", f"eval.protocol={name}")
    assert (suite.max_steps, config.eval.trials) == (horizon, 50)
    assert (config.env.settle_steps, config.env.settle_gripper) == settling
    assert name_protocol(config, suite) == (name, [])


@pytest.mark.parametrize("recipe", ["libero_spatial", "libero_object", "libero_goal", "libero_10"])
def test_a_default_checkpoint_is_scored_as_it_was_published(recipe):
    config, suite = chosen(recipe)
    assert suite.max_steps == 512 and name_protocol(config, suite).name == "simplevla"


@pytest.mark.parametrize(
    "setting",
    [
        "env.max_steps=8",
        "eval.trials=5",
        "env.settle_steps=0",
        "env.eval_fidelity=fast",
        "env.eval_starts=fresh",
        "env.software_rendering=true",
        f"env.bddl={PLUGINS / 'bowl_on_plate.bddl'}",
    ],
)
def test_another_setting_makes_a_custom_protocol(setting):
    name, [departure] = name_protocol(*chosen("libero_10", setting))
    assert name == "custom" and departure.startswith(setting.partition("=")[0])


def test_settings_of_training_leave_the_protocol_its_name():
    settings = ["env.fidelity=fast", "env.fast_frame_size=64", "env.allow_other_mujoco=true", "train.protocol=rlinf"]
    assert name_protocol(*chosen("libero_goal", *settings)) == ("simplevla", [])


def test_another_mujoco_or_renderer_is_a_departure(tmp_path, monkeypatch):
    (tmp_path / "mujoco-3.8.1.dist-info").mkdir()
    (tmp_path / "mujoco-3.8.1.dist-info" / "METADATA").write_text("Name: mujoco\nVersion: 3.8.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    assert chosen("libero_goal")[1].departures() == ["MuJoCo 3.8.1", "MUJOCO_GL=osmesa"]


@pytest.mark.parametrize("settings", [[], ["train.protocol=simplevla"], ["env.eval_starts=fresh"]])
def test_held_out_scenes_are_neither_trained_on_nor_scored(settings):
    settings = ["env.fidelity=fast", "env.train_scenes=200", "eval.held_out=true", *settings]
    config, suite = chosen("libero_goal", *settings)
    count, trained = held_out_count(config, suite), training_count(config, suite)
    held_out = [suite.held_out_scene(task, trial) for task in range(10) for trial in range(count)]
    others = [suite.scene("train", task, trial) for task in range(10) for trial in range(trained)]
    others += [suite.scene("validation", task, trial) for task in range(10) for trial in range(50)]
    assert len({scene.seed for scene in held_out} - {scene.seed for scene in others}) == 500
    assert not any(scene.options for scene in held_out)  # no stored trial, and the fidelity of evaluation
    assert trained == suite.scene_count("train")


def test_only_a_peers_protocol_trains_or_collects_on_the_test_states():
    ours, peers = (chosen("libero_goal", *settings)[1] for settings in ([], ["train.protocol=simplevla"]))
    assert "trial" not in ours.scene("train", 7, 3).options | ours.demonstration_scene(7, 3).options
    assert peers.scene("train", 7, 3) == peers.scene("validation", 7, 3)


def test_rlinfs_settling_leaves_the_gripper_half_open():
    def opening(protocol):
        _, suite = chosen("libero_goal", f"eval.protocol={protocol}")
        with suite.make_env(7, []) as env:
            return suite.scene("validation", 7, 0).reset(env)[0]["proprio"][6]

    assert opening("rlinf") == pytest.approx(0.02, abs=0.003) and opening("simplevla") > 0.035


def test_a_stock_task_keeps_its_instruction_under_any_suite_or_name(tmp_path):
    for suite in benchmark.HORIZONS:
        named = find_tasks("libero_goal", benchmark.bddl_file(suite, "any").parent)
        trained = {task.name: task.instruction for task in find_tasks(suite, None)}
        assert {task.name: task.instruction for task in named if task.name in trained} == trained

    stock = find_tasks("libero_spatial", None)[0]

    def instruction(name, text, *how):
        (tmp_path / f"{name}.bddl").write_text(text)
        return find_tasks("libero_goal", tmp_path / f"{name}.bddl", *how)[0].instruction

    language = instruction(stock.name, stock.bddl, "language")
    assert language != stock.instruction
    assert instruction("copy", "; mine\n" + stock.bddl.replace("\n", "\r\n")) == stock.instruction
    assert instruction(stock.name, stock.bddl.replace("0.2", "0.1")) == stock.instruction
    assert instruction(stock.name, stock.bddl.replace(language, "Tidy up")) == "Tidy up"


def test_every_stock_file_passes_the_check_of_names(tmp_path):
    for suite in benchmark.HORIZONS:
        for task in find_tasks(suite, None):
            check_names(task, tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("- plate", "- plat", "object type in mine.bddl: 'plat'.*Did you mean 'plate'"),
        ("- table", "- desk", "fixture type.*'desk'"),
        ("LIBERO_Tabletop_Manipulation", "tabletop", "problem.*'tabletop'"),
        ("main_table - table", "side_table - table", "target of a region.*'main_table'"),
        ("main_table_near", "main_table_far_away", "object or region.*'main_table_far_away'"),
        ("(And (On", "(And (Upon", "predicate.*'upon'"),
        ("(And (On", "(And (Open", "open has 2 operands"),
        ("(:ranges", "(:range", "cannot parse mine.bddl"),
    ],
)
def test_an_unknown_name_in_a_bddl_file(tmp_path, old, new, cause):
    assert old in OWN
    with pytest.raises(InputError, match=cause):
        check_names(Task("mine", "", OWN.replace(old, new)), tmp_path)


def test_an_unknown_object_is_named_before_any_worker_starts(tmp_path, tiny_checkpoint, refusal):
    (tmp_path / "mine.bddl").write_text(OWN.replace("- plate", "- saucer"))
    said = refusal("eval", "libero_spatial", f"model.path={tiny_checkpoint}", "env.bddl=mine.bddl")
    assert "Unknown object type in mine.bddl: 'saucer'" in said
