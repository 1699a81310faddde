"""Run folders with chosen outcomes, written by the code that writes real ones."""

import functools
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from helpers import SHIPPED
from vla_rl.checkpoint import open_checkpoint
from vla_rl.cli import main
from vla_rl.config.model import ModelSettings
from vla_rl.config.recipe import load_config
from vla_rl.evaluation.results import Weights, build_results
from vla_rl.resume.changes import describe_run
from vla_rl.resume.claim import RunRecord, claim_folder
from vla_rl.rollout.trajectory import Outcome
from vla_rl.runtime import simulator
from vla_rl.suite import EpisodeSpec, open_suite

_version = functools.cache(version)  # most of the time that a folder would take


@functools.cache
def _shipped():
    return open_checkpoint(ModelSettings(path=str(SHIPPED)))


def _outcome(task, trial, sign):
    outcome = Outcome(EpisodeSpec(1000 * task + trial, "validation", task, trial), sign == "1", 0.0, 8)
    why = {"s": {"skipped": "the scene is unstable"}, "u": {"fault": "the simulator crashed"}}
    return outcome._replace(**why.get(sign, {}))


def write_run(path, played, *settings, command="train", rows=(), finished=True, start="start", **edits):
    """`played` has a word a task and a sign a trial: 1, 0, s (skipped) or u (unplayed).

    `edits` are `names` of the tasks, and what to add to the results' `protocol`, `versions` or `checkpoint`.
    """
    words = played.split()
    config = load_config("tabletop", [f"output_dir={path}", f"model.path={start}", "train.steps=2", *settings])
    suite = open_suite(config.env)
    record = RunRecord(command=command, start_sha256=start, settings=describe_run(config, suite))
    with claim_folder(config, record) as claim:
        if words:
            job = SimpleNamespace(config=config, suite=suite, checkpoint=_shipped(), checkpoint_sha256=start)
            job.warnings, job.count_faults, job.simulator_versions = [], dict, simulator.describe(config).versions
            step = rows[-1]["step"] if rows else config.train.steps
            weights = Weights(0, start, start) if command == "eval" else Weights(step, f"{path}/weights", str(path))
            outcomes = [_outcome(task, *trial) for task, word in enumerate(words) for trial in enumerate(word)]
            results = build_results(job, weights, outcomes)
            for task, name in zip(results["tasks"], edits.pop("names", ()), strict=False):
                task["name"] = name
            for part, more in edits.items():
                results[part] |= more
            claim.folder.write_results(results, complete="u" not in played)
        for row in rows:
            claim.folder.metrics.append(row)
        if finished and words and "u" not in played:
            claim.finish()
    return path


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("evaluation.results", "runtime.simulator"):
        monkeypatch.setattr(f"vla_rl.{module}.version", _version)
    return lambda name, *more, **options: write_run(tmp_path / name, *more, **options)


@pytest.fixture
def command(capsys):
    """Runs a command in this process, and returns what it printed."""

    def run(*arguments, code=0):
        assert main([str(argument) for argument in arguments]) == code
        return capsys.readouterr().out

    return run
