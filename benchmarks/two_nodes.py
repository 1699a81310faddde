"""Trains over two Ray nodes, disconnects one, resumes, and compares the result with that of one node.

Each node has its own network, host name and temp folder, in namespaces with no route out. It needs `unshare`,
`nsenter` and `ip`.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL, PIPE

import numpy as np
import psutil
from safetensors.numpy import load_file

HEAD, OTHER, PORT = "10.77.0.1", "10.77.0.2", 6379
BIN = Path(sys.executable).parent
RAY = (sys.executable, "-m", "ray.scripts.scripts")
TRAIN = ["train", "tabletop", "deterministic=true", "ranks=2", "train.steps=3", "train.groups=3", "eval.trials=3"]
TRAIN += ["train.save_every=1", "rollout.envs_per_rank=8"]
JOINED = f"ray.address={HEAD}:{PORT}"


def shell(script: str) -> None:
    subprocess.run(script, shell=True, check=True)


def vla_rl(*arguments: object, code: int = 0) -> str:
    done = subprocess.run([BIN / "vla-rl", *map(str, arguments)], capture_output=True, text=True, timeout=900)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stderr.partition("vla-rl: error: ")[2]


@contextlib.contextmanager
def ray_node(address: str, *options: str, inside: tuple[str, ...] = ()) -> Iterator[None]:
    command = [*inside, *RAY, "start", "--block", "--num-cpus=1", f"--node-ip-address={address}", *options]
    command += ["--object-store-memory=200000000", "--disable-usage-stats"]
    node = psutil.Popen(command, stdout=PIPE, text=True, env=os.environ | {"PYTHONUNBUFFERED": "1"})
    try:
        assert any("Ray runtime started" in line for line in node.stdout), f"no Ray node at {address}"
        yield
    finally:
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


@contextlib.contextmanager
def second_machine(own_disks: list[Path]) -> Iterator[tuple[str, ...]]:
    """Yields the command prefix that runs a program on it."""
    holder = subprocess.Popen(
        ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; read _"], stdin=PIPE, stdout=PIPE
    )
    with holder:
        assert holder.stdout
        holder.stdout.readline()
        inside = ("nsenter", f"--target={holder.pid}", "--net", "--mount", "--uts")
        shell(f"ip link add cable type veth peer name cable netns {holder.pid}")
        for enter, address in (("", HEAD), (" ".join(inside), OTHER)):
            for setting in (f"addr add {address}/24 dev cable", "link set cable up", "link set lo up"):
                shell(f"{enter} ip {setting}")
        subprocess.run([*inside, "hostname", "second"], check=True)
        for disk in own_disks:
            disk.mkdir()
            subprocess.run([*inside, "mount", "-t", "tmpfs", "tmpfs", disk], check=True)
        yield inside


def disconnect_during_a_run(out: Path) -> None:
    job = subprocess.Popen(
        [BIN / "vla-rl", *TRAIN, JOINED, f"output_dir={out}"], stdout=DEVNULL, stderr=PIPE, text=True
    )
    while not (out / "checkpoints/step_000001").exists():
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.05)
    shell("ip link set cable down")
    cut = time.time()
    stderr = job.communicate()[1]
    noticed = min(row["time"] for row in map(json.loads, (out / "faults.jsonl").read_text().splitlines())) - cut
    print(f"The silent node was reported after {noticed:.0f} s, and the job ended after {time.time() - cut:.0f} s:")
    print((out / "failure.txt").read_text())
    assert job.returncode == 1 and "was lost with its node" in stderr and "Node: second" in stderr, stderr
    shell("ip link set cable up")


def outcome(folder: Path) -> tuple[np.ndarray, list[dict[str, int]]]:
    tensors = load_file(folder / "checkpoints/step_000003/model.safetensors")
    weights = np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
    return weights, json.loads((folder / "results.json").read_text())["episodes"]


def compare(scratch: Path) -> None:
    temp, local, out = scratch / "t", scratch / "local", scratch / "two"
    with second_machine([temp, local]) as inside:
        vla_rl(*TRAIN, f"output_dir={scratch / 'one'}")
        # Without this file, Ray's head asks cloud metadata addresses who it is.
        (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=str(scratch), RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9"
        )
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32), GLOO_SOCKET_IFNAME="cable")
        os.environ.update(RAY_worker_niceness="0", RES_OPTIONS="attempts:0")
        join = f"--address={HEAD}:{PORT}"
        with ray_node(HEAD, "--head", f"--port={PORT}", "--include-dashboard=false", f"--temp-dir={temp}"):
            with ray_node(OTHER, join, inside=inside):
                began = time.time()
                print(vla_rl(*TRAIN, JOINED, "ranks=3", code=2), f"(after {time.time() - began:.1f} s)")
                print(unshared := vla_rl(*TRAIN, JOINED, f"output_dir={local / 'run'}", code=2))
                assert "cannot see output_dir" in unshared
                disconnect_during_a_run(out)
            with ray_node(OTHER, join, inside=inside):
                vla_rl(*TRAIN, JOINED, f"output_dir={out}")
                apart = [JOINED, "ranks=1", "ray.env_nodes=cpu", f"model.path={out}", f"output_dir={scratch / 'apart'}"]
                vla_rl("eval", "--val-only", *TRAIN[1:], *apart)

    (on_one, episodes), (on_two, others) = outcome(scratch / "one"), outcome(out)
    print(f"The largest difference between the weights of one node and of two is {np.abs(on_one - on_two).max():g}.")
    assert np.allclose(on_one, on_two, rtol=0, atol=1e-6)
    assert episodes == others == json.loads((scratch / "apart/results.json").read_text())["episodes"]
    print("The episodes are the same, also with the envs on another node than their rank.")


if __name__ == "__main__":
    if "VLA_RL_OWN_NETWORK" not in os.environ:
        unshare = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, *sys.argv]
        os.execvpe("unshare", unshare, os.environ | {"VLA_RL_OWN_NETWORK": "1"})
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's sockets
        compare(Path(folder))
