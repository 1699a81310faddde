"""`vla-rl push` and `export --push`: the real client, against a stand-in for the Hub on loopback."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from helpers import ROOT, SHARED, SHIPPED, call_main, fingerprint, in_process, need, vla_rl
from vla_rl import load_policy
from vla_rl.errors import InputError
from vla_rl.publishing.hub import files_to_upload
from vla_rl.publishing.redaction import redact, redacted_file

TOKEN, KEY, COMMIT = "hf_" + "madeUp" * 6, "made-up-key-0123456789", "a" * 40


class Handler(BaseHTTPRequestHandler):
    """The routes of an upload with Git LFS, for the one repository lab/policy."""

    def handle_any(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        hub.received += body
        is_open = path.startswith("/blobs/") or self.headers.get("Authorization") == f"Bearer {TOKEN}"
        status, reply = self.route(hub, path, body) if is_open else (401, {"error": "Invalid credentials"})
        content = json.dumps(reply).encode() * (self.command != "HEAD")
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = handle_any

    def route(self, hub, path, body):
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return 200, {"name": "someone"}
        if path == "/api/repos/create":
            asked, existed = json.loads(body), hub.files is not None
            if not existed:  # as on the Hub, it is public unless the request says otherwise
                hub.files = {".gitattributes": b""}
                hub.private = bool(asked.get("private")) or asked.get("visibility") == "private"
            return 409 if existed else 200, {"url": f"{hub.address}/lab/policy"}
        if path == "/api/models/lab/policy" and hub.files is not None:
            siblings = [{"rfilename": name} for name in hub.files]
            return 200, {"id": "lab/policy", "sha": COMMIT, "private": hub.private, "siblings": siblings}
        if path == "/api/models/lab/policy/preupload/main":
            modes = {f["path"]: "lfs" if f["size"] > 20_000 else "regular" for f in json.loads(body)["files"]}
            return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if path == "/lab/policy.git/info/lfs/objects/batch":
            blobs = json.loads(body)["objects"]
            return 200, {"objects": [b | {"actions": {"upload": {"href": f"{hub.address}/blobs/1"}}} for b in blobs]}
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if path == "/api/models/lab/policy/commit/main":
            return (403, {"error": "Storage limit reached"}) if hub.is_full else self.commit(hub, body)
        return 404, {"error": "Not found"}

    def commit(self, hub, body):
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del hub.files[value["path"]]
            elif kind != "header":
                is_blob = kind == "lfsFile"
                hub.files[value["path"]] = hub.blobs[value["oid"]] if is_blob else base64.b64decode(value["content"])
        return 200, {"commitUrl": f"{hub.address}/lab/policy/commit/{COMMIT}", "commitOid": COMMIT}

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.address = address = f"http://127.0.0.1:{server.server_port}"
        server.files, server.private, server.is_full = None, None, False
        server.blobs, server.requests, server.received = {}, [], b""
        server.env = {"HF_ENDPOINT": address, "HF_TOKEN": TOKEN, "HF_HOME": tmp_path / "hf", "HF_HUB_OFFLINE": 0}
        server.env |= {"HF_HUB_DISABLE_XET": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "WANDB_API_KEY": KEY}
        server.env |= {"https_proxy": address, "HTTPS_PROXY": address}  # a request for any other host would end here
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
    assert "CONNECT" not in dict(server.requests)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A LoRA run on a local base, whose config files have the kind of leftovers that other trainers write."""
    place = tmp_path_factory.mktemp("private place")
    base = shutil.copytree(SHIPPED, place / "base")
    config = json.loads((base / "config.json").read_text()) | {"_name_or_path": f"{place}/earlier", "note": KEY}
    (base / "config.json").write_text(json.dumps(config))
    (base / "tokenizer_config.json").write_text(json.dumps({"token": TOKEN, "eos_token": "</s>"}))
    job = [f"model.path={base}", "model.lora_rank=4", "train.steps=1", "train.groups=2", "eval.trials=1"]
    in_process("train", "tabletop", *job, f"output_dir={place / 'run'}")
    return place / "run"


