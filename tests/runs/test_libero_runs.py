"""The commands on the real LIBERO, with tiny checkpoints in the published layout."""

import pytest
import torch
from safetensors.torch import load_file

from helpers import (
    PLUGINS,
    example,
    fingerprint,
    published_checkpoint,
    read_metrics,
    read_results,
    simplevla_line,
    vla_rl,
)

pytestmark = pytest.mark.usefixtures("libero")


@pytest.mark.long
def test_eval_writes_results_and_touches_nothing_else(tmp_path):
    checkpoint, home = published_checkpoint(tmp_path / "a checkpoint", "libero_discrete"), tmp_path / "home"
    home.mkdir()
    before, out = fingerprint(checkpoint), tmp_path / "my results"
    settings = ["eval.tasks=[2,5]", "eval.trials=2", "env.max_steps=12", "eval.videos=1", "rollout.envs_per_rank=1"]
    example("eval_libero.sh", 10, f"model.path={checkpoint}/", *settings, f"output_dir={out}", env={"HOME": home})

    results = read_results(out)
    assert results["episodes"] == [
        {"task": t, "trial": i, "success": False, "steps": 12} for t in (2, 5) for i in (0, 1)
    ]
    assert results["versions"]["mujoco"] == "3.3.2" and results["protocol"]["unnorm_key"] == "libero_10_no_noops"
    assert len(list(out.glob("videos/*/*_failure.mp4"))) == 2
    assert fingerprint(checkpoint) == before
    assert {entry.name for entry in home.iterdir()} <= {".cache"}


def test_a_users_own_task_is_checked_and_the_update_moves_every_used_weight(tmp_path, tiny_checkpoint):
    tasks, out = tmp_path / "my tasks", tmp_path / "out"
    tasks.mkdir()
    as_on_windows = (PLUGINS / "bowl_on_plate.bddl").read_text().replace("\n", "\r\n")
    (tasks / "mine.bddl").write_bytes(as_on_windows.encode("utf-8-sig"))
    own = [f"env.bddl={tasks}", f"model.path={tiny_checkpoint}", "model.num_images=2"]
    assert "All checks passed" in vla_rl("check", "libero_spatial", *own).stdout

    settings = [f"env.suite={PLUGINS / 'suites.py'}:LiberoHandHeight", "algorithm.filter=false", "train.patience=1"]
    settings += ["algorithm.group_size=2", "train.groups=1", "train.steps=2", "train.weight_decay=0"]
    settings += ["env.max_steps=10", "eval.trials=1", "eval.at_start=false", "rollout.envs_per_rank=1"]
    example("train_libero.sh", "spatial", *own, *settings, f"output_dir={out}")

    for step, row in enumerate(read_metrics(out), 1):
        assert (row["env_steps"], row["groups/kept"], row["rollout/success_rate"]) == (20 * step, 1, 0)
        assert row["update/grad_norm"] > 0
    assert [task["name"] for task in read_results(out)["tasks"]] == ["mine"]
    trained = load_file(out / "checkpoints" / "step_000002" / "model.safetensors")
    for shard in tiny_checkpoint.glob("*.safetensors"):
        for name, weight in load_file(shard).items():
            unused = any(part in name for part in ("blocks.1.", "featurizer.norm.", "attn_pool"))
            assert torch.equal(trained[name], weight.float()) == unused, name


def test_simplevla_rls_training_line_runs(tmp_path):
    checkpoint = published_checkpoint(tmp_path / "sft", "libero_discrete")
    sizes = {"num_trials_per_task": 1, "n_samples": 2, "train_batch_size": 1, "total_epochs": 1, "n_gpus_per_node": 1}
    line = simplevla_line("libero_train", path=checkpoint, pretrained_checkpoint=checkpoint, **sizes)
    ours = ["env.max_steps=8", "train.tasks=2", "eval.tasks=2", "rollout.envs_per_rank=1"]
    ours.append("in_process=true")  # LIBERO renders, so its env actor is still a Ray actor
    done = vla_rl("train", *line, *ours, cwd=tmp_path)

    out = tmp_path / "results" / "demo" / "long_rl"
    assert [(row["step"], row["env_steps"]) for row in read_metrics(out)] == [(0, 0), (1, 16)]
    assert read_results(out)["protocol"]["train_starts"] == "benchmark"
    assert done.stderr.count("warmup_style") == 1 and list(out.glob("wandb/offline-run-*"))


@pytest.mark.long
def test_from_a_scripted_expert_to_a_comparison(tmp_path):
    """The short form of examples/libero_cpu.sh."""
    sizes = ["collect.episodes=4", "sft.steps=4", "train.steps=1", "train.groups=1", "algorithm.group_size=2"]
    shown = example("libero_cpu.sh", tmp_path, *sizes, "eval.trials=1", "env.max_steps=80").stdout
    assert read_metrics(tmp_path / "demos")[0]["collect/successes"] >= 3
    assert read_results(tmp_path / "rl")["protocol"]["eval_starts"] == "fresh"
    scored = read_results(tmp_path / "after")
    assert scored["checkpoint"]["sha256"] == read_results(tmp_path / "rl")["checkpoint"]["sha256"]
    assert not {"eval_starts", "fidelity"} & set(scored["protocol"]) and "2 paired episodes" in shown
