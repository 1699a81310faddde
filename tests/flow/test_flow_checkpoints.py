"""Opening, saving and exporting flow checkpoints, and what is refused."""

import os
import shutil

import numpy as np
import pytest
import torch
from flow_cases import CASES, copy_of, edit_json, folder_of, golden, load, observe, open_with
from safetensors.torch import load_file

from helpers import call_main, python
from vla_rl import InputError, Sampling, load_policy
from vla_rl.checkpoints.shards import write_weights
from vla_rl.doctor.policy_contract import PolicyCheck
from vla_rl.models.flow.presets import PRESETS, preset_of_path
from vla_rl.models.flow.settings import PresetName

OURS = ("flow.json", "vla_rl.json", "platform.yaml", "dataset_statistics.json", "tokenizer.json", "vla_rl.sha256")


@pytest.mark.parametrize("case", [case for case in CASES if not case.endswith("v044")])
def test_a_saved_checkpoint_opens_alone_and_exports_in_its_first_layout(case, tmp_path):
    policy, inputs, original = load(case), golden(case)[1][0], folder_of(case)
    before = policy.predict(*inputs)
    policy.module.expert.action_out_proj.bias.data += 0.5
    expected, saved, exported = policy.predict(*inputs), tmp_path / "saved", tmp_path / "exported"
    assert not np.allclose(before, expected, atol=0.01)
    saved.mkdir()
    policy.save_config_files(saved)
    write_weights(policy.module.state_dict(), saved, None)
    call_main("export", saved, exported)
    for folder in (saved, exported):
        np.testing.assert_array_equal(load_policy(folder, unnorm_key="libero_goal").predict(*inputs), expected)

    assert load_file(exported / "model.safetensors").keys() == load_file(original / "model.safetensors").keys()
    for file in exported.iterdir():
        if file.name in (*OURS, "README.md"):
            file.unlink()
    assert {f.relative_to(exported) for f in exported.rglob("*")} == {
        f.relative_to(original) for f in original.rglob("*")
    }
    for name in ("paligemma_tokenizer", "smolvlm_backbone"):
        (tmp_path / name).symlink_to(original.parent / name)
    np.testing.assert_allclose(load(case, exported).predict(*inputs), expected, atol=1e-6)


@pytest.mark.parametrize("case", ["lerobot_smolvla_libero", "lerobot_pi05_aloha", "openpi_pi0_libero"])
def test_a_rollout_executes_the_first_actions_of_the_predicted_chunk(case):
    policy, inputs = load(case, executed_actions=3, denoising_steps=2), golden(case)[1]
    decisions = policy.decide(observe(policy, inputs), [np.random.default_rng(seed) for seed in (5, 6)])
    for decision, arguments, seed in zip(decisions, inputs, (5, 6), strict=True):
        chunk = policy.predict(*arguments, noise=np.random.default_rng(seed).standard_normal((50, 32), np.float32))
        assert len(chunk) == 50
        np.testing.assert_allclose(decision.actions, chunk[:3], atol=1e-4)
    with pytest.raises(InputError, match=r"noise must be finite numbers of shape \(50, 32\)"):
        policy.predict(*inputs[0], noise=np.zeros((50, 7)))


@pytest.mark.parametrize("case", ["lerobot_smolvla_libero", "lerobot_pi05_libero", "lerobot_pi0_libero"])
def test_the_plan_counts_the_parameters_and_the_cached_prefix(case):
    policy = load(case, freeze_vlm=True, denoising_steps=1)
    sizes, weights = policy.checkpoint.sizes(4), list(policy.module.parameters())
    blocks = [*sizes.units, *sizes.rest]
    assert sum(block.count * block.parameters for block in blocks) == sum(map(torch.numel, weights))
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    assert sum(block.count * block.parameters for block in blocks if block.is_trained) == trained
    assert sum(block.count for block in sizes.units) == len(policy.fsdp_units())
    [decision] = policy.decide(observe(policy, golden(case)[1][:1]), sampling=Sampling())
    assert sizes.record_cache == pytest.approx(decision.record.prefix.nbytes, rel=0.15)


@pytest.mark.filterwarnings("error:FSDP2")
@pytest.mark.parametrize(("case", "is_frozen"), [("lerobot_smolvla_libero", False), ("openpi_pi05_libero", True)])
def test_the_contract_of_a_policy(case, is_frozen):
    checkpoint = open_with(folder_of(case), **CASES[case] | {"denoising_steps": 2, "freeze_vlm": is_frozen})
    assert [found for found in PolicyCheck(checkpoint).run() if found[1]] == []


