"""Whose folder it is, what counts as the same run, and files that a crash cannot corrupt."""

import errno
import fcntl
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import SHIPPED, fingerprint
from vla_rl import InputError
from vla_rl.algorithms.weighting import scene_counts
from vla_rl.config.recipe import load_config
from vla_rl.jobs import KINDS
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.continuing import as_continued, plan_run
from vla_rl.runs.changes import describe_run
from vla_rl.runs.claim import RunRecord, claim_folder
from vla_rl.runs.folder import RunFolder
from vla_rl.runs.json_lines import JsonLines
from vla_rl.runs.loggers import open_loggers
from vla_rl.storage.manifest import Manifest, hash_file, read_manifest, verify, write_manifest
from vla_rl.suite import open_suite
from vla_rl.utils.failures import Failure, without_secrets


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def claim(*settings, command="train", sha256="a"):
    config = load_config("tabletop", settings)
    run = describe_run(config, open_suite(config.env))
    return claim_folder(config, RunRecord(command=command, start_sha256=sha256, settings=run))


def begin(*settings, finish=False, **options):
    with claim(*settings, **options) as claimed:
        claimed.folder.metrics.append({"step": 0})
        if finish:
            claimed.finish()
    return claimed


@pytest.mark.parametrize("name", ["config.json", "vla_rl.json", "model.safetensors"])
def test_a_checkpoint_is_never_an_output_folder(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="looks like a checkpoint"):
        begin("output_dir=.")


def test_a_change_that_matters_is_named_and_can_be_allowed(tmp_path):
    first = begin("output_dir=run")
    free = ["ranks=2", "rollout.envs_per_rank=3", "train.steps=99", "log.project=x", "faults.attempts=9", "sft.lr=1"]
    again = begin("output_dir=run", *free)
    assert again.continued and again.record.id == first.record.id

    before = fingerprint(tmp_path)
    with pytest.raises(InputError, match=r"seed was 0, and is now 1\n.*train.lr was 0.0002.*\n.*\[seed,train.lr\]"):
        begin("output_dir=run", "train.lr=1e-3", "seed=1", "allow_changes=seed")
    with pytest.raises(InputError, match="started from other weights"):
        begin("output_dir=run", sha256="b")
    with pytest.raises(InputError, match="of `vla-rl train`"):
        begin("output_dir=run", command="eval")
    with pytest.raises(InputError, match=r"model\.attention was null"):
        begin("output_dir=run", "model.attention=causal", "allow_changes=model.attention")
    assert fingerprint(tmp_path) == before

    changed = begin("output_dir=run", "train.lr=1e-3", "allow_changes=train.lr")
    assert changed.record.changes == [{"key": "train.lr", "before": 0.0002, "now": 0.001, "step": 0}]
    assert begin("output_dir=run", "train.lr=1e-3").continued


def test_a_record_without_a_later_releases_keys_continues(tmp_path):
    begin("output_dir=run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["settings"]["algorithm.clip_low"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"algorithm\.clip_low was 0\.2, and is now 0\.3"):
        begin("output_dir=run", "algorithm.clip_low=0.3")
    assert begin("output_dir=run").continued


def test_such_a_record_is_found_without_its_folders_name():
    first = begin(command="sft").folder.path
    record = json.loads((first / "run.json").read_text())
    record["settings"] = {k: v for k, v in record["settings"].items() if not k.startswith(("demos.", "sft.augment"))}
    (first / "run.json").write_text(json.dumps(record))
    assert begin(command="sft").folder.path == first


def test_a_finished_run_continues_only_if_it_is_made_longer():
    begin("output_dir=run", finish=True)
    assert begin("output_dir=run", "ranks=2").record.finished
    assert not begin("output_dir=run", "train.steps=21").record.finished


@pytest.mark.parametrize(
    ("command", "key", "minimum"),
    [
        ("train", "train.steps", 3),
        ("train", "train.env_steps", 201),
        ("train", "train.epochs", 3),
        ("sft", "sft.steps", 3),
    ],
)
def test_a_run_is_not_continued_with_a_length_that_would_have_ended_it_earlier(tmp_path, command, key, minimum):
    run = ["output_dir=run", "allow_changes=sft.steps"]
    config = load_config("tabletop", run)
    progress = {"groups": 2 * sum(scene_counts(config, open_suite(config.env))) + 1}  # into its third epoch
    folder = begin(*run, command=command).folder
    for step in 1, 2, 3, 4:  # the last was not saved
        folder.metrics.append({"step": step, "env_steps": 100 * step})
    (folder.checkpoint(3) / "resume").mkdir(parents=True)
    write_manifest(folder.checkpoint(3), Manifest(step=3, scheduled=True, progress=progress, files={}))
    before = fingerprint(tmp_path)
    with pytest.raises(InputError, match=f"Set at least {key}={minimum},"):
        begin(*run, f"{key}={minimum - 1}", command=command)
    assert fingerprint(tmp_path) == before
    assert begin(*run, f"{key}={minimum}", command=command).resumed.step == 3


def test_an_allowed_change_drops_the_episodes_of_an_unfinished_validation():
    begin("output_dir=run").folder.episodes.append({"step": 0})
    assert begin("output_dir=run").folder.episodes.rows
    assert not begin("output_dir=run", "env.max_steps=9", "allow_changes=env.max_steps").folder.episodes.rows


def test_a_run_whose_checkpoints_were_moved_away_does_not_start_over(tmp_path):
    with claim("output_dir=run") as claimed:
        claimed.folder.metrics.append({"step": 3})
        claimed.folder.checkpoint(3).mkdir(parents=True)
        claimed.note_checkpoint()
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match="had saved checkpoints/step_000003"):
        begin("output_dir=run")


