"""Where RoboTwin's robot, horizon and instructions come from, and which protocol a score has."""

import json

import pytest
import yaml

from helpers import random_checkpoint
from vla_rl import InputError
from vla_rl.cli import main
from vla_rl.config.recipe import changed, load_config, to_yaml
from vla_rl.preflight.choosing import open_policy_for
from vla_rl.protocols.naming import choose_protocol, name_protocol
from vla_rl.suite import open_suite

TASK = "lift_pot"
ALOHA, PIPERS = ["aloha-agilex"], ["piper", "piper", "0.6"]
RANDOMIZED = {"random_background": True, "cluttered_table": True, "random_light": True, "random_table_height": 0.03}
RANDOMIZED |= {"clean_background_rate": 0.02, "crazy_random_light_rate": 0.02}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a task config into a checkout that has only the files that choosing settings reads."""
    configs = tmp_path / "env_cfg" / "task_config"
    for folder in configs, tmp_path / "envs":
        folder.mkdir(parents=True)
    (tmp_path / "envs" / "_base_task.py").touch()
    monkeypatch.setenv("ROBOTWIN_ROOT", str(tmp_path))

    def write(name, **content):
        (configs / f"{name}.yml").write_text(yaml.safe_dump(content))

    write("_embodiment_config", piper={})
    write("_camera_config", D435={"fovy": 37, "w": 320, "h": 240}, L515={"fovy": 45, "w": 320, "h": 180})
    write("demo_clean", embodiment=ALOHA)
    write("demo_randomized", embodiment=ALOHA, domain_randomization=RANDOMIZED)
    return write


@pytest.fixture
def screened(tmp_path, write):
    def screened(**entry):
        entry = {"success_seeds": list(range(200)), "screening": "expert"} | entry
        (tmp_path / "seeds.json").write_text(json.dumps({TASK: entry}))
        return [f"env.eval_seeds={tmp_path / 'seeds.json'}", "env.shader=rt"]

    return screened


@pytest.fixture(scope="module")
def piper_policy(tmp_path_factory):
    folder = random_checkpoint(tmp_path_factory.mktemp("piper"), actions=14, proprio=14, key="aloha", platform="aloha")
    record = json.loads((folder / "vla_rl.json").read_text())
    record["trained_with"] = {"env.embodiment": PIPERS, "env.chunk_mode": "spline", "env.shader": "rt"}
    (folder / "vla_rl.json").write_text(json.dumps(record))
    return f"model.path={folder}"


def chosen(*settings):
    config = load_config(f"robotwin2_{TASK}", settings)
    suite = open_suite(config.env)
    checkpoint = open_policy_for(config, suite) if config.model.path else None
    return changed(config, choose_protocol(config, suite, checkpoint))


def protocol(*settings):
    config = chosen(*settings)
    return name_protocol(config, open_suite(config.env))


@pytest.mark.parametrize("name", ["simplevla", "rlinf"])
def test_the_peers_protocols(screened, name):
    config = chosen(f"eval.protocol={name}")
    env = config.env
    assert (env.embodiment, env.chunk_mode, env.task_config) == (PIPERS, "spline", "demo_randomized")
    assert (env.max_steps, config.eval.trials, env.instruction_type) == (200, 128, "seen")
    assert (env.train_textures, chosen(f"train.protocol={name}").env.train_textures) == ("seen", "unseen")
    assert env.shader is None  # left to the device
    assert protocol(*screened(), f"eval.protocol={name}") == (name, [])


def test_the_benchmarks_variant_is_in_the_name(write, screened):
    assert protocol(*screened()) == protocol(*screened(), "env.horizons=robotwin") == ("robotwin", [])
    assert protocol(*screened(), "env.task_config=demo_randomized") == ("robotwin_randomized", [])
    write("demo_clean", embodiment=ALOHA, eval_instruction="seen")
    assert protocol(*screened()) == ("robotwin_seen", [])


def test_a_task_config_counts_by_its_content(write, screened):
    write("mine", embodiment=ALOHA, domain_randomization=RANDOMIZED, episode_num=5)
    assert protocol(*screened(), "env.task_config=mine") == ("robotwin_randomized", [])
    write("mine", embodiment=ALOHA, camera={"head_camera_type": "L515"})
    assert protocol(*screened(), "env.task_config=mine") == ("custom", ["env.task_config=mine"])

    stock = open_suite(chosen().env).protocol(1)
    write("demo_clean", embodiment=ALOHA, domain_randomization={"random_light": True})
    assert protocol(*screened()) == ("custom", ["an edited demo_clean.yml"])
    assert open_suite(chosen().env).protocol(1).keys() - stock.keys() == {"task_config_sha256"}


@pytest.mark.parametrize(
    "setting",
    ["env.shader=default", "env.chunk_mode=spline", "env.max_steps=9", "eval.trials=5", "env.embodiment=piper"],
)
def test_another_setting_makes_a_custom_protocol(screened, setting):
    name, [departure] = protocol(*screened(), setting)
    assert name == "custom" and departure.startswith(setting.partition("=")[0])


def test_seeds_that_the_expert_has_not_screened_on_these_scenes_make_a_custom_protocol(screened):
    unscreened = ("custom", ["seeds that RoboTwin's expert has not screened"])
    assert protocol("env.shader=rt") == protocol(*screened(screening="stability")) == unscreened
    assert protocol(*screened(task_config="demo_clean", embodiment=ALOHA)).name == "robotwin"
    assert "another task config" in protocol(*screened(task_config="demo_randomized", embodiment=ALOHA)).departures[0]


def test_what_a_task_config_states_beats_the_defaults(write):
    write("mine", embodiment=["piper", "piper", 0.6], eval_instruction="seen", step_lim=77)
    env = chosen("env.task_config=mine").env
    assert (env.embodiment, env.instruction_type, env.max_steps) == (PIPERS, "seen", 77)
    given = ["env.embodiment=aloha-agilex", "env.instruction_type=unseen", "env.max_steps=5"]
    env = chosen("env.task_config=mine", *given).env
    assert (env.embodiment, env.instruction_type, env.max_steps) == (ALOHA, "unseen", 5)
    assert "replaces the robot piper,piper,0.6 that mine.yml" in open_suite(env).warnings(1)[0]

    write("_eval_step_limit", lift_pot=333)
    assert [chosen(*keys).env.max_steps for keys in ([], ["env.horizons=simplevla"])] == [333, 200]


def test_a_record_beats_a_stock_task_config_and_is_refused_against_the_users_own(write, piper_policy):
    env = chosen(piper_policy).env
    assert (env.embodiment, env.chunk_mode) == (PIPERS, "spline") and open_suite(env).warnings(1) == []
    write("mine", embodiment=ALOHA)
    for source in (piper_policy, "eval.protocol=simplevla"):
        with pytest.raises(InputError, match=r"mine\.yml asks for the robot aloha-agilex.*has piper,piper,0\.6"):
            chosen(source, "env.task_config=mine")


def test_a_stock_task_config_does_not_say_which_robot_a_foreign_policy_drives(write):
    def check(*settings):
        open_suite(load_config(f"robotwin2_{TASK}", settings).env).check_foreign_policy()

    with pytest.raises(InputError, match=r"model\.preset=simplevla.*env\.embodiment=aloha-agilex"):
        check()
    write("mine", embodiment=ALOHA)
    check("env.task_config=mine")
    check("env.embodiment=piper")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({}, "mine.yml names no robot"),
        ({"embodiment": ["piper", "piper"]}, "mine.yml: The embodiment"),
        ({"embodiment": ALOHA, "eval_instruction": "unsen"}, "eval_instruction.*Did you mean 'unseen'"),
        ({"embodiment": ALOHA, "step_lim": "long"}, "step_lim in .*mine.yml"),
        ({"embodiment": ALOHA, "domain_randomization": None}, "domain_randomization in .*mine.yml"),
        ({"embodiment": ALOHA, "camera": {"head_camera_type": "D436"}}, "Did you mean 'D435'"),
    ],
)
def test_bad_task_configs(write, content, cause):
    write("mine", **content)
    with pytest.raises(InputError, match=cause):
        chosen("env.task_config=mine")


def test_an_updated_clone_keeps_the_users_configs_in_the_earlier_folder(write, tmp_path):
    (tmp_path / "task_config").mkdir()
    (tmp_path / "task_config" / "mine.yml").write_text("embodiment: [piper, piper, 0.6]")
    assert chosen("env.task_config=mine").env.embodiment == PIPERS


def test_without_a_checkout_no_robot_is_written_for_an_unknown_task_config(monkeypatch):
    monkeypatch.delenv("ROBOTWIN_ROOT", raising=False)
    assert [chosen(f"env.task_config={name}").env.embodiment for name in ("demo_clean", "mine")] == [ALOHA, None]


def test_the_policys_robot_comes_before_a_named_protocols(write, piper_policy):
    for policy in (piper_policy, "model.preset=simplevla", "model.preset=rlinf"):
        assert chosen(policy, "eval.protocol=robotwin").env.embodiment == PIPERS
        assert chosen(policy, "eval.protocol=robotwin", "env.embodiment=aloha-agilex").env.embodiment == ALOHA


def test_rlinfs_preset_holds_on_a_task_that_it_has_no_score_for(write):
    config = chosen("model.preset=rlinf", "env.task=stack_blocks_two")
    assert (config.eval.protocol, config.env.embodiment, config.env.chunk_mode) == ("simplevla", PIPERS, "spline")


def test_a_dry_run_without_its_checkpoint_leaves_the_protocol_open(piper_policy, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("ROBOTWIN_ROOT", raising=False)
    assert main(["eval", "--dry-run", f"robotwin2_{TASK}", f"model.path={tmp_path / 'later'}", "eval.trials=7"]) == 0
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert main(["eval", "--dry-run", str(tmp_path / "printed.yaml"), piper_policy, "model.preset=simplevla"]) == 0
    env, evaluation = map(yaml.safe_load(capsys.readouterr().out).get, ("env", "eval"))
    assert (env["embodiment"], env["chunk_mode"], env["task_config"]) == (PIPERS, "spline", "demo_randomized")
    assert (env["max_steps"], evaluation["protocol"], evaluation["trials"]) == (200, "simplevla", 7)


def test_an_edit_of_the_tasks_code_changes_its_digest_and_a_comment_does_not(write, tmp_path):
    def content(code):
        (tmp_path / "envs" / f"{TASK}.py").write_text(f"def check_success(self):\n    return {code}")
        return open_suite(chosen().env).content()

    assert content("self.is_up") == content("self.is_up  # lifted") != content("True")


def test_a_training_protocol_on_the_command_line_replaces_that_of_a_saved_config(write, tmp_path):
    def rerun(first, *settings):
        (tmp_path / "config.yaml").write_text(to_yaml(chosen(*first)))
        config = load_config(str(tmp_path / "config.yaml"), settings)
        config = changed(config, choose_protocol(config, open_suite(config.env), None))
        return config.eval.held_out, config.env.train_textures

    peers = "train.protocol=simplevla"
    assert rerun([], peers) == (False, "unseen") and rerun([peers], "train.protocol=held_out") == (True, "seen")
    assert rerun([], peers, "eval.held_out=true") == rerun([peers, "eval.held_out=true"], peers) == (True, "unseen")
