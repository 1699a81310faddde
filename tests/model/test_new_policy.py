"""The tutorial in docs/new-policy.md."""

import ast
import re
import shutil
import sys
import tomllib

import numpy as np
import pytest

import vla_rl
from helpers import ROOT, call_main, read_metrics, read_results, run
from helpers import vla_rl as command

PACKAGE = ROOT / "examples" / "new_policy"
CODE = (PACKAGE / "vla_rl_cnn.py").read_text()
BLOCKS = dict(re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / "new-policy.md").read_text(), re.M | re.S))
SHORT = {
    "sft.episodes": 8,
    "sft.steps": 5,
    "train.steps": 1,
    "train.groups": 2,
    "algorithm.filter": "false",
    "eval.trials": 1,
    "rollout.envs_per_rank": 4,
}


def commands(**changes):
    """The page's, in short form."""
    for line in BLOCKS["sh"].splitlines()[1:]:
        program, *words = line.split()
        assert program == "vla-rl"
        keys = dict(word.split("=") for word in words if "=" in word) | SHORT | changes
        yield [word for word in words if "=" not in word] + [f"{key}={value}" for key, value in keys.items()]


def test_the_page_shows_the_example_which_is_short_and_imports_only_public_names():
    assert BLOCKS["python"] == CODE and len(CODE.splitlines()) < 60
    assert BLOCKS["toml"] in (PACKAGE / "pyproject.toml").read_text()
    [imported] = [
        node for node in ast.parse(CODE).body if "import " in (text := ast.unparse(node)) and "vla_rl" in text
    ]
    assert imported.module == "vla_rl" and {alias.name for alias in imported.names} <= set(vla_rl.__all__)


def test_the_pages_commands_run_and_what_they_save_can_be_loaded(tmp_path, monkeypatch):
    # The metadata that pip would install. The long test below uses pip itself.
    [(name, target)] = tomllib.loads(BLOCKS["toml"])["project"]["entry-points"]["vla_rl.policies"].items()
    (metadata := tmp_path / "site" / "vla_rl_cnn-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: vla-rl-cnn\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[vla_rl.policies]\n{name} = {target}\n")
    (metadata.parent / "vla_rl_cnn.py").write_text(CODE)
    monkeypatch.syspath_prepend(metadata.parent)

    # After so little fine-tuning every episode fails, so GRPO's own advantages would all be zero.
    (tmp_path / "own.py").write_text("import numpy\ndef by_order(rewards): return numpy.linspace(-1, 1, len(rewards))")
    for words in commands(**{"algorithm.advantage": "own.py:by_order"}):
        call_main(*words, cwd=tmp_path)
    runs = tmp_path / "runs"
    assert read_metrics(runs / "cnn-rl")[-1]["update/grad_norm"] > 0
    assert read_results(runs / "cnn-eval")["count"] == 4

    policy, frame = vla_rl.load_policy(runs / "cnn-rl"), np.zeros((32, 32, 3), np.uint8)
    chunk = policy.predict(frame, "pick up the red block", np.zeros(4))
    assert chunk.shape == (4, 4) and not np.array_equal(chunk, policy.predict(frame, "stack", np.zeros(4)))


@pytest.mark.long
def test_the_installed_package_trains_on_two_ranks_in_bf16(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "package", ignore=shutil.ignore_patterns("__*"))
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package)
    for words in commands(in_process="false", ranks=2, precision="bf16"):
        command(*words, env={"PYTHONPATH": tmp_path / "site"}, cwd=tmp_path)
    assert read_results(tmp_path / "runs" / "cnn-eval")["count"] == 4
