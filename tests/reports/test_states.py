"""Whether a run is running, finished, stopped or failed."""

import fcntl
import shutil
import time

import pytest

from helpers import fingerprint
from vla_rl.reports.pages.report import write_report
from vla_rl.runs.lock import FolderInUse, is_in_use, lock_folder


def test_a_run_is_running_while_a_job_holds_its_lock(make_run, command):
    run = make_run("run", "10", finished=False)
    (run / "failure.txt").write_text("An earlier job failed")
    with lock_folder(run):
        before = fingerprint(run)
        for options in ((), ("--each",)):
            shown = command("table", run, *options, code=1)
            assert "| running |" in shown and "run is still running" in shown and "failed" not in shown
        command("report", run, "-o", "page.html")
        page = (run.parent / "page.html").read_text()
        assert ">running<" in page and "An earlier job failed" not in page and fingerprint(run) == before
        with pytest.raises(FolderInUse), lock_folder(run):
            pass
        write_report([run], run / "report.html")  # as the job does when it ends
        assert ">failed<" in (run / "report.html").read_text()
    assert "| failed |" in command("table", run, code=1)


def test_the_lock_of_a_killed_job_means_nothing(make_run, command):
    (run := make_run("run", "10", finished=False)).joinpath(".lock").write_text("pid 1 on node\n")
    assert not is_in_use(run) and "| unfinished |" in command("table", run, code=1)


def test_a_job_that_starts_while_a_reader_looks_at_the_lock_waits_for_it(tmp_path, monkeypatch):
    with (tmp_path / ".lock").open("w") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        monkeypatch.setattr(time, "sleep", lambda _: fcntl.flock(reader, fcntl.LOCK_UN))
        with lock_folder(tmp_path):
            assert is_in_use(tmp_path)


def test_a_run_that_finished_after_a_failure_is_finished(make_run, command):
    (run := make_run("run", "10")).joinpath("failure.txt").write_text("An earlier job failed")
    assert "| train | 50.0 [" in command("table", run)


def test_a_run_that_an_earlier_release_refused_to_extend_is_still_finished(
    make_run, command, as_earlier, edit, tmp_path
):
    def ask_for_more_steps(record):
        record["finished"], record["settings"]["train.steps"] = False, 5

    for name in ("refused", "peer"):
        as_earlier(make_run(name, "10", rows=[{"step": 2}]))
    edit((refused := tmp_path / "refused") / "run.json", ask_for_more_steps)
    assert "| train | 50.0 ± 0.0 (n=2) |" in command("table", "refused", "peer")

    extended = shutil.copytree(refused, refused.with_name("extended"))
    (resume := extended / "checkpoints" / "step_000002" / "resume").mkdir()
    (resume / "manifest.json").touch()
    assert "| unfinished |" in command("table", extended, code=1)
