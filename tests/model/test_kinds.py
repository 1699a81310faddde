"""Autoregressive decoding, the L1 head and the sequence without STOP, made from the shipped policy."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist

from helpers import SHIPPED, devices, published_checkpoint, save_policy
from vla_rl import InputError, load_policy
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.checkpoints.placing import place
from vla_rl.config.model import ModelSettings
from vla_rl.learner.sharding import ShardedPolicy
from vla_rl.platforms import Observation
from vla_rl.sampling import Sampling

AUTOREGRESSIVE, L1 = (
    {"kind": "openvla", "adapt": True, "platform": "tabletop"},
    {"head": "l1", "adapt": True, "platform": "tabletop"},
)
each_kind = pytest.mark.parametrize("kind", [AUTOREGRESSIVE, L1], ids=["openvla", "l1"])
each_device = pytest.mark.parametrize("device", devices())
_rng = np.random.default_rng(0)
SEEN = [
    Observation(_rng.integers(256, size=(1, 32, 32, 3), dtype=np.uint8), _rng.uniform(0, 0.03, 4), instruction)
    for instruction in ("pick up the red block", "stack", "put the blue block on the green block")
]


def rngs(*seeds):
    return [np.random.default_rng(seed) for seed in seeds]


def actions(decisions):
    return np.stack([decision.actions for decision in decisions])


@each_device
@each_kind
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bf16", 0.5)])
def test_evaluate_gives_the_log_probs_of_sampling(kind, precision, tolerance, device):
    policy = load_policy(SHIPPED, **kind, device=device, precision=precision)
    decisions = policy.decide(SEEN, rngs(0, 1, 2), Sampling(temperature=1.6))
    logprobs, entropy, _ = policy.evaluate([decision.record for decision in decisions], Sampling(temperature=1.6))
    np.testing.assert_allclose(logprobs.detach().cpu(), [d.logprobs for d in decisions], atol=tolerance)
    assert logprobs.dtype == torch.float32 and logprobs.shape == entropy.shape == (3, 4, 4)
    logprobs.sum().backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in policy.module.parameters())


@each_device
@each_kind
def test_a_sample_depends_on_its_own_generator_alone(kind, device):
    policy = load_policy(SHIPPED, **kind, device=device)
    together, state = policy.decide(SEEN, rngs(0, 1, 2), Sampling()), torch.get_rng_state()
    alone, reseeded = (actions(policy.decide(SEEN[1:2], rngs(seed), Sampling()))[0] for seed in (1, 3))
    np.testing.assert_allclose(together[1].actions, alone, atol=1e-4)
    assert np.abs(alone - reseeded).max() > 0.01
    assert torch.equal(torch.get_rng_state(), state)


@each_device
def test_decoding_uses_the_cache_and_samples_from_the_whole_vocabulary(device):
    policy, lengths = load_policy(SHIPPED, **AUTOREGRESSIVE, device=device), []
    policy.module.language_model.model.norm.register_forward_hook(lambda _m, _i, out: lengths.append(out.shape[1]))
    decisions = policy.decide(SEEN[:1] * 200, rngs(*range(200)), Sampling(temperature=50))
    assert lengths[0] > 16 and lengths[1:] == [1] * 15
    tokens = np.array([decision.record.tokens for decision in decisions]).reshape(200, 16)
    assert len(np.unique(tokens[:, 0])) > 50  # Hugging Face's default would keep the top 50
    stopped = tokens[(tokens[:, :8] == 2).any(1)]
    assert len(stopped) and all(len(set(row[8:])) > 1 for row in stopped)  # STOP ends nothing


@each_device
def test_l1_samples_are_gaussian_around_the_greedy_chunk(device):
    policy = open_checkpoint(ModelSettings(path=str(SHIPPED), action_std=0.2, **L1)).load()
    place(policy, device, "float32")
    mean = policy.module(**policy.processor(SEEN[:1], policy.device)).actions.detach().cpu()[0]
    np.testing.assert_array_equal(
        policy.decide(SEEN[:1], rngs(0), Sampling(greedy=True, temperature=4))[0].record.sample, mean
    )
    decisions = policy.decide(SEEN[:1] * 200, rngs(*range(200)), Sampling(temperature=4))
    samples, normal = (
        torch.tensor(np.array([d.record.sample for d in decisions])),
        torch.distributions.Normal(mean, 0.4),
    )
    assert (samples - mean).std() == pytest.approx(0.4, rel=0.05) and abs((samples - mean).mean()) < 0.03
    logprobs, entropy, _ = policy.evaluate([d.record for d in decisions[:2]], Sampling(temperature=4))
    torch.testing.assert_close(logprobs.cpu(), normal.log_prob(samples[:2]), atol=1e-3, rtol=0)
    torch.testing.assert_close(entropy[0].cpu(), normal.entropy())
    target = policy.unnormalize(np.full((1, 4, 4), 0.5))
    assert policy.imitation_loss(SEEN[:1], target, rngs(0), 0.1).item() == pytest.approx(
        (mean - 0.5).abs().mean().item(), abs=1e-5
    )


@pytest.mark.parametrize("smoothing", [0, 0.05])
def test_imitation_teaches_autoregressive_decoding_its_targets(smoothing):
    policy, targets = load_policy(SHIPPED, **AUTOREGRESSIVE), np.random.default_rng(0).uniform(-0.8, 0.8, (1, 4, 4))
    optimizer = torch.optim.Adam(policy.module.language_model.parameters(), 3e-3)
    for step in range(40):
        optimizer.zero_grad()
        policy.imitation_loss(
            SEEN[:1] * 8, targets.repeat(8, 0) + step * 1e-6, rngs(*range(8)), smoothing
        ).sum().backward()
        optimizer.step()
    assert np.median(np.abs(actions(policy.decide(SEEN[:1])) - targets)) < 0.01 + smoothing


@each_kind
def test_a_gathered_rank_acts_with_no_collective(kind, monkeypatch):
    expected = actions(load_policy(SHIPPED, **kind).decide(SEEN, rngs(0, 1, 2), Sampling()))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = ShardedPolicy(load_policy(SHIPPED, **kind), torch.device("cpu"), "float32")
        sharded.gather()
        with monkeypatch.context() as patch:
            patch.setattr(dist, "get_world_size", lambda *_: 2)  # which turns Hugging Face's synced_gpus on
            patch.setattr(dist, "all_reduce", lambda *_, **__: pytest.fail("a rank waited for the others"))
            decisions = sharded.policy.decide(SEEN, rngs(0, 1, 2), Sampling())
        np.testing.assert_allclose(actions(decisions), expected, atol=1e-5)
        sharded.reshard()
        sharded.policy.evaluate([decision.record for decision in decisions], Sampling())[0].sum().backward()
        assert all(parameter.grad is not None for parameter in sharded.parameters)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", [AUTOREGRESSIVE, L1, {"stop_token": False}], ids=["openvla", "l1", "no stop"])
def test_a_saved_policy_remembers_its_kind(kind, tmp_path):
    policy = load_policy(SHIPPED, **kind)
    save_policy(policy, tmp_path)
    again = load_policy(tmp_path)
    assert again.checkpoint.recorded_settings() == policy.checkpoint.recorded_settings()
    assert np.array_equal(actions(again.decide(SEEN)), actions(policy.decide(SEEN)))
    assert not np.array_equal(actions(again.decide(SEEN)), actions(load_policy(SHIPPED).decide(SEEN)))


def test_a_record_of_the_first_release_means_tokens_and_stop():
    assert "head" not in json.loads((SHIPPED / "vla_rl.json").read_text())
    settings = open_checkpoint(ModelSettings(path=str(SHIPPED))).settings
    assert (settings.head, settings.stop_token, settings.action_std) == ("tokens", True, None)


def test_published_openvla_gives_one_action_also_once_it_is_saved(tiny_foreign, tmp_path):
    save_policy(load_policy(tiny_foreign, kind="openvla"), tmp_path)
    for platform in (None, "libero"):
        assert load_policy(tmp_path, platform).predict(SEEN[0].images, "stack").shape == (1, 7)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"kind": "openvla"}, r"trained as openvla_oft.*model\.adapt=true"),
        ({"head": "l1"}, r"has no L1 head.*model\.adapt=true"),
        (AUTOREGRESSIVE | {"attention": "bidirectional"}, "always has model.attention=causal"),
        (AUTOREGRESSIVE | L1, "always has model.head=tokens"),
    ],
)
def test_a_kind_that_it_was_not_trained_as_is_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        load_policy(SHIPPED, **arguments)


def test_the_untrained_token_head_of_an_official_checkpoint_is_only_for_fine_tuning(tmp_path):
    folder = published_checkpoint(tmp_path / "official", "libero_l1", record=False)
    for arguments in ({"preset": "oft", "head": "tokens"}, {"kind": "openvla"}):
        with pytest.raises(InputError, match="about 0%"):
            load_policy(folder, **arguments)
    assert load_policy(folder, preset="oft", head="tokens", adapt=True).module.action_head is None

    policy = load_policy(folder, preset="oft")
    policy.module.action_head.model.fc2.bias.data += 1
    save_policy(policy, tmp_path / "trained")
    shutil.copy(next(folder.glob("action_head*")), tmp_path / "trained")  # the shards' head is the newer one
    assert torch.equal(*(p.module.action_head.model.fc2.bias for p in (policy, load_policy(tmp_path / "trained"))))
