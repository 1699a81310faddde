"""A run's folder after users have copied, renamed and cleaned it."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter

import pytest

from helpers import PLUGINS, SHIPPED, fingerprint, in_process, read_metrics, read_results, vla_rl
from vla_rl import InputError, load_policy
from vla_rl.driver import train


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Four steps on two of the four tasks, from a checkpoint of its own."""
    home = tmp_path_factory.mktemp("stored")
    shutil.copytree(SHIPPED, home / "start")
    settings = [f"env.suite={PLUGINS / 'suites.py'}:Watched", "model.path=start", "train.tasks=0,1", "train.steps=4"]
    settings += ["eval.every=1", "eval.trials=5", "train.keep_checkpoints=1", "rollout.envs_per_rank=16"]
    in_process("train", "tabletop", *settings, "output_dir=run", env={"SEEDS": home / "seeds"}, cwd=home)
    return home / "run"


def test_the_scored_scenes_are_run_only_before_and_after_training(finished):
    resets = Counter(map(int, (finished.parent / "seeds").read_text().split()))
    assert {seed: count for seed, count in resets.items() if seed % 2 == 0} == dict.fromkeys(range(0, 40, 2), 2)
    assert [count for seed, count in resets.items() if seed > 8000] == [5] * 20  # past the pool of 1,000 per task

    rows, results = read_metrics(finished), read_results(finished)
    start = json.loads((finished / "results.start.json").read_text())
    assert all(row["eval/held_out"] for row in rows) and len(rows) == 5
    tested = {row["step"]: row["test/success_rate"] for row in rows if "test/success_rate" in row}
    assert tested == {0: start["success_rate"], 4: results["success_rate"]}
    assert results["trained_tasks"]["count"] == results["unseen_tasks"]["count"] == 10


def test_the_best_checkpoint_is_kept_and_can_be_named(finished):
    _, best = max((row["eval/trained_tasks_success_rate"], row["step"]) for row in read_metrics(finished)[1:])
    assert {path.name for path in (finished / "checkpoints").iterdir()} == {"best", f"step_{best:06d}", "step_000004"}
    assert load_policy(finished / "checkpoints/best").checkpoint.folder.name == f"step_{best:06d}"


def test_files_follow_the_umask(finished):
    os.umask(umask := os.umask(0))
    assert {file.stat().st_mode & 0o777 for file in finished.rglob("*") if file.is_file()} == {0o666 & ~umask}


def test_a_finished_run_gets_its_missing_report_and_a_late_refusal_changes_nothing(finished, tmp_path, monkeypatch):
    copy = shutil.copytree(finished, tmp_path / "copy", symlinks=True)
    (copy / "report.html").unlink()
    assert "already finished" in in_process("train", copy / "config.yaml").stdout
    assert (copy / "report.html").is_file()

    def refuse(*_):
        raise InputError("refused by the ranks")

    before = fingerprint(copy)
    monkeypatch.setattr(train, "keep_sources", refuse)
    assert "refused by the ranks" in in_process("train", copy / "config.yaml", "train.steps=5", code=2).stderr
    assert fingerprint(copy) == before


def test_a_copy_continues_without_its_initial_checkpoint_and_stops_when_it_is_renamed(finished, tmp_path):
    copy, renamed = shutil.copytree(finished, tmp_path / "copy"), tmp_path / "renamed"
    before, start = fingerprint(finished), finished.parent / "start"
    start.rename(tmp_path / "gone")
    command = [sys.executable, "-m", "vla_rl", "train", copy / "config.yaml", "train.steps=200", "eval.every=0"]
    command.append("in_process=true")
    try:
        with subprocess.Popen(command, env=os.environ | {"SEEDS": "/dev/null"}, stderr=subprocess.PIPE) as job:
            while job.poll() is None and (copy / "metrics.jsonl").read_text().count("\n") < 7:
                time.sleep(0.05)
            copy.rename(renamed)
            stderr = job.stderr.read().decode()
    finally:
        (tmp_path / "gone").rename(start)
    step = read_metrics(renamed)[-1]["step"]
    assert job.returncode == 1 and f"was moved to {renamed}" in stderr and "Free some space" not in stderr, stderr
    assert f"continues from {renamed}/checkpoints/step_{step:06d}" in stderr and 6 <= step < 200
    assert not copy.exists() and fingerprint(finished) == before
    assert json.loads((renamed / "run.json").read_text())["settings"]["model.path"] == str(start)


def test_collect_says_what_it_has_kept_when_it_cannot_write(tmp_path):
    (tmp_path / ".tapes/4.tape").mkdir(parents=True)
    settings = ["collect.source=expert", "collect.episodes=5", "train.tasks=0", "rollout.envs_per_rank=1"]
    done = vla_rl("collect", "tabletop", *settings, f"output_dir={tmp_path}", code=1)
    assert "Cannot write" in done.stderr and "with the 4 episodes that it has recorded" in done.stderr
