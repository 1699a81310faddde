"""Finding checkpoints, and refusing the wrong ones by name."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from helpers import SHIPPED, published_checkpoint
from vla_rl import InputError, load_policy


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "copy")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_settings_that_no_file_records_are_printed(tiny_checkpoint, capsys):
    load_policy(tiny_checkpoint, unnorm_key="libero_spatial")
    printed = capsys.readouterr().err
    assert "kind=openvla_oft attention=bidirectional" in printed and "unnorm_key=libero_spatial_no_noops" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"unnorm_key": "libero_goal"}, "no unnorm_key 'libero_goal'.*present: libero_spatial_no_noops"),
        ({"kind": "pi0"}, "'pi0' are not built yet"),
        ({"attention": "both"}, "'bidirectional' or 'causal'"),
        ({"platform": "aloha"}, "does not fit this robot.*7 action dimensions.*14"),
        ({"platform": "libro"}, "Did you mean 'libero'"),
        ({"num_images": 3}, "only these cameras"),
        ({"use_proprio": True}, "no proprio projector"),
        ({"precision": "fp8"}, "float32, bf16"),
    ],
)
def test_wrong_arguments(tiny_checkpoint, arguments, cause):
    with pytest.raises(InputError, match=cause):
        load_policy(tiny_checkpoint, **arguments)


def test_a_saved_platform_is_binding():
    with pytest.raises(InputError, match=r"trained with action_size=4.*model\.adapt=true"):
        load_policy(SHIPPED, platform="libero")


SHARD = "model-00001-of-*"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "noisy_action_projector--1_checkpoint.pt").touch(), "diffusion head"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json as JSON"),
        (lambda f: edit_json(f / "config.json", model_type="llama"), "is not OpenVLA's"),
        (lambda f: edit_json(f / "config.json", text_config={"hidden_size": 32}), "do not fit its config.json"),
        (lambda f: edit_json(f / "config.json", timm_model_ids=["hf-hub:a/b"] * 2), "timm's own ViTs"),
        (lambda f: edit_json(f / "config.json", timm_model_kwargs=[{"checkpoint_path": "x"}] * 2), "timm's own ViTs"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda f: (f / "dataset_statistics.json").unlink(), "no dataset_statistics.json"),
        (lambda f: next(f.glob(SHARD)).unlink(), "lacks model-00001"),
        (lambda f: os.truncate(next(f.glob(SHARD)), 5000), "cut short"),
        (lambda f: (f / "vla_rl.json").write_text('{"format_version": 99}'), "Upgrade vla-rl"),
        (lambda f: (f / "vla_rl.json").write_text('{"format_version": 1, "kind": "a.py:b"}'), "If you trust it"),
    ],
)
def test_damaged_or_foreign_folders(folder, damage, cause):
    damage(folder)
    with pytest.raises(InputError, match=cause):
        load_policy(folder)


def test_nothing_that_a_checkpoint_brings_is_run(folder, tmp_path):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return marker.touch, ()

    (folder / "modeling_prismatic.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "modeling_prismatic.Config"})
    load_policy(folder)
    torch.save({"fc1.weight": Payload()}, folder / "proprio_projector--1_checkpoint.pt")
    with pytest.raises(InputError, match="other than tensors"):
        load_policy(folder)
    assert not marker.exists()


def test_a_mistyped_folder_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for path in ("runs/typo", "/no/such/folder", "./a/b"):
        with pytest.raises(InputError, match="does not exist"):
            load_policy(path)


def test_what_simplevla_rl_saves_loads_with_its_source_as_a_fallback(tmp_path):
    """One float32 file with the proprio projector in it, a config spelt out in full, and no statistics or processor."""
    source = published_checkpoint(tmp_path / "sft", "aloha_discrete")
    original, saved = load_policy(source, "aloha"), tmp_path / "actor" / "global_step_24"
    saved.mkdir(parents=True)
    save_file(original.module.state_dict(), saved / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(source / name, saved / name)
    spelt_out = original.module.language_model.config.to_dict() | {"rope_theta": 10000.0, "rope_scaling": None}
    edit_json(saved / "config.json", text_config=spelt_out, torch_dtype="float32", use_proprio=True, proprio_dim=14)

    with pytest.raises(InputError, match=r"model\.fallback_path"):
        load_policy(saved, "aloha", "tiny_aloha", preset="simplevla")
    inputs = np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8), "lift it", np.zeros(14)
    expected = original.predict(*inputs)
    assert np.array_equal(load_policy(saved, preset="simplevla", fallback_path=source).predict(*inputs), expected)
    shutil.copyfile(source / "dataset_statistics.json", saved / "dataset_statistics.json")
    assert np.array_equal(load_policy(saved, preset="simplevla").predict(*inputs), expected)
