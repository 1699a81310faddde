"""Sampling with noise that is correlated along a chunk."""

import numpy as np
import pytest
import torch

from helpers import SHIPPED, devices
from vla_rl import load_policy
from vla_rl.models.openvla_oft.sampling import quantile_bins
from vla_rl.sampling import Sampling

ADAPTED = {"adapt": True, "platform": "tabletop"}
each_device = pytest.mark.parametrize("device", devices())


def rngs(count):
    return [np.random.default_rng(seed) for seed in range(count)]


@pytest.mark.parametrize("correlation", [0, 0.8, 1])
def test_noise_is_shared_along_a_chunk_and_not_between_dimensions(correlation):
    normals = np.stack([Sampling(noise_correlation=correlation).noise(rng, (3, 2)) for rng in rngs(4000)])
    along = np.full((3, 3), float(correlation)) + (1 - correlation) * np.eye(3)
    np.testing.assert_allclose(np.cov(normals.reshape(-1, 6).T), np.kron(along, np.eye(2)), atol=0.08)


@each_device
def test_each_bin_keeps_its_probability_and_an_impossible_one_is_never_sampled(device):
    chances = torch.tensor([0, 0.5, 0, 0.1, 0.4, 0], device=device)
    normals = torch.cat([torch.randn(20_000, generator=torch.Generator().manual_seed(0)), torch.tensor([-40, 40])])
    counts = quantile_bins(chances.log().expand(len(normals), -1), normals.to(device)).bincount(minlength=6)
    torch.testing.assert_close(counts / len(normals), chances, atol=0.015, rtol=0)
    assert not counts[chances == 0].any()


@each_device
@pytest.mark.parametrize("kind", [{}, {"head": "l1", **ADAPTED}], ids=["tokens", "l1"])
def test_a_policy_explores_with_the_spread_and_the_log_probs_of_plain_sampling(kind, device):
    policy = load_policy(SHIPPED, **kind, device=device)
    seen = [policy.blank_observation("pick up the red block") for _ in range(500)]
    independent, correlated = Sampling(temperature=0.6), Sampling(temperature=0.6, noise_correlation=1.0)
    explored = policy.decide(seen, rngs(500), correlated)
    ours, plain = (
        np.stack([d.actions for d in decisions])
        for decisions in (explored, policy.decide(seen, rngs(500), independent))
    )
    np.testing.assert_allclose(ours.mean(0), plain.mean(0), atol=0.2 * plain.std(0).max())
    np.testing.assert_allclose(ours.std(0), plain.std(0), atol=0.2 * plain.std(0).max())
    assert abs(np.corrcoef(plain[:, :2, 0].T)[0, 1]) < 0.2 < 0.7 < np.corrcoef(ours[:, :2, 0].T)[0, 1]

    logprobs = policy.evaluate([decision.record for decision in explored[:3]], correlated).logprobs
    np.testing.assert_allclose(logprobs.detach().cpu(), [d.logprobs for d in explored[:3]], atol=5e-3)
    np.testing.assert_allclose(policy.decide(seen[:1], rngs(2)[1:], correlated)[0].actions, ours[1], atol=0.01)


def test_an_autoregressive_policy_ignores_the_correlation_and_says_so():
    policy = load_policy(SHIPPED, kind="openvla", **ADAPTED)
    seen = [policy.blank_observation()]
    [correlated], [plain] = (policy.decide(seen, rngs(1), Sampling(noise_correlation=value)) for value in (1, 0))
    np.testing.assert_array_equal(correlated.actions, plain.actions)
    assert not policy.checkpoint.correlates_noise
