"""Results record the commit and the cost, over all jobs of a run."""

import json
import re
import shutil
import time

import pytest

from helpers import in_process, read_metrics, read_results, run
from vla_rl.driver import provenance
from vla_rl.driver.ranks import Ranks
from vla_rl.driver.train import TrainJob
from vla_rl.errors import RunError
from vla_rl.learner.interface import PolicyCalls
from vla_rl.runs.cost import Cost, JobRecord
from vla_rl.utils import commit

JOB = ["train", "tabletop", "train.groups=2", "eval.trials=2", "eval.every=0", "train.save_every=1"]


def test_a_resumed_run_counts_each_step_once_and_the_time_of_every_job(tmp_path, monkeypatch):
    folder, log, snapshots = tmp_path / "run", TrainJob.log, []

    def fail_after_step_two(job, row):
        log(job, row)
        if row["step"] == 2:
            snapshots.append(shutil.copytree(folder, tmp_path / "killed", symlinks=True))
            raise RunError("the job ends here")

    began = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(TrainJob, "log", fail_after_step_two)
        patch.setattr(provenance, "installed_commit", lambda: "earlier")
        in_process(*JOB, "train.steps=3", f"output_dir={folder}", code=1)
    [failed], [killed] = (json.loads((path / "run.json").read_text())["jobs"] for path in (folder, *snapshots))
    assert failed["hours"] > killed["hours"] > 0 and bool(failed["gpu"]) == (failed["device"] == "cuda")

    in_process(*JOB, "train.steps=2", f"output_dir={folder}")  # it logs step 2 again
    shorter = read_results(folder)["cost"]
    in_process(*JOB, "train.steps=3", f"output_dir={folder}")
    elapsed, results, rows = time.monotonic() - began, read_results(folder), read_metrics(folder)
    cost, seconds = results["cost"], [row["time/rollout"] + row["time/update"] for row in rows[1:]]
    for found, step in ((shorter, 2), (cost, 3)):
        assert found["env_steps"] == rows[step]["env_steps"] > 0
        assert found["training_hours"] == pytest.approx(sum(seconds[:step]) / 3600)
    assert cost["jobs"][0] == failed and cost["gpu_hours"] == (cost["wall_hours"] if failed["device"] == "cuda" else 0)
    assert cost["training_hours"] < cost["wall_hours"] == sum(job["hours"] for job in cost["jobs"]) < elapsed / 3600
    assert results["commit"] == commit.installed_commit()
    assert [job["commit"] for job in cost["jobs"]] == ["earlier", results["commit"], results["commit"]]

    record = json.loads((file := snapshots[0] / "run.json").read_text())
    del record["jobs"]  # as an earlier release wrote it
    file.write_text(json.dumps(record))
    in_process(*JOB, "train.steps=2", f"output_dir={snapshots[0]}")
    upgraded = read_results(snapshots[0])["cost"]
    assert upgraded["wall_hours"] is upgraded["gpu_hours"] is upgraded["jobs"][0]["hours"] is None
    assert upgraded["training_hours"] == shorter["training_hours"]


def test_the_cost_names_the_gpus_that_the_ranks_report(tmp_path, monkeypatch):
    call = Ranks.call

    def on_three_gpus(ranks, method, *arguments):
        answers = call(ranks, method, *arguments)
        if method is PolicyCalls.start:
            return [answers[0]._replace(gpu=name) for name in ("NVIDIA H200", "NVIDIA H100", "NVIDIA H200")]
        return answers

    monkeypatch.setattr(Ranks, "call", on_three_gpus)
    in_process("eval", "--val-only", "tabletop", "eval.trials=1", f"output_dir={tmp_path}")
    assert [job["gpu"] for job in read_results(tmp_path)["cost"]["jobs"]] == ["NVIDIA H100, NVIDIA H200"]


def test_gpu_hours_follow_each_jobs_own_ranks():
    jobs = [JobRecord(device=device, ranks=ranks, hours=2) for device, ranks in (("cuda", 8), ("cuda", 1), ("cpu", 4))]
    cost = Cost.of([{"step": 100, "time/update": 2700, "time/loading": 900, "time/eval": 50}], jobs)
    assert (cost.env_steps, cost.training_hours, cost.wall_hours, cost.gpu_hours) == (None, 1, 6, 18)


def test_the_commit_is_that_of_the_repository_that_tracks_the_code(tmp_path, monkeypatch):
    tracked, installed = tmp_path / "code.py", tmp_path / "installed.py"
    tracked.touch()
    assert commit.commit_of(tracked) is None
    for step in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@localhost", "commit", "-m", "All"]):
        run("git", *step, cwd=tmp_path)
    installed.touch()
    head = commit.commit_of(tracked)
    assert re.fullmatch("[0-9a-f]{40}", head) and commit.commit_of(installed) is None
    tracked.write_text("edited")
    assert commit.commit_of(tracked) == f"{head}-dirty"
    monkeypatch.setenv("PATH", "")
    assert commit.commit_of(tracked) is None
