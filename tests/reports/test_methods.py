"""Only seeds of one method are averaged."""

import shutil
from pathlib import Path

import pytest
from pydantic import create_model

from vla_rl.config import plugins
from vla_rl.config.roles import declared_roles
from vla_rl.config.schema import Config
from vla_rl.config.validation import defaults, keys
from vla_rl.reports.methods.naming import name_methods
from vla_rl.reports.runs import Run
from vla_rl.runs.earlier import FORMERLY
from vla_rl.suite import suite_type

BUILT_IN = [name for name in plugins.names("suite") if suite_type(name).__module__.startswith("vla_rl.")]


def config_type(suite):
    return create_model("Config", __base__=Config, env=suite_type(suite).settings_type)


def counts(rows):
    return [(row["method"], int(row["runs"])) for row in rows]


def test_every_key_declares_its_role():
    assert {"tabletop", "libero_10", "robotwin2"} <= set(BUILT_IN)
    for settings in map(config_type, BUILT_IN):
        assert {key for key, _ in keys(settings)} == declared_roles(settings).keys()


@pytest.mark.parametrize("suite", ["tabletop", "libero_10", "robotwin2"])
@pytest.mark.parametrize("command", ["train", "sft", "eval"])
def test_a_key_splits_a_row_exactly_if_its_role_says_so(suite, command):
    settings = defaults(config_type(suite)) | {"env.suite": suite, "demos.path": "/demos", "demos.content": "abc"}

    def is_split(key):
        runs = []
        for values in (settings, settings | {key: "another value"}):
            runs.append(run := Run(Path(), "", command, settings=values, start_sha256="the same weights"))
            run.training = run.recorded_training()
        return len(set(name_methods(runs).values())) == 2

    splitting = {"model", "acting"} | ({"learning", "length", "scoring"} if command != "eval" else set())
    for key, role in declared_roles(config_type(suite)).items():
        if key in ("env.suite", "env.task", "env.bddl", "model.preset"):
            continue  # these choose the column, or other keys
        trains_nothing = role.effect == "scoring" and key.startswith(("eval.", "shifts.eval"))
        assert is_split(key) == (role.effect in splitting and role.is_read(command, settings) and not trains_nothing), (
            key
        )


def test_a_method_is_named_by_its_algorithm_and_by_no_key_that_it_does_not_read(make_run, table):
    make_run("grpo", "10")
    make_run("shifted", "10", "shifts.train=camera")
    make_run("ppo", "10", "algorithm.name=ppo")
    make_run("ppo1", "10", "algorithm.name=ppo", "seed=1")
    make_run("smaller", "10", "algorithm.name=ppo", "train.episodes=8")
    assert counts(table("ppo", "ppo1")) == [("PPO", 2)]
    assert [name for name, _ in counts(table("grpo", "shifted"))] == [
        "train shifts.train=[]",
        "train shifts.train=[camera]",
    ]
    grpo, _, smaller = (name for name, _ in counts(table("grpo", "ppo", "smaller")))
    assert (grpo, smaller) == ("GRPO", "PPO train.episodes=8")


def test_what_else_differs_between_algorithms_is_in_a_note(make_run, table, command):
    runs = make_run("grpo", "10"), make_run("ppo", "10", "train.lr=1", recipe="tabletop+ppo")
    assert counts(table(*runs)) == [("GRPO", 1), ("PPO", 1)]
    [note] = (line for line in command("table", *runs).splitlines() if "also differ in" in line)
    assert "train.lr" in note and "train.episodes" not in note
    rloo = make_run("rloo", "10", "algorithm.advantage=rloo")
    assert counts(table(rloo, runs[1])) == [("GRPO algorithm.advantage=rloo", 1), ("PPO", 1)]


