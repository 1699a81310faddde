"""The private Ray cluster uses only loopback, and an existing cluster is joined and left as it was."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from helpers import hostile, need, python, read_metrics, read_results, run, vla_rl

TINY = ["train.steps=1", "train.groups=2", "eval.trials=1", "rollout.envs_per_rank=4", "ranks=2"]


def test_a_run_uses_loopback_alone_leaves_no_trace_and_needs_no_event_loop_or_cuda(tmp_path):
    need(shutil.which("strace"), "strace is not installed")
    home, log = tmp_path / "home", tmp_path / "calls"
    home.mkdir()
    tracer = ["strace", "--follow-forks", "--seccomp-bpf", "-e", "trace=bind,connect,sendto", "-o", log]
    command = [Path(sys.executable).with_name("vla-rl"), "train", "tabletop", *TINY, f"output_dir={tmp_path / 'out'}"]
    env = {"HOME": home, "TMPDIR": tmp_path} | hostile(tmp_path, "no_event_loop", "cuda_aborts", "watch_environment")
    run(*tracer, *command, env=env)  # strace ends only when every child has

    assert read_metrics(tmp_path / "out")[1]["update/grad_norm"] > 0
    ranks, workers = ((tmp_path / name).read_text().split() for name in ("cuda_broken", "loop_removed"))
    assert len(ranks) == 2 and len(workers) == 4
    writers = (tmp_path / "environment_writers").read_text().split()
    assert writers and not [module for module in writers if module.startswith("vla_rl")]

    calls = [line for line in log.read_text().splitlines() if "AF_INET" in line]
    assert len(calls) > 20
    foreign = [call for call in calls if not re.search(r'"(127\.0\.0\.1|::1|::ffff:127\.0\.0\.1)"', call)]
    assert not foreign, "\n".join(foreign)
    assert {entry.name for entry in home.iterdir()} <= {".cache"}
    [scratch] = set(re.findall(r'sun_path="(/tmp/vla-rl\w+)', log.read_text()))  # TMPDIR was too long for sockets
    assert not Path(scratch).exists()


HEAD = """
import psutil, sys, time
from vla_rl.runtime.cluster import private_ray
with private_ray(cpus=2, gpus=0):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
    for _ in range(100):
        if ray.available_resources().get("CPU") == 2:
            break
        time.sleep(0.1)
    workers = [p for p in psutil.Process().children(recursive=True) if p.name().startswith(("ray::Rank", "ray::Env"))]
    left = psutil.wait_procs(workers, timeout=10)[1]
    print(ray.available_resources().get("CPU"), len(left), ray.get(ray.remote(lambda: "serving").remote()))
"""


VISIBLE_GPUS = """
import json, os, sys
from vla_rl.config.recipe import load_config, resolve
from vla_rl.driver.ranks import Ranks
from vla_rl.jobs import EVAL
from vla_rl.platforms import LIBERO
from vla_rl.preflight.plan import Plan
from vla_rl.runtime.cluster import private_ray
from vla_rl.machine.hardware import Hardware
from vla_rl.runtime.stopping import StopRequest

class VisibleGpus:
    "A rank without its model, which starts an env actor as `EnvPool` does."
    def __init__(self, *_):
        pass
    def own(self):
        return os.environ.get("CUDA_VISIBLE_DEVICES")
    def both(self):
        from vla_rl.runtime.ray_worker import RayWorker
        from vla_rl.runtime.worker import Launch
        from vla_rl.suite import open_suite
        variables = open_suite(load_config("robotwin2_lift_pot").env).actor_environment()
        env = RayWorker("env", VisibleGpus, Launch(60, variables))
        env.send(VisibleGpus.own)
        return self.own(), env.take()

machine = Hardware.of_this_machine().plan(load_config("tabletop", ["device=auto"]), 1)
config = resolve(load_config("tabletop"), machine | {"env.max_steps": 1})
with private_ray(2, config.ranks) as cluster:
    ranks = Ranks(Plan(EVAL, config, LIBERO, None, None, 0, []), cluster, 1, StopRequest(1), None)
    ranks.launch(VisibleGpus)
    print(json.dumps(sorted(ranks.call(VisibleGpus.both))))
"""


def test_ranks_and_their_envs_each_get_one_of_the_visible_gpus(tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text('#!/bin/sh\nfor i in 0 1 2 3 4 5 6 7; do echo "GPU $i: A GPU (UUID: GPU-$i)"; done\n')
    tool.chmod(0o755)
    env = {"CUDA_VISIBLE_DEVICES": "4,5", "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    assert python(VISIBLE_GPUS, env=env).stdout.splitlines()[-1] == '[["4", "4"], ["5", "5"]]'


def test_a_named_cluster_is_joined_and_left_clean(tmp_path):
    env = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "RES_OPTIONS": "attempts:0",  # on a named cluster torch would ask DNS for its peers' names
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=os.environ | env, **pipes) as head:
        settings = [*TINY, f"ray.address={head.stdout.readline().strip()}", f"output_dir={tmp_path}"]
        refused = vla_rl("train", "tabletop", *settings, "device=cuda", env=env, code=2)
        assert "needs 2 GPUs, and there are 0 free on the Ray cluster" in refused.stderr
        vla_rl("train", "tabletop", *settings, "precision=bf16", env=env)
        assert head.communicate(timeout=60)[0].split()[-3:] == ["2.0", "0", "serving"]
    assert read_results(tmp_path)["checkpoint"]["step"] == 1
