"""What `plan_job` makes of the machine: the number of envs, the estimate, refusals and notices."""

import json
import os
import re
import shutil
from dataclasses import replace

import psutil
import pytest

from helpers import SHIPPED, run
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.config.model import ModelSettings
from vla_rl.config.recipe import load_config
from vla_rl.errors import MachineError
from vla_rl.jobs import KINDS, TRAIN
from vla_rl.machine.hardware import Hardware
from vla_rl.machine.host import Allowance, Machine
from vla_rl.preflight.memory import parameter_count
from vla_rl.preflight.plan import plan_job
from vla_rl.utils.limits import GIB

ROOMY = Machine(Allowance(8, "the mask"), Allowance(64 * GIB, "here"), None, 8192, 8 * GIB)


@pytest.fixture
def plan(tmp_path):
    def make(*settings, recipe="tabletop", gpus=0, job="train", **limits):
        config = load_config(recipe, [f"output_dir={tmp_path / 'run'}", *settings])
        return plan_job(config, KINDS[job], Hardware(8, gpus, machine=replace(ROOMY, **limits)))

    return make


def test_envs_default_to_what_cores_and_memory_allow(plan):
    roomy = plan("rollout.envs_per_rank=null")
    assert (roomy.config.rollout.envs_per_rank, roomy.notices) == (8 * 64, [])
    exact = Allowance(plan("rollout.envs_per_rank=192").host_memory, "here")
    tight = plan("rollout.envs_per_rank=null", free_memory=exact)
    assert (tight.config.rollout.envs_per_rank, tight.host_memory) == (192, exact.amount)
    [notice] = tight.notices
    assert "envs_per_rank=192, where the cores would allow 512" in notice
    assert plan("rollout.envs_per_rank=null", free_memory=Allowance(0, "")).config.rollout.envs_per_rank == 64
    assert plan("rollout.envs_per_rank=512", free_memory=exact).config.rollout.envs_per_rank == 512


@pytest.mark.parametrize(
    ("settings", "measured_gib"),
    [([], 1.68), (["ranks=2", "rollout.envs_per_rank=24", "rollout.envs_per_actor=8", "train.groups=8"], 2.25)],
)
def test_the_estimate_bounds_what_the_benchmark_measured(plan, settings, measured_gib):
    assert measured_gib < plan(*settings).host_memory / GIB < 2 * measured_gib


def test_the_estimate_counts_kept_episodes_only_in_training(plan):
    frames = 1000 * 4 * 8 * 32 * 32 * 3  # groups, episodes, chunks and pixels
    assert plan("train.groups=1004").host_memory - plan().host_memory >= frames
    assert plan("train.groups=1004", job="eval").host_memory == plan(job="eval").host_memory


def test_parameters_are_counted_from_the_files_or_before_a_download_from_their_index(tiny_checkpoint, tmp_path):
    from safetensors import safe_open

    def count(folder):
        return parameter_count(open_checkpoint(ModelSettings(path=str(folder))))

    with safe_open(SHIPPED / "model.safetensors", "numpy") as file:
        assert count(SHIPPED) == pytest.approx(sum(file.get_tensor(name).size for name in file.offset_keys()), 0.05)
    bf16_bytes = json.loads((tiny_checkpoint / "model.safetensors.index.json").read_text())["metadata"]["total_size"]
    shutil.copytree(tiny_checkpoint, tmp_path / "config files", ignore=shutil.ignore_patterns("*.safetensors"))
    assert count(tmp_path / "config files") == bf16_bytes // 2 == pytest.approx(count(tiny_checkpoint), 0.05)


def test_too_few_threads_are_refused_by_name_and_few_are_warned_of(plan):
    with pytest.raises(MachineError, match=r"pids\.max leaves 150 threads, .* at least 166 for 3 workers"):
        plan(threads_left=Allowance(150, "pids.max"))
    [notice] = plan(threads_left=Allowance(250, "pids.max")).notices
    assert "may be too few" in notice


def test_a_real_limit_on_open_files_is_refused_before_ray_starts(tmp_path):
    done = run("bash", "-c", "ulimit -n 40 && exec vla-rl train tabletop", cwd=tmp_path, code=2)
    assert "`ulimit -Hn` allows 40 open files" in done.stderr and not list(tmp_path.iterdir())


def test_too_little_memory_names_the_largest_processes(plan):
    [notice] = plan(free_memory=Allowance(GIB, "here")).notices
    named = {int(pid) for pid in re.findall(r"pid (\d+)", notice)}
    sizes = {p.pid: p.info["memory_info"].rss for p in psutil.process_iter(["memory_info"]) if p.info["memory_info"]}
    assert "1.0 GiB of memory is free" in notice and max(sizes, key=sizes.get) in named


def test_little_disk_and_a_small_dev_shm(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=5 << 20))
    shared, disk = plan(free_shared_memory=64 << 20).notices
    assert "64 MiB free" in shared and "--shm-size" in shared
    assert f"{tmp_path / 'run'} has 5 MiB free" in disk


@pytest.mark.parametrize(("mask", "warned"), [("0,2", False), ("0,1", True), ("GPU-b,0", True), ("2,0,1", False)])
def test_a_gpu_that_others_hold_is_named_if_a_rank_would_get_it(plan, tmp_path, monkeypatch, mask, warned):
    rows = ["0, GPU-a, 4, 81000, A100", "1, GPU-b, 45056, 35840, A100", "2, GPU-c, [N/A], [N/A], GB10"]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    notices = plan("device=cuda", "ranks=2", gpus=2).notices
    assert ["hold 44.0 GiB of GPU 1 (35.0 GiB free)" in notice for notice in notices] == [True] * warned


def test_libero_renders_a_frame_first_unless_it_runs_elsewhere(plan, libero, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_DIRS", str(tmp_path))  # libEGL without a driver
    with pytest.raises(MachineError, match=r"Cannot render with egl.*apt-get install libegl1"):
        plan(f"model.path={tiny_checkpoint}", recipe="libero_spatial")
    config = load_config("libero_spatial", [f"model.path={tiny_checkpoint}", f"output_dir={tmp_path / 'run'}"])
    joined = plan_job(config, TRAIN, Hardware(4, 0, is_cluster=True))
    assert joined.notices == [] and joined.host_memory > 4 * 0.9 * GIB