def test_a_job_without_results_leaves_its_folder_free():
    with claim("output_dir=run") as failed:
        failed.folder.faults.append({"step": 0})
    other = begin("output_dir=run", "seed=1", command="eval")
    assert not other.continued and not other.folder.faults.rows


def test_without_an_output_dir_the_same_command_finds_its_unfinished_run():
    first, other = begin(), begin("seed=1")
    with claim() as again, claim() as beside:
        assert again.folder.path == first.folder.path
        assert len({first.folder.path, other.folder.path, beside.folder.path}) == 3
    assert not begin("train.steps=2", "train.keep_checkpoints=1").continued
    begin(finish=True)
    assert not begin().continued


@pytest.mark.parametrize("locks", [True, False])
def test_two_runs_cannot_share_a_folder(monkeypatch, locks):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not locks:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    with claim("output_dir=run"), pytest.raises(InputError, match="in use by another run"):
        begin("output_dir=run")
    begin("output_dir=run")


def test_a_run_folder_of_the_first_release_is_kept_and_its_weights_are_offered(tmp_path, refusal):
    shutil.copytree(SHIPPED, tmp_path / "old/checkpoints/step_000020")
    assert f"add model.path={tmp_path / 'old'}" in refusal("train", "tabletop", "output_dir=old")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(b"abc"), "is truncated: it has 3 bytes, and was saved with 6"),
        (lambda file: file.write_bytes(b"abcdeX"), "has changed since it was saved"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, message):
    name = "resume/optimizer-00001-of-00002.safetensors"
    (tmp_path / "resume").mkdir()
    (tmp_path / name).write_bytes(b"abcdef")
    write_manifest(tmp_path, Manifest(step=1, scheduled=True, progress={}, files={name: hash_file(tmp_path / name)}))
    verify(tmp_path, read_manifest(tmp_path))
    damage(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} {message}"):
        verify(tmp_path, read_manifest(tmp_path))


@given(st.integers(0, 200))
def test_lines_that_a_crash_cut_anywhere_lose_only_the_torn_one(tmp_path_factory, cut):
    file = tmp_path_factory.mktemp("lines") / "lines.jsonl"
    lines = JsonLines(file)
    for step in range(5):
        lines.append({"step": step})
    kept = file.read_bytes()[:cut]
    file.write_bytes(kept)
    JsonLines(file).append({"step": 9})
    assert [row["step"] for row in JsonLines(file).rows] == [*range(kept.count(b"\n")), 9]


def test_loggers_that_fail_stop_nothing_and_the_file_catches_up(tmp_path, monkeypatch, capsys):
    import wandb

    class Client:
        step = 0

        def define_metric(self, *_, **__):
            pass

        def log(self, *_, **__):
            raise ConnectionError("https://me:hunter2@example.invalid is down")

        finish = log

    monkeypatch.setattr(wandb, "init", lambda **_: Client())
    folder = RunFolder(tmp_path / "gone")
    with open_loggers(load_config("tabletop", ["log.backends=wandb"]), folder, "id") as log:
        log({"step": 0})
        folder.path.mkdir()
        log({"step": 1})
    assert [row["step"] for row in RunFolder(folder.path).metrics.rows] == [0, 1]
    warnings = capsys.readouterr().err
    assert "Logging step 1 to wandb failed" in warnings and "Cannot write" in warnings and "hunter2" not in warnings


