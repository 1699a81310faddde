"""A score bears a benchmark's name only under that benchmark's protocol."""

import html
import importlib.util
import json
import shutil

import pytest

from helpers import need, read_results
from vla_rl.reports.exposure import exposure_of, record_for_export

OPENVLA = " ".join(["10" * 25] * 10)
SUITE = """
from pathlib import Path
from vla_rl import EnvSettings, Scene, Suite
from vla_rl.config import roles
from vla_rl.config.validation import CommaList
from vla_rl.envs.tabletop.suite import PLATFORM

class Keys(EnvSettings):
    friction: float = 1.0
    layout: Path | None = None
    extras: CommaList[Path] = []
    scratch: roles.Location[str] = "here"
    same_scenes: bool = False

class Mine(Suite):
    settings_type, platform, tasks, default_max_steps = Keys, PLATFORM, ("push",), 9

    def make_env(self, task, cameras):
        import mujoco

    def scene(self, split, task, trial):
        return Scene(trial) if self.settings.same_scenes else super().scene(split, task, trial)
"""


@pytest.fixture
def libero_run(make_run):
    need(importlib.util.find_spec("libero"), "the libero extra is not installed")
    return lambda name, *settings, signs=OPENVLA, recipe="libero_10", command="eval", **options: make_run(
        name, signs, "device=cuda", *settings, recipe=recipe, command=command, **options
    )


@pytest.fixture
def own_run(make_run, tmp_path):
    (tmp_path / "mine.py").write_text(SUITE)
    return lambda name, *settings, recipe="mine.py:Mine", command="eval": make_run(
        name, "10", *settings, recipe=recipe, command=command
    )


def test_every_view_names_a_lone_custom_protocol_with_its_departures(libero_run, command, table):
    run = libero_run("run", "env.max_steps=8")
    title = "libero_10 (custom: env.max_steps=8)"
    assert f"| {title} |" in command("table", run) and f"| {title} |" in command("table", run, "--transpose")
    assert title.replace("_", r"\_") + r" \\" in command("table", run, "--format=latex")
    assert "| custom: env.max_steps=8 |" in command("table", "--each", run)
    for [row] in (table(run), table("--each", run)):
        assert (row["suite"], row["protocol"], row["departures"]) == (title, "custom", "env.max_steps=8")
    assert "Protocol: custom (env.max_steps=8), on libero_10" in command("compare", run, run)
    command("report", run)
    assert f"eval on {title}" in html.unescape((run / "report.html").read_text())


def test_a_published_protocol_is_named_and_a_mean_over_several_says_so(libero_run, command, table):
    runs = [libero_run("long"), libero_run("goal", recipe="libero_goal")]
    assert "| libero_10 (openvla) | libero_goal (openvla) | Mean (openvla) |" in command("table", *runs)
    assert [(row["suite"], row["protocol"]) for row in table(runs[0])] == [("libero_10", "openvla")]
    runs[1] = libero_run("longer", "eval.protocol=simplevla", recipe="libero_goal")
    assert "| libero_goal (simplevla) | Mean (mixed protocols) |" in command("table", *runs)
    assert "| Mean | 50.0% |  |  |  | mixed protocols |" in command("table", "--each", *runs)


@pytest.mark.parametrize(
    ("setting", "signs", "label"),
    [
        ("seed=0", OPENVLA, "openvla"),
        ("env.max_steps=512", OPENVLA, "simplevla"),
        ("env.max_steps=8", OPENVLA, "custom: env.max_steps=8"),
        ("env.eval_fidelity=fast", OPENVLA, "custom: env.eval_fidelity=fast"),
        ("eval.tasks=0", "10" * 25, "custom: eval.tasks=[0]"),
        ("device=cpu", OPENVLA, "custom: rendered on the CPU"),
    ],
    ids=range(6),
)
def test_an_earlier_result_is_named_as_a_new_one_is_and_compares_with_it(
    libero_run, as_earlier, command, table, setting, signs, label
):
    new, old = libero_run("new", setting, signs=signs), as_earlier(libero_run("old", setting, signs=signs))
    shutil.copy(old / "results.json", "loose.json")
    for run in (new, old, "loose.json"):
        [row] = table("--each", run)
        assert ": ".join(filter(None, (row["protocol"], row["departures"]))) == label
        assert "may differ" not in command("compare", run, new)
    assert len({row["suite"] for row in table(new, old, "loose.json")}) == 1


