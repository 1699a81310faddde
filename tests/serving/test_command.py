"""`vla-rl serve`, and the example client."""

import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from helpers import ROOT, SHIPPED, python, read_results, run, vla_rl
from vla_rl import InputError, load_policy
from vla_rl.checkpoints.lora import Adapter
from vla_rl.checkpoints.opening import open_checkpoint
from vla_rl.cli import main
from vla_rl.config.model import ModelSettings
from vla_rl.config.recipe import dotted, load_config
from vla_rl.env_actor.actor import EnvActor
from vla_rl.envs.tabletop.suite import TabletopSuite
from vla_rl.episode import EpisodeSpec
from vla_rl.serving import access

CLIENT = ROOT / "examples" / "openpi_client.py"


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("vla_rl.checkpoint.Checkpoint.fetch_weights", lambda _: pytest.fail("weights were fetched"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["/no/such/run"], "does not exist"),
        ([SHIPPED, "model.unnorm_key=other"], "no unnorm_key 'other'"),
        ([SHIPPED, "model.num_image=1"], "num_images"),
        ([SHIPPED, "model.adapt=true"], "untrained"),
        ([SHIPPED, "deterministic=true"], "as --deterministic"),
        ([SHIPPED, "--instruction", "a" * 1001], "1,000 bytes"),
        ([SHIPPED, "--instruction", ""], "--instruction is empty"),
        ([SHIPPED, "model.path=other"], "Give only one"),
        ([SHIPPED, "--api-key-file", "absent"], "Cannot read --api-key-file"),
        ([SHIPPED, "--api-key-file", ""], "not a regular file"),
        ([SHIPPED, "--device", "cuda:99"], "is not available"),
    ],
)
def test_bad_input_is_named_before_the_weights_load(refusal, no_weights, words, cause):
    assert cause in refusal("serve", *words, "--port", 0)


def test_a_checkpoint_without_a_record_needs_a_preset(refusal, no_weights, tiny_foreign):
    words = ("serve", tiny_foreign, "--port", 0, "--device", "cuda:99")  # the device is checked after the model
    assert "model.preset=" in refusal(*words)
    assert "cuda:99 is not available" in refusal(*words, "model.preset=simplevla")


@pytest.mark.parametrize("words", ["--port 65536", "--max-batch 0", "--device gpu", "--deterministic --max-batch 16"])
def test_bad_options_are_named(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", str(SHIPPED), *words.split()])
    assert f"argument {words.split()[-2]}" in capsys.readouterr().err


def test_a_port_is_held_while_the_weights_load_and_refuses_until_then(refusal, no_weights):
    with access.reserve("127.0.0.1", 0) as loading:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(loading.getsockname())
        assert "already in use. Choose another --port" in refusal("serve", SHIPPED, "--port", loading.getsockname()[1])


def test_a_port_that_a_server_has_just_left_is_free(serve, tabletop):
    served = serve(tabletop)
    served.openpi()
    served.close()
    with access.reserve("127.0.0.1", int(served.address.split(":")[1])) as again:
        access.listen(again)
        assert access.address_of(again) == served.address


def test_an_open_address_without_a_key_is_warned_of(refusal, monkeypatch):
    words = ("serve", "/no/such/run", "--port", 0)  # it never gets to listen
    assert "anyone who can reach" not in refusal(*words)
    assert "anyone who can reach 0.0.0.0" in refusal(*words, "--host", "0.0.0.0")
    monkeypatch.setenv(access.KEY_VARIABLE, "key")
    assert "anyone who can reach" not in refusal(*words, "--host", "0.0.0.0")


def test_a_key_is_read_however_it_was_saved_and_an_empty_one_opens_nothing(tmp_path, monkeypatch):
    file = tmp_path / "key"
    monkeypatch.setenv(access.KEY_VARIABLE, "")
    for encoding in ("ascii", "utf-8-sig", "utf-16"):
        file.write_bytes(" s3cret \r\n\r\n".encode(encoding))
        assert access.read_key(file) == "s3cret"
    for text in ("", "\n", "s3cret\ns3cret", "s3crét"):
        file.write_text(text, encoding="utf-8")
        for source in (file, None):
            with pytest.raises(InputError, match="the API key alone") as error:
                access.read_key(source)
            assert "s3cr" not in str(error.value)


def test_the_commands_import_is_light():
    python("import sys, vla_rl.cli.serve; assert not {'torch', 'aiohttp'} & set(sys.modules)")


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.long), signal.SIGTERM])
def test_a_lora_run_is_served_with_a_key_until_a_signal(tmp_path, monkeypatch, number):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    checkpoint = open_checkpoint(ModelSettings(path=str(SHIPPED), lora_rank=2))
    (step := tmp_path / "checkpoints" / "step_000001").mkdir(parents=True)
    torch.manual_seed(0)
    weights = Adapter.new(checkpoint.load()).weights()
    save_file({name: 0.2 * torch.randn_like(w) for name, w in weights.items()}, step / "adapter_model.safetensors")
    checkpoint.write_record(step, base=checkpoint.as_base(checkpoint.sha256()))
    (tmp_path / "key").write_text("s3cret\n")
    frame, state, said, replies = np.full((32, 32, 3), 90, np.uint8), np.zeros(4), [], []

    def robot(address):
        try:
            client = WebsocketClientPolicy(address, api_key="s3cret")
            replies.append(client.infer({"images": {"wrist": frame}, "state": state})["actions"])
        finally:
            os.kill(os.getpid(), number)

    def say(text):
        said.append(text)
        if found := re.match(r"Serving (ws://127\.0\.0\.1:\d+) ", text):
            threading.Thread(target=robot, args=[found[1]]).start()

    monkeypatch.setattr("vla_rl.utils.console.say", say)
    options = ["--port", "0", "--device", "cpu", "--instruction", "stack", "--api-key-file", str(tmp_path / "key")]
    assert main(["serve", str(tmp_path), *options]) == 0
    np.testing.assert_array_equal(replies[0], load_policy(tmp_path).predict(frame, "stack", state))
    assert not np.array_equal(replies[0], load_policy(SHIPPED).predict(frame, "stack", state))
    assert said[-1] == "Answered 1 requests in 1 batches, refused 0" and "s3cret" not in "".join(said)


