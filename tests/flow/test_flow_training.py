"""Training tiny flow policies that are built from their sizes alone."""

from unittest import mock

import numpy as np
import pytest
import torch
from flow_cases import new_model
from ranks_worker import on_ranks

from helpers import call_main, in_process, read_metrics
from vla_rl import load_policy

ARCHITECTURES = ("pi0", "pi05", "smolvla")
FROZEN = {"model.freeze_vlm": True}
RECOMPUTED = {"memory.activation_checkpointing": True}
# By name: the ranks, the settings, and the episodes whose records lose their prefix.
VARIANTS = {
    "whole": ("one", {"train.micro_batch_chunks": 16}, ()),
    "micro-batches": ("one", {"train.micro_batch_chunks": 1}, ()),
    "two ranks": ("two", {}, ()),
    "ZeRO 3": ("two", {"memory.zero_stage": 3} | RECOMPUTED, ()),
    "frozen": ("one", FROZEN | {"model.cache_prefix": False}, ()),
    "cached": ("one", FROZEN, ()),
    "partly cached": ("one", FROZEN, (1, 3)),
    "cached on one of two ranks": ("two", FROZEN | {"memory.zero_stage": 3} | RECOMPUTED, (1, 3)),
}


@pytest.fixture(scope="module")
def gradients(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("flow"), {"one": {}, "two": {}}
    for architecture in ARCHITECTURES:
        model = new_model(folder / architecture, architecture)
        model |= {"model.executed_actions": 3, "train.micro_batch_chunks": 4, "algorithm.ratio": "chunk"}
        for name, (ranks, settings, dropped) in VARIANTS.items():
            cases[ranks][architecture, name] = {"settings": model | settings, "dropped": dropped}
    with mock.patch("ranks_worker.__file__", __file__):  # it looks for the worker beside itself
        results = on_ranks("flow_worker.py", folder / "ranks", "cpu", cases["two"], cases["one"])
    return {**results.one, **results.two}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_gradient_does_not_depend_on_ranks_micro_batches_or_the_cache(gradients, architecture):
    _, whole = gradients[architecture, "whole"]
    assert whole["vlm.vision.patch_embedding.weight"].any()
    for name, (_, settings, _) in VARIANTS.items():
        metrics, found = gradients[architecture, name]
        expected = {
            key: g for key, g in whole.items() if key.startswith("expert.") or "model.freeze_vlm" not in settings
        }
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6, msg=lambda text, name=name: f"{name}: {text}")
        assert metrics["logprob_mismatch"] < 1e-5
    read = [gradients[architecture, name][0]["read"] for name in ("frozen", "partly cached", "cached")]
    assert read == [9, 3, 0]


def test_sft_then_rl_with_lora_then_export(tmp_path):
    model = [f"{key}={value}" for key, value in new_model(tmp_path / "model", "pi05").items()]
    small = ["tabletop_plain", "eval.trials=1", "rollout.envs_per_rank=4"]
    sft, rl, export = (tmp_path / name for name in ("sft", "rl", "export"))
    imitating = ["sft.steps=2", "sft.batch_chunks=4", "sft.episodes=4", "sft.evaluate=false"]
    in_process("sft", *small, *model, *imitating, "model.executed_actions=2", f"output_dir={sft}")
    learning = ["train.steps=1", "train.groups=2", "algorithm.group_size=2", "algorithm.filter=false", "eval.every=0"]
    learning += ["env.max_steps=6"]
    learning += ["train.minibatch_episodes=4", "model.lora_rank=2", "model.freeze_vlm=true", "algorithm.kl_coef=0.1"]
    (reward := tmp_path / "reward.py").write_text(
        "from itertools import count\nn = count()\nreward = lambda: next(n)\n"
    )
    in_process("train", *small, *learning, f"algorithm.reward={reward}:reward", f"model.path={sft}", f"output_dir={rl}")
    assert read_metrics(rl)[-1]["update/grad_norm"] > 0
    call_main("export", rl, export)
    inputs = np.zeros((32, 32, 3), np.uint8), "pick up the red block", np.zeros(4)
    before, trained, exported = (load_policy(path).predict(*inputs) for path in (sft, rl, export))
    assert np.abs(trained - before).max() > 10 * np.abs(exported - trained).max()