@pytest.fixture
def export(run, tmp_path):
    call_main("export", run, tmp_path / "export")
    return tmp_path / "export"


def download(hub, folder):
    folder.mkdir()
    for name, content in hub.files.items():
        (folder / name).write_bytes(content)
    return folder


def assert_nothing_private(hub, *places):
    sent = hub.received + b"".join(hub.files.values())
    assert [text for text in (TOKEN, KEY, "private place", ROOT, *places) if str(text).encode() in sent] == []


def actions(*arguments, **settings):
    return load_policy(*arguments, **settings).predict(np.zeros((1, 32, 32, 3), np.uint8), "pick", np.zeros(4))


def test_an_adapter_goes_up_private_without_paths_or_secrets_and_still_loads(hub, run, tmp_path):
    done = vla_rl("export", run, tmp_path / "export", "--adapter", "--push", "lab/policy", env=hub.env)
    assert hub.private is True and "which is private" in done.stdout and "base is not uploaded" in done.stderr
    assert_nothing_private(hub, tmp_path, run.parent.parent)
    assert hub.files.keys() - {".gitattributes"} == set(map(str, fingerprint(tmp_path / "export")))
    assert b"model.path=lab/policy model.base_path=path/to/base" in hub.files["README.md"]
    assert json.loads(hub.files["tokenizer_config.json"])["eos_token"] == "</s>"

    expected, copy = actions(run), download(hub, tmp_path / "copy")
    assert np.array_equal(actions(tmp_path / "export"), expected)  # the local export still finds its base
    assert np.array_equal(actions(copy, base_path=run.parent / "base"), expected)  # which checks the new hashes
    with pytest.raises(InputError, match=r"name them as model\.base_path"):
        load_policy(copy)


def test_a_failed_upload_is_repeated_and_a_later_one_leaves_no_old_file(hub, export, tmp_path):
    (export / ".env").write_text(f"HF_TOKEN={TOKEN}")
    (export / "README.md").write_text((export / "README.md").read_text() + "My own words.")
    before, hub.is_full = fingerprint(export), True
    error = vla_rl("push", export, "lab/policy", "--public", env=hub.env, code=1).stderr
    assert "Storage limit" in error and "vla-rl push" in error and "Traceback" not in error and TOKEN not in error

    hub.is_full, hub.files["model.safetensors.index.json"] = False, b"{}"
    vla_rl("push", export, "lab/policy", "--public", "--replace", env=hub.env)
    assert hub.private is False and fingerprint(export) == before and hub.files["README.md"].endswith(b"own words.")
    assert hub.files.keys() ^ set(map(str, before)) == {".gitattributes", ".env"}
    assert_nothing_private(hub, tmp_path)
    assert np.array_equal(actions(download(hub, tmp_path / "copy")), actions(export))