def test_what_an_earlier_result_recorded_of_its_simulator_makes_it_custom(libero_run, make_run, as_earlier, table):
    own_task = {"bddl_sha256": {"my_task": "0a"}}
    old = as_earlier(libero_run("old", protocol=own_task, versions={"mujoco": "3.9"}))
    assert table(old)[0]["departures"] == "env.bddl=[my_task], MuJoCo 3.9"
    settings = ("device=cuda", "env.shader=rt", "env.embodiment=aloha-agilex")
    unscreened = as_earlier(make_run("twin", "10" * 50, *settings, recipe="robotwin2_lift_pot", command="eval"))
    assert table(unscreened)[0]["suite"] == "robotwin2_lift_pot (custom: seeds that RoboTwin's expert has not screened)"


def test_a_users_own_key_is_part_of_the_protocol(own_run, command, refusal, table):
    own_run("a")
    own_run("b", "env.friction=0.5")
    own_run("c", "env.scratch=there")
    assert "env.friction: 1.0 against 0.5" in refusal("compare", "a", "b")
    assert "Protocol: default, on Mine" in command("compare", "a", "c")
    assert [row["suite"] for row in table("a", "b")] == ["Mine", "Mine (custom: env.friction=0.5)"]
    own_run("d", command="train")
    own_run("e", "seed=1", "env.scratch=there", command="train")
    own_run("f", "env.friction=0.5", command="train")
    rows = [(row["method"], row["runs"]) for row in table("d", "e", "f")]
    assert rows == [("train env.friction=1.0", "2"), ("train env.friction=0.5", "1")]


def test_a_users_simulator_version_is_part_of_the_protocol(own_run, refusal, edit):
    assert "mujoco" in read_results(own_run("a"))["versions"]
    edit(own_run("b") / "results.json", lambda results: results["versions"].update(mujoco="9"))
    assert "mujoco version" in refusal("compare", "a", "b")


@pytest.mark.parametrize("setting", ["env.layout={}/scene.xml", "env.layout={}", "env.extras=[{}/scene.xml]"])
def test_a_path_counts_by_its_content(own_run, command, refusal, tmp_path, setting):
    for run, folder, content in (("a", "here", "one"), ("b", "there", "one"), ("c", "here", "two")):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "scene.xml").write_text(content)
        (tmp_path / folder / ".swap").write_text(run)
        own_run(run, setting.format(folder))
    command("compare", "a", "b")
    assert setting.partition("=")[0] in refusal("compare", "a", "c")


def test_an_edited_suite_is_noticed_and_a_moved_one_is_the_same(own_run, command, table, tmp_path):
    versions = {"moved": SUITE + "# a comment\n", "edited": SUITE.replace("import mujoco", "import mujoco; return 1")}
    own_run("first", command="train")
    for name, source in versions.items():
        (tmp_path / f"{name} suite").mkdir()
        (tmp_path / f"{name} suite" / "mine.py").write_text(source)
        own_run(name, recipe=f"{name} suite/mine.py:Mine", command="train")
    assert "may differ" not in command("compare", "first", "moved")
    assert "the suite's code was edited" in command("compare", "first", "edited")
    assert [row["runs"] for row in table("first", "moved", "edited")] == ["2", "1"]


