"""The short forms of examples/chain.sh and benchmarks/sft_loader.py."""

import importlib.util
import json
import sys

from helpers import ROOT, SHIPPED, example, need, read_metrics, read_results, run


def test_from_demonstrations_to_a_served_policy(tmp_path):
    need(importlib.util.find_spec("openpi_client"), "openpi-client is not installed; tests/run.sh installs it")
    out = tmp_path / "a chain"
    settings = ["collect.episodes=40", "sft.from_scratch=false", "sft.lr=3e-4", "sft.steps=12", "sft.batch_chunks=16"]
    settings += ["sft.eval_every=6", "train.steps=1", "train.groups=3", "eval.trials=5", "rollout.envs_per_rank=16"]
    shown = example("chain.sh", out, *settings, "in_process=true").stdout

    assert read_metrics(out / "demos")[0]["collect/successes"] == 40 and not list(out.glob("*/.tapes"))
    midway, last = read_metrics(out / "sft")
    assert (midway["step"], last["step"]) == (6, 12) and "eval/success_rate" in midway
    assert last["sft/held_out_loss"] < 4.5  # a uniform guess has log 256 = 5.55
    statistics = json.loads((out / "policy/dataset_statistics.json").read_text())
    assert statistics == json.loads((SHIPPED / "dataset_statistics.json").read_text())  # it kept its action scale
    assert read_results(out / "rl")["trained_from"]["sha256"] == read_results(out / "sft")["checkpoint"]["sha256"]
    assert "20 of 20 episodes equal those in" in shown and 0 < read_results(out / "score")["successes"] < 20
    assert all((out / name / "report.html").is_file() for name in ("sft", "rl", "score"))


def test_the_loaders_memory_does_not_grow_with_the_data():
    assert "30 episodes" in run(sys.executable, ROOT / "benchmarks" / "sft_loader.py", 3).stdout
