"""The sharded update, on real FSDP ranks, against a plain one-process loop and against the original code."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ranks_worker import on_ranks

from helpers import GOLDENS, ROOT, SHIPPED, devices, golden, published_checkpoint, save_policy
from vla_rl import load_policy
from vla_rl.episode import Chunk, Trajectory
from vla_rl.models.openvla_oft.policy import Record
from vla_rl.platforms import Observation
from vla_rl.sampling import Sampling

SAMPLING = Sampling(temperature=1.6)
HORIZON = 32
ATTENTIONS = ["bidirectional", "causal"]
VARIANTS = [
    {"loss_average": "episode", "kl_coef": 0.7, "kl_estimator": "k1"},
    {"loss_average": "token", "kl_coef": 0.7, "kl_estimator": "k2", "entropy_coef": 0.3},
    {"loss_average": "constant", "kl_coef": 0.7, "kl_estimator": "k3", "entropy_coef": 0.3},
    {"loss": f"{ROOT}/examples/custom_algorithm.py:chunk_ratio_loss", "entropy_coef": 0.3},
    {"ratio": "action", "kl_coef": 0.7, "kl_estimator": "k3"},
    {"ratio": "chunk", "entropy_coef": 0.3},
]


def sample_episodes(policy, seed, noise):
    """Episodes of uneven lengths and prompts, as (trajectory, advantage). `noise` pushes some ratios past the clip."""
    rng = np.random.default_rng(seed)
    episodes, first_observations = [], {}
    for steps in (3, 16, 9, 1, 22):
        chunks = []
        for start in range(0, steps, 4):
            frames = rng.integers(256, size=(1, 32, 32, 3), dtype=np.uint8)
            seen = Observation(frames, rng.uniform(0, 0.03, 4), "pick up the red block" + " and stack" * (steps % 3))
            if start == 0:  # as in a group, those with one prompt start alike
                seen = copy.deepcopy(first_observations.setdefault(seen.instruction, seen))
            [decision] = policy.decide([seen], [rng], SAMPLING)
            old = decision.logprobs + rng.normal(0, noise, (4, 4)).astype(np.float32)
            chunks.append(Chunk(decision.record, old, 0.0, min(4, steps - start)))
        episodes.append((Trajectory(None, chunks), rng.normal()))
    return episodes


def plain_backward(policy, episodes, reference=None, **variant):
    """The textbook form: one episode at a time, its tokens end to end."""
    losses = []
    for trajectory, advantage in episodes:
        records, executed = [chunk.record for chunk in trajectory.chunks], slice(trajectory.steps * 4)
        new, entropy = (values.flatten()[executed] for values in policy.evaluate(records, SAMPLING)[:2])
        moved = new - torch.tensor(np.stack([chunk.logprobs for chunk in trajectory.chunks])).flatten()[executed]
        if "loss" in variant:
            moved = torch.cat([chunk.mean().expand(len(chunk)) for chunk in moved.split(16)])
        if size := {"action": 4, "chunk": 16}.get(variant.get("ratio")):
            moved = torch.cat([numbers.sum().expand(len(numbers)) for numbers in moved.split(size)])
        if variant.get("per_chunk"):
            advantage = advantage * (-0.5) ** (torch.arange(len(moved)) // 16)
        loss = torch.max(-advantage * moved.exp(), -advantage * moved.exp().clamp(0.8, 1.28))
        if "kl_coef" in variant:
            gap = new - reference.evaluate(records, SAMPLING)[0].detach().flatten()[executed]
            estimates = {"k1": gap, "k2": gap**2 / 2, "k3": (-gap).exp() + gap - 1}
            loss = loss + variant["kl_coef"] * estimates[variant["kl_estimator"]]
        losses.append(loss - variant.get("entropy_coef", 0) * entropy)
    loss = {
        "episode": torch.stack([tokens.mean() for tokens in losses]).mean(),
        "token": torch.cat(losses).mean(),
        "constant": torch.cat(losses).sum() / (len(losses) * HORIZON * 4),
    }[variant.get("loss_average", "episode")]
    policy.module.zero_grad()
    loss.backward()
    return loss.item()


def plain_steps(minibatches):
    policy = load_policy(SHIPPED)
    trained = {name: parameter for name, parameter in policy.module.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=1e-4, weight_decay=0.01)
    for minibatch in minibatches:
        plain_backward(policy, minibatch)
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
    return trained


def assert_same_move(actual, expected):
    before = dict(load_policy(SHIPPED).module.named_parameters())
    moves = [torch.cat([(w[name] - before[name]).detach().flatten() for name in expected]) for w in (actual, expected)]
    assert (moves[0] - moves[1]).norm() < 0.01 * moves[1].norm()  # Adam magnifies rounding where a gradient is near 0


def relative_error(actual, expected):
    flat = [torch.cat([tensors[name].detach().flatten() for name in expected]) for tensors in (actual, expected)]
    return ((flat[0] - flat[1]).abs().max() / flat[1].abs().max()).item()


def golden_episode(i, attention):
    expected, frames = golden("libero_update.npz"), golden("images.npz")["images"]
    old, tokens = expected[f"old_logprobs_{attention}"][i].reshape(4, 8, 7), expected["tokens"][i].reshape(4, 8, 7)
    chunks = []
    for query, start in enumerate(range(0, expected["finish_step"][i], 8)):
        seen = Observation(frames[expected["image_index"][i, query]][None], None, str(expected["instructions"][i]))
        chunks.append(Chunk(Record(seen, tokens[query]), old[query], 0.0, min(8, expected["finish_step"][i] - start)))
    return Trajectory(None, chunks), expected["advantages"][i]


@pytest.fixture(scope="module", params=devices())
def ranks(request, tmp_path_factory):
    """`two` and `one` hold each case's result, on that many ranks. The rest is what went into them."""
    folder, policy, reference = tmp_path_factory.mktemp("update"), load_policy(SHIPPED), load_policy(SHIPPED)
    episodes, later = sample_episodes(policy, 0, noise=0.2), sample_episodes(policy, 1, noise=0.2)
    spread, on_one_rank = list(enumerate(episodes)), [(1, episode) for episode in episodes]
    on_policy = [list(enumerate(sample_episodes(policy, seed, noise=0))) for seed in (2, 3)]

    def case(batches, settings=(), **options):
        shared = {"model.path": str(SHIPPED), "train.lr": 1e-4, "env.max_steps": HORIZON}
        return {"settings": shared | dict(settings), "batches": batches} | options

    def layouts(name, rows):
        return {("layout", name, size): case([rows], {"train.micro_batch_chunks": size}) for size in (1, 3, 64)}

    bf16, twice = {"precision": "bf16", "algorithm.old_logprobs": "recompute"}, {"algorithm.passes": 2}
    both = layouts("spread", spread)
    both["stepped"] = case([spread, list(enumerate(later))], step=True)
    both["bf16"] = case(on_policy, bf16 | {"train.lr": 1e-12}, step=True)
    both["out of memory"] = case([spread], {"train.micro_batch_chunks": 4}, memory_for=1)
    cases = both | layouts("on one rank", on_one_rank)
    for stage in (1, 2, 3):
        sharding = {"memory.zero_stage": stage, "train.micro_batch_chunks": 1}
        cases["stage", stage] = case([on_one_rank], sharding)
        cases["one chunk", stage] = case([[(1, episodes[0])]], sharding)
    cases["bf16, no extra pass"] = case(on_policy, {"precision": "bf16", "train.lr": 1e-12}, step=True)
    with torch.no_grad():
        reference.module.language_model.lm_head.weight.mul_(0.8)
    save_policy(reference, folder / "first")
    (folder / "own.py").write_text("def loss(logprobs, advantages): return logprobs / (advantages - 7)")
    for i, variant in enumerate(VARIANTS):
        size, rows = [(64, on_one_rank), (3, spread), (64, spread), (5, spread), (4, spread), (2, on_one_rank)][i]
        settings = {f"algorithm.{key}": value for key, value in variant.items()}
        cases["variant", i] = case([rows], settings | {"train.micro_batch_chunks": size}, first=str(folder / "first"))
    warming, short = twice | {"train.lr": 4e-4, "train.warmup_steps": 8}, on_policy[0][::3]
    cases |= {
        "warming": case([spread[:2], spread[2:4]], warming, step=True, steps_done=2),
        "bf16, with KL": case([short], bf16 | {"algorithm.kl_coef": 0.1}),
        "bf16, two passes": case([short], bf16 | twice, step=True),
        "bf16, given twice": case([short, short], bf16, step=True),
        "per chunk": case([spread], {"train.micro_batch_chunks": 3}, per_chunk=True),
        "nan": case([spread[::3]], inject_nan=True),
        "bad loss": case([[(0, (episodes[0][0], 7.0))]], {"algorithm.loss": f"{folder}/own.py:loss"}, refused=True),
    }
    if GOLDENS.is_dir():
        published = {"model.path": str(published_checkpoint(folder / "published", "libero_discrete"))}
        for attention in ATTENTIONS:
            settings = published | {"model.attention": attention, "train.micro_batch_chunks": 3}
            cases[attention] = {"settings": settings, "batches": [[(i, golden_episode(i, attention)) for i in (0, 1)]]}
    results = on_ranks("update_worker.py", folder / "ranks", request.param, cases, both)
    made = {"policy": policy, "reference": reference, "episodes": episodes, "later": later}
    return SimpleNamespace(**vars(results), **made, folder=folder, device=request.param)


