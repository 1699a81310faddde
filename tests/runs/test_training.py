"""`vla-rl train` on the tabletop suite."""

import itertools
import weakref

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from helpers import (
    PLUGINS,
    ROOT,
    SHIPPED,
    checkpoint_names,
    devices,
    example,
    fingerprint,
    in_process,
    read_metrics,
    read_results,
    vla_rl,
)
from vla_rl.learner.sharding import ShardedPolicy

SMALL = ["train.groups=4", "eval.trials=2", "rollout.envs_per_rank=16"]


@pytest.mark.parametrize("device", devices())
@pytest.mark.parametrize(("precision", "cpu_ranks"), [("float32", 1), ("bf16", 2)])
def test_grpo_learns_and_saves_what_it_scored(tmp_path, device, precision, cpu_ranks):
    """The short form of benchmarks/quickstart.sh."""
    run, again, before = tmp_path / "run", tmp_path / "again", fingerprint(SHIPPED)
    ranks = cpu_ranks if device == "cpu" else 1
    hardware = [f"ranks={ranks}", f"device={device}", f"precision={precision}"]
    schedule = ["train.steps=3", "train.groups=24", "train.save_every=2", "eval.every=0", "eval.trials=30"]
    launch = in_process if precision == "float32" else vla_rl
    assert " ".join(hardware) in launch("train", "tabletop", *hardware, *schedule, f"output_dir={run}").stdout

    metrics, results = read_metrics(run), read_results(run)
    scores = {row["step"]: row["eval/success_rate"] for row in metrics if "eval/success_rate" in row}
    assert list(scores) == [0, 3] and checkpoint_names(run) == ["step_000002", "step_000003"]
    assert scores[0] < 0.5 and scores[3] > scores[0] + 0.1 and scores[3] == results["success_rate"]
    assert [row["step"] for row in metrics] == list(range(4))
    for previous, row in itertools.pairwise(metrics):
        assert row["rollout/episodes"] == 4 * (row["groups/kept"] + row["groups/dropped"])
        assert 5 * row["rollout/episodes"] < row["env_steps"] - previous["env_steps"] <= 32 * row["rollout/episodes"]
        assert min(row["time/simulator"], row["time/inference"], row["time/update"]) > 0
    assert Image.open(run / "learning_curve.png").size[0] > 500
    assert fingerprint(SHIPPED) == before
    assert [path.parent.name for path in run.glob("checkpoints/step_*/resume")] == ["step_000003"]
    assert {w.dtype for w in load_file(run / "checkpoints/step_000003/model.safetensors").values()} == {torch.float32}

    in_process("eval", "--val-only", run / "config.yaml", f"model.path={run}", "ranks=1", f"output_dir={again}")
    assert read_results(again)["checkpoint"]["sha256"] == results["checkpoint"]["sha256"]
    assert read_results(again)["success_rate"] == pytest.approx(scores[3], abs=0.08)  # in other batches


def test_a_run_in_which_every_episode_succeeds_saves_ends_and_frees_its_model(tmp_path, monkeypatch):
    models, start = [], ShardedPolicy.__init__

    def remembering(sharded, policy, *arguments):
        models.append(weakref.ref(policy.module))
        start(sharded, policy, *arguments)

    monkeypatch.setattr(ShardedPolicy, "__init__", remembering)
    suite = [f"env.suite={PLUGINS / 'suites.py'}:Quirky", "env.quirk=always_succeeds"]
    done = in_process("train", "tabletop", *SMALL, *suite, f"output_dir={tmp_path}")
    assert "nothing is left to learn" in done.stdout and [model() for model in models] == [None]
    assert checkpoint_names(tmp_path) == ["step_000003"] and read_results(tmp_path)["checkpoint"]["step"] == 3


def test_diverged_weights_never_replace_the_last_good_ones(tmp_path):
    """Also checks that a batch with fewer groups than asked for is still learned from."""
    job = ["train", "tabletop", "train.groups=24", "train.top_up=0", "train.minibatch_episodes=999", "eval.trials=1"]
    job += ["train.save_every=1", "train.keep_checkpoints=1", "train.warmup_steps=1", "eval.every=0"]
    done = in_process(*job, "train.lr=1e30", f"output_dir={tmp_path}", code=1)  # the first step is warm-up
    step = read_metrics(tmp_path)[1]
    assert 0 < step["groups/kept"] < 24 and step["update/grad_norm"] > 0
    assert "Training diverged" in done.stderr and checkpoint_names(tmp_path) == ["step_000001"]

    # At this learning rate the weights keep their magnitude, but the policy still stops succeeding.
    done = in_process(*job, "train.lr=0.03", "allow_changes=train.lr", f"output_dir={tmp_path}", code=1)
    assert "No episode succeeded in 3 steps" in done.stderr and checkpoint_names(tmp_path) == [
        "step_000001",
        "step_000005",
    ]
    assert f"seen to succeed is {tmp_path}/checkpoints/step_000001" in done.stderr


