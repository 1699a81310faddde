"""Many LIBERO renderers at once, and rendering in software beside a GPU."""

import json
import os
import subprocess
import time
import uuid
from dataclasses import replace

import numpy as np
import pytest

from helpers import PLUGINS, python
from vla_rl.config.recipe import load_config
from vla_rl.doctor.checkup import choose_checks
from vla_rl.envs.libero import renderers
from vla_rl.envs.libero.suite import LiberoSettings, LiberoSuite
from vla_rl.runs.changes import changes_that_matter, describe_run
from vla_rl.suite import GPU_UUID_VARIABLE, open_suite
from vla_rl.utils.checks import Check

pytestmark = pytest.mark.usefixtures("libero")
GPU = f"GPU-{uuid.UUID(int=1)}"


@pytest.fixture
def fault(monkeypatch):
    def choose(name):
        monkeypatch.setenv("RENDERER_FAULT", name)

    monkeypatch.setenv("PYTHONPATH", str(PLUGINS))
    monkeypatch.setattr(renderers, "Check", lambda *given: replace(Check(*given), function="faulty_renderers:render"))
    return choose


def test_the_doctor_starts_as_many_renderers_as_the_job_would(tiny_checkpoint):
    words = [f"model.path={tiny_checkpoint}", "rollout.envs_per_rank=5", "rollout.envs_per_actor=2", "device=cpu"]
    checks = {check.name: check for check in choose_checks(load_config("libero_goal", words))}
    assert checks["renderers"].arguments[1:4] == (3, "cpu", True) and checks["renderers"].required
    assert "renderers" in {check.name for check in choose_checks(None)}


def test_a_gpus_memory_is_shared_out_and_an_unused_gpu_is_named(tmp_path, monkeypatch):
    """This nvidia-smi reports 600 MiB more at each call."""
    script = f'echo >> {tmp_path}/calls; echo "0, {GPU}, $((600 * $(wc -l < {tmp_path}/calls))), 20000, RTX"'
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", "/usr/share/glvnd/egl_vendor.d/50_mesa.json")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    finding, renderer, gpu_bytes = renderers.render_together(2, "cuda", thorough=False)
    assert "llvmpipe" in renderer and gpu_bytes == 300 << 20
    assert finding.status == "warning" and "although there is a GPU" in finding.detail


def test_a_crash_fails_the_check(fault):
    fault("crash")
    finding = renderers.render_together(2, "cpu", thorough=False).finding
    assert finding.status == "failed" and "1 of 2 renderers failed" in finding.detail and "signal 11" in finding.detail
    assert "env.software_rendering=true" in finding.fix


def test_a_hang_fails_the_check(fault, tmp_path, monkeypatch):
    hung, wait = tmp_path / "hung", subprocess.Popen.wait

    def wait_from_the_hang(process, timeout=None):
        """The deadline counts from the hang, however slowly the processes start."""
        while not hung.exists() and process.poll() is None:
            time.sleep(0.05)
        return wait(process, timeout)

    fault("hang")
    monkeypatch.setenv("HUNG_FILE", str(hung))
    monkeypatch.setattr(subprocess.Popen, "wait", wait_from_the_hang)
    finding = renderers.render_together(2, "cpu", thorough=False, deadline=0.1).finding
    assert finding.status == "failed" and "hung" in finding.detail and "rollout.envs_per_rank" in finding.fix


def test_one_wrong_pixel_is_found_and_before_a_job_is_a_warning(fault):
    fault("pixel")
    finding = renderers.render_together(2, "cpu", thorough=False).finding
    assert finding.status == "warning" and "1 of 2 renderers" in finding.detail and "32 of 255" in finding.detail


def test_the_doctor_fails_frames_that_differ_or_never_change():
    frames = np.random.default_rng(0).integers(255, size=(3, 2, 8, 8, 3), dtype=np.uint8)
    other = frames.copy()
    other[1, 1, 4, 4, 2] += 1
    groups = [frames, frames], [frames, frames, other], [frames * 0, frames * 0]
    assert [renderers.compare_frames(group, "GPU", True).status for group in groups] == ["ok", "failed", "failed"]


@pytest.mark.parametrize("has_mesa", [True, False])
def test_software_rendering_takes_mesas_device_and_not_the_ranks_gpu(has_mesa):
    suite = LiberoSuite(LiberoSettings(suite="libero_goal", software_rendering=True))
    source = f"""
from vla_rl.envs.libero import gl, probes
if not {has_mesa}:
    gl._device_extensions = lambda device: [b"EGL_NV_device_cuda"]
print(probes.render_frame())
"""
    done = python(source, env=suite.actor_environment() | {GPU_UUID_VARIABLE: GPU}, code=int(not has_mesa))
    if has_mesa:
        assert done.stdout.startswith("Rendered a frame on llvmpipe") and "this rank's GPU" not in done.stderr
    else:
        assert "needs Mesa" in done.stderr and "apt-get install" in done.stderr


def test_software_rendering_is_recorded_and_a_run_from_before_the_setting_resumes():
    plain, software = (load_config("libero_goal", words) for words in ([], ["env.software_rendering=true"]))
    before, after = (describe_run(config, open_suite(config.env)) for config in (plain, software))
    assert after["protocol"] == before["protocol"] | {"software_rendering": True}
    assert open_suite(software.env).actor_gpu_gib == 0 < open_suite(plain.env).actor_gpu_gib
    old = {key: value for key, value in before.items() if key != "env.software_rendering"}
    assert "software" not in json.dumps(old) and not changes_that_matter(old, before, plain, "train")
    assert list(changes_that_matter(old, after, software, "train")) == ["env.software_rendering"]
