"""Training tiny flow policies that are built from their sizes alone."""

import functools
import re
from unittest import mock

import numpy as np
import pytest
import torch
from flow_cases import new_model
from hypothesis import given
from hypothesis import strategies as st
from ranks_worker import on_ranks
from safetensors.torch import load_file

from helpers import PLUGINS, call_main, in_process, read_metrics, vla_rl
from vla_rl import load_policy
from vla_rl.checkpoint import MERGED_LORA
from vla_rl.learner.rollout.records import RecordStore, Spilled, recall
from vla_rl.models.flow.policy import FlowPolicy, Record
from vla_rl.preflight.choosing import open_policy_before_sft
from vla_rl.utils.limits import GIB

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
    # The reference has the policy's weights, so its term has no gradient.
    "frozen, with a reference": ("two", FROZEN | {"memory.zero_stage": 2, "algorithm.kl_coef": 1}, (1,)),
}
SMALL = ["tabletop_plain", "eval.trials=1", "rollout.envs_per_rank=4"]
SFT = [*SMALL, "sft.steps=2", "sft.batch_chunks=4", "sft.episodes=4", "sft.evaluate=false"]
RL = [*SMALL, "train.groups=2", "algorithm.group_size=2", "algorithm.filter=false", "train.minibatch_episodes=2"]
RL += ["eval.every=0", "eval.at_start=false", "env.max_steps=6"]
RL += [f"env.suite={PLUGINS / 'suites.py'}:Quirky", "env.quirk=dense_reward"]  # so that a random policy has advantages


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