def test_a_run_that_makes_no_update_stops_with_the_cause(tmp_path):
    done = in_process("train", "tabletop", *SMALL, "rollout.temperature=1e-6", f"output_dir={tmp_path}", code=1)
    assert "No update was made in 3 steps in a row" in done.stderr and "rollout.temperature" in done.stderr
    assert read_results(tmp_path)["checkpoint"]["step"] == 3


def test_an_update_that_disagrees_with_its_rollout_stops_the_run(tmp_path):
    policy = [f"model.kind={PLUGINS / 'troubled_policy.py'}:Troubled", "eval.at_start=false"]
    done = in_process(
        "train", "tabletop", *SMALL, *policy, f"output_dir={tmp_path}", env={"UPDATE_FAULT": "temperature"}, code=1
    )
    assert "the log-probabilities of the rollout and the update differ" in done.stderr
    assert not (tmp_path / "checkpoints").exists()


def test_lora_trains_with_every_memory_option(tmp_path):
    options = ["model.lora_rank=4", "memory.freeze_vision=true", "memory.activation_checkpointing=true"]
    options += ["memory.offload=optimizer", "memory.trajectory_gib=0.0001", "algorithm.kl_coef=0.1"]
    options += ["train.micro_batch_chunks=auto"]
    options += [f"env.suite={PLUGINS / 'suites.py'}:Quirky", "env.quirk=dense_reward", "algorithm.filter=false"]
    in_process("train", "tabletop", *SMALL, *options, "train.steps=2", f"output_dir={tmp_path / 'rl'}")
    _, first, second = read_metrics(tmp_path / "rl")
    assert first["update/reference_kl"] < 1e-9 < second["update/reference_kl"]
    assert [file.name for file in tmp_path.glob("rl/checkpoints/step_*/*.safetensors")] == ["adapter_model.safetensors"]


def test_unplayable_scenes_are_skipped_and_an_epoch_ends_the_run(tmp_path):
    """Also runs the SLURM script, with the variables that sbatch would set, and the custom algorithm example."""
    own = ROOT / "examples" / "custom_algorithm.py"
    algorithm = [f"algorithm.reward={own}:quick_success", f"algorithm.advantage={own}:centred_ranks"]
    algorithm += [f"algorithm.loss={own}:chunk_ratio_loss", "algorithm.kl_coef=0.01", "train.warmup_steps=1"]
    suite = [
        f"env.suite={PLUGINS / 'suites.py'}:Quirky",
        "env.quirk=unplayable",
        "env.train_scenes=3",
        "train.epochs=1",
    ]
    settings = ["eval.trials=3", "in_process=true"]
    job = {"SLURM_JOB_ID": 42, "SLURM_SUBMIT_DIR": tmp_path}
    done = example("slurm.sh", "tabletop", *SMALL, *suite, *algorithm, *settings, env=job, cwd=tmp_path)
    steps, results = read_metrics(tmp_path / "runs/slurm-42")[1:], read_results(tmp_path / "runs/slurm-42")
    assert sum(row["groups/skipped"] for row in steps) == 4
    assert sum(row["groups/kept"] + row["groups/dropped"] for row in steps) == 8
    assert results["checkpoint"]["step"] == len(steps) and results["checkpoint"]["sha256"]
    assert results["count"] == 8 and {episode["trial"] for episode in results["episodes"]} == {0, 2}
    assert results["skipped"] == [{"task": task, "trial": 1, "reason": "the blocks fell over"} for task in range(4)]
    assert "training trial 1: the blocks fell over" in done.stderr
    assert steps[0]["update/lr"] == 0 and steps[0]["rollout/custom_reward"] < steps[0]["rollout/reward"]
    assert [file.read_bytes() for file in (tmp_path / "runs/slurm-42/algorithm").iterdir()] == [own.read_bytes()]
