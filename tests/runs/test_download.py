"""`vla-rl download`, against a mock of the Hub on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import yaml
from safetensors.numpy import load_file

from helpers import SHIPPED, fingerprint, read_results, vla_rl


@contextlib.contextmanager
def hub(repos, fetched):
    """The few routes that a download uses. `repos` maps an id to its files. Yields the address."""
    commit = "a" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, body = unquote(self.path.partition("?")[0]), b""
            for repo, files in repos.items():
                if f"{repo}/resolve/" in path:
                    name = path.partition(f"/{commit}/")[2]
                    body = files[name]
                    fetched.add(name)
                elif f"{repo}/tree/" in path:
                    tree = [
                        {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                        for n, b in files.items()
                    ]
                    body = json.dumps(tree).encode()
                elif repo in path:
                    body = json.dumps({"id": repo, "sha": commit}).encode()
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

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def files_of(folder):
    return {str(name): content for name, content in fingerprint(folder).items()}


def test_a_hub_checkpoint_is_checked_before_its_weights_are_fetched_and_then_runs_offline(tmp_path, closed_port):
    offline = {"HF_HOME": tmp_path / "hf", "HF_HUB_OFFLINE": 0, "HF_ENDPOINT": f"http://127.0.0.1:{closed_port}"}
    job = ["tabletop", "model.path=lab/tiny", "eval.trials=1", "in_process=true", f"output_dir={tmp_path / 'out'}"]
    assert "vla-rl download" in vla_rl("eval", *job, env=offline, code=2).stderr

    fetched = set()
    # Without an index, only the weights' own file shows which heads there are. Every 7B checkpoint has one.
    index = json.dumps({"weight_map": dict.fromkeys(load_file(SHIPPED / "model.safetensors"), "model.safetensors")})
    more = {"modeling.py": b"raise SystemExit", "model.safetensors.index.json": index.encode()}
    with hub({"lab/tiny": files_of(SHIPPED) | more}, fetched) as address:
        online = offline | {"HF_ENDPOINT": address}
        assert "not been downloaded" in vla_rl("eval", "--dry-run", *job, env=online).stderr and not fetched
        assert "no unnorm_key 'wrong'" in vla_rl("download", *job, "model.unnorm_key=wrong", env=online, code=2).stderr
        assert fetched and "model.safetensors" not in fetched
        assert "vla-rl download" in vla_rl("eval", *job, env=offline, code=2).stderr  # a partial download is not used
        vla_rl("download", *job, env=online)
    assert "model.safetensors" in fetched and "modeling.py" not in fetched
    vla_rl("eval", *job, env=offline)
    scored = read_results(tmp_path / "out")["checkpoint"]
    assert scored["path"] == "lab/tiny"
    assert scored["sha256"] == hashlib.sha256((SHIPPED / "model.safetensors").read_bytes()).hexdigest()


def test_simplevlas_checkpoints_get_their_published_horizon_and_pass_it_on(libero, tiny_checkpoint, tmp_path):
    theirs, env = "Haozhan72/Openvla-oft-SFT-libero-spatial-traj1", {"HF_HOME": tmp_path / "hf"}

    def horizon(path, *more):
        printed = vla_rl("eval", "--dry-run", "libero_spatial", f"model.path={path}", *more, env=env).stdout
        return yaml.safe_load(printed)["env"]["max_steps"]

    assert horizon(theirs) == 512  # before the download too
    with hub({theirs: files_of(tiny_checkpoint)}, set()) as address:
        online = env | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": 0}
        vla_rl("download", "libero_spatial", f"model.path={theirs}", env=online)
    assert (horizon(theirs), horizon(tiny_checkpoint)) == (512, 220)

    short = ["env.max_steps=8", "eval.tasks=[0]", "eval.trials=1", "eval.at_start=false", "rollout.envs_per_rank=1"]
    short += ["train.steps=1", "train.groups=1", "algorithm.group_size=2", "algorithm.filter=false", "in_process=true"]
    vla_rl("train", "libero_spatial", f"model.path={theirs}", *short, f"output_dir={tmp_path / 'run'}", env=env)
    assert "have env.max_steps=512, and this run has 8" in " ".join(read_results(tmp_path / "run")["warnings"])
    assert horizon(tmp_path / "run") == 512


def test_liberos_assets_are_downloaded_too(libero, tiny_checkpoint, tmp_path):
    parts = [
        "articulated_objects",
        "scenes",
        "stable_hope_objects",
        "stable_scanned_objects",
        "textures",
        "turbosquid_objects",
    ]
    repos = {"lab/tiny": files_of(tiny_checkpoint), "lerobot/libero-assets": {f"{p}/a.xml": p.encode() for p in parts}}
    env = {"HOME": tmp_path, "HF_HOME": tmp_path / "hf", "LIBERO_ASSETS": ""}
    job = ["libero_spatial", "model.path=lab/tiny"]
    assert "LIBERO_ASSETS=FOLDER" in vla_rl("train", "--dry-run", *job, env=env).stderr
    with hub(repos, set()) as address:
        vla_rl("download", *job, env=env | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": 0})
    done = vla_rl("train", "--dry-run", *job, env=env)
    assert done.stderr == "" and "datasets--lerobot--libero-assets" in done.stdout
