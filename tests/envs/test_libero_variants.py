"""LIBERO-Pro and LIBERO-Plus: their lists, files and downloads, the sample, and whole jobs."""

import contextlib
import io
import os
import pickle
import shutil
import sys
import zipfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import yaml
from numpy.testing import assert_array_equal
from runs.test_download import files_of, hub

from helpers import ROOT, call_main, read_results, run, vla_rl
from vla_rl import InputError
from vla_rl.config.recipe import dotted, load_config
from vla_rl.driver.provenance import trained_task_names
from vla_rl.env_actor.actor import EnvActor
from vla_rl.envs.libero import plus, plus_source, pro
from vla_rl.envs.libero.states import read_states
from vla_rl.envs.libero.variants import VariantSuite
from vla_rl.episode import EpisodeSpec
from vla_rl.jobs import EVAL, SFT, TRAIN
from vla_rl.platforms import LIBERO
from vla_rl.protocols.sample import stratified_sample
from vla_rl.protocols.variants import TRAINED_VARIANTS, scores_any, trained_variants
from vla_rl.reports.parts import label_groups
from vla_rl.suite import open_suite
from vla_rl.utils.statistics import wilson_interval

pytestmark = pytest.mark.usefixtures("libero_forks")
PARTS = ("bddl_files", "init_files", "benchmark", "envs")
BOX = """<mujoco><worldbody><body name="object">
  <geom type="box" size=".02 .02 .02" group="0"/><geom type="box" size=".02 .02 .02" group="1" contype="0"/>
  <site name="bottom_site" pos="0 0 -.02"/><site name="top_site"/><site name="horizontal_radius_site" pos=".02 .02 0"/>
</body></worldbody></mujoco>"""


def suite_of(recipe, *overrides):
    return open_suite(load_config(recipe, overrides).env)


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


@pytest.fixture(autouse=True)
def no_downloaded_assets(monkeypatch, tmp_path):
    monkeypatch.setattr(plus.archives, "cache_home", lambda: tmp_path / "cache")


@pytest.fixture
def own_plus(libero_forks, tmp_path):
    """LIBERO-Plus's folder, to which a test can add assets."""
    (root := tmp_path / "plus").mkdir()
    for part in PARTS:
        (root / part).symlink_to(libero_forks[1] / part)
    return root


def test_the_lists_have_the_published_numbers_of_tasks():
    suite = suite_of("libero_plus")
    counts = {name: len(tasks) for name, tasks in suite.task_groups().items() if "/" not in name and "_" not in name}
    assert counts == {
        **{"Spatial": 2402, "Object": 2518, "Goal": 2591, "Long": 2519},
        **{"camera": 1599, "robot": 1550, "language": 1537, "light": 1142, "background": 1076, "noise": 1601},
        "layout": 1525,
    }
    assert len({suite.env_task(task) for task in suite.select_tasks(["camera", "robot", "noise", "language"])}) == 40
    for task in range(len(suite.tasks)):
        assert suite.original(suite.env_task(task)) == suite.original(task)
    suite = suite_of("libero_pro")
    assert Counter(suite.task_labels(task)["shift"] for task in range(160)) == dict.fromkeys(pro.KINDS, 40)
    assert [suite.horizon(task) for task in range(0, 160, 40)] == [220, 280, 300, 520]


def test_a_sample_has_each_stratums_share_and_its_interval_covers_the_whole_score():
    suite, size = suite_of("libero_plus"), 200
    tasks = range(len(suite.tasks))
    strata = [tuple(suite.task_labels(task).values()) for task in tasks]
    drawn = Counter(strata[task] for task in set(stratified_sample(suite, tasks, size)))
    assert drawn.total() == size
    assert all(abs(drawn[stratum] - count * size / len(tasks)) < 1 for stratum, count in Counter(strata).items())

    rng, tasks = np.random.default_rng(0), tasks[::10]
    rates = {stratum: rng.uniform() for stratum in drawn}
    success = rng.uniform(size=len(strata)) < [rates[stratum] for stratum in strata]
    whole, scores = success[tasks].mean(), [success[stratified_sample(suite, tasks, 50, s)].sum() for s in range(200)]
    assert np.mean(scores) / 50 == pytest.approx(whole, abs=0.01)
    assert np.mean([low <= whole <= high for low, high in (wilson_interval(score, 50) for score in scores)]) >= 0.95


