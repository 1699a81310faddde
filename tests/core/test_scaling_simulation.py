"""The short form of benchmarks/speed/scaling.py, which runs the rollout loop on simulated clocks."""

import importlib

from helpers import ROOT


def test_balancing_fills_the_minibatches_of_a_simulated_step(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    scaling = importlib.import_module("benchmarks.speed.scaling")
    assert scaling.configure(64).train.minibatch_episodes == 64 * scaling.MINIBATCH_PER_RANK
    step = scaling.training_step(2, seed=0)
    assert 0 < step.busy < 1 and step.unbalanced < step.update <= 1
    assert scaling.evaluation_seconds(2, seed=0, rebalance=True) > 0
