"""Times `vla-rl train RECIPE` on three seeds, and in bf16 on two ranks: python -m benchmarks.timed_learning RECIPE

It fails unless each run gains at least 25 points and ends above its recipe's goal on the 200 scored scenes, which
are used for neither training nor validation. Each must also take under 6 minutes. Times run from the command to its
exit. CPU seconds include Ray's processes, and the load includes whatever else the machine is doing.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import psutil

from vla_rl import open_run

RUNS = {f"seed{seed}": [f"seed={seed}"] for seed in range(3)} | {"bf16-two-ranks": ["precision=bf16", "ranks=2"]}
GOALS = {"tabletop_flow": 0.85, "tabletop_flow+ppo": 0.85, "tabletop+ppo": 0.9}
LEAST_GAIN, MOST_SECONDS = 0.25, 360


def measure(recipe: str, folder: Path, settings: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "vla_rl", "train", recipe, f"output_dir={folder}", *settings]
    began, cpu, loads = time.perf_counter(), {}, []
    with folder.with_suffix(".log").open("w") as log, psutil.Popen(command, stdout=log, stderr=log) as job:
        while job.poll() is None:  # Ray does not wait for its workers, so their time never reaches os.times()
            for process in [job, *job.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    cpu[process.pid] = sum(process.cpu_times()[:2])
            loads.append(os.getloadavg()[0])
            time.sleep(0.5)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)
    seconds = time.perf_counter() - began
    first, *_, last = open_run(folder).metrics
    scores = {"before": first["test/success_rate"], "after": last["test/success_rate"], "actions": last["env_steps"]}
    return scores | {"seconds": round(seconds), "cpu_seconds": round(sum(cpu.values())), "load": round(mean(loads), 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=GOALS)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--output", type=Path, help="a new folder for the runs and their logs")
    arguments = parser.parse_args()
    output, missed = arguments.output or Path(tempfile.mkdtemp()), []
    output.mkdir(parents=True, exist_ok=True)
    if any((output / name).exists() for name in arguments.runs):
        parser.error(f"{output} already holds one of these runs, which would only be resumed. Choose another folder.")
    print(f"Runs and logs are in {output}", flush=True)
    for name in arguments.runs:
        result = measure(arguments.recipe, output / name, RUNS[name])
        print(name, json.dumps(result), flush=True)
        has_learnt = round(result["after"] - result["before"], 6) >= LEAST_GAIN
        if not has_learnt or result["after"] <= GOALS[arguments.recipe] or result["seconds"] >= MOST_SECONDS:
            missed.append(name)
    print(f"Missed a target: {', '.join(missed)}" if missed else "All targets are met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
