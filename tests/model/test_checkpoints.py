"""Finding checkpoints, and refusing the wrong ones by name."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from helpers import SHIPPED, python, random_checkpoint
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
        ({"kind": "openvla"}, "'openvla' are not built yet"),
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
    with pytest.raises(InputError, match="trained for the 'tabletop' platform"):
        load_policy(SHIPPED, platform="libero")


SHARD = "model-00001-of-*"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "action_head--150000_checkpoint.pt").touch(), "continuous action head"),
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
        (lambda f: (f / "vla_rl.json").write_text('{"format_version": 2}'), "Upgrade vla-rl"),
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


def serve_hub(folder, fetched):
    """The few routes of the Hub that a download uses, on loopback."""
    files, commit = {file.name: file.read_bytes() for file in folder.iterdir()}, "a" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            if "/resolve/" in path:
                name = path.rpartition("/")[2]
                body = files[name]
                fetched.add(name)
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                    for n, b in files.items()
                ]
                body = json.dumps(entries).encode()
            else:
                body = json.dumps(
                    {"id": "lab/tiny", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
                ).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def test_a_hub_id_is_checked_before_its_weights_are_fetched_and_then_loads_offline(tmp_path):
    source, fetched = random_checkpoint(tmp_path / "source"), set()
    (source / "modeling_prismatic.py").write_text("raise SystemExit")
    env = {"HF_HOME": tmp_path / "hf", "HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_TELEMETRY": 1}
    load = "import vla_rl; print(vla_rl.load_policy('lab/tiny', unnorm_key={!r}).platform.name)"
    with serve_hub(source, fetched) as server:
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        assert "no unnorm_key 'wrong'" in python(load.format("wrong"), env=env, code=1).stderr
        assert fetched and all(name.endswith(".json") for name in fetched)
        assert python(load.format(None), env=env).stdout == "libero\n"
        server.shutdown()
    assert "modeling_prismatic.py" not in fetched
    assert python(load.format(None), env=env | {"HF_HUB_OFFLINE": 1}).stdout == "libero\n"
