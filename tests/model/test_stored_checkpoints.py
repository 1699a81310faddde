"""Saved checkpoints: their hashes and permissions, and reading them while their run goes on."""

import json
import os
import shutil
import signal
import stat
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from helpers import SHIPPED, python, run
from vla_rl import InputError, load_policy
from vla_rl.checkpoint import MERGED_LORA
from vla_rl.checkpoints import shards
from vla_rl.checkpoints.opening import open_checkpoint, reopen_checkpoint
from vla_rl.cli import main
from vla_rl.config.model import ModelSettings
from vla_rl.platforms import Observation
from vla_rl.storage.manifest import HASHES, Manifest, hash_file, write_manifest
from vla_rl.storage.readers import delete_unless_held


def opened(path, **settings):
    return open_checkpoint(ModelSettings(path=str(path), **settings))


def seal(folder):
    """As a run does, once the ranks have written their files."""
    (folder / "resume").mkdir()
    files = {file.name: hash_file(file) for file in folder.iterdir() if file.is_file()}
    write_manifest(folder, Manifest(step=1, scheduled=True, progress={}, files=files))
    return folder


@pytest.fixture
def step(tmp_path):
    return seal(shutil.copytree(SHIPPED, tmp_path / "run" / "checkpoints" / "step_000001"))


def zero_a_block(file):
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(4096))


def save_adapter(base, folder, spread=1e-3):
    from vla_rl.checkpoints.lora import Adapter

    checkpoint = opened(base, lora_rank=4, lora_alpha=6)
    policy = checkpoint.load()
    adapter, generator = Adapter.new(policy), torch.Generator().manual_seed(0)
    weights = {name: weight.data for name, weight in adapter.weights().items()}
    for name in filter(lambda name: ".lora_B." in name, weights):
        weights[name].normal_(std=spread, generator=generator)
    folder.mkdir()
    policy.save_config_files(folder)
    save_file(weights, folder / "adapter_model.safetensors")
    checkpoint.write_record(folder, base=checkpoint.as_base(checkpoint.sha256()))
    return seal(folder)


@pytest.mark.parametrize("lost", ["resume", HASHES], ids=["after pruning", "as earlier releases saved it"])
def test_every_command_refuses_changed_weights_by_name(step, lost, refusal):
    shutil.rmtree(step / lost) if lost == "resume" else (step / lost).unlink()
    zero_a_block(step / "model.safetensors")
    cause = f"{step / 'model.safetensors'} has changed since it was saved"
    for job in ("eval", "train", "sft"):
        assert cause in refusal(job, "tabletop", f"model.path={step}")
    assert cause in refusal("export", step, "out") and cause in refusal("serve", step, "--port", "0")
    with pytest.raises(InputError, match=cause):
        load_policy(step.parent.parent)


def test_an_adapter_and_its_base_are_both_checked_in_one_read_each(step, tmp_path, monkeypatch):
    adapter, reads, real_open = save_adapter(step, tmp_path / "adapter"), Counter(), Path.open

    class Counting:
        def __init__(self, file):
            self.file, self.stream = file, real_open(file, "rb")

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.stream.close()

        def read(self, size):
            reads[self.file] += len(block := self.stream.read(size))
            return block

    with monkeypatch.context() as patch:
        checkpoint = opened(adapter)
        patch.setattr(Path, "open", lambda file, *how, **more: Counting(file) if how == ("rb",) else real_open(file))
        checkpoint.fetch_weights()
        checkpoint.sha256()
    for file in (adapter / "adapter_model.safetensors", step / "model.safetensors"):
        assert 1 <= reads[file] / file.stat().st_size < 1.5
        content = file.read_bytes()
        zero_a_block(file)
        with pytest.raises(InputError, match=f"{file} has changed"):
            load_policy(adapter)
        file.write_bytes(content)


def test_a_config_file_that_was_edited_on_purpose_is_accepted_once_its_line_is_deleted(step):
    file = step / "dataset_statistics.json"
    statistics = json.loads(file.read_text())
    file.write_text(json.dumps(statistics | {"mine": statistics["tabletop"]}))
    with pytest.raises(InputError, match=f"delete the line for dataset_statistics.json in {step / HASHES}"):
        opened(step)
    lines = [line for line in (step / HASHES).read_text().splitlines() if file.name not in line]
    (step / HASHES).write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    assert opened(step, unnorm_key="mine").settings.unnorm_key == "mine"
    (step / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"preprocessor_config\.json is missing"):
        opened(step)


