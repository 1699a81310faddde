"""A signal or an out-of-memory error in the middle of an update, and compiled updates."""

import os
import signal
import subprocess
import sys
import time

import pytest

from helpers import PLUGINS, checkpoint_names, python, read_metrics, vla_rl

JOB = ["train", "tabletop", f"model.kind={PLUGINS / 'troubled_policy.py'}:Troubled", "model.platform=tabletop"]
JOB += [f"env.suite={PLUGINS / 'suites.py'}:Quirky", "env.quirk=dense_reward", "algorithm.filter=false"]
JOB += ["train.steps=2", "train.groups=4", "eval.at_start=false", "eval.trials=1", "rollout.envs_per_rank=16"]
JOB += ["algorithm.cutoff=null", "algorithm.first_cutoff=null", "deterministic=true"]


def weights(folder):
    return (folder / "checkpoints/step_000002/model.safetensors").read_bytes()


def stop_in_the_second_update(job, folder, weights_changed):
    """That update is slowed so that it would outlast faults.stop_timeout. With `weights_changed`, so is the first."""
    fault = f"slow:{folder / 'slow'}:{weights_changed}"
    command = [sys.executable, "-m", "vla_rl", *job, "faults.stop_timeout=15", f"output_dir={folder}"]
    with subprocess.Popen(command, env=os.environ | {"UPDATE_FAULT": fault}, stderr=subprocess.PIPE, text=True) as run:
        while not (folder / "slow").exists() and run.poll() is None:
            time.sleep(0.1)
        run.send_signal(signal.SIGUSR1)
        stderr = run.stderr.read()
    assert run.returncode == 128 + signal.SIGUSR1 and "without waiting" not in stderr, stderr
    assert checkpoint_names(folder) == ["step_000001"] and f"continues from {folder}/checkpoints/step_000001" in stderr


def test_a_signal_in_a_long_update_keeps_the_step_before_it(tmp_path):
    job = [*JOB, "ranks=2", "train.micro_batch_chunks=1", "train.minibatch_episodes=8", "algorithm.passes=2"]
    vla_rl(*job, f"output_dir={tmp_path / 'reference'}")
    stop_in_the_second_update(job, tmp_path / "stopped", weights_changed=True)
    vla_rl(*job, f"output_dir={tmp_path / 'stopped'}")
    assert weights(tmp_path / "stopped") == weights(tmp_path / "reference")


def test_before_any_weight_has_changed_that_step_is_saved_after_the_signal(tmp_path):
    stop_in_the_second_update([*JOB, "train.micro_batch_chunks=1", "in_process=true"], tmp_path, weights_changed=False)


@pytest.mark.parametrize(("stage", "message", "restarts"), [(1, "went on with", 0), (3, "which the restart uses", 1)])
def test_running_out_of_memory_halves_the_micro_batch(tmp_path, stage, message, restarts):
    """Also checks the default number of checkpoints, with a disk budget for one, which must hold after a restart."""
    settings = [f"memory.zero_stage={stage}", "train.micro_batch_chunks=8", "train.save_every=1"]
    command = [*JOB, *settings, f"in_process={not restarts}", f"output_dir={tmp_path}"]
    source = "import vla_rl.cli, vla_rl.runs.retention as retention; retention.DEFAULT_BUDGET = 1"
    done = python(f"{source}; raise SystemExit(vla_rl.cli.main({command}))", env={"UPDATE_FAULT": "memory:4"})
    assert "the latest 1 of 2 checkpoints" in done.stdout and checkpoint_names(tmp_path) == ["step_000002"]
    first, second = read_metrics(tmp_path)
    assert (first["update/micro_batch_chunks"], second["update/micro_batch_chunks"]) == (8, 4)
    assert second["faults/ranks"] == restarts and message in done.stderr and "micro_batch_chunks=4" in done.stderr


def test_a_job_with_several_threads_uses_its_compiled_blocks_and_so_does_the_next(tmp_path):
    """A graph is valid for one thread count, which an eager rank changes. The second job reads torch's cache."""
    job = [*JOB, "deterministic=false", "ranks=1", "compile=true", "train.micro_batch_chunks=32"]
    for steps in (1, 2):
        assert "compile=true" in vla_rl(*job, f"train.steps={steps}", f"output_dir={tmp_path}").stdout
    assert [row["update/eager_calls"] for row in read_metrics(tmp_path)] == [0, 0]


@pytest.mark.long
def test_a_compiled_run_resumes_exactly(tmp_path):
    job = [
        *JOB,
        "ranks=2",
        "compile=true",
        "precision=bf16",
        "train.minibatch_episodes=8",
        "train.micro_batch_chunks=8",
    ]
    assert "compile=true" in vla_rl(*job, f"output_dir={tmp_path / 'reference'}").stdout
    for steps in (1, 2):
        vla_rl(*job, f"train.steps={steps}", f"output_dir={tmp_path / 'resumed'}")
    assert weights(tmp_path / "resumed") == weights(tmp_path / "reference")
    assert [row["update/eager_calls"] for row in read_metrics(tmp_path / "reference")] == [0, 0]
