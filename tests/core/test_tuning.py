"""What shares out the update's work, and what chooses its settings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl.config.recipe import load_config
from vla_rl.jobs import TRAIN
from vla_rl.learner.balancing import plan_moves
from vla_rl.learner.micro_batches import split_evenly
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.fitting import choose_sharding
from vla_rl.preflight.plan import plan_job
from vla_rl.runs.retention import DEFAULT_BUDGET, CheckpointBytes


@given(st.lists(st.integers(0, 2000), min_size=1, max_size=64))
def test_the_fewest_moves_leave_the_ranks_even(counts):
    moves = plan_moves(counts)
    after = np.array(counts) - moves.sum(1) + moves.sum(0)
    assert after.max() - after.min() <= 1 and moves.min() >= 0
    assert not (moves.sum(0) * moves.sum(1)).any()  # no rank both sends and receives
    assert moves.sum() == np.maximum(np.sort(counts) - np.sort(after), 0).sum()


@given(st.integers(0, 500), st.integers(1, 100))
def test_parts_cover_the_rows_once_and_evenly(rows, count):
    parts = [range(rows)[part] for part in split_evenly(rows, count)]
    assert [row for part in parts for row in part] == list(range(rows))
    assert len(parts) == count and max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize(
    ("settings", "fitting", "chosen"),
    [
        ([], [(8, 1), (8, 2), (32, 1)], (8, 1)),
        ([], [(8, 3), (16, 1)], (8, 3)),
        ([], [(16, 2), (16, 3), (32, 1)], (16, 2)),
        ([], [], (32, 3)),
        (["memory.shard_group=4"], [(4, 2), (8, 1)], (4, 2)),
        (["memory.zero_stage=2"], [(8, 1), (16, 2)], (16, 2)),
        (["model.lora_rank=32"], [], (8, 1)),
    ],
)
def test_sharding_stays_within_a_node_and_takes_the_lowest_stage_that_fits(settings, fitting, chosen):
    config = load_config("libero_10", ["ranks=32", *settings])
    choice = choose_sharding(config, 8, lambda job: (job.memory.shard_group, job.memory.zero_stage) in fitting)
    assert tuple(choice.values()) == chosen


@given(st.integers(1, 40 * 10**9), st.integers(0, 10**12))
def test_the_default_keeps_as_many_checkpoints_as_fit(weights, free):
    sizes, room = CheckpointBytes(weights, 2 * weights), min(free, DEFAULT_BUDGET)
    kept = sizes.default_keep(free)
    assert kept == 1 or sizes.peak(kept) <= room
    assert sizes.peak(kept + 1) > room


def test_lora_has_the_peers_learning_rates_unless_others_are_given(tmp_path):
    def rates(*settings):
        (file := tmp_path / "mine.yaml").write_text("env.suite: tabletop")
        config = plan_job(load_config(str(file), settings), TRAIN, Hardware(2, 0)).config
        return config.train.lr, config.sft.lr

    assert rates() == rates("model.lora_rank=0") == (5e-6, 5e-5)
    assert rates("model.lora_rank=32") == (1e-4, 5e-4)
    assert rates("model.lora_rank=32", "train.lr=5e-6") == (5e-6, 5e-4)
