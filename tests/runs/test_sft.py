"""`vla-rl sft` on the tabletop suite, stopped by a signal and resumed."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from helpers import SHIPPED, checkpoint_names, in_process, read_metrics

JOB = ["sft", "tabletop", "sft.episodes=60", "sft.steps=130", "sft.batch_chunks=16", "sft.save_every=10"]
JOB += ["train.keep_checkpoints=1", "eval.trials=2", "rollout.envs_per_rank=16", "deterministic=true"]


def weights(checkpoint):
    return np.concatenate([tensor.ravel() for _, tensor in sorted(load_file(checkpoint / "model.safetensors").items())])


def test_sft_stopped_on_two_ranks_resumes_on_one_and_ends_like_an_uninterrupted_run(tmp_path):
    run, reference = tmp_path / "run", tmp_path / "reference"
    command = [sys.executable, "-m", "vla_rl", *JOB, "ranks=2", f"output_dir={run}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert any(line.startswith("Saved") for line in job.stdout)
        job.send_signal(signal.SIGUSR1)
        job.stdout.read()
    assert job.returncode == 128 + signal.SIGUSR1
    stopped_at = checkpoint_names(run)[-1]
    step, at_stop = int(stopped_at.removeprefix("step_")), weights(run / "checkpoints" / stopped_at)
    assert 10 <= step < 100
    assert f"continued from step {step}\n" in in_process(*JOB, f"output_dir={run}").stdout

    assert checkpoint_names(run) == ["step_000130"]
    final = run / "checkpoints" / "step_000130"
    assert {file.name for file in final.iterdir()} == {"resume", "vla_rl.sha256", *(f.name for f in SHIPPED.iterdir())}
    first, last = read_metrics(run)
    assert last["step"] == 130 and 4 < last["sft/loss"] < first["sft/loss"] < 5.5  # a uniform guess has log 256 = 5.55

    # Two ranks sum in another order, so the runs differ by rounding. A lost optimiser state or data order shows here.
    in_process(*JOB, f"output_dir={reference}")
    expected = weights(reference / "checkpoints" / "step_000130")
    error = np.linalg.norm(weights(final) - expected) / np.linalg.norm(expected - at_stop)
    assert error < 1e-3
    assert first["sft/loss"] == pytest.approx(read_metrics(reference)[0]["sft/loss"], rel=1e-3)