def test_hyperparameters_of_the_users_functions_are_settings(make_run, table, tmp_path):
    (tmp_path / "own.py").write_text("def smooth(reward, *, penalty=0.01):\n    return reward - penalty\n")
    own = "algorithm.reward=own.py:smooth"
    runs = [make_run("plain", "10"), make_run("default", "10", own)]
    for seed, penalty in enumerate((0.5, 0.5, 2)):
        runs.append(make_run(f"run{seed}", "10", own, f"algorithm.params.penalty={penalty}", f"seed={seed}"))
    expected = [
        ("unset", 1),
        ("smooth", 1),
        *((f"smooth algorithm.params.penalty={p}", n) for p, n in ((0.5, 2), (2, 1))),
    ]
    assert counts(table(*runs)) == [(f"train algorithm.reward={name}", count) for name, count in expected]
    files = [(run / "results.json").rename(f"{run.name}.json") for run in runs]
    assert counts(table(*files)) == [(f"train algorithm.reward={name}", count) for name, count in expected]


def test_runs_with_other_exploration_noise_are_no_seeds(make_run, table):
    make_run("a", "10")
    make_run("b", "11", "seed=1", "rollout.envs_per_rank=3", "eval.every=7", "memory.offload=all")
    make_run("c", "00", "rollout.noise_correlation=0")
    named = [("rollout.noise_correlation=0.8", 2), ("rollout.noise_correlation=0.0", 1)]
    assert counts(table("a", "b", "c")) == [(f"train {name}", count) for name, count in named]
    assert counts(table("--method", "Ours", "a", "b", "c")) == [(f"Ours {name}", count) for name, count in named]


def test_a_preset_counts_by_what_it_chose(make_run, table, edit):
    make_run("stated", "10")
    make_run("preset", "10", "seed=1", "model.preset=simplevla")
    cropped = make_run("cropped", "10", "seed=2", "model.preset=simplevla") / "results.json"
    edit(cropped, lambda results: results["protocol"]["platform"].update(image_steps=["center_crop"]))
    assert counts(table("stated", "preset", "cropped")) == [
        ("train model.platform.image_steps=[]", 2),
        ("train model.platform.image_steps=[center_crop]", 1),
    ]


def test_an_earlier_run_has_the_behaviour_of_its_release_for_keys_that_it_lacks(make_run, table, as_earlier):
    as_earlier(make_run("old", "10"))
    former = [f"{key}={value}" for key, value in FORMERLY.items() if key.startswith(("algorithm.", "train.", "eval."))]
    make_run("alike", "11", "seed=1", *former)
    make_run("new", "00", "seed=2", *former, "eval.held_out=true")
    assert counts(table("old", "alike", "new")) == [("train eval.held_out=false", 2), ("train eval.held_out=true", 1)]


def test_earlier_runs_on_other_training_seeds_are_no_seeds(make_run, table, as_earlier, edit):
    for name, seeds in (("a", "/few.json"), ("b", "/few.json"), ("c", "/many.json")):
        run = as_earlier(make_run(name, "10", "env.embodiment=aloha-agilex", recipe="robotwin2_lift_pot"))
        edit(run / "run.json", lambda record, seeds=seeds: record["settings"].update({"env.train_seeds": seeds}))
    assert [count for _, count in counts(table("a", "b", "c"))] == [2, 1]


def test_a_setting_that_changed_on_the_way_counts_with_its_step(make_run, table, edit):
    def changed(name, **when):
        change = {"key": "train.lr", "before": 1.0, "now": 0.0002} | when
        run = make_run(name, "10")
        edit(run / "run.json", lambda record: record.update(changes=[change]))
        return run

    runs = [make_run("plain", "10"), changed("a", step=1), changed("b", step=1), changed("c"), changed("d")]
    rows = counts(table(*runs))
    assert rows[:2] == [("train train.lr=0.0002", 1), ("train train.lr=1.0 until step 1, then 0.0002", 2)]
    assert [count for _, count in rows[2:]] == [1, 1]


def test_a_custom_reward_counts_by_its_content(make_run, table, tmp_path):
    for run, file, factor in (("a", "one.py", 1), ("b", "moved.py", 1), ("c", "one.py", 2)):
        (tmp_path / file).write_text(f"def reward(episode):\n    return {factor} * episode.reward\n")
        make_run(run, "10", f"algorithm.reward={file}:reward")
    assert [count for _, count in counts(table("a", "b", "c"))] == [2, 1]


