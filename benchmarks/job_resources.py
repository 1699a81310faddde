"""Runs a job, and compares what it takes with the estimate: python benchmarks/job_resources.py train tabletop ..."""

import contextlib
import subprocess
import sys
import tempfile
import time

import psutil

from vla_rl.config.recipe import load_config
from vla_rl.jobs import KINDS
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.memory import MemoryEstimator
from vla_rl.preflight.plan import plan_job
from vla_rl.preflight.resources import Requirements
from vla_rl.suite import open_suite

name, recipe, *overrides = sys.argv[1:]
plan = plan_job(load_config(recipe, overrides), KINDS[name], Hardware.of_this_machine())
needs = Requirements.of(plan.config, MemoryEstimator(plan.kind, open_suite(plan.config.env), plan.checkpoint))
memory = threads = files = 0
samples: list[int] = []
with tempfile.TemporaryDirectory() as folder:
    job = psutil.Popen(
        [sys.executable, "-m", "vla_rl", *sys.argv[1:], f"output_dir={folder}"], stdout=subprocess.DEVNULL
    )
    while job.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = [job, *job.children(recursive=True)]
            samples.append(sum(process.memory_full_info().pss for process in processes))
            memory = max(memory, samples[-1])
            threads = max(threads, sum(process.num_threads() for process in processes))
            files = max(files, *(process.num_fds() for process in processes))
        time.sleep(0.5)
print(f"memory: {memory / 2**30:.2f} GiB at the peak (sum of PSS), estimated {needs.memory / 2**30:.2f}")
print(f"threads: {threads}, refused under {needs.threads}")
print(f"open files of one process: {files}, refused under {needs.open_files}")
quarters = (samples[i * len(samples) // 4 : (i + 1) * len(samples) // 4] for i in range(4))
print("Peak GiB in each quarter of the run:", *(f"{max(quarter, default=0) / 2**30:.2f}" for quarter in quarters))
sys.exit(job.returncode)