@given(st.text(st.characters(categories=["L", "N"]), min_size=12), st.text(), st.text())
def test_a_report_holds_no_secret(secret, before, after):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_API_KEY", secret)
        failure = Failure("rank 0", "exception", f"raised {secret}", "acting", log=before + secret + after)
        assert secret not in str(failure) + "".join(map(str, failure.as_row().values()))
        assert without_secrets("TOKENIZERS_PARALLELISM=false") == "TOKENIZERS_PARALLELISM=false"


@pytest.mark.parametrize(
    ("command", "change"),
    [("eval", "env.python=/moved/python"), ("collect", "train.top_up=9"), ("collect", "train.weight_decay=0")],
)
def test_a_key_without_effect_on_the_command_may_change(command, change):
    begin("output_dir=run", command=command)
    assert begin("output_dir=run", change, command=command).continued


def test_a_run_that_cannot_be_extended_stays_finished(tmp_path):
    begin("output_dir=run", finish=True).folder.checkpoint(3).mkdir(parents=True)
    before = fingerprint(tmp_path)
    with pytest.raises(InputError, match="weights alone"):
        begin("output_dir=run", "train.steps=99")
    assert fingerprint(tmp_path) == before


def test_a_copy_does_not_log_as_its_original(tmp_path):
    first = begin("output_dir=run").record.id
    shutil.copytree("run", "copy")
    assert begin("output_dir=copy").record.id != first
    (tmp_path / "run").rename("moved")
    assert begin("output_dir=moved").record.id == first


def planned(*words, command="train"):
    plan, record = plan_run(load_config(words[0], words[1:]), KINDS[command], Hardware(2, 0), command)
    with claim_folder(plan.config, record) as claimed:
        claimed.folder.metrics.append({"step": 0})
    return plan.config, claimed


@pytest.mark.parametrize("place", [["output_dir=run"], []])
def test_a_run_of_an_earlier_release_keeps_the_defaults_that_it_began_with(place):
    shutil.copytree(SHIPPED.with_name("stack_checkpoint"), "other")
    _, first = planned("tabletop+1x24gb", *place)
    record = json.loads((file := first.folder.path / "run.json").read_text())
    del record["inherited"]
    later = ("eval.held_out", "eval.protocol", "train.protocol", "algorithm.old_logprobs")
    record["settings"] = {key: value for key, value in record["settings"].items() if key not in later}
    record["settings"] |= {"train.lr": 5e-5, "train.groups": 64}
    file.write_text(json.dumps(record))
    for other in (["seed=1"], ["env.max_steps=30"], ["model.path=other"]):
        fresh, apart = planned("tabletop+1x24gb", *other)
        assert fresh.eval.held_out and fresh.train.lr == 1e-4 and not apart.continued
    for command in (["tabletop+1x24gb", *place], [str(first.folder.path / "config.yaml")], ["tabletop+1x24gb", *place]):
        config, again = planned(*command)
        assert again.continued and again.folder.path == first.folder.path and not again.record.changes
        assert (config.train.lr, config.train.groups) == (5e-5, 64)
        assert not config.eval.held_out and config.algorithm.old_logprobs == "recompute"
    with pytest.raises(InputError, match=r"train\.lr was 5e-05, and is now 0\.0001"):
        planned("tabletop+1x24gb", "train.lr=1e-4", f"output_dir={first.folder.path}")
    dry = as_continued(load_config("tabletop+1x24gb", [f"output_dir={first.folder.path}"]), KINDS["train"])
    assert dry.train.lr == 5e-5 and not dry.eval.held_out


def test_what_the_user_of_an_earlier_release_chose_is_not_inherited():
    _, first = planned("tabletop", "train.lr=1e-6", "env.max_steps=30")
    record = json.loads((file := first.folder.path / "run.json").read_text())
    file.write_text(json.dumps(record | {"inherited": None}))
    assert not planned("tabletop")[1].continued


def test_a_full_fine_tune_continues_without_the_best_checkpoint_that_it_started_from(tmp_path):
    shutil.copytree(SHIPPED, tmp_path / "base/checkpoints/step_000002")
    RunFolder(tmp_path / "base").link_best(2)
    command = ["tabletop", "model.path=base/checkpoints/best", "output_dir=run"]
    _, first = planned(*command)
    (shutil.copytree(SHIPPED, first.folder.checkpoint(1)) / "resume").mkdir()
    write_manifest(first.folder.checkpoint(1), Manifest(step=1, scheduled=True, progress={}, files={}))
    shutil.rmtree(tmp_path / "base")
    config, again = planned(*command)
    assert again.resumed.step == 1 and config.model.path == str(tmp_path / "base/checkpoints/step_000002")