@pytest.mark.parametrize(
    ("state", "words", "env", "cause"),
    [
        ({"files": {}, "private": False}, [], {}, "exists and is public"),
        ({"files": {}, "private": True}, ["--public"], {}, "exists and is private"),
        ({"files": {"old": b""}, "private": True}, [], {}, "Add --replace"),
        ({}, [], {"HF_TOKEN": "hf_another"}, "has to be valid"),
        ({}, [], {"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": ""}, "hf auth login"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_export(hub, tmp_path, state, words, env, cause):
    vars(hub).update(state)
    done = vla_rl("export", SHIPPED, tmp_path / "new", "--push", "lab/policy", *words, env=hub.env | env, code=2)
    assert cause in done.stderr and not (tmp_path / "new").exists()
    assert {method for method, _ in hub.requests} <= {"GET", "HEAD"}


def test_bad_input_needs_no_hub(refusal, run):
    assert "OWNER/NAME" in refusal("export", SHIPPED, "new", "--push", "policy")
    assert "OWNER/NAME" in refusal("export", SHIPPED, "new", "--push", "")
    assert "Add --push" in refusal("export", SHIPPED, "new", "--public")
    assert "HF_HUB_OFFLINE" in refusal("export", SHIPPED, "new", "--push", "lab/policy")
    with pytest.raises(InputError, match="is no export"):
        files_to_upload(run / "checkpoints" / "step_000001", "lab/policy")


def test_a_file_that_cannot_be_cleaned_stops_the_upload(export):
    def refused(name, cause):
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            files_to_upload(export, "lab/policy")
        (export / name).unlink()

    for name in ("extra.safetensors", "extra.factors"):
        save_file({"weight": np.zeros(1)}, export / name, {"source": "/scratch/someone/run"})
        refused(name, "in its metadata")
    for line in ("data: /scratch/someone/demos", f"Use {TOKEN}", "password: hunter2", f"MY_TOKEN={KEY}"):
        (export / "notes.yaml").write_text(f"# notes\n{line}\n")
        refused("notes.yaml", "in line 2")
    (export / "head.pt").write_bytes(b"\0\1" + bytes(export / "head"))
    refused("head.pt", "a path or a secret")
    (export / "broken.json").write_text("{")
    refused("broken.json", "cannot be checked")
    (export / "model.safetensors").write_bytes((SHIPPED / "model.safetensors").read_bytes())
    refused("model.safetensors", "has changed")


def test_the_files_of_published_models_are_sent_as_they_are():
    need(SHARED.is_dir(), "the reference data in ../shared is absent")
    folders = ("model/published_metadata", "model/checkpoints", "flow/checkpoints")
    files = [f for name in folders for f in (SHARED / name).rglob("*") if f.suffix in (".json", ".safetensors", ".pt")]
    assert len(files) > 30 and [file for file in files if redacted_file(file)] == []


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("/home/a b/my, runs/sft", "path/to/sft"),
        ("env.bddl=[/home/a/x.bddl,~/y.bddl]", "env.bddl=[path/to/x.bddl,path/to/y.bddl]"),
        ("tabletop,/home/a/robot.py:Arm", "tabletop,path/to/robot.py:Arm"),
        ("From file:///home/a/x and '/mnt/b/y'.", "From path/to/x and 'path/to/y'."),
        ("a=[../../alice/x,../carol/y] b=/mnt/z ../bob/w", "a=[path/to/x,path/to/y] b=path/to/z path/to/w"),
        ("From s3://lab-bucket/alice/x and gs://bucket/y", "From path/to/x and path/to/y"),
        ("a=~alice/data/x", "a=path/to/x"),
        ("https://host.example/x?X-Amz-Signature=0123456789abcdef", "https://host.example/x?X-Amz-Signature=REDACTED"),
        ("C:\\Users\\a b\\model", "path/to/model"),
        ("https://me:pw@host.example/a/b", "https://REDACTED@host.example/a/b"),
        ({"/data/a/demos": {"wandb_api_key": "x"}}, {"path/to/demos": {"wandb_api_key": "REDACTED"}}),
        *((same, same) for same in ("lab/policy", "hf://lab/a/b", "</s>", "a / b", "<br />", "3/4", "./a/b", "../b")),
        *((same, same) for same in [{"stop_token": True, "pad_token": "<PAD>", "unnorm_key": "hf_libero_no_noops"}]),
    ],
)
def test_redaction(value, expected):
    assert redact(value) == expected == redact(expected)


@given(st.lists(st.from_regex(r"Z[a-z ,.()é-]{0,5}Z", fullmatch=True), min_size=1), st.sampled_from(["", "a=", "in "]))
def test_no_folder_of_a_path_is_left(folders, before):
    assert redact(f"{before}/{'/'.join(folders)}/name") == f"{before}path/to/name"
