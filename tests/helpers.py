"""What several test files share."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"  # reference data that is not part of the project
GOLDENS = SHARED / "model" / "goldens"
SHIPPED = ROOT / "envs" / "tabletop" / "checkpoint"
PLUGINS = Path(__file__).parent / "plugins"


def hostile(notes, *faults):
    """The environment that injects these faults of tests/hostile/sitecustomize.py."""
    return {"PYTHONPATH": Path(__file__).parent / "hostile", "INJECT": ",".join(faults), "INJECT_NOTES": notes}


def need(present, reason):
    """Skips a test whose prerequisite is missing. In CI, which must have them all, it fails instead."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def golden(name):
    need(GOLDENS.is_dir(), "the reference data in ../shared is absent")
    return json.loads((GOLDENS / name).read_text()) if name.endswith(".json") else np.load(GOLDENS / name)


def add_record(folder, platform=None, **changes):
    """Writes vla_rl.json, with the settings that a published checkpoint's files do not show."""
    settings = {"kind": "openvla_oft", "attention": "bidirectional", "stop_token": True, "num_images": 1} | changes
    (folder / "vla_rl.json").write_text(json.dumps({"format_version": 1, **settings}))
    if platform:
        (folder / "platform.yaml").write_text(f"base: {platform}\nname: {platform}\n")


def published_checkpoint(folder, variant, without=(), record=True):
    """A tiny checkpoint in the published layout. Without `record` it has no vla_rl.json, like the original."""
    need(GOLDENS.is_dir(), "the reference data in ../shared is absent")
    folder.mkdir(exist_ok=True)
    for part in ("common", variant):
        for file in (SHARED / "model" / "checkpoints" / part).iterdir():
            if not file.name.startswith(without):
                shutil.copyfile(file, folder / file.name)
    if record and variant == "common":
        add_record(folder, kind="openvla", attention="causal", stop_token=False)
    elif record:
        add_record(folder, "aloha" if variant.startswith("aloha") else None)
    return folder


def random_checkpoint(
    folder, actions=7, proprio=8, key="libero_spatial_no_noops", image_size=224, record=True, platform=None
):
    """The published layout with small random weights, made without ../shared. `platform` is saved with it."""
    import torch
    from huggingface_hub import save_torch_state_dict

    from vla_rl.models.openvla_oft.configuration import PUBLISHED_KEYS, OpenVLAOFTConfig
    from vla_rl.models.openvla_oft.modeling import OpenVLAOFT

    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "preprocessor_config.json"):
        shutil.copyfile(SHIPPED / name, folder / name)
    config = json.loads((SHIPPED / "config.json").read_text()) | {"image_sizes": [image_size] * 2}
    config["timm_model_kwargs"] = [tower | {"patch_size": 56} for tower in config["timm_model_kwargs"]]
    config["text_config"]["initializer_range"] = 0.2
    (folder / "config.json").write_text(json.dumps(config))

    def bounds(size):
        return {"q01": [-0.5] * size, "q99": [0.5] * size, "min": [-1] * size, "max": [1] * size}

    statistics = {"action": bounds(actions) | {"mask": [True] * (actions - 1) + [False]}, "proprio": bounds(proprio)}
    (folder / "dataset_statistics.json").write_text(json.dumps({key: statistics}))
    torch.manual_seed(0)
    model = OpenVLAOFT(OpenVLAOFTConfig(**{name: config[name] for name in PUBLISHED_KEYS}))
    save_torch_state_dict(model.bfloat16().state_dict(), folder, max_shard_size="200KB")
    if record:
        add_record(folder, platform)
    return folder


def save_policy(policy, folder):
    """Saves a checkpoint as the ranks would."""
    from huggingface_hub import save_torch_state_dict

    folder.mkdir(exist_ok=True)
    policy.save_config_files(folder)
    save_torch_state_dict(policy.module.state_dict(), folder)


def devices():
    import torch

    return ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def run(*command, env=None, code=0, cwd=None):
    """Runs a program as a user would, with no standard input."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ
        | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def vla_rl(*arguments, **options):
    return run(Path(sys.executable).with_name("vla-rl"), *arguments, **options)


def call_main(*arguments, env=None, code=0, cwd=None):
    """Like `vla_rl`, but in the test's own process, which saves importing torch again. It must not start Ray."""
    from vla_rl.cli import main
    from vla_rl.driver import supervisor

    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in (env or {}).items()}),
        mock.patch.object(supervisor, "private_ray", lambda *_: pytest.fail("Ray was started")),
        contextlib.chdir(cwd or "."),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = main(list(map(str, arguments)))
    assert status == code, out.getvalue() + err.getvalue()
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def in_process(*arguments, **options):
    """Runs a job in the test's own process, without Ray."""
    return call_main(*arguments, "in_process=true", **options)


def example(script, *arguments, **options):
    return run(ROOT / "examples" / script, *arguments, **options)


def simplevla_line(name, **changes):
    """A real command line of SimpleVLA-RL. `changes` replace the values of the keys that end like them."""
    file = SHARED / "simplevla" / f"{name}.args"
    need(file.is_file(), "the reference data in ../shared is absent")
    pairs = [line.split("=", 1) for line in file.read_text().split()]
    assert set(changes) <= {key.rpartition(".")[2] for key, _ in pairs}
    return [f"{key}={changes.get(key.rpartition('.')[2], value)}" for key, value in pairs]


def python(source, **options):
    return run(sys.executable, "-c", source, **options)


def read_results(folder):
    return json.loads((folder / "results.json").read_text())


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def checkpoint_names(folder):
    return sorted(path.name for path in (folder / "checkpoints").glob("step_*"))


def fingerprint(folder):
    return {
        file.relative_to(folder): file.read_bytes()
        for file in folder.rglob("*")
        if file.is_file() and file.suffix != ".pyc"
    }