def test_a_hub_id_has_its_preset_and_is_planned_before_its_weights_arrive(tmp_path):
    assert set(PresetName.__args__) == {*PRESETS, "none"}
    assert preset_of_path("RLinf/RLinf-Pi0-LIBERO-Long-SFT") == "rlinf_pi0_libero_long"
    repository = tmp_path / "models--lerobot--pi05_libero_finetuned"
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit := "a" * 40)
    folder = copy_of("lerobot_pi05_libero", repository / "snapshots").rename(repository / "snapshots" / commit)
    (folder / "model.safetensors").unlink()
    source = (
        "import sys; from vla_rl import ModelSettings; from vla_rl.checkpoints.opening import open_checkpoint\n"
        "c = open_checkpoint(ModelSettings(path='lerobot/pi05_libero_finetuned')); s = c.sizes(2)\n"
        "print(c.settings.prompt, c.executed_actions, c.platform.name, 'torch' in sys.modules)\n"
        "print(round(sum(b.count * b.parameters for b in (*s.units, *s.rest)) / 1e9, 2))"
    )
    output = python(source, env={"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 1}).stdout
    assert output.split() == ["task_padded_state", "10", "libero", "False", "3.62"]


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("lerobot_pi05_libero", {"platform": "libero"}, "records prompt, and a guess"),
        ("lerobot_pi05_libero", {"prompt": "task_state"}, "does not record its robot"),
        ("lerobot_pi05_libero", {"platform": "libero", "prompt": "task"}, "reads the state"),
        ("lerobot_pi0_libero", {"platform": "libero", "prompt": "task_state"}, "needs a pi05 model"),
        ("lerobot_pi0_libero", {"platform": "libero", "executed_actions": 51}, "predicts only 50"),
        ("lerobot_pi0_libero", {"platform": "libero", "delta_dims": "0,1"}, r"processors have delta_dims=\[\]"),
        ("lerobot_pi0_libero", {"platform": "libero", "use_proprio": False}, "needs the robot's state"),
        ("lerobot_pi0_libero", {"platform": "aloha"}, "does not fit this robot"),
        ("lerobot_pi0_libero", {"preset": "lerobot_pi05_libero"}, "is a pi0 model, and not pi05"),
        ("openpi_pi0_libero", {"platform": "libero"}, "executed_actions, denoising_steps, num_images, delta_dims"),
        ("openpi_pi05_libero", {"preset": "rlinf_pi05_libero"}, "records denoising_steps,"),
        ("openpi_pi0_libero", {"preset": "rlinf_pi0_libero"}, "It is gated.*model.tokenizer_path"),
        ("openpi_pi0_libero", CASES["openpi_pi0_libero"] | {"delta_dims": "7"}, "must be below 7"),
        ("openpi_pi0_libero", CASES["openpi_pi0_libero"] | {"platform": "bridge", "num_images": 1}, "have 32 proprio"),
    ],
)
def test_settings_are_never_guessed(case, settings, message, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=message):
        open_with(folder_of(case), **settings)


def normalizer(content):
    return next(step for step in content["steps"] if "normalizer" in step["registry_name"])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        *[
            ("config.json", lambda c, key=key: c.update({key: True}), f"has {key}=True")
            for key in (
                "use_visual_memory",
                "use_proprioceptive_memory",
                "adapt_to_pi_aloha",
                "add_image_special_tokens",
            )
        ],
        ("config.json", lambda c: c.update(num_expert_layers=2), "num_expert_layers=2"),
        ("config.json", lambda c: c.pop("chunk_size"), "chunk_size"),
        ("config.json", lambda c: c.update(input_features=3), "not as their original code writes them"),
        ("config.json", lambda c: c.update(vlm_model_name="."), "text_config"),
        ("policy_preprocessor.json", lambda c: c["steps"].append({"registry_name": "crop"}), "the step 'crop'"),
        ("policy_postprocessor.json", lambda c: c["steps"].append({"class": "os.system"}), "the step 'os.system'"),
        ("policy_postprocessor.json", lambda c: c["steps"].clear(), "lacks the step 'unnormalizer_processor'"),
        ("policy_postprocessor.json", lambda c: normalizer(c).pop("state_file"), "different action statistics"),
        (
            "policy_preprocessor.json",
            lambda c: normalizer(c)["config"].update(normalize_observation_keys=[]),
            "leaves the state out",
        ),
        (
            "policy_preprocessor.json",
            lambda c: c["steps"].append({"registry_name": "relative_actions_processor", "config": {"enabled": True}}),
            "after normalising",
        ),
        ("policy_preprocessor.json", lambda c: normalizer(c)["config"]["norm_map"].pop("STATE"), "norm_map"),
    ],
)
def test_unsupported_files_are_refused_by_name(file, change, message, tmp_path):
    folder = copy_of("lerobot_smolvla_libero", tmp_path)
    edit_json(folder / file, change)
    with pytest.raises(InputError, match=message):
        open_with(folder, platform="libero")


def test_missing_statistics_and_wrong_files_are_refused(tmp_path):
    folder, smolvla = copy_of("lerobot_pi0_libero", tmp_path), folder_of("lerobot_smolvla_libero")
    with pytest.raises(InputError, match="is not the tokenizer of this pi0 model"):
        open_with(folder, platform="libero", tokenizer_path=str(tmp_path / "smolvlm_backbone"))
    edit_json(folder / "config.json", lambda content: content.update(image_resolution=[112, 112]))
    with pytest.raises(InputError, match=r"(?s)do not fit the model.*position_embedding"):
        load_policy(folder, "libero")
    for name in ("policy_preprocessor.json", "policy_postprocessor.json"):
        edit_json(folder / name, lambda content: normalizer(content).pop("state_file"))
    with pytest.raises(InputError, match="has no statistics"):
        open_with(folder, platform="libero")
    shutil.copyfile(smolvla / "model.safetensors", folder / "model.safetensors")
    with pytest.raises(InputError, match="weights lack the tensor"):
        open_with(folder, platform="libero")
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(InputError, match="is cut short: it has 100,000 bytes"):
        open_with(folder, platform="libero")
    (folder / "model.safetensors").write_bytes(b"no tensors")
    with pytest.raises(InputError, match="is damaged"):
        open_with(folder, platform="libero")


def test_an_export_writes_nothing_outside_its_folder(tmp_path):
    folder = copy_of("lerobot_pi05_aloha", tmp_path)

    def escape(content):
        step = next(step for step in content["steps"] if "artifacts" in step)
        step["artifacts"]["tokenizer_name"] = "../outside"

    edit_json(folder / "policy_preprocessor.json", escape)
    done = call_main("export", folder, tmp_path / "export", "model.platform=aloha", "model.prompt=task_state", code=2)
    assert "outside it" in done.stderr and not (tmp_path / "outside").exists()
