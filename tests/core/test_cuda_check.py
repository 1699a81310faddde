"""A torch that cannot use the GPUs. nvidia-smi and torch are stand-ins."""

import os
import sys

import pytest

from helpers import python, run
from vla_rl.machine.torch_build import Gpu, best_build

H100, RTX_5090, V100 = ("9.0", "H100"), ("12.0", "RTX 5090"), ("7.0", "V100")
FIX = f"{sys.executable} -m vla_rl.machine.torch_build"
TRAIN = """
import sys
from vla_rl.cli import main
from vla_rl.preflight import plan as preflight
from vla_rl.driver import supervisor
preflight.open_start = supervisor.private_ray = lambda *_, **__: sys.exit("reached the download")
code = main(["train", "tabletop", "device=cuda", "ranks=1"])
assert "torch" not in sys.modules
sys.exit(code)
"""


@pytest.fixture
def machine(tmp_path):
    def environment(driver, gpus, cuda, works=False, mask="0,1"):
        def listing(row):
            return "; ".join(f"echo '{row.format(n, *gpu)}'" for n, gpu in enumerate(gpus))

        (tmp_path / "nvidia-smi").write_text(f"""#!/bin/sh
            case $1 in
            -L) {listing("GPU {0}: {2} (UUID: GPU-{0})")};;
            *=compute_cap,driver_version,name,uuid) {listing(f"{{1}}, {driver}.86.10, {{2}}, GPU-{{0}}")};;
            *=index,uuid,memory.used,memory.free,name) {listing("{0}, GPU-{0}, 0, 32000, {2}")};;
            esac""")
        (tmp_path / "nvidia-smi").chmod(0o755)
        (torch := tmp_path / "packages/torch").mkdir(parents=True)
        (torch / "version.py").write_text(f"cuda = {cuda!r}")
        failure = "" if works else "side_effect=RuntimeError('CUDA says no')"
        (torch / "__init__.py").write_text(f"from unittest.mock import Mock; ones = Mock({failure})")
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        return {"PATH": path, "PYTHONPATH": torch.parent, "CUDA_VISIBLE_DEVICES": mask}

    return environment


@pytest.mark.parametrize(
    ("driver", "capabilities", "build"),
    [
        (525, [8.0], "cu126"),
        (575, [8.9], "cu126"),
        (580, [9.0], "cu130"),
        (570, [12.0], "cu128"),
        (580, [12.0], "cu130"),
        (580, [7.0, 9.0], "cu126"),
        (570, [6.1, 12.0], "cu128"),
        (515, [8.0], None),
    ],
)
def test_the_best_build(driver, capabilities, build):
    assert best_build([Gpu(capability, driver, "a GPU", "GPU-a") for capability in capabilities]) == build


@pytest.mark.parametrize(
    ("driver", "gpu", "cuda", "cause", "fix"),
    [
        (535, H100, "13.0", "needs NVIDIA driver 580 or newer, and this machine has 535", f"{FIX} cu126"),
        (570, RTX_5090, "12.6", "has no kernels for the RTX 5090", f"{FIX} cu128"),
        (580, H100, None, "has no CUDA support", f"{FIX} cu130"),
        (515, H100, "12.6", "needs NVIDIA driver 525", "Update the NVIDIA driver"),
    ],
)
def test_a_job_is_refused_before_its_download(machine, tmp_path, driver, gpu, cuda, cause, fix):
    said = python(TRAIN, env=machine(driver, [gpu], cuda), cwd=tmp_path, code=2).stderr
    assert cause in said and fix in said and "CUDA says no" in said
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "set_up",
    [
        {"driver": 535, "gpus": [H100], "cuda": "12.8"},
        {"driver": 535, "gpus": [H100], "cuda": "13.0", "works": True},
        {"driver": 580, "gpus": [V100, H100], "cuda": "13.0", "mask": "1,0"},
    ],
    ids=["minor version compatibility", "forward compatibility", "a GPU that no rank gets"],
)
def test_a_set_up_that_works_is_not_refused(machine, tmp_path, set_up):
    assert "reached the download" in python(TRAIN, env=machine(**set_up), cwd=tmp_path, code=1).stderr


def test_the_doctor_and_a_node_name_the_same_fix(machine):
    env = machine(535, [H100], "13.0") | {"RAY_AUTH_TOKEN": "a secret"}
    doctor = """
from vla_rl.config.recipe import load_config
from vla_rl.doctor.checkup import choose_checks
for config in (None, load_config("tabletop", ["device=cpu"])):
    [finding] = [check.run() for check in choose_checks(config) if check.name == "cuda"]
    print(finding.status, finding.fix)
"""
    on_gpu, on_cpu = python(doctor, env=env).stdout.splitlines()
    assert on_gpu.startswith("failed") and on_gpu.endswith(f"{FIX} cu126") and on_cpu == "ok "
    assert f"{FIX} cu126" in run(sys.executable, "-m", "vla_rl.runtime.node", env=env, code=2).stderr
