"""Bad input ends the command before any worker starts, names the cause and the fix, and leaves nothing behind."""

import os
import sys

import pytest

from helpers import SHIPPED, random_checkpoint, vla_rl
from vla_rl.config.recipe import load_config
from vla_rl.machine.hardware import Hardware


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train tabletp", "Did you mean 'tabletop'"),
        ("train nowhere.yaml", "no recipe file"),
        ("train tabletop train.stpes=3", "Did you mean 'train.steps'"),
        ("train tabletop env.assets=/x", "Unknown key 'env.assets'"),
        ("train tabletop train.steps 3", "Write key=value"),
        ("train tabletop train.steps=0", "train.steps='0': Input should be greater than 0"),
        ("train tabletop train.lr=nan", "finite number"),
        ("train tabletop algorithm.filter_low=0.95", "Widen the bounds"),
        ("train tabletop env.suite=mine.py:Suite", "mine.py does not exist"),
        ("train tabletop device=cuda ranks=64", "needs 64 GPUs, and there are"),
        ("train tabletop ranks=5000", "needs 5000 cores"),
        ("train tabletop output_dir=/dev/null/run", "Cannot write to output_dir"),
        (f"train tabletop output_dir={'x' * 300}", "a name can have 255 bytes"),
        ("train tabletop output_dir=run\x1b", "control character"),
        ("train tabletop model.path=", "model.path= has no value. Is a shell variable unset?"),
        ("train tabletop train.lr=", "write train.lr=null"),
        ("train tabletop eval.protocol=openvla", "Choose from: default"),
        ("train tabletop ray.address=ray://somewhere", "should be HOST:PORT"),
        ("eval tabletop --val-only eval.tasks=[4]", "eval.tasks: There is no task 4"),
        ("eval tabletop eval.tasks=[]", "at least 1 item"),
        ("eval tabletop eval.tasks=pick_rde", "Did you mean 'pick_red'"),
        ("eval tabletop model.unnorm_key=bridge", "one of those present: tabletop"),
        ("eval tabletop model.kind=pi0", "not built yet"),
        ("eval tabletop model.platform=aloha", "does not fit this robot"),
        ("eval tabletop model.path=~nobody_here/x", "does not exist"),
        ("seeds tabletop --output seeds.json", "no seeds to screen"),
        ("eval tabletop model.path=/no/such", "does not exist"),
        ("eval tabletop model.path=nobody/nothing", "Hub did not give it"),
    ],
)
def test_tabletop(refusal, command, message):
    assert message in refusal(*command.split())


def test_libero(refusal, libero, tiny_checkpoint, tmp_path):
    path = f"model.path={tiny_checkpoint}"
    aloha = random_checkpoint(tmp_path / "aloha", actions=14, proprio=14)
    assert "present: libero_spatial_no_noops" in refusal("eval", "libero_10", path)
    assert "14 action dimensions" in refusal("eval", "libero_spatial", f"model.path={aloha}")
    assert "does not fit this robot" in refusal("eval", "libero_spatial", f"model.path={SHIPPED}")
    assert "does not fit this robot" in refusal("eval", "tabletop", path)
    assert "Set model.path" in refusal("eval", "libero_90")
    assert "Set at most 50" in refusal("eval", "libero_spatial", path, "eval.trials=51")
    assert "LIBERO_ASSETS" in refusal("eval", "libero_spatial", path, f"env.assets={tmp_path}")
    assert "has none" in refusal("sft", "libero_spatial", path)


@pytest.mark.parametrize(("extra", "command"), [("libero", "libero_10"), ("wandb", "tabletop log.backends=wandb")])
def test_a_missing_extra_gives_its_install_command(refusal, monkeypatch, extra, command):
    from vla_rl.envs.libero import benchmark

    benchmark.package_folder.cache_clear()
    benchmark.task_names.cache_clear()
    monkeypatch.setitem(sys.modules, extra, None)
    assert f"pip install -e '.[{extra}]'" in refusal("train", *command.split())


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "results.json"])
def test_a_folder_that_holds_another_run(refusal, tmp_path, name):
    (tmp_path / name).write_text("precious")
    assert "already holds another run" in refusal("train", "tabletop", f"output_dir={tmp_path}")


def test_a_cluster_that_does_not_answer(refusal, closed_port):
    assert "Nothing answers" in refusal("train", "tabletop", f"ray.address=127.0.0.1:{closed_port}")


@pytest.mark.parametrize(("mask", "gpus"), [(None, 8), ("4,5", 2), ("", 0), ("-1", 0), ("0,9,1", 1), ("GPU-8932f", 1)])
def test_gpus_are_counted_through_the_mask_and_set_the_defaults(tmp_path, monkeypatch, mask, gpus):
    tool = tmp_path / "nvidia-smi"
    tool.write_text('#!/bin/sh\nfor i in 0 1 2 3 4 5 6 7; do echo "GPU $i: A GPU (UUID: GPU-$i)"; done\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    config = load_config("tabletop", ["device=auto"])
    plan = Hardware(64, Hardware.of_this_machine().gpus).plan(config, envs_per_actor=1)
    expected = ("cuda", gpus, "bf16") if gpus else ("cpu", 1, "float32")
    assert (plan["device"], plan["ranks"], plan["precision"]) == expected


def test_help_lists_the_keys():
    shown = vla_rl("eval", "--help").stdout
    assert "--val-only" in shown and "env.train_starts=fresh" in shown and "in actions per episode" in shown
