"""Two jobs at once, of which one has 16 times the pixels and ten times the actions."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

from helpers import random_checkpoint, read_metrics, vla_rl
from vla_rl.envs.tabletop.suite import PLATFORM


def start(folder, image_size, max_steps):
    """Starts training a random policy, which never succeeds."""
    folder.mkdir()
    model = random_checkpoint(folder / "model", actions=4, proprio=4, key="tabletop", image_size=image_size)
    (folder / "robot.yaml").write_text(PLATFORM.model_copy(update={"image_size": image_size}).to_yaml())
    settings = [f"model.path={model}", f"model.platform={folder / 'robot.yaml'}", f"env.max_steps={max_steps}"]
    settings += ["train.groups=2", "train.top_up=2", "eval.trials=1", "rollout.envs_per_rank=16"]
    arguments = ["train", "tabletop_plain", *settings, f"output_dir={folder / 'out'}"]
    with (folder / "log").open("w") as log:
        return psutil.Popen(
            [sys.executable, "-m", "vla_rl", *arguments], stdout=log, stderr=subprocess.STDOUT
        ), arguments


def test_two_jobs_do_not_see_each_other_and_the_drivers_memory_does_not_grow(tmp_path):
    folders = [tmp_path / "small", tmp_path / "large"]
    (small, arguments), (large, _) = start(folders[0], 56, 2), start(folders[1], 224, 20)
    try:
        while not (folders[0] / "out/config.yaml").exists() and small.poll() is None:
            time.sleep(0.1)
        assert f"in use by another run (pid {small.pid} on" in vla_rl(*arguments, code=2).stderr
        peaks, totals = [0, 0], [0, 0]
        while small.poll() is None or large.poll() is None:
            for index, job in enumerate((small, large)):
                with contextlib.suppress(OSError, IndexError):
                    peaks[index] = int(Path(f"/proc/{job.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
                with contextlib.suppress(psutil.Error):
                    family = [job, *job.children(recursive=True)]
                    totals[index] = max(totals[index], sum(process.memory_full_info().pss for process in family))
            time.sleep(1)
    finally:
        for job in (small, large):
            with contextlib.suppress(psutil.Error):
                job.kill()

    for job, folder, max_steps, total in zip((small, large), folders, (2, 20), totals, strict=True):
        log, last = (folder / "log").read_text(), read_metrics(folder / "out")[-1]
        assert job.returncode == 1 and "No episode succeeded in 3 steps" in log and f"env.max_steps={max_steps}" in log
        assert (last["step"], last["groups/dropped"], last["env_steps"]) == (3, 6, 3 * 6 * 8 * max_steps)
        assert 2**28 < total < float(re.search(r"at most about (\S+) GiB", log)[1]) * 2**30
        assert last["faults/simulator"] == last["faults/ranks"] == 0
    # The larger job's frames come to 108 MB.
    assert 0 < peaks[1] < peaks[0] + 15e6
