"""`vla-rl doctor`, and the child processes in which checks run."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from data import layouts

from helpers import PLUGINS, SHIPPED, vla_rl
from vla_rl.cli import doctor, main
from vla_rl.config.recipe import dotted, load_config
from vla_rl.demonstrations.lerobot_writer import write_lerobot
from vla_rl.doctor import recipe
from vla_rl.doctor.checkup import choose_checks
from vla_rl.envs.libero import benchmark
from vla_rl.envs.libero import probes as libero_probes
from vla_rl.envs.robotwin.probes import frame_check
from vla_rl.envs.tabletop.suite import PLATFORM
from vla_rl.errors import InputError
from vla_rl.utils.checks import Check


@pytest.fixture(autouse=True)
def faulty_probes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PLUGINS))


def eventually(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("It never happened")


def has_ended(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_real_checkup(libero, tiny_checkpoint, tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit('imported from the working folder')")
    command = ["doctor", "libero_spatial", f"model.path={tiny_checkpoint}", "--json"]
    found = json.loads(vla_rl(*command, cwd=tmp_path, env={"MUJOCO_GL": "egl"}).stdout)
    assert (found["format_version"], found["passed"], found["versions"]["mujoco"]) == (1, True, "3.3.2")
    status = {check["name"]: check["status"] for check in found["checks"]}
    assert {status[name] for name in ("ray", "torch", "gloo", "settings", "simulator", "checkpoint")} == {"ok"}
    assert {status["egl"], status["renderers"]} <= {"ok", "warning"}  # a GPU may lack its graphics driver
    assert shutil.which("nvidia-smi") or status["gpus"] == status["nccl"] == "absent"


def test_without_a_recipe_every_backend_is_tried_and_may_be_absent(libero, monkeypatch):
    checks = {check.name: check for check in choose_checks(None)}
    assert not any(checks[name].required for name in ("gpus", "egl", "osmesa", "vulkan", "libero", "robotwin"))
    assert checks["osmesa"].run().status == ("ok" if ctypes.util.find_library("OSMesa") else "absent")
    assert libero_probes.check_installation().status == "ok"
    monkeypatch.setattr(benchmark, "version", lambda _: "3.8.1")
    assert libero_probes.check_installation().status == "failed"


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_crash_is_a_named_failure_with_its_fix_and_no_secret(monkeypatch, capsys, flags):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    monkeypatch.setattr(doctor, "choose_checks", lambda _: [Check("egl", "faulty_probes:crash", "Fix the driver.")])
    assert main(["doctor", *flags]) == 1
    shown, error = capsys.readouterr()
    assert "died of signal 11" in shown and "in crash" in shown and "Fix the driver." in shown
    assert "fetching https://***@proxy with ***" in shown and "1 of 1 checks failed: egl" in error
    assert json.loads(shown)["passed"] is False if flags else "FAILED  egl" in shown


def test_a_hang_is_ended_with_all_that_it_started(tmp_path, monkeypatch):
    pid_file, wait = tmp_path / "pid", subprocess.Popen.wait
    # The deadline counts from the hang, however slowly the child starts.
    monkeypatch.setattr(subprocess.Popen, "wait", lambda *given: eventually(pid_file.exists) or wait(*given))
    finding = Check("vulkan", "faulty_probes:hang", "Fix it.", (str(pid_file), True), deadline=0.1).run()
    assert finding[:3] == ("failed", "The vulkan check hung, and was ended after 0.1 s.", "Fix it.")
    eventually(lambda: has_ended(pid_file))


def test_a_denoiser_error_fails_the_check_although_a_frame_came():
    finding = replace(frame_check("rt"), function="faulty_probes:complain", arguments=()).run()
    assert finding.status == "failed" and "OIDN Error" in finding.detail and "env.shader=default" in finding.fix


@pytest.mark.parametrize(
    "source",
    [
        "from vla_rl.utils.checks import Check; Check('x', 'faulty_probes:hang', '', [os.environ['PID_FILE']]).run()",
        f"from vla_rl.cli import main; main(['check', {f'{PLUGINS}/faulty_probes.py:Hanging'!r}])",
    ],
    ids=["doctor", "check"],
)
def test_no_child_outlives_a_killed_parent(tmp_path, source):
    pid_file = tmp_path / "pid"
    with subprocess.Popen([sys.executable, "-c", f"import os; {source}"], env=os.environ | {"PID_FILE": pid_file}) as p:
        try:
            eventually(pid_file.exists)
            assert not has_ended(pid_file)
        finally:
            p.kill()
    eventually(lambda: has_ended(pid_file))


def test_a_recipe_decides_what_is_checked_and_required(libero, monkeypatch):
    def required(*words):
        return {check.name: check.required for check in choose_checks(load_config(words[0], words[1:]))}

    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    assert not {"gpus", "nccl", "egl", "osmesa", "vulkan"} & set(required("tabletop"))
    assert required("tabletop", "device=cuda")["gpus"] and not required("libero_10")["gpus"]
    assert required("libero_10")["osmesa"] and "egl" not in required("libero_10")
    assert required("robotwin2_lift_pot")["vulkan"]


def test_a_recipes_own_checks(tmp_path):
    def settings(*words):
        return dotted(load_config("tabletop", words))

    assert recipe.check_settings(settings()).detail == "ranks=1 device=cpu envs_per_rank=128"
    assert recipe.check_resource("memory", settings("train.groups=10000", "env.max_steps=100000")).status == "warning"
    with pytest.raises(InputError, match="needs 64 GPUs"):
        recipe.check_settings(settings("device=cuda", "ranks=64"))
    shutil.copytree(SHIPPED, tmp_path / "cut")
    os.truncate(tmp_path / "cut" / "model.safetensors", 50_000)
    with pytest.raises(InputError, match="cut short"):
        recipe.check_checkpoint(settings(f"model.path={tmp_path / 'cut'}"))


def test_a_bad_recipe_is_refused_before_any_check(refusal):
    assert "Did you mean 'train.steps'" in refusal("doctor", "--json", "tabletop", "train.stpes=3")


def test_the_doctor_and_check_read_the_demonstrations(tmp_path, capsys):
    truths = layouts.episodes(PLATFORM)
    write_lerobot(tmp_path, layouts.recordings(truths), PLATFORM, 16)

    def found(*words):
        checks = {check.name: check for check in choose_checks(load_config("tabletop", words))}
        return checks["demonstrations"].run() if "demonstrations" in checks else None

    assert found() is None
    good = found(f"demos.path={tmp_path}")
    assert good.status == "ok" and "3 episodes of 2 tasks" in good.detail
    missing = f"demos.path={tmp_path / 'nowhere'}"
    assert found(missing).status == "failed"
    assert main(["check", "tabletop", "eval.tasks=0", missing]) == 1
    assert "FAILED demonstrations" in capsys.readouterr().out
    # The recipe's statistics come from the demonstrations, so the checkpoint need not have them yet.
    unscaled = dotted(load_config("tabletop", [f"demos.path={tmp_path}", "model.unnorm_key=not_there_yet"]))
    assert recipe.check_checkpoint(unscaled).status == "ok"