def test_an_earlier_run_of_a_users_suite_is_read_without_importing_it(
    own_run, as_earlier, edit, command, refusal, tmp_path
):
    (tmp_path / "elsewhere").mkdir()
    (trap := tmp_path / "elsewhere" / "mine.py").write_text("open('imported', 'w')")
    old = as_earlier(own_run("old"))
    edit(old / "results.json", lambda results: results["protocol"].update(suite=f"{trap}:Mine"))
    edit(old / "run.json", lambda record: record["settings"].update({"env.suite": f"{trap}:Mine"}))
    assert "| Mine (unrecorded protocol: env.max_steps=9) |" in command("table", old)
    shown = command("compare", old, own_run("new"))
    assert "did not record mujoco version" in shown and "only at an episode's last step" in shown
    assert "env.friction: 1.0 against 0.5" in refusal("compare", old, own_run("other", "env.friction=0.5"))
    command("report", old)
    assert not (tmp_path / "imported").exists()


def test_training_on_the_scored_scenes_shows_in_every_view(libero_run, own_run, as_earlier, command, table):
    mark = "trained on the scored scenes"
    run = libero_run("run", "train.protocol=simplevla", command="train", rows=[{"step": 2}])
    scored = libero_run("scored", start=run / "checkpoints" / "step_000002")
    old = as_earlier(libero_run("old", "env.train_starts=benchmark", command="train"))
    shutil.copy(old / "results.json", "loose.json")
    for leaky in (run, scored, old, "loose.json", own_run("own", "env.same_scenes=true", command="train")):
        assert table(leaky)[0]["method"].endswith(f"({mark})") and table("--each", leaky)[0]["leak"] == mark
    assert f"Ours ({mark}) &" in command("table", "--method", "Ours", run, "--format=latex")
    assert json.loads(command("compare", run, scored, "--json"))["b"]["leak"] == mark
    command("report", run)
    assert mark in (run / "report.html").read_text()
    for sound in (libero_run("sound", command="train"), own_run("apart", command="train")):
        assert mark not in command("table", sound)


def test_benchmark_starts_mark_a_score_on_those_starts_whatever_the_frames(libero_run, as_earlier, table):
    starts = "env.train_starts=benchmark"
    fast = libero_run("fast", starts, "env.fidelity=fast", command="train")
    fresh = libero_run("fresh", starts, "env.eval_starts=fresh", command="train")
    assert table("--each", fast)[0]["leak"] and not table("--each", fresh)[0]["leak"]
    old = as_earlier(libero_run("old", starts, command="train")) / "checkpoints" / "step_000002"
    assert exposure_of(old, record_for_export(old, {})).trained_on == {"libero_10"}
    assert exposure_of(old.parents[2], {"env.train_starts": "benchmark"}, ["any"]).trained_on == {"any"}


@pytest.mark.parametrize("held_out", [0, 1])
def test_a_checkpoint_picked_on_the_scored_scenes_says_so(make_run, command, held_out):
    rows = [{"step": step, "eval/success_rate": 1 / step, "eval/held_out": held_out} for step in (1, 2)]
    checkpoints = make_run("run", "10", f"eval.held_out={held_out}", rows=rows) / "checkpoints"
    (checkpoints / "step_000001").mkdir()
    (checkpoints / "best").symlink_to("step_000001")
    make_run("best", "11", command="eval", start=checkpoints / "best")
    make_run("last", "10", command="eval", start=checkpoints / "step_000002")
    assert ("(checkpoint picked on the scored scenes) |" in command("table", "best")) == (not held_out)
    assert ("best checkpoint was picked on them" in command("table", "run")) == (not held_out)
    assert "picked" not in command("table", "last")


def test_edited_simulator_files_keep_results_apart_and_results_without_a_digest_compare(make_run, command):
    unknown = make_run("unknown", "10 01", command="eval")
    stock, edited = (
        make_run(name, "10 01", command="eval", start=name, protocol={"content": {"assets": name}})
        for name in ("stock", "edited")
    )
    command("compare", unknown, edited)
    command("compare", stock, edited, code=2)
    assert "assets=edited" in command("table", unknown, stock, edited)
