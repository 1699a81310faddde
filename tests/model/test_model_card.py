"""The model card of an export: whose scores it has, whether its commands work, and what becomes of users' text."""

import json
import re
import shlex
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from helpers import PLUGINS, ROOT, SHIPPED, call_main, in_process, read_results
from vla_rl.config.recipe import dotted, load_config
from vla_rl.publishing import card, commands
from vla_rl.reports.exposure import leak
from vla_rl.reports.results import Training
from vla_rl.reports.runs import read_run

SCORING = ["eval.trials=3", "eval.tasks=[0,2]", "env.camera_offset=0.01", "deterministic=true", "shifts.eval=[noise]"]
TRAINING = ["train.steps=2", "train.save_every=1", "train.groups=2", "seed=3", "model.lora_rank=4", "train.lr=5e-6"]
MARK = "trained on the scored scenes"
HOSTILE = "x`|<script>alert(1)</script> [a](https://a.example) ![b](b) www.c.example \\| $x$ **y**\n---\n# z ```"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private place") / "run"
    in_process("train", "tabletop", *TRAINING, *SCORING, f"output_dir={folder}")
    return folder


def card_of(source, destination, *options):
    call_main("export", source, destination, *options)
    return ModelCard.load(destination / "README.md")


def commands_in(text):
    return [shlex.split(block.replace("\\\n", ""))[1:] for block in re.findall(r"(?s)```sh\n(.*?)\n```\n", text)]


def evaluate(model, folder, *settings):
    in_process(
        "eval", "--val-only", "tabletop", f"model.path={model}", "eval.trials=1", f"output_dir={folder}", *settings
    )
    return folder


class Page(HTMLParser):
    def __init__(self, markdown):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_its_commands_give_the_same_episodes_and_the_same_weights(run, tmp_path):
    results, written = read_results(run), card_of(run, tmp_path / "export")
    low, high = results["interval"]
    assert f"**{results['success_rate']:.1%} success** in 6 episodes" in written.text
    assert f"interval of {low:.1%} to {high:.1%}" in written.text and "`noise shift`" in written.text
    assert "Protocol: `custom: env.camera_offset=0.01" in written.text and not written.data.eval_results
    assert results["trained_from"]["sha256"] in written.text and written.data.base_model is None
    assert (f"Commit of vla-rl: `{results['commit']}`" in written.text) == bool(results["commit"])
    assert not any(str(place) in written.content for place in (ROOT, run.parent.name, tmp_path))

    scoring, training = commands_in(written.text)
    scoring = [word.replace(commands.THIS_MODEL, str(tmp_path / "export")) for word in scoring]
    in_process(*scoring, f"output_dir={tmp_path / 'scored'}")
    in_process(*training, f"output_dir={tmp_path / 'trained'}")
    for key in ("episodes", "protocol"):
        assert read_results(tmp_path / "scored")[key] == results[key]
    assert read_results(tmp_path / "scored")["shifts"]["noise"]["episodes"] == results["shifts"]["noise"]["episodes"]
    assert read_results(tmp_path / "trained")["checkpoint"]["sha256"] == results["checkpoint"]["sha256"]


def test_it_never_has_the_score_of_other_weights(run, tmp_path, refusal):
    earlier = card_of(run / "checkpoints" / "step_000001", tmp_path / "earlier").text
    assert "No evaluation of exactly these weights" in earlier and "from step 1" in earlier and "%" not in earlier
    assert "No evaluation of exactly" in card_of(run, tmp_path / "rounded", "--precision", "bf16").text
    assert "scored other weights" in refusal("export", run, "new", "--results", run / "results.start.json")
    assert "before they were rounded" in refusal("export", run, "new", "--precision", "bf16", "--results", run)
    assert "does not exist" in refusal("export", run, "new", "--results", "absent")

    scored = evaluate(tmp_path / "rounded", tmp_path / "scored")
    assert "scored other weights" in refusal("export", run, "new", "--results", scored)
    written = card_of(run, tmp_path / "again", "--precision", "bf16", "--results", scored)
    [listed], results = written.data.eval_results, read_results(scored)
    assert (listed.metric_value, listed.dataset_type) == (results["success_rate"], "tabletop")
    assert listed.metric_args == {"episodes": 4, "interval_95": pytest.approx(results["interval"], abs=1e-4)}
    assert written.text.count(" success**") == 1 and "## Training" in written.text