def assert_plain_gradient(ranks, results, **variant):
    loss = plain_backward(ranks.policy, ranks.episodes, ranks.reference, **variant)
    expected = {name: weight.grad for name, weight in ranks.policy.module.named_parameters() if weight.requires_grad}
    for metrics, gradient in results:
        assert gradient.keys() == expected.keys()
        assert relative_error(gradient, expected) < 1e-5
        assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
        assert 0.02 < metrics["clip_fraction"] < 0.5


@pytest.mark.parametrize("world", ["one", "two"])
def test_any_ranks_and_micro_batch_give_one_processs_gradient_and_weights(ranks, world):
    results = getattr(ranks, world)
    assert_plain_gradient(ranks, [results["layout", "spread", size] for size in (1, 3, 64)])
    assert_same_move(results["stepped"][1], plain_steps([ranks.episodes, ranks.later]))

    # In bf16 the rollout's log-probs are off, and the recomputed ones are not.
    in_bf16, weights = results["bf16"]
    assert in_bf16["logprob_mismatch"] > 1e-4
    assert abs(in_bf16["approx_kl"]) < 1e-5 and in_bf16["clip_fraction"] == 0
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


def test_the_plain_gradient_with_a_rank_without_episodes(ranks):
    assert_plain_gradient(ranks, [ranks.two["layout", "on one rank", size] for size in (1, 3, 64)])