def test_the_example_client_gets_the_outcomes_of_evals_env_actor(serve, tabletop, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    host, episodes = (
        EnvActor(
            dotted(load_config("tabletop", ["model.num_images=1"])), tabletop.platform, tabletop.platform.preprocessor
        ),
        [],
    )
    for task, trial in np.ndindex(4, 3):
        reply, steps = host.serve({0: EpisodeSpec(0, "validation", task, trial)})[0][0], 0
        while not reply.done:
            reply = host.serve({0: tabletop.predict_batch([reply.observation])[0]})[0][0]
            steps += reply.steps
        episodes.append({"task": task, "trial": trial, "success": reply.success, "steps": steps})
    assert {episode["success"] for episode in episodes} == {True, False}

    example, address = runpy.run_path(str(CLIENT))["main"], ["--address", serve(tabletop, max_batch=1).address]
    assert example(["tabletop", "eval.trials=3", *address, "--output", str(tmp_path / "served.json")]) == 0
    assert json.loads((tmp_path / "served.json").read_text())["episodes"] == episodes
    monkeypatch.setattr(TabletopSuite, "protocol", lambda *_: {"arms": ("a",), "train_starts": "b"})
    for change, code in (({}, 0), ({"steps": 0}, 1)):
        results = {"protocol": {"trials": 1, "arms": ["a"]}, "episodes": [episodes[0], episodes[-1] | change]}
        (tmp_path / "results.json").write_text(json.dumps(results))
        assert example([*address, "--results", str(tmp_path)]) == code
        assert f"{2 - code} of 2 episodes equal" in (printed := capsys.readouterr().out)
        assert "had max_steps=" in printed and "had arms=" not in printed and "had train_starts=" not in printed
    assert (
        "No server answered" in run(sys.executable, CLIENT, "--server-log", tmp_path / "log", "--wait=0", code=2).stderr
    )


@pytest.mark.long
def test_200_served_episodes_equal_those_of_eval(tmp_path):
    vla_rl("eval", "--val-only", "tabletop", "deterministic=true", f"output_dir={tmp_path / 'eval'}")
    vla_rl("export", SHIPPED, tmp_path / "export")
    assert read_results(tmp_path / "eval")["count"] == 200
    command = [sys.executable, "-m", "vla_rl", "serve", tmp_path / "export", "--deterministic", "--device=cpu"]
    with (log := tmp_path / "serve.log").open("w") as output:
        server = subprocess.Popen([*command, "--port=0"], stdout=output, stderr=output)
    try:
        printed = run(sys.executable, CLIENT, "--server-log", log, "--results", tmp_path / "eval").stdout
    finally:
        server.terminate()
        assert server.wait(60) == 0
    assert "200 of 200 episodes equal" in printed and "Warning" not in printed + log.read_text()