def test_a_score_with_a_caveat_says_so_and_stays_off_the_leaderboards(tmp_path, refusal):
    other = evaluate(SHIPPED, tmp_path / "other", "model.attention=causal")
    leaked = evaluate(SHIPPED, tmp_path / "leaked")
    results = read_results(leaked)
    results["trained_on_scored_scenes"] = True
    (leaked / "results.json").write_text(json.dumps(results))
    written = card_of(SHIPPED, tmp_path / "export", "--results", other, "--results", leaked)
    assert "**Not with the saved settings:** `model.attention=causal`" in written.text
    assert "model.attention=causal" in commands_in(written.text)[0]
    assert "**Not a held-out score: trained on the scored scenes.**" in written.text and not written.data.eval_results

    results["protocol"]["platform"]["image_steps"] = ["center_crop"]
    (leaked / "results.json").write_text(json.dumps(results))
    assert "another model.platform" in refusal("export", SHIPPED, "new", "--results", leaked)


def test_an_export_remembers_that_it_was_trained_on_a_whole_suite_of_shifted_tasks(tmp_path):
    suite, run, scored = f"{PLUGINS}/labelled.py:Copies", tmp_path / "run", tmp_path / "scored"
    in_process("train", suite, "train.steps=1", "train.groups=2", "eval.trials=1", f"output_dir={run}")
    assert [leak(read_run(path, "")) for path in (run / "results.start.json", run)] == [None, MARK]
    assert MARK in card_of(run, tmp_path / "export").text
    in_process(
        "eval", "--val-only", suite, f"model.path={tmp_path / 'export'}", "eval.trials=1", f"output_dir={scored}"
    )
    assert leak(read_run(scored, "")) == MARK
    assert any("does not measure robustness" in warning for warning in read_results(scored)["warnings"])


@pytest.mark.parametrize(
    ("suite", "setting", "mark"),
    [
        (f"{PLUGINS}/labelled.py:SameScenes", "eval.every=0", MARK),
        ("tabletop", "eval.held_out=false", "checkpoint picked on the scored scenes"),
    ],
)
def test_a_mark_survives_exports_and_a_run_on_another_suite(suite, setting, mark, tmp_path):
    def job(name, *words):
        in_process(*words, "eval.trials=1", "eval.tasks=[0]", f"output_dir={tmp_path / name}")
        return leak(read_run(tmp_path / name, ""))

    def exported(source, name):
        call_main("export", tmp_path / source, tmp_path / name)
        assert str(PLUGINS) not in (tmp_path / name / "vla_rl.json").read_text()
        shutil.rmtree(tmp_path / source.partition("/")[0])
        return f"model.path={tmp_path / name}"

    brief = ("train.groups=2", "train.save_every=1", "eval.every=1")
    assert job("first", "train", suite, *brief, "train.steps=2", setting) == (mark if mark == MARK else None)
    start = exported("first/checkpoints/step_000001", "a")
    assert job("second", "train", f"{PLUGINS}/labelled.py:Other", *brief, "train.steps=1", start) is None
    assert job("scored", "eval", "--val-only", suite, exported("second", "b")) == mark


