"""The memory options and LoRA's checkpoints, on real FSDP ranks. One set of processes runs every case."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ranks_worker import on_ranks
from safetensors.torch import load_file, save_file

from helpers import PLUGINS, SHIPPED, devices, published_checkpoint
from vla_rl import InputError, load_policy
from vla_rl.checkpoints.lora import Adapter
from vla_rl.checkpoints.opening import open_checkpoint, reopen_checkpoint
from vla_rl.cli import main
from vla_rl.config import plugins
from vla_rl.config.model import ModelSettings
from vla_rl.config.recipe import config_from
from vla_rl.jobs import TRAIN
from vla_rl.machine.hardware import Hardware
from vla_rl.platforms import Observation
from vla_rl.preflight.plan import plan_job
from vla_rl.sampling import Sampling
from vla_rl.storage.manifest import Manifest, write_manifest

OUTSIDE = f"{PLUGINS / 'linear_policy.py'}:LinearCheckpoint"
PLAIN = {"model.path": str(SHIPPED), "train.lr": 1e-4, "train.micro_batch_chunks": 2}
LORA = PLAIN | {"model.lora_rank": 4, "model.lora_alpha": 8, "train.lr": 1e-3}
OPTIONS = {
    "recomputed": {"memory.activation_checkpointing": True},
    "optimizer on host": {"memory.offload": "optimizer"},
    "all on host": {"memory.offload": "all"},
    "groups of one": {"memory.shard_group": 1},
    "stage 2": {"memory.zero_stage": 2},
    "stage 3": {"memory.zero_stage": 3},
    "stage 3, all on host": {"memory.zero_stage": 3, "memory.offload": "all", "memory.shard_group": 1},
    "spilled": {"memory.trajectory_gib": 4e-6},
}
TOGETHER = {
    key: value for name, option in OPTIONS.items() if "all on host" not in name for key, value in option.items()
}


@pytest.fixture(scope="module", params=devices())
def runs(request, tmp_path_factory):
    """`two` and `one` hold each case's results, on that many ranks. With a single GPU, both are on one."""
    folder, device = tmp_path_factory.mktemp("options"), request.param
    (folder / "outside base").mkdir()
    torch.manual_seed(0)
    network = sys.modules[plugins.load("model kind", OUTSIDE).__module__].network()
    save_file(network.state_dict(), folder / "outside base" / "model.safetensors")
    outside = {"model.path": str(folder / "outside base"), "model.kind": OUTSIDE, "model.platform": "tabletop"}
    resumed = {"model.path": str(folder / "halfway"), "train.lr": 1e-3, "train.micro_batch_chunks": 2}
    both = {
        "plain": {"settings": PLAIN},
        "probed": {"settings": PLAIN, "probe": True},
        "frozen": {"settings": PLAIN | {"memory.freeze_vision": True}},
        "lora": {"settings": LORA},
        "resumed": {"settings": resumed | {"memory.offload": "all"}, "steps": [1], "resume": True},
    }
    options = {name: {"settings": PLAIN | option} for name, option in OPTIONS.items()}
    on_two = {
        "halfway": {"settings": LORA, "steps": [0], "save": folder / "halfway"},
        **both,
        **options,
        "lora together": {"settings": LORA | TOGETHER, "save": folder / "lora"},
    }
    new_head = {"model.adapt": True, "model.head": "l1", "model.platform": "tabletop"}
    new_head |= {"sft.steps": 10, "sft.lr": 1e-2, "sft.batch_chunks": 2}
    on_one = both | {
        "bf16": {"settings": LORA | TOGETHER | {"precision": "bf16", "memory.freeze_vision": True}},
        "new head": {"settings": LORA | new_head, "sft": True, "save": folder / "new head"},
        "outside": {"settings": LORA | outside | {"train.lr": 0.1}, "save": folder / "outside"},
    }
    if request.config.getoption("--long"):  # otherwise one rank tries them only together
        on_one |= options
    results = on_ranks("memory_options_worker.py", folder / "ranks", device, on_two, on_one)
    return SimpleNamespace(**vars(results), folder=folder)


def assert_same_training(found, expected):
    assert found["measures"] == pytest.approx(expected["measures"], rel=1e-3, abs=1e-5)
    torch.testing.assert_close(found["logprobs"], expected["logprobs"], atol=2e-3, rtol=0)
    errors = torch.cat([(found["weights"][name] - w).abs().flatten() for name, w in expected["weights"].items()])
    assert errors.mean() < 1e-7  # a step is 1e-4 or more; Adam magnifies rounding where a gradient is near 0


def logprobs_of(policy, found):
    with torch.no_grad():
        return policy.evaluate(found["records"], Sampling()).logprobs


@pytest.mark.parametrize("ranks", ["two", pytest.param("one", marks=pytest.mark.long)])
@pytest.mark.parametrize("option", [*OPTIONS, "probed"])
def test_an_option_changes_no_result(runs, option, ranks):
    assert_same_training(getattr(runs, ranks)[option], runs.one["plain"])
    assert (runs.one["plain"]["logprobs"] - logprobs_of(load_policy(SHIPPED), runs.one["plain"])).abs().max() > 0.02