def test_the_plain_gradient_with_each_zero_stage_with_chunks_shared_evenly(ranks):
    assert_plain_gradient(ranks, [ranks.two["stage", stage] for stage in (1, 2, 3)])
    if ranks.world == 2:  # 15 chunks; only where every pass is a collective does the rank with 7 add a filler
        counts = [sorted(map(len, ranks.two["stage", stage][0]["passes"])) for stage in (1, 2, 3)]
        assert counts == [[7, 8], [8, 8], [8, 8]]


def test_the_plain_gradient_with_a_minibatch_with_fewer_chunks_than_ranks(ranks):
    plain_backward(ranks.policy, ranks.episodes[:1])
    expected = {name: weight.grad for name, weight in ranks.policy.module.named_parameters() if weight.requires_grad}
    for stage in (1, 2, 3):
        assert relative_error(ranks.two["one chunk", stage][1], expected) < 1e-5


@pytest.mark.parametrize("world", ["one", "two"])
def test_the_plain_gradient_with_a_rank_that_runs_out_of_memory_and_halves_its_micro_batch(ranks, world):
    result = getattr(ranks, world)["out of memory"]
    assert_plain_gradient(ranks, [result])
    short_of_memory, *others = result[0]["passes"]
    assert short_of_memory[:3] == [4, 4, 2] and short_of_memory[-7:] == [1] * 7
    assert all(min(passes) >= 3 for passes in others)


def test_the_plain_gradient_with_shard_groups_of_several_ranks(ranks, tmp_path):
    if (device := ranks.device) == "cuda" and torch.cuda.device_count() < 4:
        pytest.skip("it takes four GPUs")
    settings = {"model.path": str(SHIPPED), "train.micro_batch_chunks": 2, "env.max_steps": HORIZON}
    cases = {
        (group, stage): {
            "settings": settings | {"memory.shard_group": group, "memory.zero_stage": stage},
            "batches": [list(enumerate(ranks.episodes))],
        }
        for group, stage in [(2, 1), (2, 2), (2, 3), (4, 1)]
    }
    assert_plain_gradient(ranks, on_ranks("update_worker.py", tmp_path / "ranks", device, cases, {}, 4).two.values())


