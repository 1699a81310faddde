"""`vla-rl export`."""

import errno
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from helpers import SHIPPED, fingerprint, published_checkpoint, python, save_policy
from vla_rl import load_policy
from vla_rl.checkpoints import shards
from vla_rl.cli import main

OUTPUT = """
import numpy as np, torch, vla_rl
def output(policy):
    rng, size = np.random.default_rng(0), policy.platform.image_size
    images = rng.integers(256, size=(len(policy.cameras), size, size, 3), dtype=np.uint8)
    seen = vla_rl.platforms.Observation(images, rng.random(policy.platform.proprio_size), "pick up the red block")
    return policy.module(**policy.processor([seen], policy.device))[0].detach()  # logits, or the L1 head's actions
"""


def export(*arguments):
    return main(["export", *map(str, arguments)])


def test_a_runs_export_gives_the_same_logits_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FILE_BYTES", 300_000)
    exec(OUTPUT, scope := {})
    kinds = {"nostop": {"stop_token": False}, "l1": {"head": "l1"}, "openvla": {"kind": "openvla"}}
    expected = {}
    for name, kind in kinds.items():
        policy, step = (
            load_policy(SHIPPED, "tabletop", adapt=True, **kind),
            tmp_path / "run" / "checkpoints" / "step_000002",
        )
        for weight in policy.module.parameters():
            weight.data *= 1 + 1e-4  # as training would: by less than bf16 can hold
        (step / "resume").mkdir(parents=True)
        save_policy(policy, step)
        policy.checkpoint.write_record(step, {"env.max_steps": 9})
        (step.parent / "step_best").mkdir()  # a user's own, which is not the latest
        before = fingerprint(tmp_path / "run")
        assert export(tmp_path / "run", tmp_path / name) == 0
        assert fingerprint(tmp_path / "run") == before
        shutil.rmtree(tmp_path / "run")
        expected[name] = scope["output"](policy)
        assert not (tmp_path / name / "resume").exists() and len(list((tmp_path / name).glob("*.safetensors"))) > 2
        assert json.loads((tmp_path / name / "vla_rl.json").read_text())["trained_with"] == {"env.max_steps": 9}
    python(OUTPUT + f"torch.save({{n: output(vla_rl.load_policy(n)) for n in {list(kinds)}}}, 'out')", cwd=tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "out"), expected, atol=0, rtol=0)


def test_the_layout_is_the_published_one_without_its_code(tmp_path):
    source, exported = published_checkpoint(tmp_path / "source", "aloha_film_l1"), tmp_path / "new" / "export"
    (source / "modeling_prismatic.py").write_text("raise SystemExit")
    assert export(source, exported, "model.platform=aloha", "--precision", "bf16", "model.num_images=3") == 0

    def shapes(folder, pattern, load):
        weights = {name.removeprefix("module."): w for f in folder.glob(pattern) for name, w in load(f).items()}
        assert weights and (folder == source or {weight.dtype for weight in weights.values()} == {torch.bfloat16})
        return {name: weight.shape for name, weight in weights.items()}

    assert shapes(exported, "*.safetensors", load_file) == shapes(source, "*.safetensors", load_file)
    for part in ("action_head", "proprio_projector", "vision_backbone"):
        pattern = f"{part}--*_checkpoint.pt"
        assert shapes(exported, pattern, torch.load) == shapes(source, pattern, torch.load)
    for name in ("dataset_statistics", "tokenizer", "tokenizer_config", "preprocessor_config", "processor_config"):
        theirs = json.loads((source / f"{name}.json").read_text())
        assert json.loads((exported / f"{name}.json").read_text()) == {
            k: theirs[k] for k in theirs.keys() - {"auto_map"}
        }
    assert not list(exported.glob("*.py")) and "auto_map" not in (exported / "config.json").read_text()

    inputs = np.zeros((3, 224, 224, 3), np.uint8), "lift it", np.zeros(14)
    ours, theirs = load_policy(exported, precision="bf16"), load_policy(source, "aloha", None, 3, precision="bf16")
    assert np.array_equal(ours.predict(*inputs), theirs.predict(*inputs))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((SHIPPED, "full"), "not an empty folder"),
        ((SHIPPED, "full/file"), "not an empty folder"),
        ((SHIPPED, "full/file/below"), "Cannot write in"),
        (("full", "new"), "has no config.json"),
        ((SHIPPED, "new", "train.lr=1"), "Unknown key 'train.lr'"),
    ],
)
def test_bad_input_changes_nothing(tmp_path, refusal, arguments, cause):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "file").write_text("mine")
    assert cause in refusal("export", *arguments)


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shards, "save_file", fail)
        assert export(SHIPPED, tmp_path / "new") == 1 and "No space left" in capsys.readouterr().err
        patch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1000))
        assert export(SHIPPED, tmp_path / "new") == 2 and "GB free" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    assert export(SHIPPED, tmp_path) == 0 and (tmp_path / "config.json").exists()  # an empty folder will do
