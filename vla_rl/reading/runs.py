"""Reads a run folder as it is: finished or not, in use or not, and of any release. Nothing is written."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from vla_rl import limits
from vla_rl.config.files import read_record, read_yaml
from vla_rl.config.model import ModelSettings
from vla_rl.errors import InputError
from vla_rl.reading.results import Results, read_results
from vla_rl.resume import claim
from vla_rl.tracking import run_folder
from vla_rl.tracking.json_lines import JsonLines, Row
from vla_rl.tracking.run_folder import CONFIG, FAULTS, INCOMPLETE, METRICS, RECORD, REPORT, RESULTS

T = TypeVar("T")
TRAINED = "trained"  # in place of the command, where results came without the settings of their training
_LINES_BYTES, _FAILURE_BYTES = 256 * limits.MIB, limits.MIB


@dataclass(eq=False)
class Run:
    path: Path
    name: str
    command: str = "eval"  # or train, sft, collect or TRAINED
    folder: Path | None = None  # a results file may have been taken out of it
    state: Literal["finished", "unfinished", "failed"] = "finished"
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    start_sha256: str | None = None
    changes: list[dict[str, Any]] = field(default_factory=list)
    metrics: list[Row] = field(default_factory=list)
    faults: list[Row] = field(default_factory=list)
    results: Results | None = None  # the latest whole evaluation
    incomplete: Results | None = None  # a later one, with episodes that could not be played
    failure: str | None = None
    damage: list[str] = field(default_factory=list)  # why a file could not be read

    @property
    def latest(self) -> Results | None:
        return self.incomplete or self.results

    @property
    def suite(self) -> str:
        """As a paper would call it. Each RoboTwin task is scored on its own."""
        protocol = self.latest.protocol if self.latest else {}
        suite = str(protocol.get("suite", self.settings.get("env.suite", "unknown"))).rpartition(":")[2]
        task = protocol.get("task", self.settings.get("env.task"))
        return f"{suite}_{task}" if task else suite


def read_runs(paths: Sequence[Path], may_be_absent: bool = False) -> list[Run]:
    """Each of these run folders or results files once, named by as little of its path as tells it from the others."""
    unique = list({os.path.realpath(path): Path(os.path.abspath(path)) for path in paths}.values())  # noqa: PTH100
    return [
        Run(path, name, state="failed") if may_be_absent and _is_absent(path) else read_run(path, name)
        for path, name in zip(unique, _short_names(unique), strict=True)
    ]


def _short_names(paths: Sequence[Path]) -> list[str]:
    def name(path: Path) -> str:
        for length in range(2 if path.name in (RESULTS, INCOMPLETE) else 1, len(path.parts)):
            if all(other == path or other.parts[-length:] != path.parts[-length:] for other in paths):
                return "/".join(path.parts[-length:])
        return str(path)

    return [name(path) for path in paths]


def read_run(path: Path, name: str) -> Run:
    if not os.path.exists(path):  # noqa: PTH110 (pathlib raises for a name that is too long, or a closed folder)
        raise InputError(f"{path} does not exist. Name a run folder or its {RESULTS}.")
    if path.is_dir():
        return _read_folder(path, name)
    results = read_results(path)
    if path.name in (RESULTS, INCOMPLETE) and (path.parent / CONFIG).is_file():
        run = _read_folder(path.parent, name)
        if run.state != "finished":
            results.warnings.append(unfinished(results))
        run.path, run.state = path, "finished"  # this evaluation is, whatever became of its run
    else:
        run = Run(path, name)
        _describe_by_results(run, results)
    run.results, run.incomplete = (None, results) if results.unplayed else (results, None)
    return run


def unfinished(results: Results) -> str:
    return f"The run has not finished. These are its results at step {results.checkpoint.step}."


def _describe_by_results(run: Run, results: Results) -> None:
    start, protocol = results.trained_from or results.checkpoint, results.protocol
    run.command, run.start_sha256 = TRAINED if results.trained_from else "eval", start.sha256
    of_the_model = ModelSettings.model_fields.keys() - {"platform"}  # results spell that out, and settings name it
    run.settings = {f"model.{key}": value for key, value in protocol.items() if key in of_the_model}
    run.settings |= {"model.path": start.path, "precision": protocol.get("precision")}
    run.settings["eval.temperature"] = protocol.get("temperature")
    if results.trained_from:
        run.settings["checkpoint.step"] = results.checkpoint.step


def _read_folder(folder: Path, name: str) -> Run:
    if not _is_run(folder):
        inner = min(filter(_is_run, folder.glob("*")), default=None)
        hint = f"Name the runs in it, such as {inner}." if inner else "Name the output_dir of a job."
        raise InputError(f"{folder} is no run folder: it has no {CONFIG}, {METRICS} or {RESULTS}. {hint}")
    run = Run(folder, name, folder=folder)

    def read(file_name: str, reader: Callable[[Path], T]) -> T | None:
        try:
            return reader(folder / file_name) if (folder / file_name).exists() else None
        except (InputError, OSError) as error:
            run.damage.append(str(error))
            return None

    run.metrics, run.faults = read(METRICS, _rows) or [], read(FAULTS, _rows) or []
    run.results, run.incomplete = read(RESULTS, read_results), read(INCOMPLETE, read_results)
    run.failure = read(REPORT, lambda file: limits.read_limited(file, _FAILURE_BYTES).decode(errors="replace"))
    if record := read(RECORD, lambda file: read_record(file, claim.RunRecord, claim.FORMAT_VERSION)):
        run.command, run.settings, run.changes = record.command.partition(" ")[0], record.settings, record.changes
        run.start_sha256, finished = record.start_sha256, record.finished
    else:
        run.settings = read(CONFIG, _settings) or {}
        finished = _infer_record(run)
        if run.latest and not run.settings:
            _describe_by_results(run, run.latest)
    run.state = "failed" if run.failure is not None else "finished" if finished else "unfinished"
    return run


def _infer_record(run: Run) -> bool:
    """The first release wrote no run.json. Returns whether the run finished."""
    logged = {key for row in run.metrics for key in row}
    trained = "rollout/success_rate" in logged or bool(run.results and run.results.trained_from)
    run.command = "sft" if "sft/loss" in logged else "train" if trained else "eval"
    if run.results is None:
        return False
    weights = run.results.checkpoint
    run.start_sha256 = (run.results.trained_from or weights).sha256
    out_of_things_to_learn = bool(run.metrics) and run.metrics[-1].get("rollout/success_rate") == 1
    ended_early = out_of_things_to_learn and run.metrics[-1]["step"] == weights.step
    return weights.step == run.settings.get(f"{run.command}.steps", weights.step) or ended_early


def _is_absent(path: Path) -> bool:
    """As after a job that was refused."""
    return not (os.path.isfile(path) or _is_run(path))  # noqa: PTH113


def _is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (RECORD, CONFIG, METRICS, RESULTS, INCOMPLETE))  # noqa: PTH110


def _rows(file: Path) -> list[Row]:
    if file.stat().st_size > _LINES_BYTES:
        raise limits.past(str(file), _LINES_BYTES, "bytes", "Is it the right file?")
    return JsonLines(file, run_folder.LINES_VERSION).rows


def _settings(file: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in read_yaml(file).items():
        settings |= {f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {str(name): value}
    settings.pop("format_version", None)
    return settings