def test_in_bf16_the_rollouts_logprobs_spare_a_pass(ranks):
    spared, recomputed = (ranks.two[name][0] for name in ("bf16, no extra pass", "bf16"))
    assert [sum(map(sum, metrics["passes"])) for metrics in (spared, recomputed)] == [30, 45]
    assert spared["grad_norm"] == pytest.approx(recomputed["grad_norm"], rel=0.05)
    assert spared["approx_kl"] != 0


def test_the_plain_gradient_with_each_term_and_average_of_the_loss(ranks):
    for i, variant in enumerate(VARIANTS):
        assert_plain_gradient(ranks, [ranks.two["variant", i]], **variant)
    by_token, by_constant = (ranks.two["variant", i][0] for i in (1, 2))
    assert by_constant["entropy"] == pytest.approx(by_token["entropy"], rel=1e-5)
    assert by_token["reference_kl"] > 1e-3
    terms = by_token["policy_loss"] + 0.7 * by_token["reference_kl"] - 0.3 * by_token["entropy"]
    assert by_token["loss"] == pytest.approx(terms, abs=1e-5)


def test_the_plain_gradient_with_an_advantage_for_each_chunk(ranks):
    assert_plain_gradient(ranks, [ranks.two["per chunk"]], per_chunk=True)


def test_ppo_epochs_and_warm_up(ranks):
    metrics, weights = ranks.two["warming"]
    assert metrics["lr"] == 1e-4
    assert_same_move(weights, plain_steps([ranks.episodes[:2], ranks.episodes[2:4]] * 2))


def test_in_bf16_the_kl_first_observations_at_zero(ranks):
    assert ranks.two["bf16, with KL"][0]["reference_kl"] < 1e-7


def test_in_bf16_old_logprobs_stay_those_from_before_the_first_pass(ranks):
    (in_passes, weights), (given_twice, expected) = (ranks.two[f"bf16, {n}"] for n in ("two passes", "given twice"))
    assert in_passes["approx_kl"] == pytest.approx(given_twice["approx_kl"], rel=0.01)
    assert abs(in_passes["approx_kl"]) > 1e-4
    assert_same_move(weights, expected)


def test_a_nan_advantage_moves_nothing_on_any_rank_and_five_in_a_row_raise(ranks):
    for *survived, (error, moved) in ranks.two["nan"]:
        assert survived == [(1, False), (0, True), (4, False)]
        assert "not finite in 5 optimiser steps in a row" in error and not moved


def test_a_custom_loss_that_turns_infinite_is_named_on_every_rank(ranks):
    assert all("own.py:loss returned NaN or infinity" in error for error in ranks.two["bad loss"])


def test_the_update_of_the_original_code(ranks):
    expected = golden("libero_update.npz")
    for attention in ATTENTIONS:
        metrics, gradients = ranks.two[attention]
        for ours, theirs in (("loss", "loss"), ("clip_fraction", "clipfrac"), ("approx_kl", "ppo_kl")):
            assert metrics[ours] == pytest.approx(expected[f"{theirs}_{attention}"], abs=1e-4)
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm()
        # Relative, because the reference's own rounding puts its norm of 123 at 3e-4 from the float64 value.
        assert norm.item() == pytest.approx(expected[f"grad_norm_{attention}"], rel=2e-5)
        names = [key.split(".", 1)[1] for key in expected if key.startswith(f"grad_{attention}.")]
        assert len(names) == 5
        for name in names:
            assert relative_error(gradients, {name: torch.tensor(expected[f"grad_{attention}.{name}"])}) < 1e-3

        policy = load_policy(ranks.folder / "published", attention=attention, device=ranks.device)
        for i in range(2):
            trajectory, _ = golden_episode(i, attention)
            logprobs = policy.evaluate([chunk.record for chunk in trajectory.chunks], SAMPLING)[0]
            counted = slice(trajectory.steps * 7)
            actual = logprobs.detach().cpu().flatten()[counted]
            np.testing.assert_allclose(actual, expected[f"logprobs_{attention}"][i, counted], atol=2e-3)