def test_users_text_stays_text_and_a_hub_base_is_named(run, tmp_path):
    copy, results = shutil.copytree(run, tmp_path / "run", symlinks=True), read_results(run)
    results["tasks"][0]["name"], results["warnings"] = HOSTILE, [HOSTILE, "Read /home/some one/seeds.json"]
    results["protocol"]["departures"] = [HOSTILE]
    (copy / "results.json").write_text(json.dumps(results))
    record = json.loads((copy / "run.json").read_text())
    record["settings"] |= {"algorithm.params.note": f"'; {HOSTILE} $(id)", "algorithm.params.judge_api_key": "k3y"}
    record["changes"] = [{"key": "algorithm.params.judge_api_key", "before": "0ld", "now": "k3y", "step": 1}]
    (copy / "run.json").write_text(json.dumps(record))
    saved = copy / "checkpoints" / "step_000002"
    (saved / "notes.txt").write_text("mine")
    (saved / "vla_rl.sha256").write_text(re.sub(r".*vla_rl.json\n", "", (saved / "vla_rl.sha256").read_text()))
    adapter = json.loads((saved / "vla_rl.json").read_text())
    (saved / "vla_rl.json").write_text(json.dumps(adapter | {"base": adapter["base"] | {"path": "lab/base"}}))

    written = card_of(copy, tmp_path / "<img src=x> `name`", "--adapter", f"model.base_path={SHIPPED}")
    page, flat = Page(written.text), HOSTILE.replace("\n", " ")
    assert not {"script", "a", "img", "hr", "em"} & set(page.tags) and page.tags.count("h1") == 1
    assert page.text.count(flat) == 4 and "<img src=x> `name`" in page.text
    assert f"algorithm.params.note='; {flat} $(id)" in commands_in(written.text)[1]
    assert not any(private in written.content for private in ("k3y", "0ld", "some one"))
    assert written.data.base_model == "lab/base" and not list(tmp_path.glob("<img*/notes.txt"))


def test_its_python_loads_a_policy_that_has_statistics_for_each_suite(tmp_path):
    source = shutil.copytree(SHIPPED, tmp_path / "source")
    [statistics] = json.loads((source / "dataset_statistics.json").read_text()).values()
    (source / "dataset_statistics.json").write_text(json.dumps({"a": statistics, "b": statistics}))
    text = card_of(source, tmp_path / "export", "model.unnorm_key=a,b").text
    exec(
        re.search(r"(?s)```python(.*?)```", text)[1].replace(commands.THIS_MODEL, str(tmp_path / "export")), scope := {}
    )
    assert scope["policy"].predict(np.zeros((1, 32, 32, 3), np.uint8), "pick", np.zeros(4)).shape == (4, 4)


@given(st.text("a _*`|\\<>&#;[]()!$~:-", min_size=1).map(str.strip).filter(bool))
def test_any_name_is_one_cell_of_plain_text(name):
    page = Page(card._table(["head"], [[card._code(name)]]))
    assert page.tags == ["table", "thead", "tr", "th", "tbody", "tr", "td", "code"]
    assert page.text.strip().removeprefix("head").strip() == name


@pytest.mark.parametrize(
    "line",
    [
        "libero_10+ppo+1x24gb model.path=lab/sft env.settle_steps=3 train.protocol=rlinf",
        "libero_spatial_pi05 model.denoising_steps=3",
        "libero env.max_steps=[100,null,300,400]",
        "robotwin2_place_container_plate model.path=lab/sft env.embodiment=piper",
        "robotwin2_mixed model.path=lab/sft",
        "tabletop_mixed algorithm.cutoff=null curriculum.source=expert",
        "maniskill_pick_cube model.path=lab/sft",
    ],
)
def test_a_training_command_gives_back_the_settings_of_any_recipe(line):
    recipe, *overrides = line.split()
    settings = dotted(load_config(recipe, overrides))
    text = commands.training_command(Training(command="train", settings=settings))
    job, recipe, *overrides = shlex.split(text.replace("\\\n", ""))[1:]
    again = dotted(load_config(recipe, overrides))
    assert job == "train" and commands._read_by(job, again) == commands._read_by(job, settings)
    assert {f"{key}={settings[key]}" for key in ("train.lr", "train.steps", "seed")} <= set(overrides)


def test_a_training_command_names_a_users_files_and_keeps_what_an_earlier_release_did():
    settings = {"env.suite": "/home/me/arm.py:Arm", "algorithm.reward": "dense in a file with sha256 12ab"}
    words = shlex.split(commands.training_command(Training(command="train", settings=settings)).replace("\\\n", ""))
    assert words[:4] == ["vla-rl", "train", "path/to/arm.py:Arm", "algorithm.reward=path/to/12ab.py:dense"]
    assert "eval.held_out=false" in words
