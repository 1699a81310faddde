"""`in_process=true`: one rank inside the driver, without Ray."""

import os
import signal

import pytest
import torch

from helpers import ROOT, python, read_metrics, read_results, vla_rl
from vla_rl.cli import main

JOB = ["train", "tabletop", "deterministic=true", "train.steps=2", "eval.trials=2", "rollout.envs_per_rank=8"]
# Functions from a user's file, which a rank in another process has to import too.
JOB += [f"algorithm.reward={ROOT / 'examples' / 'custom_algorithm.py'}:quick_success"]
JOB += [f"algorithm.loss={ROOT / 'examples' / 'custom_algorithm.py'}:chunk_ratio_loss"]


def test_it_imports_no_ray_and_gives_the_same_weights_as_a_ray_rank(tmp_path):
    with_ray, without = tmp_path / "with Ray", tmp_path / "without"
    vla_rl(*JOB, f"output_dir={with_ray}")
    command = [*JOB, "in_process=true", f"output_dir={without}"]
    python(f"import sys, vla_rl.cli; assert vla_rl.cli.main({command}) == 0; assert 'ray' not in sys.modules")

    weights = "checkpoints/step_000002/model.safetensors"
    assert (without / weights).read_bytes() == (with_ray / weights).read_bytes()
    assert read_results(without)["episodes"] == read_results(with_ray)["episodes"]
    assert all(row["update/grad_norm"] > 0 for row in read_metrics(without)[1:])


def test_it_leaves_the_calling_process_as_it_was(tmp_path):
    def state():
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)]
        return settings, handlers, torch.distributed.is_initialized(), dict(os.environ)

    before = state()
    assert main([*JOB, "train.steps=1", "in_process=true", f"output_dir={tmp_path}"]) == 0
    assert state() == before


@pytest.mark.parametrize("setting", ["ranks=2", "ray.address=127.0.0.1:{port}"])
def test_it_refuses_more_ranks_or_a_cluster(refusal, closed_port, setting):
    assert "in_process=true runs one rank" in refusal(*JOB, "in_process=true", setting.format(port=closed_port))