def test_acting_on_gathered_weights_gives_the_log_probs_of_a_sharded_pass(runs):
    for found in (*runs.one.values(), *runs.two.values()):
        np.testing.assert_allclose(found["acted"], found["logprobs"], atol=1e-4)


def test_the_options_take_effect(runs):
    assert runs.two["recomputed"]["layer passes"] == 2 * runs.two["plain"]["layer passes"] > 0
    assert runs.two["spilled"]["spilled"] > runs.two["plain"]["spilled"] == 0
    assert runs.one["probed"]["probed"] == runs.two["probed"]["probed"] == [4, 1]
    whole, halved, replicated = (
        sum(found["sharded"].values()) for found in (runs.one["plain"], runs.two["plain"], runs.two["groups of one"])
    )
    assert replicated == whole == pytest.approx(runs.world * halved, 0.02)


def test_a_frozen_backbone_sees_a_frame_once_and_keeps_its_weights(runs):
    start, frozen = load_file(SHIPPED / "model.safetensors"), runs.two["frozen"]
    assert_same_training(frozen, runs.one["frozen"])
    assert frozen["vision passes"] == 0 < runs.two["plain"]["vision passes"]
    for name, weight in frozen["weights"].items():
        assert torch.equal(weight, start[name].float()) == ("vision_backbone" in name or "embed_tokens" in name), (
            name
        )  # FiLM


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("aloha_film_l1", {"platform": "aloha", "num_images": 3}),
        (None, {"kind": "openvla", "adapt": True, "platform": "tabletop"}),
    ],
)
def test_kept_features_give_the_gradient_that_the_frames_give(tmp_path, variant, settings):
    policy = load_policy(published_checkpoint(tmp_path, variant) if variant else SHIPPED, **settings)
    policy.freeze_vision()
    size, rng = policy.platform.image_size, np.random.default_rng(0)
    frames = rng.integers(256, size=(len(policy.cameras), size, size, 3), dtype=np.uint8)
    seen = [Observation(frames, np.zeros(policy.platform.proprio_size), text) for text in ("pick", "pick up the block")]
    records = [decision.record for decision in policy.decide(seen, [rng, rng], Sampling())]
    assert all(record.features.untyped_storage().nbytes() == record.features.nbytes for record in records)
    trained = [weight for weight in policy.module.parameters() if weight.requires_grad]
    from_features, from_frames = (
        torch.autograd.grad(policy.evaluate(batch, Sampling()).logprobs.sum(), trained)
        for batch in (records, [record._replace(features=None) for record in records])
    )
    torch.testing.assert_close(from_features, from_frames, atol=1e-4, rtol=1e-3)


def test_lora_trains_its_adapter_alone_and_alike_on_any_ranks(runs):
    lora, start = runs.two["lora"], load_file(SHIPPED / "model.safetensors")
    assert_same_training(lora, runs.one["lora"])
    assert_same_training(runs.two["lora together"], lora)
    base = {name.replace(".base_layer", ""): w for name, w in lora["weights"].items() if name not in lora["sharded"]}
    torch.testing.assert_close(base, start, atol=0, rtol=0, check_dtype=False)
    assert all(lora["weights"][name].any() and ".lora_" in name for name in lora["sharded"])
    torch.testing.assert_close(lora["without adapter"], logprobs_of(load_policy(SHIPPED), lora), atol=1e-4, rtol=0)
    assert (lora["without adapter"] - lora["logprobs"]).abs().max() > 0.02


def test_in_bf16_the_base_is_bf16_and_the_adapter_float32(runs):
    found = runs.one["bf16"]
    for name, weight in found["weights"].items():
        assert weight.dtype == (torch.float32 if ".lora_" in name else torch.bfloat16)
        assert not (".lora_" in name and "vision" in name)
    assert found["measures"]["grad_norm"] > 0


def test_lora_resumes_exactly_and_on_other_ranks(runs):
    torch.testing.assert_close(runs.two["resumed"]["weights"], runs.two["lora"]["weights"], atol=1e-7, rtol=0)
    assert_same_training(runs.one["resumed"], runs.two["lora"])


@pytest.mark.parametrize(("name", "kind"), [("lora", None), ("new head", None), ("outside", OUTSIDE)])
def test_the_checkpoint_and_both_exports_give_the_trainers_logprobs(runs, tmp_path, name, kind):
    found, source = runs.two["lora together"] if name == "lora" else runs.one[name], runs.folder / name
    named = [f"model.kind={kind}"] if kind else []
    assert main(["export", str(source), str(tmp_path / "merged"), *named]) == 0
    assert main(["export", str(source), str(tmp_path / "adapter"), "--adapter", *named]) == 0
    assert (found["without adapter"] - found["logprobs"]).abs().max() > 1e-3
    for folder in (source, tmp_path / "merged", tmp_path / "adapter"):
        policy = load_policy(folder, kind=kind)
        torch.testing.assert_close(logprobs_of(policy, found), found["logprobs"], atol=1e-4, rtol=0)
        is_merged = folder.name == "merged"
        assert (not Adapter(policy).layers) == is_merged == bool(list(folder.glob("model*.safetensors")))
        assert json.loads((folder / "vla_rl.json").read_text())["format_version"] == (1 if is_merged else 2)
    assert not any(file.is_dir() for file in tmp_path.glob("*/*"))


