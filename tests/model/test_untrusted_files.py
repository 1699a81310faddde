"""Damaged and oversized files are named by the driver, and nothing in them runs."""

import io
import json
import math
import os
import pickle
import shutil
import zipfile
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from helpers import SHARED, SHIPPED, golden
from vla_rl import InputError, load_policy
from vla_rl.models.openvla_oft import shards
from vla_rl.models.openvla_oft.pt_files import read_state_dict
from vla_rl.storage import pickles
from vla_rl.utils import limits

SHARD, MODULE = "model.safetensors", "proprio_projector--1_checkpoint.pt"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4925122448\n"


@pytest.fixture
def folder(tmp_path):
    """The shipped policy, with its proprio projector in a .pt file of its own."""
    folder = shutil.copytree(SHIPPED, tmp_path / "copy")
    weights = load_file(SHIPPED / SHARD)
    names = [name for name in weights if name.startswith("proprio_projector.")]
    torch.save(
        {name.replace("proprio_projector", "module"): weights.pop(name).clone() for name in names}, folder / MODULE
    )
    save_file(weights, folder / SHARD)
    return folder


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(ours, dict(theirs), atol=0, rtol=0)


def test_the_published_pt_files_read_as_torch_reads_them():
    golden("tokens.json")
    files = list((SHARED / "model" / "checkpoints").glob("*/*.pt"))
    assert len(files) == 6
    for file in files:
        assert_same(read_state_dict(file), torch.load(file))


def test_state_dicts_views_and_parameters_are_read_with_no_unpickler(tmp_path, monkeypatch):
    whole = torch.randn(300, 300)
    saved = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.LayerNorm(3)).half().state_dict()
    saved.update(turned=whole.T, part=whole[5:, ::7], empty=torch.zeros(0, 3), scalar=torch.tensor(1.0).double())
    saved["parameter"] = torch.nn.Parameter(torch.randn(3).bfloat16())
    torch.save(saved, tmp_path / MODULE)
    for module, name in ((torch, "load"), (pickle, "load"), (pickle, "loads"), (pickle, "Unpickler")):
        monkeypatch.delattr(module, name)
    tensors = read_state_dict(tmp_path / MODULE)
    monkeypatch.undo()
    assert_same(tensors, saved)


@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_changed_pickle_is_read_or_refused_and_never_crashes(tmp_path_factory, changes):
    file, original = tmp_path_factory.getbasetemp() / MODULE, io.BytesIO()
    torch.save(torch.nn.Linear(2, 3).state_dict(), original)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            content = bytearray(source.read(name))
            for place, byte in changes if name.endswith("data.pkl") else ():
                content[place % len(content)] = byte
            target.writestr(name, content)
    try:
        assert sum(tensor.clone().numel() for tensor in read_state_dict(file).values()) <= 12
    except InputError as error:
        assert str(file) in str(error)


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [(b"N" + b"\x85" * 2000 + b".", "more than 1,000 opcodes"), (b"F" + b"x" * 10**5 + b"\n.", "could not convert")],
    ids=["deep nesting", "long argument"],
)
def test_a_large_pickle_gets_a_short_error(tmp_path, monkeypatch, pickled, cause):
    monkeypatch.setattr(pickles, "MAX_OPCODES", 1000)
    with zipfile.ZipFile(tmp_path / MODULE, "w") as archive:
        archive.writestr("a/data.pkl", pickled)
    with pytest.raises(InputError, match=cause) as error:
        read_state_dict(tmp_path / MODULE)
    assert len(str(error.value)) < 1000


def test_any_damaged_byte_in_the_zip_headers_of_a_storage_is_read_or_named(tmp_path):
    torch.save({"weight": torch.ones(2)}, file := tmp_path / MODULE)
    whole, refused = file.read_bytes(), 0
    for name in (whole.index(b"/data/0"), whole.rindex(b"/data/0")):  # in the entry, and in the directory
        for place in range(name - len(file.stem) - 46, name + 7):
            file.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
            try:
                assert read_state_dict(file)["weight"].tolist() == [1, 1]
            except InputError:
                refused += 1
    assert refused


