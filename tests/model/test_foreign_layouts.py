"""What other trainers save: critics, unmerged adapters, and raw training state."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from helpers import published_checkpoint
from vla_rl import InputError, load_policy
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.cli import main
from vla_rl.config.model import ModelSettings

QUERY = "language_model.model.layers.0.self_attn.q_proj"


def weights_of(path, **settings):
    return load_policy(path, **settings).module.state_dict()


def add_tensors(folder, *names):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    save_file({name: torch.ones(2, 2) for name in names}, folder / "more.safetensors")
    index["weight_map"] |= dict.fromkeys(names, "more.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_critic_is_left_out_and_any_other_unknown_tensor_is_refused(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "ppo")
    add_tensors(folder, "value_head.head_l1.weight", "v_head.summary.bias", "critic.0.weight", "module.q_head.weight")
    torch.testing.assert_close(weights_of(folder), weights_of(tiny_checkpoint), atol=0, rtol=0)
    add_tensors(folder, "action_queries.weight")
    with pytest.raises(InputError, match=r"action_queries\.weight has no place"):
        load_policy(folder)


def train_with_peft(base, destination, **options):
    """Saves an adapter with peft itself. Returns the weights as peft merges them."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    layers = ["q_proj", "lm_head", "embed_tokens", "qkv", "proj", "projector.fc1"]
    config = LoraConfig(r=4, lora_alpha=2, target_modules=layers, **options)
    model = get_peft_model(load_policy(base).module, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    config.base_model_name_or_path = str(base)
    model.save_pretrained(destination, save_embedding_layers=False)
    return model.merge_and_unload().state_dict()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "modules_to_save": ["projector.fc2"]}])
def test_a_plain_peft_folder_loads_and_exports_as_peft_merges_it(tiny_checkpoint, tmp_path, options):
    expected = train_with_peft(tiny_checkpoint, tmp_path / "adapter", **options)
    with pytest.raises(InputError, match=r"an unmerged LoRA adapter of .* does not record its kind"):
        load_policy(tmp_path / "adapter")  # the base's settings need not be those of the fine-tuning
    assert main(["export", str(tmp_path / "adapter"), str(tmp_path / "out"), "model.preset=simplevla"]) == 0
    for found in (weights_of(tmp_path / "adapter", preset="simplevla"), weights_of(tmp_path / "out")):
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def write_adapter(folder, base, layer=QUERY, **config):
    """It adds 0.25 to each weight of the layer."""
    folder.mkdir(parents=True, exist_ok=True)
    halves = {"lora_A": torch.full((2, 32), 0.5), "lora_B": torch.full((32, 2), 0.5)}
    save_file(
        {f"base_model.model.{layer}.{k}.weight": w for k, w in halves.items()}, folder / "adapter_model.safetensors"
    )
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 1, "base_model_name_or_path": base and str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))


def test_ofts_adapter_folder_is_applied_once_with_the_heads_beside_it(tmp_path):
    base = published_checkpoint(tmp_path / "base", "common")
    tuned = published_checkpoint(tmp_path / "tuned", "libero_l1", without=("model", "config"), record=False)
    merged = published_checkpoint(tmp_path / "merged", "libero_l1", record=False)
    for folder in (tuned, merged):
        write_adapter(folder / "lora_adapter", base)
    unchanged = weights_of(merged, preset="oft")
    assert torch.equal(unchanged[f"{QUERY}.weight"], weights_of(base, unnorm_key="bridge_orig")[f"{QUERY}.weight"])
    expected = unchanged | {f"{QUERY}.weight": unchanged[f"{QUERY}.weight"] + 0.25}
    for path in (tuned, tuned / "lora_adapter"):
        torch.testing.assert_close(weights_of(path, preset="oft"), expected, atol=0, rtol=0)

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"unmerged LoRA adapter, and its base cannot be opened.*model\.base_path"):
        load_policy(tuned, preset="oft")
    torch.testing.assert_close(weights_of(tuned, preset="oft", base_path=moved), expected, atol=0, rtol=0)

    # An adapter that was trained through the token head does not get its base's L1 head.
    for file in tuned.glob("*.pt"):
        file.unlink()
    assert load_policy(tuned, preset="oft", base_path=merged).module.action_head is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"init_lora_weights": "pissa"}, "uses init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"layer": "language_model.nowhere"}, "does not fit its base at language_model.nowhere"),
        ({"layer": "language_model.lm_head"}, "does not fit its base at language_model.lm_head"),
    ],
)
def test_an_adapter_that_would_be_merged_wrongly_is_refused(tiny_checkpoint, tmp_path, changes, cause):
    write_adapter(tmp_path / "adapter", tiny_checkpoint, **changes)
    with pytest.raises(InputError, match=cause):
        load_policy(tmp_path / "adapter", preset="simplevla")


@pytest.mark.parametrize(
    ("file", "named", "advice"),
    [
        ("global_step_5/actor/model_world_size_8_rank_0.pt", "global_step_5/actor", "verl.model_merger merge"),
        ("global_step_5/actor/dcp_checkpoint/__0_0.distcp", "global_step_5", "convert_pt_to_hf"),
        ("global_step_5/actor/model_state_dict/full_weights.pt", "global_step_5/actor", "convert_pt_to_hf"),
        ("global_step_5/actor/huggingface/model.safetensors", "global_step_5/actor", "inside it"),
        ("actor/global_step_24/config.json", "actor", "such as"),
        ("run/run.json", "run", "has saved no checkpoint"),
        ("run/run.json", "run/checkpoints/best", "has no best checkpoint"),
        ("run/run.json", "run/checkpoints/step_000003", "it was pruned"),
    ],
)
def test_a_folder_around_a_checkpoint_is_named_for_what_it_is(tmp_path, refusal, file, named, advice):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("{}")
    assert advice in refusal("export", named, "out")


def test_head_checkpoints_without_a_step_are_read_and_other_names_are_refused(tmp_path):
    folder = published_checkpoint(tmp_path / "l1", "libero_l1", record=False)
    expected = weights_of(folder, preset="oft")
    for file in folder.glob("*.pt"):
        file.rename(folder / f"{file.name.partition('--')[0]}--checkpoint.pt")
    torch.testing.assert_close(weights_of(folder, preset="oft"), expected, atol=0, rtol=0)
    (folder / "action_head--checkpoint.pt").rename(folder / "action_head.pth")
    with pytest.raises(InputError, match=r"action_head\.pth would not be read"):
        load_policy(folder, preset="oft")


def test_pickled_weights_are_to_be_converted(tiny_foreign, tmp_path):
    folder = shutil.copytree(tiny_foreign, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors*"))
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match="safe_serialization=True"):
        load_policy(folder, preset="simplevla")


def test_an_adapter_beside_weights_is_applied_asked_about_or_announced(tmp_path):
    def query(path, **settings):
        return weights_of(path, **settings)[f"{QUERY}.weight"]

    clone = published_checkpoint(tmp_path / "clone", "libero_discrete", record=False)
    expected = query(clone, preset="rlinf") + 0.25
    write_adapter(clone / "lora_adapter", "/gone")
    cached = shutil.copytree(clone, tmp_path / "models--RLinf--RLinf-OpenVLAOFT-LIBERO-90-Base-Lora/snapshots/c")
    assert torch.equal(query(cached), expected) and torch.equal(query(clone, preset="rlinf", base_path=clone), expected)
    with pytest.raises(InputError, match=r"on top.*base_path"):
        load_policy(clone, preset="rlinf")
    assert "lora_adapter/ is not applied" in open_checkpoint(ModelSettings(path=str(clone), preset="oft")).describe()
