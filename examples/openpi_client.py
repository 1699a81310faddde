"""Rolls out a suite's scored scenes through `vla-rl serve`, with the real openpi-client.

    pip install websockets && pip install --no-deps openpi-client
    vla-rl serve CHECKPOINT --deterministic &
    python examples/openpi_client.py tabletop --results RUN/results.json

With --results it repeats that evaluation's episodes, and exits with 1 if any outcome differs. Name RUN/config.yaml
as the recipe to get the evaluation's protocol too. VLA_RL_API_KEY is sent if it is set.
"""

import argparse
import itertools
import json
import os
import re
import sys
import time
from pathlib import Path

if Path(sys.path[0]).resolve() == Path(__file__).resolve().parent:
    del sys.path[0]  # this file has the package's name, and would be imported in its place

from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import WebSocketException

from vla_rl import InputError, UnplayableScene
from vla_rl.config.files import read_json
from vla_rl.config.recipe import load_config
from vla_rl.episode import scene_seed
from vla_rl.suite import instruction_of, open_suite, plays_chunks, succeeded


def run_episode(client, env, suite, task, trial):
    """One episode, as results.json lists it."""
    seen, info = suite.scene("validation", task, trial).reset(env)
    prompt, steps, over = instruction_of(suite.tasks[task], info), 0, False
    seed = {"noise_seed": scene_seed("validation", task, trial)}  # so a flow policy gets the noise of `vla-rl eval`
    while not over and steps < suite.max_steps:
        reply = client.infer({"images": seen["images"], "state": seen.get("proprio"), "prompt": prompt} | seed)
        seed = {}  # the server continues this connection's noise
        actions = reply["actions"][: suite.max_steps - steps]  # ready for the simulator
        if plays_chunks(env):
            seen, _, terminated, truncated, info = env.step_chunk(actions)
            steps += info["steps"]
        else:
            for action in actions:
                seen, _, terminated, truncated, info = env.step(action)
                steps += 1
                if terminated or truncated:
                    break
        over = terminated or truncated
    return {"task": task, "trial": trial, "success": bool(succeeded(terminated, info)), "steps": int(steps)}


def run_episodes(client, suite, scenes):
    for task, group in itertools.groupby(scenes, key=lambda scene: scene[0]):
        with suite.make_env(task, client.get_server_metadata()["cameras"]) as env:
            for _, trial in group:
                try:
                    yield run_episode(client, env, suite, task, trial)
                except UnplayableScene as reason:
                    print(f"Skipped task {task}, trial {trial}: {reason}")


def connect(address, log, patience):
    """A server refuses connections, and has printed no address, until its weights are loaded."""
    deadline = time.monotonic() + patience
    while True:
        if log:
            found = re.search(rb"^Serving (ws://\S+)", log.read_bytes() if log.exists() else b"", re.MULTILINE)
            address = found and found[1].decode()
        try:
            if address:
                host = "ws://" + address.removeprefix("ws://").removeprefix("http://")
                return WebsocketClientPolicy(host, api_key=os.environ.get("VLA_RL_API_KEY"))
        except ConnectionRefusedError:
            pass
        if log and log.exists() and (error := re.search(rb"^vla-rl.*error: (.*)", log.read_bytes(), re.MULTILINE)):
            raise ConnectionError(f"The server did not start: {error[1].decode(errors='replace')}")
        if time.monotonic() > deadline:
            raise ConnectionError(f"No server answered at {address or log} in {patience:g} s. Is it running?")
        time.sleep(0.2)


def prepare_suite(config):
    """With the settings and environment variables that `vla-rl eval` gives its env actors."""
    suite = open_suite(config.env)
    defaults = suite.defaults("cuda" if config.device == "cuda" else "cpu")
    filled = {key: value for key, value in defaults.items() if getattr(config.env, key) is None}
    suite = open_suite(config.env.model_copy(update=filled | suite.prepare(config, download=True)))
    os.environ.update(suite.actor_environment())
    return suite


def run(arguments):
    config = load_config(arguments.recipe, arguments.overrides)
    suite = prepare_suite(config)
    if arguments.results:
        results = read_json(arguments.results / "results.json" if arguments.results.is_dir() else arguments.results)
        if not (results.get("episodes") and results.get("protocol")):
            raise InputError(f"{arguments.results} lists no episodes. Name a results.json of `vla-rl eval`.")
        ours = {"suite": config.env.suite, "max_steps": suite.max_steps, "decoding": "greedy", "deterministic": True}
        ours |= json.loads(json.dumps(suite.protocol(results["protocol"]["trials"])))  # its tuples were saved as lists
        for key, value in ours.items():
            if (theirs := results["protocol"].get(key)) != value and not key.startswith("train_"):
                print(f"Warning: the evaluation had {key}={theirs}, not {value}, so episodes may differ.")
        expected = {(episode["task"], episode["trial"]): episode for episode in results["episodes"]}
        scenes = list(expected)
    else:
        scenes = itertools.product(suite.select_tasks(config.eval.tasks), range(suite.fit_trials(config.eval.trials)))

    episodes = list(run_episodes(connect(arguments.address, arguments.server_log, arguments.wait), suite, scenes))
    print(f"{sum(episode['success'] for episode in episodes)} of {len(episodes)} episodes succeeded")
    if arguments.output:
        arguments.output.write_text(json.dumps({"format_version": 1, "episodes": episodes}, indent=2) + "\n")
    if not arguments.results:
        return 0
    equal = 0
    for episode in episodes:
        theirs = expected[episode["task"], episode["trial"]]
        if episode.items() <= theirs.items():
            equal += 1
        else:
            print(f"Differs: served {episode}, evaluated {theirs}")
    print(f"{equal} of {len(expected)} episodes equal those in {arguments.results}, in success and length")
    return int(equal < len(expected))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", default="tabletop", help="as for `vla-rl eval`; default: tabletop")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="env.* and eval.* keys")
    parser.add_argument("--address", default="127.0.0.1:8000", help="the server's; default: 127.0.0.1:8000")
    parser.add_argument("--server-log", type=Path, help="take the address from the server's output, as for --port 0")
    parser.add_argument("--wait", type=float, default=300, help="seconds to wait for the server; default: 300")
    parser.add_argument("--results", type=Path, help="a results.json, or its folder, to replay and compare with")
    parser.add_argument("--output", type=Path, help="write the outcomes to this JSON file")
    try:
        return run(parser.parse_intermixed_args(argv))
    except (InputError, OSError, RuntimeError, WebSocketException) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
