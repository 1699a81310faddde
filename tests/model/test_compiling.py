"""Compiled blocks against eager ones, and the start-up check that chooses between them."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from helpers import SHIPPED, devices
from vla_rl import load_policy
from vla_rl.config.memory import MemorySettings
from vla_rl.config.recipe import load_config
from vla_rl.episode import Chunk, Trajectory
from vla_rl.learner import compiling
from vla_rl.learner.compiling import CompiledBlocks
from vla_rl.learner.emulation import Float32Products
from vla_rl.learner.micro_batches import finish
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.learner.update import Update
from vla_rl.sampling import Sampling
from vla_rl.suite import open_suite


@pytest.fixture(autouse=True)
def no_graphs():
    torch.compiler.reset()


@pytest.fixture(params=devices())
def device(request, monkeypatch):
    """With a process group of one rank."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group("gloo" if request.param == "cpu" else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield torch.device(request.param)
    dist.destroy_process_group()


def noise(policy, instructions):
    rng, blanks = np.random.default_rng(0), map(policy.blank_observation, instructions)
    return [blank._replace(images=rng.integers(256, size=blank.images.shape, dtype=np.uint8)) for blank in blanks]


def libero_instructions():
    suites = (open_suite(load_config(f"libero_{name}").env) for name in ("spatial", "object", "goal", "10", "90"))
    return [task.instruction for suite in suites for task in suite._tasks]


def logprobs_and_gradient(sharded, seen):
    sharded.gather()
    decisions = sharded.policy.decide(seen, [np.random.default_rng(i) for i in range(len(seen))], Sampling())
    update = Update(sharded, load_config("libero_10"), sharded.policy.checkpoint)
    episode = Trajectory(None, [Chunk(decision.record, decision.logprobs, 0.0, 8) for decision in decisions])
    finish(update.accumulate(update.distribute([(episode, 1.0)])))
    sharded.reshard()
    gradient = torch.cat([weight.grad.to_local().flatten() for weight in sharded.parameters])
    update.optimizer.zero_grad()
    return np.stack([decision.logprobs for decision in decisions]), gradient


@pytest.mark.parametrize("lora_rank", [None, pytest.param(4, marks=pytest.mark.long)])
def test_compiled_blocks_equal_eager_ones_and_need_no_graph_after_the_warm_up(
    libero, tiny_checkpoint, device, lora_rank, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    instructions = libero_instructions()
    for stage, checkpointing in ((1, False), (3, True)):  # the second model takes the first one's graphs
        policy = load_policy(tiny_checkpoint)
        policy.checkpoint.settings = policy.checkpoint.settings.model_copy(
            update={"lora_rank": lora_rank, "lora_alpha": lora_rank}
        )
        blocks = CompiledBlocks(policy)
        memory = MemorySettings(zero_stage=stage, activation_checkpointing=checkpointing)
        sharded = ShardedPolicy(policy, device, "float32", memory)
        sharded.gather()
        assert blocks.warm_up(learns=True, must_be_faster=False) is None and blocks.enabled

        # One instruction of each length alone, and then mixed batches of every size.
        by_length = sorted({len(policy.processor.prompt_ids(text)): text for text in instructions}.items())
        assert len(by_length) > 8
        mixed = np.random.default_rng(0).permutation(instructions).tolist()
        for batch in [[text] for _, text in by_length] + [mixed[size : 2 * size] for size in range(2, 33)]:
            records = [decision.record for decision in policy.decide(noise(policy, batch))]
            policy.evaluate(records, Sampling())
        logprobs, gradient = logprobs_and_gradient(sharded, noise(policy, mixed[:11]))
        assert blocks.eager_calls == 0

        blocks.enabled = False
        expected_logprobs, expected = logprobs_and_gradient(sharded, noise(policy, mixed[:11]))
        np.testing.assert_allclose(logprobs, expected_logprobs, atol=1e-3)
        assert 0 < (gradient - expected).norm() < 1e-4 * expected.norm()


def broken(graph, _):
    raise OSError("no C compiler")


def wrong_outputs(graph, _):
    return lambda *inputs: [1.01 * output for output in graph(*inputs)]


def wrong_gradients(graph, _):
    return lambda *inputs: [2 * output - output.detach() for output in graph(*inputs)]


def slow(graph, _):
    return lambda *inputs: (time.sleep(0.1), graph(*inputs))[1]


def with_backend(backend, monkeypatch):
    """The shipped policy, with one block under a compiler that has this fault."""
    compile_with = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, options, **more: compile_with(function, backend=backend, **more)
    )
    monkeypatch.setattr(compiling, "_BATCHES", (3,))
    policy = load_policy(SHIPPED)
    policy.compiled_blocks = lambda: policy.fsdp_units()[:1]
    return policy, CompiledBlocks(policy)


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (broken, "no C compiler"),
        (wrong_outputs, "the outputs of a compiled Block have a relative error of 0.01"),
        (wrong_gradients, "the gradients of a compiled Block have a relative error of 1"),
        (slow, "times as long"),
    ],
)
def test_an_error_a_mismatch_or_a_slowdown_is_named_and_leaves_the_model_eager(backend, reason, monkeypatch):
    policy, blocks = with_backend(backend, monkeypatch)
    assert reason in blocks.warm_up(learns=True, must_be_faster=True) and not blocks.enabled
    seen = noise(policy, ["pick"] * 2)
    np.testing.assert_array_equal(policy.decide(seen)[0].logprobs, load_policy(SHIPPED).decide(seen)[0].logprobs)


def test_a_call_that_fits_no_graph_runs_eagerly_and_is_counted(monkeypatch):
    graphs = []
    policy, blocks = with_backend(lambda graph, _: (graphs.append(graph), graph)[1], monkeypatch)
    assert blocks.warm_up(learns=False, must_be_faster=False) is None
    for size, eager_calls in ((5, 0), (1, 1)):
        policy.decide(noise(policy, ["pick"] * size))
        assert (blocks.eager_calls, len(graphs)) == (eager_calls, 1)


def test_emulated_bf16_products_equal_torchs_own_to_rounding():
    def results():
        logprobs = policy.evaluate(records, Sampling())[0]
        gradients = torch.autograd.grad(logprobs.sum(), [w for w in policy.module.parameters() if w.requires_grad])
        return logprobs.detach(), torch.cat([gradient.flatten() for gradient in gradients]).float()

    policy = load_policy(SHIPPED, precision="bf16")
    records = [decision.record for decision in policy.decide(noise(policy, ["pick", "pick up the red block"]))]
    with Float32Products():
        emulated = results()
    for found, expected in zip(emulated, results(), strict=True):
        assert (found - expected).norm() < 0.05 * expected.norm()