def test_results_files_say_how_their_weights_were_trained(make_run, table, tmp_path):
    for name, setting in (("a", "seed=1"), ("b", "train.lr=1")):
        (make_run(name, "10", setting) / "results.json").rename(f"{name}.json")
    (tmp_path / "copied").mkdir()
    (make_run("c", "11", "seed=2") / "results.json").rename("copied/results.json")
    runs = (make_run("whole", "00"), "a.json", "copied", "b.json")
    assert counts(table(*runs)) == [("train train.lr=0.0002", 3), ("train train.lr=1.0", 1)]
    assert counts(table("--method", "X", *runs)) == [("X train.lr=0.0002", 3), ("X train.lr=1.0", 1)]


def test_results_files_that_do_not_say_it_are_averaged_only_on_the_users_word(make_run, table, command, as_earlier):
    for name in "ab":
        (as_earlier(make_run(name, "10")) / "results.json").rename(f"{name}.json")
    assert counts(table("a.json", "b.json")) == [("trained run=a.json", 1), ("trained run=b.json", 1)]
    shown = command("table", "--method", "X", "a.json", "b.json")
    assert "(n=2)" in shown and "nothing records how these weights were trained" in shown

    (make_run("c", "10", command="eval") / "results.json").rename("greedy.json")
    (make_run("d", "11", "eval.temperature=1", command="eval") / "results.json").rename("sampled.json")
    assert counts(table("greedy.json", "sampled.json")) == [
        ("eval eval.temperature=unset", 1),
        ("eval eval.temperature=1.0", 1),
    ]


@pytest.mark.parametrize("is_earlier", [False, True])
def test_evaluations_count_by_how_their_checkpoints_were_trained(make_run, table, as_earlier, is_earlier):
    def evaluated(name, *settings, step=2):
        run = make_run(name, "10", *settings, rows=[{"step": 2}])
        (checkpoint := run / "checkpoints" / f"step_{step:06d}").mkdir(exist_ok=True)
        scored = make_run(f"{name}-eval", "11", command="eval", start=checkpoint)
        if is_earlier:
            return as_earlier(scored)
        shutil.rmtree(run)
        return scored

    runs = [evaluated("a"), evaluated("b", "seed=1"), evaluated("c", "train.lr=1"), evaluated("d", "seed=2", step=1)]
    runs.append(make_run("base", "00", command="eval"))
    assert [count for _, count in counts(table(*runs))] == [1] * 5
    assert counts(table("--method", "X", *runs)) == [
        ("X train train.lr=0.0002 checkpoint.step=last", 2),
        ("X train train.lr=1.0 checkpoint.step=last", 1),
        ("X train train.lr=0.0002 checkpoint.step=1", 1),
        ("X eval", 1),
    ]


def test_the_best_checkpoints_of_several_seeds_are_seeds(make_run, table):
    runs = []
    for seed, step in enumerate((1, 2)):
        checkpoints = make_run(f"run{seed}", "10", f"seed={seed}", rows=[{"step": 2}]) / "checkpoints"
        (checkpoints / f"step_{step:06d}").mkdir(exist_ok=True)
        (checkpoints / "best").symlink_to(f"step_{step:06d}")
        runs.append(make_run(f"eval{seed}", "11", command="eval", start=checkpoints / "best"))
    assert counts(table("--method", "Best", *runs)) == [("Best", 2)]


def test_a_score_from_along_the_way_is_no_seed_of_a_finished_run(make_run, table):
    make_run("whole", "10")
    make_run("going", "11", "seed=1", rows=[{"step": 1}], finished=False)
    assert counts(table("whole", "going/results.json")) == [
        ("train checkpoint.step=last", 1),
        ("train checkpoint.step=1", 1),
    ]


def test_the_scores_before_training_are_one_evaluation(make_run, table, command):
    for seed in (0, 1):
        make_run(f"run{seed}", "11 11", f"seed={seed}", before="10 00")
    rows = table("run0", "run1", "run0/results.start.json", "run1/results.start.json")
    assert counts(rows) == [("train", 2), ("eval", 1)] and rows[1]["success_rate"] == "0.25"
    shown = command("compare", "run0/results.start.json", "run0")
    assert "+75.0 points" in shown and "not finished" not in shown
