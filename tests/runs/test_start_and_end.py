"""Ray's start and end, with slow agents, crashes and signals."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from helpers import hostile, python
from vla_rl.utils.logs import excerpt

ORPHAN = """
import os, signal, sys, time, psutil
if os.fork():
    os._exit(0)  # as when the shell that started a job under nohup has gone
from vla_rl.errors import Stopped
from vla_rl.runtime.cluster import private_ray
from vla_rl.runtime.stopping import stopped_by_signals

try:
    with stopped_by_signals(), private_ray(1, 0) as cluster:
        import ray
        driver = str(os.getpid())
        print(ray.get(ray.remote(lambda: os.getenv("RAY_RAYLET_PID") != driver).remote()))
        shut_down = ray.shutdown
        ray.shutdown = lambda: (shut_down(), os.kill(os.getpid(), signal.SIGTERM), print("shut down"))
except Stopped as stopped:
    print(stopped, cluster.scratch.exists())
"""


def test_an_orphaned_driver_waits_for_slow_agents_and_outlives_ray_and_a_signal_at_its_end(tmp_path):
    done = python(ORPHAN, env=hostile(tmp_path, "agent_is_slow") | {"DELAY": 17})  # Ray's own limit is 15 s
    assert done.stdout.splitlines() == ["True", "shut down", "Stopped by SIGTERM. False"]
    assert "slow to start" in done.stderr and len((tmp_path / "slow").read_text().split()) == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGUSR1, marks=pytest.mark.long)])
def test_a_signal_while_ray_starts(tmp_path, number):
    command = [sys.executable, "-m", "vla_rl", "eval", "tabletop", f"output_dir={tmp_path / 'out'}"]
    env = {name: str(value) for name, value in hostile(tmp_path, "agent_is_slow").items()} | {"DELAY": "900"}
    with psutil.Popen(command, env=os.environ | env, stderr=subprocess.PIPE, text=True) as job:
        while not (tmp_path / "slow").exists() and job.poll() is None:
            time.sleep(0.05)
        family = job.children(recursive=True)
        job.send_signal(number)
        stderr = job.communicate(timeout=200)[1]
    assert (
        job.returncode == 128 + number and f"vla-rl: Stopped by {number.name}." in stderr and "Traceback" not in stderr
    )
    assert not psutil.wait_procs(family, timeout=60)[1]


START_WITH_SHORT_TIMEOUT = """
from vla_rl.utils.failures import ProcessFailed
from vla_rl.runtime import cluster, startup

startup.AGENT_SECONDS = 0.5
try:
    with cluster.private_ray(1, 0):
        pass
except ProcessFailed as error:
    print(error)
"""


def test_an_agent_that_never_starts_is_named(tmp_path):
    report = python(START_WITH_SHORT_TIMEOUT, env=hostile(tmp_path, "agent_is_slow") | {"DELAY": 900}).stdout
    assert report.startswith("Ray's dashboard_agent, while starting, was too slow")
    shutil.rmtree(re.search(r"Ray's logs are in (\S+)\.", report)[1])


BAD_OPTION = """
import os
os.environ.update(cluster.COMMON_ENVIRONMENT | cluster.PRIVATE_ENVIRONMENT)  # Ray reads some on import
from ray._private import services
start = services.start_ray_process
services.start_ray_process = lambda command, name, **options: start(
    command + [{option!r}] * (name == {daemon!r}), name, **options
)
"""


@pytest.mark.parametrize(
    ("daemon", "option", "cause"),
    [
        ("raylet", "--raylet_socket_name=/no/such/folder", "bind: No such file or directory"),
        ("raylet", "--node_manager_port=x", "illegal value"),  # it exits before it can be seen alive
        pytest.param("gcs_server", "--gcs_server_port=x", "illegal value", marks=pytest.mark.long),
    ],
)
def test_a_crash_of_rays_process_is_shown_by_its_cause_and_not_its_stack(daemon, option, cause):
    fault = BAD_OPTION.format(daemon=daemon, option=option)
    report = python(START_WITH_SHORT_TIMEOUT.replace("startup.AGENT_SECONDS = 0.5", fault)).stdout
    assert report.startswith(f"Ray's {daemon}, while starting") and cause in report and "[0x" not in report
    shutil.rmtree(re.search(r"Ray's logs are in (\S+)\.", report)[1])


def test_native_frames_do_not_push_the_cause_out_of_a_report():
    frames = [f"/usr/lib/libGL.so.1(+0x{n:x}) [0x7f{n:x}] draw()" for n in range(40)]
    frames += [f"    @     0x7f{n:x}         64  glDraw" for n in range(40)]
    shown = excerpt("\n".join(["free(): invalid pointer", *frames])).splitlines()
    assert shown == ["free(): invalid pointer", *frames[:3]]
