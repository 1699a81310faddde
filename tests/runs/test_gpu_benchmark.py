"""`python -m benchmarks.gpu`, on the CPU."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from helpers import PLUGINS, ROOT, python, run

COMMAND = [sys.executable, "-m", "benchmarks.gpu"]
# The real command, with the stages of tests/plugins/gpu_stages.py.
WITH_STAGES = """
import sys
from benchmarks.gpu import __main__ as command
command.STAGES[:] = [command.Stage(n, f"gpu_stages:{{n}}", share, n in {concurrent}) for n, share in {shares}.items()]
sys.argv[1:] = ["--small", "--output", {output!r}, "--minutes", "10"]
sys.exit(command.main())
"""


def with_stages(output, concurrent=(), **shares):
    return WITH_STAGES.format(shares=shares, output=str(output), concurrent=concurrent)


def read_report(folder):
    return json.loads((folder / "gpu.json").read_text(), parse_constant=pytest.fail)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("It never happened.")


def test_every_stage_passes_in_its_short_form(tmp_path, libero):
    run(*COMMAND, "--small", "--no-compile", "--output", tmp_path, "--peak-tflops", 2, cwd=ROOT)
    report = read_report(tmp_path)
    assert report["passed"] and report["format_version"] == 1 and report["hardware"]["cores"] > 0
    assert {"torch", "ray", "transformers", "peft"} <= set(report["versions"])
    passed = [name for name, stage in report["stages"].items() if stage["status"] == "passed"]
    assert passed == ["model-tests", "tabletop", "renderers", "speed-full", "speed-lora", "libero", "speed-flow"]
    assert all((tmp_path / f"{name}.log").stat().st_size for name in passed)

    full, lora, libero = (report["stages"][name]["measurements"] for name in ("speed-full", "speed-lora", "libero"))
    # A backward pass costs two forward passes, or one if the weights are frozen.
    for measured, passes in ((full, 3), (lora, 2)):
        acting, update = measured["eager"].values()
        assert update["tflop_per_chunk"] / acting["tflop_per_chunk"] == pytest.approx(passes, abs=0.4)
        achieved = update["chunks_per_second"] * update["tflop_per_chunk"]
        assert update["flops_utilisation"] == pytest.approx(achieved / 2, rel=1e-3)
    assert len(libero["steps"]) == 2 and libero["moved_layers"] > 0
    flow = report["stages"]["speed-flow"]["measurements"]
    assert list(flow) == ["pi05", "pi0", "smolvla"] and all(len(works) == 5 for works in flow.values())


@pytest.mark.long
def test_the_compiled_blocks_are_measured(tmp_path):
    run(*COMMAND, "--small", "--output", tmp_path, "compile-lora", "speed-lora", cwd=ROOT)
    compiling, speed = (stage["measurements"] for stage in read_report(tmp_path)["stages"].values())
    assert compiling["compile_seconds"] > 0 and speed["compiled"]["update"]["tflops"] > 0


def test_a_failed_stage_stops_no_other_and_the_report_has_nothing_private(tmp_path):
    script = with_stages(tmp_path, fails=1, crashes=1, runs_a_bad_command=1, skips=1, reads_the_report=1)
    python(script, cwd=ROOT, env={"PYTHONPATH": PLUGINS, "MY_API_KEY": "hunter2-hunter2"}, code=1)

    report = read_report(tmp_path)
    fails, crashes, command, skips, last = report["stages"].values()
    assert not report["passed"] and last["status"] == "passed"
    assert list(last["measurements"]["seen"].values()) == ["failed", "failed", "failed", "skipped", "running"]
    assert fails["reason"] == "*** in ~/x and SCRATCH/y on HOST" and fails["measurements"] == {"loss": "nan"}
    assert "signal 6" in crashes["reason"] and "in crashes" in (tmp_path / "crashes.log").read_text()
    assert "exited with code 2" in command["reason"] and "train.stepz" in command["reason"]
    assert skips["reason"] == "No room."


def test_a_stage_is_ended_at_its_deadline_with_its_children(tmp_path):
    script = with_stages(tmp_path, ("hangs", "skips"), hangs=15, skips=15, reads_the_report=575)  # seconds
    python(script, cwd=ROOT, env={"PYTHONPATH": PLUGINS}, code=1)
    hangs, concurrent, last = read_report(tmp_path)["stages"].values()
    assert (hangs["status"], concurrent["status"], last["status"]) == ("timed out", "skipped", "passed")
    assert has_ended(hangs["measurements"]["child"]) and "in hangs" in (tmp_path / "hangs.log").read_text()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "interrupted"), (signal.SIGKILL, "running")])
def test_no_process_outlives_the_command(tmp_path, number, status):
    output, temporary = tmp_path / "output", tmp_path / "tmp"
    temporary.mkdir()
    env = os.environ | {"PYTHONPATH": str(PLUGINS), "TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", with_stages(output, hangs=1, skips=1)], cwd=ROOT, env=env) as command:
        wait_until(lambda: (output / "hanging").exists() and (output / "hanging").read_text())
        command.send_signal(number)
    wait_until(lambda: has_ended(int((output / "hanging").read_text())))
    assert [stage["status"] for stage in read_report(output)["stages"].values()] == [status, "not run"]
    assert number == signal.SIGKILL or not any(temporary.iterdir())


def test_the_deadlines_fit_into_nine_minutes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.gpu.__main__ import DEFAULT_MINUTES, STAGES
    from benchmarks.gpu.runner import schedule

    seconds = 60 * DEFAULT_MINUTES["cuda"]
    ends = [end for _, end in schedule(STAGES, seconds)]
    assert ends == sorted(set(ends)) and 8 * 60 < ends[-1] < 9 * 60
    assert schedule(STAGES[-1:], seconds) == [(STAGES[-1:], ends[-1])]  # a stage alone gets all the time


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--small", "tabeltop"], "Did you mean 'tabletop'?"),
        (["--small", "--minutes", "0"], "must be a positive number"),
        ([], "nvidia-smi shows no GPU"),
        (["--small"], "already has a gpu.json"),
    ],
)
def test_bad_input_is_refused(tmp_path, arguments, message):
    (tmp_path / "gpu.json").write_text("an earlier result")
    done = run(*COMMAND, "--output", tmp_path, *arguments, cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""}, code=2)
    assert message in done.stderr and list(map(Path.read_text, tmp_path.iterdir())) == ["an earlier result"]
