"""Both commands on the real LIBERO, with a tiny checkpoint in the published layout."""

import pytest
import torch
from safetensors.torch import load_file

from helpers import PLUGINS, fingerprint, published_checkpoint, read_metrics, read_results, vla_rl

pytestmark = pytest.mark.usefixtures("libero")


def test_eval_writes_results_and_touches_nothing_else(tmp_path):
    checkpoint, home = published_checkpoint(tmp_path / "checkpoint", "libero_discrete"), tmp_path / "home"
    home.mkdir()
    before = fingerprint(checkpoint)
    settings = ["eval.tasks=[2,5]", "eval.trials=2", "env.max_steps=12", "eval.videos=1", "rollout.envs_per_rank=1"]
    out = tmp_path / "out"
    vla_rl(
        "eval",
        "--val-only",
        "libero_10",
        f"model.path={checkpoint}",
        *settings,
        f"output_dir={out}",
        env={"HOME": home},
    )

    results = read_results(out)
    assert results["episodes"] == [
        {"task": t, "trial": i, "success": False, "steps": 12} for t in (2, 5) for i in (0, 1)
    ]
    assert results["versions"]["mujoco"] == "3.3.2" and results["protocol"]["unnorm_key"] == "libero_10_no_noops"
    assert len(list(out.glob("videos/*/*_failure.mp4"))) == 2
    assert fingerprint(checkpoint) == before
    assert {entry.name for entry in home.iterdir()} <= {".cache"}


def test_the_update_moves_every_used_weight_on_libero_frames(tmp_path, tiny_checkpoint):
    settings = [f"env.suite={PLUGINS / 'suites.py'}:LiberoHandHeight", "algorithm.filter=false", "model.num_images=2"]
    settings += ["algorithm.group_size=3", "train.groups=1", "train.steps=2", "train.tasks=0", "train.weight_decay=0"]
    settings += ["env.max_steps=10", "eval.tasks=0", "eval.trials=1", "eval.at_start=false", "train.patience=1"]
    vla_rl("train", "libero_spatial", f"model.path={tiny_checkpoint}", *settings, f"output_dir={tmp_path}")

    for step, row in enumerate(read_metrics(tmp_path), 1):
        assert (row["env_steps"], row["groups/kept"], row["rollout/success_rate"]) == (30 * step, 1, 0)
        assert row["update/grad_norm"] > 0
    trained = load_file(tmp_path / "checkpoints" / "step_000002" / "model.safetensors")
    for shard in tiny_checkpoint.glob("*.safetensors"):
        for name, weight in load_file(shard).items():
            unused = any(part in name for part in ("blocks.1.", "featurizer.norm.", "attn_pool"))
            assert torch.equal(trained[name], weight.float()) == unused, name