@pytest.fixture(scope="module")
def imitated(tmp_path_factory):
    """By architecture, the folder of a model after `sft` from random weights."""

    @functools.cache
    def make(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        model = [f"{key}={value}" for key, value in new_model(folder / "model", architecture).items()]
        in_process("sft", *SFT, *model, "model.executed_actions=2", f"output_dir={folder / 'sft'}")
        return folder / "sft"

    return make


def last_weights(run):
    return load_file(next(max(run.glob("checkpoints/step_*")).glob("*.safetensors")))


def test_sft_then_rl_with_lora_then_export(tmp_path, imitated):
    sft, rl, export = imitated("pi05"), tmp_path / "rl", tmp_path / "export"
    learning = ["train.steps=1", "model.lora_rank=2", "model.freeze_vlm=true", "algorithm.kl_coef=0.1"]
    in_process("train", *RL, *learning, f"model.path={sft}", f"output_dir={rl}")
    assert read_metrics(rl)[-1]["update/grad_norm"] > 0
    call_main("export", rl, export)
    inputs = np.zeros((32, 32, 3), np.uint8), "pick up the red block", np.zeros(4)
    before, trained, exported = (load_policy(path).predict(*inputs) for path in (sft, rl, export))
    assert np.abs(trained - before).max() > 10 * np.abs(exported - trained).max()
    for source, name in ((rl, "half"), (export, "again")):
        call_main("export", source, tmp_path / name, "--precision", "bf16")
    assert (tmp_path / "again" / MERGED_LORA).read_bytes() == (tmp_path / "half" / MERGED_LORA).read_bytes()


def test_neither_resuming_nor_a_lack_of_room_for_caches_changes_a_bit(tmp_path, imitated):
    command = ["train", *RL, f"model.path={imitated('pi05')}", "model.freeze_vlm=true", "deterministic=true"]
    command += ["precision=bf16", "algorithm.kl_coef=0.1", "algorithm.ratio=action"]

    def recomputed(folder, *settings):
        """The fraction of the update's records that had no cache."""
        with mock.patch.object(FlowPolicy, "evaluate", autospec=True, side_effect=FlowPolicy.evaluate) as evaluate:
            in_process(*command, *settings, f"output_dir={tmp_path / folder}")
        return np.mean([record.prefix is None for call in evaluate.call_args_list for record in call.args[1]])

    assert recomputed("whole", "train.steps=2") == 0
    assert 0 < recomputed("resumed", "train.steps=1", f"memory.trajectory_gib={95_000 / GIB}") < 1
    assert recomputed("resumed", "train.steps=2", "memory.trajectory_gib=0") == 1
    start, whole, resumed = map(last_weights, (imitated("pi05"), tmp_path / "whole", tmp_path / "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    for name, weight in whole.items():  # frozen weights are kept in the compute type
        is_trained = name.startswith("expert.")
        assert weight.dtype == (torch.float32 if is_trained else torch.bfloat16)
        assert torch.equal(weight, start[name].to(weight.dtype)) != is_trained


@given(
    st.lists(st.tuples(st.integers(0, 3), st.none() | st.integers(1, 900))), st.integers(0, 4000), st.integers(0, 3000)
)
def test_caches_keep_to_both_budgets_and_never_go_to_disk(events, budget, cache_budget):
    store, policy, kept = RecordStore(budget / GIB, cache_budget), object.__new__(FlowPolicy), []
    for episode, size in events:
        if size is None:
            store.forget(episode)
            kept = [entry for entry in kept if entry[0] != episode]
            continue
        record = Record(bytes(200), 0, None, None, torch.zeros(size, dtype=torch.uint8))
        kept.append((episode, handle := store.keep_with_cache(episode, record, policy)))
        held = [one for _, one in kept if not isinstance(one, Spilled)]
        caches = sum(map(policy.cache_bytes, held))
        assert caches <= cache_budget and caches + 200 * len(held) <= budget
        if handle is not record:
            assert recall([handle]) == [record._replace(prefix=None)]
            assert caches + size > min(cache_budget, budget - 300 * (len(held) + 1))  # a pickle adds some bytes
    store.clear()


def test_the_plan_of_a_frozen_pi05_at_full_size(tmp_path):
    model = [f"{key}={value}" for key, value in new_model(tmp_path, "pi05").items() if key != "model.sizes_file"]
    job = ["tabletop_plain", *model, "model.freeze_vlm=true", "precision=bf16", "algorithm.kl_coef=0.1"]
    job += ["train.micro_batch_chunks=16"]

    def plan(*settings):
        # A new model needs no weights.
        with mock.patch("vla_rl.preflight.estimates.open_policy_for", open_policy_before_sft):
            return call_main("plan", *job, *settings, "--gpus", 1, "--gpu-memory", 24, "--host-memory", 512).stdout

    ample, scarce = plan(), plan("memory.trajectory_gib=1")
    assert re.search(r"frozen base +5.9", ample) and re.search(r"reference +0.8", ample)  # 3.19B and 0.43B in bf16
    assert "room for 100%" in ample and "their caches" not in ample
    assert re.search(r"trajectory_gib has room for [1-9]\d?%", scarce) and re.search(r"their caches +0.8", scarce)


_OPTIONS = [
    ["memory.zero_stage=2", "memory.offload=all", "algorithm.kl_coef=0.1", "train.micro_batch_chunks=auto"],
    ["memory.zero_stage=3", "memory.freeze_vision=true", "memory.offload=optimizer", "precision=bf16"],
    ["model.lora_rank=2", "memory.activation_checkpointing=true", "algorithm.kl_coef=0.1", "algorithm.ratio=chunk"],
    ["model.freeze_vlm=true", "memory.offload=all", "memory.zero_stage=3", "train.micro_batch_chunks=auto"],
    ["model.freeze_vlm=true", "model.cache_prefix=false", "model.lora_rank=2", "precision=bf16"],
]


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("options", _OPTIONS, ids=" ".join)
def test_train_and_sft_with_each_option(tmp_path, imitated, architecture, options):
    start = [f"model.path={imitated(architecture)}", *options]
    in_process("train", *RL, *start, "train.steps=1", f"output_dir={tmp_path / 'rl'}")
    assert read_metrics(tmp_path / "rl")[-1]["update/grad_norm"] > 0
    in_process("sft", *SFT, *start, "sft.from_scratch=false", f"output_dir={tmp_path / 'sft'}")
    inputs = np.zeros((32, 32, 3), np.uint8), "pick up the red block", np.zeros(4)
    before, *after = (load_policy(p).predict(*inputs) for p in (imitated(architecture), *tmp_path.iterdir()))
    assert all(np.isfinite(chunk).all() and (chunk != before).any() for chunk in after)


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_compiled_blocks_serve_records_with_and_without_a_cache(tmp_path, imitated, architecture):
    settings = ["compile=true", "model.freeze_vlm=true", f"memory.trajectory_gib={95_000 / GIB}", "train.steps=1"]
    done = in_process("train", *RL, *settings, f"model.path={imitated(architecture)}", f"output_dir={tmp_path}")
    assert "compile=true" in done.stdout and read_metrics(tmp_path)[-1]["update/eager_calls"] == 0


@pytest.mark.long
def test_two_ranks_resume_exactly(tmp_path, imitated):
    command = ["train", *RL, f"model.path={imitated('smolvla')}", "model.freeze_vlm=true", "deterministic=true"]
    command += ["ranks=2", "precision=bf16", "algorithm.kl_coef=0.1", "memory.zero_stage=3"]
    for folder, steps in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        vla_rl(*command, f"train.steps={steps}", f"output_dir={tmp_path / folder}")
    torch.testing.assert_close(last_weights(tmp_path / "resumed"), last_weights(tmp_path / "whole"), rtol=0, atol=0)