@pytest.mark.parametrize("size", [4, 16, 32])
def test_a_sample_does_not_hit_the_same_originals_in_every_kind(size):
    """Copies of one original succeed together. The sample must vary no more than a simple random one would."""
    suite = suite_of("libero_pro")
    solved = [suite.original(task)[1] < 5 for task in range(160)]
    rates = [np.mean([solved[task] for task in stratified_sample(suite, range(160), size, s)]) for s in range(200)]
    assert np.var(rates) < 1.25 * 0.5 * 0.5 / size


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["libero_plus_goal"], "lack a file (281 background, 240 layout, 279 light)"),
        (["libero_plus_goal", "eval.tasks=[2440]"], "2440 put_the_bowl_on_the_plate_light_1: assets/scenes/lights/"),
        (["libero_plus", "eval.sample=8"], "set eval.tasks=[camera,language,noise,robot]"),
        (["libero_plus_goal", "eval.tasks=[camera]", "eval.trials=2"], "Set at most 1"),
        (["libero_plus_goal", "eval.tasks=[camra]"], "Did you mean 'camera'?"),
        (["libero_plus_goal", "eval.sample=3000"], "only 2591 tasks"),
        (["libero_goal_swap", "eval.sample=3"], "needs eval.trials=1"),
        (["libero_goal_swap", "env.root=/"], "has no bddl_files/"),
        (["libero_goal_swap", "env.bddl=."], "Use it with libero_goal"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(arguments, cause, tiny_checkpoint, tmp_path):
    job = [f"model.path={tiny_checkpoint}", "model.unnorm_key=libero_spatial", f"output_dir={tmp_path / 'out'}"]
    shown = call_main("eval", *arguments, *job, code=2).stderr
    assert cause in shown and len(shown) < 15_000 and not (tmp_path / "out").exists()


def test_the_forks_own_instructions_are_a_protocol():
    config = yaml.safe_load(call_main("eval", "--dry-run", "libero_goal_lan", "eval.protocol=fork").stdout)
    assert config["env"]["instructions"] == "file_name"


@pytest.mark.parametrize(
    ("trained", "scored", "is_marked"),
    [("[camera]", "camera", True), ("[camera]", "noise", False), ("null", "noise", True)],
)
def test_training_on_the_scored_shifts_is_remembered_through_later_runs(trained, scored, is_marked):
    def job(kind, recipe, *overrides, seen=(), is_trained=True):
        config = load_config(recipe, list(overrides))
        suite, start = open_suite(config.env), SimpleNamespace(trained_with=lambda: {TRAINED_VARIANTS: list(seen)})
        variants = trained_variants(config, kind, suite, start, is_trained)
        return variants, scores_any(variants, config, suite)

    plus = ("libero_plus_goal", f"eval.tasks=[{scored}]")
    seen, marked = job(TRAIN, *plus, f"train.tasks={trained}")
    assert marked == is_marked == job(EVAL, *plus, seen=seen)[1]
    assert job(TRAIN, "libero_goal", seen=seen) == (seen, False)
    assert job(TRAIN, *plus, is_trained=False) == job(SFT, *plus, "demos.path=demos") == (set(), False)
    assert job(SFT, *plus)[1]  # it records its demonstrations in these tasks


def test_a_copy_counts_as_trained_with_its_original_unless_it_has_another_goal(libero_forks):
    def trained_on(recipe):
        config = load_config(recipe, ["train.tasks=[3]"])
        return set(trained_task_names(config, open_suite(config.env)))

    def counted(recipe, names):
        suite = open_suite(load_config(recipe).env)
        return [task for task in range(len(suite.tasks)) if suite.trained_as(task) & names]

    plain, other_goal = trained_on("libero_goal"), trained_on("libero_goal_task")
    assert counted("libero_goal_swap", plain) == counted("libero_goal_task", other_goal) == [3]
    assert counted("libero_goal_task", plain) == counted("libero_goal", other_goal) == []
    plus = open_suite(load_config("libero_plus_goal").env)
    assert {plus.original(task) for task in counted("libero_plus_goal", plain)} == {("libero_goal", 3)}


@pytest.mark.parametrize(
    ("suites", "key"), [("libero_goal_swap", "libero_goal"), ("libero_10_swap", None), ("libero_goal,libero_10", None)]
)
def test_a_recipes_statistics_are_not_used_for_another_suite(suites, key):
    assert load_config("libero_goal_swap", [f"env.suite={suites}"]).model.unnorm_key == key


@pytest.mark.parametrize("protocol", [2, 4])
def test_states_are_read_from_either_pickle_protocol_within_a_limit(protocol, tmp_path):
    file, states = tmp_path / "states", np.random.default_rng(0).normal(size=(50, 9))
    file.write_bytes(zipped({"archive/data.pkl": pickle.dumps(states, protocol)}))
    assert_array_equal(read_states(file, 50), states)
    for bad in (states[:3], states.astype("f4"), states.astype(object), np.zeros((50, 10**4))):
        file.write_bytes(zipped({"archive/data.pkl": pickle.dumps(bad, protocol)}))
        with pytest.raises(InputError, match="does not hold 50"):
            read_states(file, 50)


def test_an_edited_task_file_changes_the_digest_and_a_damaged_or_missing_one_is_named(libero_forks, tmp_path):
    for part in PARTS[:2]:
        shutil.copytree(libero_forks[0] / part / "libero_goal_swap", tmp_path / part / "libero_goal_swap")
    stock, copy = suite_of("libero_goal_swap"), suite_of("libero_goal_swap", f"env.root={tmp_path}")
    assert copy.content() == stock.content()
    file = tmp_path / "bddl_files" / "libero_goal_swap" / "turn_on_the_stove.bddl"
    file.write_text(file.read_text().replace("Turnon", "Turnoff"))
    assert copy.content()["task_files"] != stock.content()["task_files"]

    for states in (tmp_path / "init_files" / "libero_goal_swap").glob("turn_on_the_stove.*"):
        states.write_bytes(zipped({"archive/data.pkl": pickle.dumps(np.zeros(0))}))
    with pytest.raises(InputError, match=r"turn_on_the_stove\S+ does not hold 50"):
        copy.prepare(load_config("libero_goal_swap"), download=False)
    file.unlink()
    with pytest.raises(InputError, match=r"7 turn_on_the_stove: \S+bddl\n.* is incomplete"):
        copy.prepare(load_config("libero_goal_swap"), download=False)


def test_an_edited_object_changes_the_digest_and_a_moved_one_does_not(libero_forks, tmp_path):
    for part in PARTS[:2]:
        (tmp_path / part).symlink_to(libero_forks[0] / part)
    stove = "articulated_objects/yellow_stove.xml"
    shutil.copytree(os.environ["LIBERO_ASSETS"], tmp_path / "assets", copy_function=os.symlink)
    stock, copy = suite_of("libero_goal_object").content(), suite_of("libero_goal_object", f"env.root={tmp_path}")
    assert copy.content() == stock
    text = (file := tmp_path / "assets" / stove).read_text()
    file.unlink()
    file.write_text(text.replace("<worldbody>", "<worldbody><light/>"))
    assert {key for key, digest in copy.content().items() if digest != stock[key]} == {"added_assets"}
    assert suite_of("libero_plus_goal").content().keys() == {"assets", "task_files"}  # its assets are absent


def test_only_the_assets_that_the_selected_tasks_lack_are_downloaded(monkeypatch):
    def download(recipe, *overrides):
        config = load_config(recipe, overrides)
        open_suite(config.env).download(config)

    def from_hub(repo, *_, download=True, **__):
        asked.extend([repo] * download)
        raise ConnectionError

    asked = []
    for fork in (plus, pro):
        monkeypatch.setattr(fork, "from_hub", from_hub)
    download("libero_goal_object")
    download("libero_plus", "eval.tasks=[robot]")
    assert not asked
    with pytest.raises(InputError, match="279 light"):
        download("libero_plus_goal", "eval.tasks=[robot]", "train.tasks=[light]")
    assert asked == [plus.ASSETS_DATASET]


@pytest.mark.parametrize(
    ("recipe", "columns"),
    [("libero_pro", "object swap lan task"), ("libero_plus", "camera robot language light background noise layout")],
)
def test_the_kinds_are_in_the_order_of_the_papers_columns(recipe, columns):
    suite = suite_of(recipe)
    tasks = [SimpleNamespace(task=task, labels=suite.task_labels(task)) for task in reversed(range(len(suite.tasks)))]
    groups = list(label_groups(tasks))
    assert [value for label, value in groups if label == "shift"] == columns.split()
    assert [value for label, value in groups if label == "suite"] == ["Long", "Goal", "Object", "Spatial"]


def test_added_objects_take_their_places_in_the_stored_state(own_plus):
    """With boxes in place of LIBERO-Plus's own objects, whose body is at the top of their file."""
    name = next(n for n in suite_of("libero_plus_goal").tasks if n.startswith("turn_on_the_stove_add"))
    bddl = (own_plus / "bddl_files" / "libero_goal" / f"{name}.bddl").read_text()
    for xml in filter(None, (plus_source.object_xml(own_plus, word) for word in bddl.split())):
        (own_plus / "assets" / xml).parent.mkdir(parents=True, exist_ok=True)
        (own_plus / "assets" / xml).write_text(BOX)
    arguments = {"suite": "libero_plus_goal", "task": name, "root": own_plus, "cameras": (), "settle_steps": 0}
    with gymnasium.make("vla_rl/Libero-v0", disable_env_checker=True, **arguments) as env:
        assert env.reset(options={"trial": 0})[1]["instruction"] == "turn on the stove"
        [stored] = read_states(own_plus / "init_files" / "libero_newobj" / "libero_goal" / f"{name}.pruned_init", 1)
        assert_array_equal(env.unwrapped.data.qpos, stored[1 : 1 + env.unwrapped.model.nq])
        assert len(env.unwrapped.simulation.task.objects_dict) > 4
    assert not any("bottle_of" in name for name in sys.modules["libero.libero.envs.base_object"].OBJECTS_DICT)


def test_pro_is_downloaded_from_the_hub_and_then_found_offline(libero_forks, tiny_checkpoint, tmp_path, closed_port):
    """LIBERO's own assets lack the fork's objects."""
    everything, own = Path(os.environ["LIBERO_ASSETS"]), tmp_path / "assets"
    shutil.copytree(everything, own, copy_function=os.symlink, ignore=shutil.ignore_patterns("yellow_stove*"))
    objects = {name: data for name, data in files_of(everything / "articulated_objects").items() if "yellow_st" in name}
    tasks = {
        f"{part}/libero_goal_object/{name}": data
        for part in PARTS[:2]
        for name, data in files_of(libero_forks[0] / part / "libero_goal_object").items()
    }
    job = ["libero_goal_object", f"model.path={tiny_checkpoint}", "model.unnorm_key=null", f"env.assets={own}"]
    env = {"HF_HOME": tmp_path / "hf", "LIBERO_PRO_ROOT": "", "HF_ENDPOINT": f"http://127.0.0.1:{closed_port}"}
    repos = {
        pro.TASKS_DATASET: tasks | {"video.mp4": b"large"},
        pro.ASSETS_DATASET: {f"articulated_objects/{n}": d for n, d in objects.items()} | {"textures/a.png": b"large"},
    }
    with hub(repos, fetched := set()) as address:
        vla_rl("download", *job, env=env | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": 0})
    assert "articulated_objects/yellow_stove.xml" in fetched and not fetched & {"video.mp4", "textures/a.png"}
    planned = vla_rl("eval", "--dry-run", *job, env=env)
    assert "lack a file" not in planned.stderr and str(tmp_path / "hf") in yaml.safe_load(planned.stdout)["env"]["root"]


def test_plus_is_unpacked_into_the_cache_whole_or_not_at_all(libero_forks, tmp_path, monkeypatch):
    """The repository and the assets are both nested in their archives."""
    listed = "benchmark/libero_suite_task_map.py"
    files = {listed: (libero_forks[1] / listed).read_bytes(), "bddl_files/a.bddl": b""}
    repository = zipped({f"LIBERO-plus-0/libero/libero/{name}": data for name, data in files.items()})
    (tmp_path / "assets.zip").write_bytes(zipped({"inspire/hdd/assets/scenes/lights/a.xml": "<mujoco/>"}))
    monkeypatch.setattr(plus, "REPOSITORY", (tmp_path / "repository.zip").as_uri())
    monkeypatch.setattr(plus, "from_hub", lambda *_, **__: tmp_path)
    monkeypatch.delenv("LIBERO_PLUS_ROOT")
    cache = tmp_path / "cache" / "vla-rl"

    assert "vla-rl download RECIPE" in call_main("eval", "libero_plus", code=2).stderr
    (tmp_path / "repository.zip").write_bytes(repository[:-100])
    assert "not a zip file" in call_main("download", "libero_plus", code=2).stderr and not any(cache.iterdir())
    (tmp_path / "repository.zip").write_bytes(repository)
    assert "2402 tasks of libero_plus_spatial lack a file" in call_main("download", "libero_plus", code=2).stderr
    assert files_of(cache / "libero-plus") == files
    assert (suite_of("libero_plus_goal")._tasks.fetch_assets(download=True) / "scenes" / "lights" / "a.xml").is_file()


def test_an_actor_keeps_its_simulator_for_tasks_that_share_it(monkeypatch):
    config, loaded = load_config("libero_plus_goal", ["env.eval_fidelity=fast", "model.num_images=1"]), []
    make_env = VariantSuite.make_env
    monkeypatch.setattr(VariantSuite, "make_env", lambda *given: loaded.append(given[1]) or make_env(*given))
    with contextlib.closing(EnvActor(dotted(config), LIBERO, LIBERO.preprocessor)) as actor:
        replies = [actor.serve({0: EpisodeSpec(0, "validation", task, 0)})[0][0] for task in (1839, 638, 1839)]
    noisy, moved, again = (reply.observation for reply in replies)
    assert len(loaded) == 1 and not np.array_equal(noisy.proprio, moved.proprio)
    assert_array_equal(noisy.images, again.images)


def test_an_evaluation_of_both_forks_scores_each_kind_and_records_the_instructions(tiny_checkpoint, tmp_path):
    tasks = "eval.tasks=[libero_plus_goal/638,libero_plus_goal/1818,libero_plus_goal/1839,libero_goal_swap/7]"
    job = [f"model.path={tiny_checkpoint}", "env.suite=libero_plus_goal,libero_goal_swap", tasks, "eval.trials=1"]
    small = ["env.max_steps=8", "rollout.envs_per_rank=1", "in_process=true", f"output_dir={tmp_path}/out"]
    vla_rl("eval", "--val-only", "libero_plus", *job, *small)
    results = read_results(tmp_path / "out")
    assert {kind: score["count"] for kind, score in results["labels"]["shift"].items()} == {
        "robot": 1,
        "noise": 2,
        "swap": 1,
    }
    assert results["protocol"]["instructions"] == "intended" and results["protocol"]["content"]["task_files"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["build", "--every", 53, "--tasks", 6], "10 tasks built"),
        (["cost", "--every", 4, "--tasks", 1, "--steps", 8], "noise zoom"),
        (["memory", "--tasks", 3], "3 tasks"),
    ],
)
def test_the_measurements_run(arguments, shown):
    assert shown in run(sys.executable, ROOT / "benchmarks" / "libero_variants.py", *arguments).stdout


@pytest.mark.long
def test_the_measurement_of_many_tasks_runs():
    assert "table" in run(sys.executable, "-m", "benchmarks.many_tasks", 50, cwd=ROOT).stdout
