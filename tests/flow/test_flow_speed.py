"""Our procedure against RLinf's, which benchmarks/speed/flow.py times."""

import importlib

import numpy as np
import pytest
import torch

from helpers import ROOT
from vla_rl import Sampling


@pytest.fixture
def baseline(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.speed.flow_baseline")


def test_both_procedures_give_the_same_actions_and_gradients(baseline):
    for case in baseline.CASES.values():
        torch.manual_seed(0)
        ours, results = baseline.open_case(case, baseline.TINY)[1].load(), []
        long, other = baseline.random_observations(ours, 2)
        for policy in (ours, baseline.RLinfPolicy(ours)):
            rngs = [np.random.default_rng(seed) for seed in range(2)]
            decisions = policy.decide([long, other._replace(instruction="the end")], rngs, Sampling())
            actions, records, sampled, _ = zip(*decisions, strict=True)
            assert all((record.prefix is not None) == (policy is ours) for record in records)
            logprobs = policy.evaluate(records, Sampling()).logprobs
            gradients = torch.autograd.grad(logprobs.mean(), list(ours.module.expert.parameters()))
            results.append((np.stack(actions), np.stack(sampled), logprobs, gradients))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_flops_that_are_saved_at_full_size(baseline):
    checkpoint = baseline.open_case(baseline.CASES["pi0, RLinf's LIBERO"], {})[1]
    flops = baseline.count_flops(checkpoint)
    assert flops["update_rlinf"] >= 10 * flops["update_ours"] and flops["acting_rlinf"] >= 1.5 * flops["acting_ours"]
    assert checkpoint.sizes(2).flops == pytest.approx(flops["acting_ours"], rel=0.05)  # what `vla-rl plan` assumes