def test_a_head_that_the_base_lacks_trains_whole_and_peft_itself_loads_it(runs):
    from peft import PeftModel

    found, policy = runs.one["new head"], load_policy(SHIPPED, "tabletop", head="l1", adapt=True)
    for name, weight in policy.module.action_head.named_parameters("action_head"):
        assert not torch.equal(weight, found["weights"][name])
    PeftModel.from_pretrained(policy.module, runs.folder / "new head")
    torch.testing.assert_close(logprobs_of(policy, found), found["logprobs"], atol=1e-4, rtol=0)


@pytest.fixture
def adapter(runs, tmp_path):
    return shutil.copytree(runs.folder / "lora", tmp_path / "adapter")


def edit_record(folder, base=(), **changes):
    record = json.loads((folder / "vla_rl.json").read_text())
    (folder / "vla_rl.json").write_text(json.dumps(record | changes | {"base": record["base"] | dict(base)}))


def test_a_moved_or_changed_base_is_named_and_can_be_pointed_at(runs, adapter, tmp_path):
    edit_record(adapter, {"path": str(tmp_path / "gone")})
    with pytest.raises(InputError, match=r"base cannot be opened at .*gone.*model\.base_path"):
        load_policy(adapter)
    moved = shutil.copytree(SHIPPED, tmp_path / "moved")
    (moved / "dataset_statistics.json").write_text("{}")  # the adapter has its own
    found = runs.two["lora together"]
    torch.testing.assert_close(
        logprobs_of(load_policy(adapter, base_path=moved), found), found["logprobs"], atol=1e-4, rtol=0
    )

    first = open_checkpoint(ModelSettings(path=str(moved.parent / "adapter"), base_path=str(moved)))
    assert first.as_base(first.sha256()).path == str(moved)
    assert reopen_checkpoint(adapter, ModelSettings(kind="openvla_oft"), first.platform, first).base.folder == moved

    weights = {name: weight + 1 for name, weight in load_file(SHIPPED / "model.safetensors").items()}
    save_file(weights, moved / "model.safetensors")
    with pytest.raises(InputError, match=f"does not hold the weights.*{first.as_base('').sha256}"):
        load_policy(adapter, base_path=moved)


def test_continuing_from_an_adapter_has_loras_learning_rates_unless_others_are_given(adapter):
    settings = {"env.suite": "tabletop", "model.path": str(adapter), "sft.lr": 3e-6}
    config = plan_job(config_from(settings), TRAIN, Hardware(2, 0)).config
    assert (config.train.lr, config.sft.lr) == (1e-4, 3e-6)


def test_an_adapter_has_the_protocol_of_its_base(adapter, tmp_path):
    base = shutil.copytree(SHIPPED, tmp_path / "base")
    open_checkpoint(ModelSettings(path=str(base), preset="simplevla")).write_record(base)
    checkpoint = open_checkpoint(ModelSettings(path=str(adapter), base_path=str(base)))
    assert checkpoint.protocol == "simplevla"


def test_a_bad_adapter_or_setting_is_named(adapter, tmp_path, capsys):
    def refused(*words):
        assert main(["export", *map(str, words)]) == 2
        return capsys.readouterr().err

    out = tmp_path / "out"
    assert "rank 4 and alpha 8" in refused(adapter, out, "model.lora_rank=8")
    assert "Leave model.adapt out" in refused(adapter, out, "model.adapt=true")
    assert "is an adapter too" in refused(adapter, out, f"model.base_path={adapter}")
    assert "not trained with LoRA" in refused(SHIPPED, out, "--adapter")
    edit_record(adapter, lora_rank=5)
    assert "does not fit its base at" in refused(adapter, out)
    (adapter / "adapter_model.safetensors").write_bytes(b"cut short")
    assert "adapter_model.safetensors is damaged" in refused(adapter, out)
    edit_record(adapter, {"files": ["../elsewhere"]})
    assert "does not say what the adapter was trained on" in refused(adapter, out)
    assert not out.exists()


def test_an_adapter_needs_a_permanent_base_and_kl_needs_a_new_adapter(adapter, tmp_path, refusal):
    temporary = shutil.copytree(SHIPPED, tmp_path / "temporary")
    (temporary / "resume").mkdir()
    write_manifest(temporary, Manifest(step=1, scheduled=False, progress={}, files={}))
    assert "is a temporary checkpoint" in refusal("train", "tabletop", f"model.path={temporary}", "model.lora_rank=4")
    assert "without its adapter" in refusal("train", "tabletop", f"model.path={adapter}", "algorithm.kl_coef=0.1")
