"""`vla-rl train` and `vla-rl sft` on the tabletop suite, through real Ray and FSDP."""

import itertools

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from helpers import PLUGINS, SHIPPED, devices, example, fingerprint, read_metrics, read_results, vla_rl

SMALL = ["train.groups=4", "eval.trials=2", "rollout.envs_per_rank=16"]


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize("device", devices())
def test_grpo_learns_in_bf16_and_saves_what_it_scored(tmp_path, device):
    """The short form of benchmarks/learning.sh."""
    run, again, before = tmp_path / "run", tmp_path / "again", fingerprint(SHIPPED)
    hardware = [f"device={device}", f"ranks={2 if device == 'cpu' else 1}", "precision=bf16"]
    schedule = ["train.steps=3", "train.groups=12", "train.save_every=2", "eval.every=2"]
    vla_rl("train", "tabletop", *hardware, *schedule, f"output_dir={run}")

    metrics, results = read_metrics(run), read_results(run)
    scores = {row["step"]: row["eval/success_rate"] for row in metrics if "eval/success_rate" in row}
    assert list(scores) == [0, 2, 3] and checkpoints(run) == ["step_000002", "step_000003"]
    assert scores[0] < 0.5 and scores[3] > scores[0] + 0.1 and scores[3] == results["success_rate"]
    assert [row["step"] for row in metrics] == list(range(4))
    for previous, row in itertools.pairwise(metrics):
        assert row["rollout/episodes"] == 8 * (row["groups/kept"] + row["groups/dropped"])
        assert 5 * row["rollout/episodes"] < row["env_steps"] - previous["env_steps"] <= 32 * row["rollout/episodes"]
        assert min(row["time/simulator"], row["time/inference"], row["time/update"]) > 0
    assert Image.open(run / "learning_curve.png").size[0] > 500
    assert fingerprint(SHIPPED) == before
    assert {w.dtype for w in load_file(run / "checkpoints/step_000003/model.safetensors").values()} == {torch.float32}

    vla_rl("eval", "--val-only", run / "config.yaml", f"model.path={run}", f"output_dir={again}")
    assert read_results(again)["checkpoint"]["sha256"] == results["checkpoint"]["sha256"]
    assert read_results(again)["success_rate"] == pytest.approx(scores[3], abs=0.08)  # bf16, in other batches


def test_nothing_but_successes_saves_and_ends_well(tmp_path):
    suite = [f"env.suite={PLUGINS / 'suites.py'}:Quirky", "env.quirk=always_succeeds"]
    done = vla_rl("train", "tabletop", *SMALL, *suite, f"output_dir={tmp_path}")
    assert "nothing is left to learn" in done.stdout
    assert checkpoints(tmp_path) == ["step_000003"] and read_results(tmp_path)["checkpoint"]["step"] == 3


def test_a_short_batch_updates_and_a_wrecked_policy_is_named(tmp_path):
    settings = ["train.groups=24", "train.top_up=0", "train.minibatch_episodes=999", "train.lr=1e30", "eval.trials=1"]
    done = vla_rl("train", "tabletop", *settings, f"output_dir={tmp_path}", code=1)
    step = read_metrics(tmp_path)[1]
    assert 0 < step["groups/kept"] < 24 and step["update/grad_norm"] > 0
    assert "NaN or infinite" in done.stderr


def test_sft_learns_from_the_expert_and_its_output_trains(tmp_path):
    settings = ["sft.episodes=60", "sft.steps=130", "sft.batch_chunks=16", "ranks=2", *SMALL]
    vla_rl("sft", "tabletop", *settings, f"output_dir={tmp_path / 'sft'}")
    first, last = read_metrics(tmp_path / "sft")
    assert last["step"] == 130 and 4 < last["sft/loss"] < first["sft/loss"] < 5.5  # a uniform guess has log 256 = 5.55
    made = tmp_path / "sft" / "checkpoints" / "step_000130"
    assert fingerprint(made).keys() == fingerprint(SHIPPED).keys()
    vla_rl("train", "tabletop", *SMALL, "train.steps=1", f"model.path={made}", f"output_dir={tmp_path / 'rl'}")


def test_unplayable_scenes_are_skipped_and_an_epoch_ends_the_run(tmp_path):
    """Also the SLURM job, with the variables that sbatch would set."""
    suite = [
        f"env.suite={PLUGINS / 'suites.py'}:Quirky",
        "env.quirk=unplayable",
        "env.train_scenes=3",
        "train.epochs=1",
    ]
    job = {"SLURM_JOB_ID": 42, "SLURM_SUBMIT_DIR": tmp_path}
    done = example("slurm.sh", "tabletop", *SMALL, *suite, "eval.trials=3", env=job, cwd=tmp_path)
    steps, results = read_metrics(tmp_path / "runs/slurm-42")[1:], read_results(tmp_path / "runs/slurm-42")
    assert sum(row["groups/skipped"] for row in steps) == 4
    assert sum(row["groups/kept"] + row["groups/dropped"] for row in steps) == 8
    assert results["checkpoint"]["step"] == len(steps) and results["checkpoint"]["sha256"]
    assert results["count"] == 8 and {episode["trial"] for episode in results["episodes"]} == {0, 2}
    assert results["skipped"] == [{"task": task, "trial": 1, "reason": "the blocks fell over"} for task in range(4)]
    assert "training trial 1: the blocks fell over" in done.stderr
