"""The sharded update, on real FSDP ranks, against a plain one-process loop and against the original code."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from helpers import ROOT, SHIPPED, devices, golden, published_checkpoint
from vla_rl import load_policy
from vla_rl.models.openvla_oft.policy import Record
from vla_rl.platforms import Observation
from vla_rl.rollout.trajectory import Chunk, Trajectory

TEMPERATURE = 1.6


def on_ranks(folder, world, device, cases):
    """Each case's (measures, tensors)."""
    if device == "cuda" and torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPUs")
    folder.mkdir()
    (folder / "cases").write_bytes(pickle.dumps((device, cases)))
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "tests" / "update_worker.py", folder]
    ranks = [subprocess.Popen([*command, str(rank), str(world)], env=env) for rank in range(world)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()
    return pickle.loads((folder / "results").read_bytes())


def sample_episodes(policy, seed, noise):
    """Episodes of uneven lengths and prompts, as (trajectory, advantage). `noise` pushes some ratios past the clip."""
    rng = np.random.default_rng(seed)
    episodes = []
    for steps in (3, 16, 9, 1, 22):
        chunks = []
        for start in range(0, steps, 4):
            pictures = rng.integers(256, size=(1, 32, 32, 3), dtype=np.uint8)
            seen = Observation(pictures, rng.uniform(0, 0.03, 4), "pick up the red block" + " and stack" * (steps % 3))
            [decision] = policy.act([seen], [rng], TEMPERATURE)
            old = decision.logprobs + rng.normal(0, noise, (4, 4)).astype(np.float32)
            chunks.append(Chunk(decision.record, old, 0.0, min(4, steps - start)))
        episodes.append((Trajectory(None, chunks), rng.normal()))
    return episodes


def plain_backward(policy, episodes):
    """The textbook form: one episode at a time, its tokens end to end."""
    losses = []
    for trajectory, advantage in episodes:
        new = policy.evaluate([chunk.record for chunk in trajectory.chunks], TEMPERATURE)[0].flatten()
        old = torch.tensor(np.stack([chunk.logprobs for chunk in trajectory.chunks])).flatten()
        ratio = (new - old)[: trajectory.steps * 4].exp()
        losses.append(torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.28)).mean())
    loss = torch.stack(losses).mean()
    loss.backward()
    return loss.item()


def relative_error(actual, expected):
    flat = [torch.cat([tensors[name].detach().flatten() for name in expected]) for tensors in (actual, expected)]
    return ((flat[0] - flat[1]).abs().max() / flat[1].abs().max()).item()


@pytest.mark.parametrize("device", devices())
@pytest.mark.parametrize("world", [1, 2])
def test_any_ranks_and_micro_batch_give_one_processs_gradient_and_weights(tmp_path, world, device):
    policy = load_policy(SHIPPED)
    episodes, later = sample_episodes(policy, 0, noise=0.2), sample_episodes(policy, 1, noise=0.2)
    spread, on_one_rank = list(enumerate(episodes)), [(1, episode) for episode in episodes]
    settings = {"model.path": str(SHIPPED), "train.lr": 1e-4}
    cases = [
        {"settings": settings | {"train.micro_batch_chunks": size}, "batches": [batch]}
        for size in (1, 3, 64)
        for batch in (spread, on_one_rank)
    ]
    on_policy = [list(enumerate(sample_episodes(policy, seed, noise=0))) for seed in (2, 3)]
    cases += [
        {"settings": settings, "batches": [spread, list(enumerate(later))], "step": True},
        {"settings": settings | {"precision": "bf16", "train.lr": 1e-12}, "batches": on_policy, "step": True},
    ]
    *gradients, (_, stepped), (in_bf16, bf16_weights) = on_ranks(tmp_path / "ranks", world, device, cases)

    trained = {name: parameter for name, parameter in policy.module.named_parameters() if parameter.requires_grad}
    loss = plain_backward(policy, episodes)
    expected = {name: parameter.grad for name, parameter in trained.items()}
    for measures, gradient in gradients:
        assert gradient.keys() == expected.keys()
        assert relative_error(gradient, expected) < 1e-5
        assert measures["loss"] == pytest.approx(loss, abs=1e-5)
        assert 0.02 < measures["clip_fraction"] < 0.5

    before = {name: parameter.detach().clone() for name, parameter in trained.items()}
    optimizer = torch.optim.AdamW(trained.values(), lr=1e-4, weight_decay=0.01)
    for minibatch in (episodes, later):
        optimizer.zero_grad()
        plain_backward(policy, minibatch)
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
    moves = [torch.cat([(weights[n] - before[n]).detach().flatten() for n in before]) for weights in (stepped, trained)]
    assert (moves[0] - moves[1]).norm() < 0.01 * moves[1].norm()  # Adam magnifies rounding where a gradient is near 0

    # In bf16 the rollout's log-probs are off, and the recomputed ones are not.
    assert in_bf16["logprob_mismatch"] > 1e-4
    assert abs(in_bf16["approx_kl"]) < 1e-5 and in_bf16["clip_fraction"] == 0
    assert {weight.dtype for weight in bf16_weights.values()} == {torch.float32}


@pytest.mark.parametrize("device", devices())
def test_the_update_of_the_original_code(tmp_path, device):
    expected, pictures = golden("libero_update.npz"), golden("images.npz")["images"]
    folder = published_checkpoint(tmp_path / "checkpoint", "libero_discrete")

    def episode(i, attention):
        old, tokens = expected[f"old_logprobs_{attention}"][i].reshape(4, 8, 7), expected["tokens"][i].reshape(4, 8, 7)
        chunks = []
        for query, start in enumerate(range(0, expected["finish_step"][i], 8)):
            seen = Observation(
                pictures[expected["image_index"][i, query]][None], None, str(expected["instructions"][i])
            )
            chunks.append(
                Chunk(Record(seen, tokens[query]), old[query], 0.0, min(8, expected["finish_step"][i] - start))
            )
        return Trajectory(None, chunks), expected["advantages"][i]

    attentions = ["bidirectional", "causal"]
    cases = [
        {
            "settings": {"model.path": str(folder), "model.attention": attention, "train.micro_batch_chunks": 3},
            "batches": [[(i, episode(i, attention)) for i in range(2)]],
        }
        for attention in attentions
    ]
    results = on_ranks(tmp_path / "ranks", 2 if device == "cpu" else 1, device, cases)
    for attention, (measures, gradients) in zip(attentions, results, strict=True):
        for ours, theirs in (("loss", "loss"), ("clip_fraction", "clipfrac"), ("approx_kl", "ppo_kl")):
            assert measures[ours] == pytest.approx(expected[f"{theirs}_{attention}"], abs=1e-4)
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm()
        # Relative, because the reference's own rounding puts its norm of 123 at 3e-4 from the float64 value.
        assert norm.item() == pytest.approx(expected[f"grad_norm_{attention}"], rel=2e-5)
        names = [key.split(".", 1)[1] for key in expected if key.startswith(f"grad_{attention}.")]
        assert len(names) == 5
        for name in names:
            assert relative_error(gradients, {name: torch.tensor(expected[f"grad_{attention}.{name}"])}) < 1e-3

        policy = load_policy(folder, attention=attention, device=device)
        for i in range(2):
            trajectory, _ = episode(i, attention)
            logprobs = policy.evaluate([chunk.record for chunk in trajectory.chunks], TEMPERATURE)[0]
            counted = slice(trajectory.steps * 7)
            actual = logprobs.detach().cpu().flatten()[counted]
            np.testing.assert_allclose(actual, expected[f"logprobs_{attention}"][i, counted], atol=2e-3)