@pytest.mark.parametrize(("line", "cause"), [("hello", "line 1"), (f"{'0' * 64}  ../other", "its own folder")])
def test_a_bad_list_of_hashes_is_named(step, line, cause):
    (step / HASHES).write_text(line)
    with pytest.raises(InputError, match=f"{HASHES}.*{cause}"):
        opened(step)


def test_an_export_has_hashes_and_survives_what_the_original_loader_writes_into_it(tmp_path):
    assert main(["export", str(SHIPPED), str(tmp_path)]) == 0
    run("sha256sum", "--check", HASHES, cwd=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "a.B"}}, indent=2))
    opened(tmp_path).fetch_weights()
    zero_a_block(shard := next(tmp_path.glob("*.safetensors")))
    with pytest.raises(InputError, match=f"{shard.name} has changed"):
        load_policy(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_action_bins": 128}, indent=2))
    with pytest.raises(InputError, match=r"config\.json has changed"):
        opened(tmp_path)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_follows_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        adapter = save_adapter(SHIPPED, tmp_path / "adapter")
        assert main(["export", str(adapter), str(tmp_path / "export")]) == 0
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*") if file.is_file()} == {mode}


def test_sigterm_in_an_export_leaves_nothing_behind(tmp_path, monkeypatch):
    def save_and_be_stopped(*arguments):
        save_file(*arguments)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(shards, "save_file", save_and_be_stopped)
    assert main(["export", str(SHIPPED), str(tmp_path / "out")]) == 143
    assert not list(tmp_path.iterdir())


def logits(path, precision):
    policy = load_policy(path, precision=precision)
    frames = np.random.default_rng(0).integers(256, size=(8, 1, 32, 32, 3), dtype=np.uint8)
    seen = [Observation(frame, np.zeros(4), "pick up the red block") for frame in frames]
    return policy.module(**policy.processor(seen, policy.device)).logits.detach()


def test_the_export_of_a_small_lora_update_acts_as_the_run_in_bf16(tmp_path):
    def export(source, name, *options):
        assert main(["export", str(source), str(tmp_path / name), *options]) == 0
        return tmp_path / name

    base = export(SHIPPED, "base", "--precision", "bf16")
    first = save_adapter(base, tmp_path / "first", spread=1e-4)
    full, half = export(first, "float32"), export(first, "bf16", "--precision", "bf16")
    second = save_adapter(full, tmp_path / "second", spread=1e-4)
    pairs = [(first, full), (first, half), (first, export(full, "again", "--precision", "bf16"))]
    for run_folder, exported in [*pairs, (second, export(second, "both"))]:
        of_run, of_base = logits(run_folder, "float32"), logits(base, "float32")
        assert (logits(exported, "float32") - of_run).norm() < 0.2 * (of_base - of_run).norm()
    of_run = logits(first, "bf16")
    assert torch.equal(logits(full, "bf16"), of_run)
    zero_a_block(full / MERGED_LORA)
    with pytest.raises(InputError, match=f"{MERGED_LORA} has changed"):
        load_policy(full)
    for name in (MERGED_LORA, HASHES):
        (full / name).unlink()
    assert not torch.equal(logits(full, "bf16"), of_run)


def test_a_run_does_not_prune_the_checkpoint_that_another_command_has_open(step):
    trash = step.with_name(".trash")
    prune = f"from vla_rl.storage.readers import *; delete_unless_held(Path({str(step)!r}), Path({str(trash)!r}))"
    (step.parent / "best").symlink_to(step.name)
    checkpoint = opened(step.parent / "best")
    python(prune)
    policy = checkpoint.load_for_acting()
    python(prune)
    assert not step.exists() and not trash.exists()
    assert policy.predict(np.zeros((32, 32, 3), np.uint8), "pick", np.zeros(4)).shape == (4, 4)


def test_a_checkpoint_that_is_deleted_anyway_is_reported_as_pruned(step):
    checkpoint = opened(step)
    delete_unless_held(step, step.with_name(".trash"))  # a run's own hold does not count
    in_a_rank = lambda: reopen_checkpoint(step, checkpoint.settings, checkpoint.platform)  # noqa: E731
    for use in (checkpoint.fetch_weights, checkpoint.sha256, checkpoint.load, in_a_rank):
        with pytest.raises(InputError, match=r"was deleted while it was being opened\. A run prunes"):
            use()