def test_a_shard_in_several_mappings_equals_the_shard_in_one(monkeypatch):
    monkeypatch.setattr(shards, "_MIN_MAPPING_BYTES", 20_000)
    monkeypatch.setattr(shards, "safe_open", opens := mock.Mock(wraps=shards.safe_open))
    assert_same(shards.map_shard(SHIPPED / SHARD), load_file(SHIPPED / SHARD))
    assert 1 < sum(call.kwargs["framework"] == "pt" for call in opens.call_args_list) <= 4


@pytest.mark.parametrize("name", [SHARD, MODULE])
def test_weights_that_are_cut_short_a_pointer_or_missing_are_named_before_any_worker(folder, name, refusal):
    file, command = folder / name, ("eval", "tabletop", f"model.path={folder}")
    size = file.stat().st_size
    wanted = f"{size:,}" if name == SHARD else f"more than {sum(t.nbytes for t in torch.load(file).values()):,}"
    os.truncate(file, size // 2)
    assert f"{name} is cut short: it has {size // 2:,} bytes, and should have {wanted}." in refusal(*command)
    for size in (100, 3, 0):
        os.truncate(file, size)
        assert f"{name} is cut short: it has {size} bytes" in refusal(*command)
    file.write_text(POINTER)
    assert f"{name} is a Git LFS pointer" in refusal(*command)
    file.write_text("<html>Too many requests</html>")
    assert "cut short" not in refusal(*command)
    file.unlink()
    file.symlink_to("../blobs/gone")  # as in a Hub cache that was copied without its blobs
    assert f"lacks {name}" in refusal(*command)


def test_a_compressed_pt_file_is_not_inflated(folder):
    with zipfile.ZipFile(folder / MODULE, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(1 << 20))
    with pytest.raises(InputError, match="compressed"):
        load_policy(folder)


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("config.json", "text_config.num_hidden_layers", 10**9, "num_hidden_layers=1000000000: Input should be less"),
        ("config.json", "text_config.hidden_size", "64", "hidden_size='64': Input should be a valid integer"),
        ("config.json", "text_config.num_attention_heads", 7, "must divide hidden_size"),
        ("config.json", "text_config", [], "text_config=[]"),
        ("config.json", "timm_model_kwargs", [{"depth": 10**9}] * 2, "timm_model_kwargs.0.depth"),
        ("config.json", "timm_model_kwargs", [{"patch_size": 64}] * 2, "times patch_size"),
        ("config.json", "timm_model_ids", 2, "timm_model_ids=2"),
        ("config.json", "image_sizes", [], "image_sizes=[]"),
        ("config.json", "n_action_bins", 10**9, "do not fit in vocab_size"),
        ("preprocessor_config.json", "tvf_normalize_params", [{"mean": [0] * 3, "std": [0] * 3}] * 2, "0.std.0=0"),
        ("tokenizer.json", "model.vocab.far", 10**6, "more tokens than the vocab_size"),
        ("tokenizer.json", "model", 1, "tokenizer.json is damaged"),
        ("dataset_statistics.json", "tabletop.action.min", [9] * 4, "malformed under 'action'"),
        ("dataset_statistics.json", "tabletop.action.max", [1, 1, 1, None], "malformed under 'action'"),
        ("dataset_statistics.json", "tabletop.action.mask", [0.5] * 4, "malformed under 'action'"),
        ("dataset_statistics.json", "tabletop.proprio.max", [str(math.inf)] * 4, "malformed under 'proprio'"),
        ("dataset_statistics.json", "tabletop", "none", "have no lists min and max"),
    ],
)
def test_absurd_config_files_are_refused_before_any_worker(folder, refusal, name, place, value, cause):
    branch = content = json.loads((folder / name).read_bytes())
    *parents, key = place.split(".")
    for parent in parents:
        branch = branch[parent]
    branch[key] = value
    (folder / name).write_text(json.dumps(content))
    assert cause in refusal("eval", "tabletop", f"model.path={folder}")


def test_an_oversized_tokenizer_is_not_read(folder):
    os.truncate(folder / "tokenizer.json", limits.JSON_BYTES + 1)
    with pytest.raises(InputError, match=r"tokenizer\.json is past the limit"):
        load_policy(folder)
