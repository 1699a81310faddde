"""Reads a run folder as it is: finished or not, in use or not, and of any release. Nothing is written."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from vla_rl.config.files import read_record, read_yaml
from vla_rl.config.validation import PARAMS
from vla_rl.errors import InputError
from vla_rl.reports.earlier import complete_protocol
from vla_rl.reports.members import suite_name
from vla_rl.reports.results import Results, Training, read_results
from vla_rl.reports.roles import model_keys_of, schema_of
from vla_rl.runs import claim, retention
from vla_rl.runs import folder as run_folder
from vla_rl.runs.folder import CONFIG, FAILURE, FAULTS, INCOMPLETE, METRICS, RECORD, RESULTS
from vla_rl.runs.json_lines import JsonLines, Row
from vla_rl.runs.lock import is_in_use
from vla_rl.storage.manifest import RESUME
from vla_rl.utils import limits

T = TypeVar("T")
TRAINED = "trained"  # in place of the command, where results came without the settings of their training
LEARNING = ("train", "sft")
LARGEST = 1e100  # of a metric. Beyond this, the arithmetic of a chart's axes would overflow
_RESULT_FILES = (RESULTS, INCOMPLETE, run_folder.START_RESULTS)
_DIGEST = ".sha256"  # after a key in run.json, for the content of the file that it names
_CHOSEN_BY = ("eval/success_rate", "eval/trained_tasks_success_rate")
_LINES_BYTES, _FAILURE_BYTES = 256 * limits.MIB, limits.MIB


@dataclass(eq=False)
class Run:
    path: Path
    name: str
    command: str = "eval"  # or train, sft, collect or TRAINED
    folder: Path | None = None  # a results file may have been taken out of it
    state: Literal["finished", "running", "unfinished", "failed"] = "finished"
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    start_sha256: str | None = None
    changes: list[dict[str, Any]] = field(default_factory=list)
    metrics: list[Row] = field(default_factory=list)
    faults: list[Row] = field(default_factory=list)
    results: Results | None = None  # the latest complete evaluation
    incomplete: Results | None = None  # a later one, with episodes that were given up after faults
    training: Training | None = None  # of the weights that it scores, if that is known
    best_step: int | None = None  # of checkpoints/best
    failure: str | None = None
    damage: list[str] = field(default_factory=list)  # why a file could not be read

    @property
    def latest(self) -> Results | None:
        return self.incomplete or self.results

    @property
    def suite(self) -> str:
        protocol = self.latest.protocol if self.latest else {}
        return suite_name({"suite": self.settings.get("env.suite", "unknown"), "settings": self.settings} | protocol)

    @property
    def algorithm(self) -> str | None:
        """Earlier releases had only GRPO."""
        return str(self.settings.get("algorithm.name", "grpo")) if self.command == "train" else None

    @property
    def steps_validated_on_test(self) -> list[int]:
        """Those between its start and its end at which it was validated on the scored scenes."""
        end = self.metrics[-1]["step"] if self.metrics and self.state == "finished" else None
        rows = (row for row in self.metrics if "eval/success_rate" in row and not row.get("eval/held_out"))
        return [row["step"] for row in rows if row["step"] not in (0, end)]

    def recorded_training(self) -> Training | None:
        """How it trains, according to its run.json."""
        if self.command not in LEARNING:
            return None
        protocol = self.settings.get("protocol")
        of_the_suite = {
            f"protocol.{key}": value
            for key, value in (protocol.items() if isinstance(protocol, dict) else ())
            if key.endswith("_sha256") or (key.startswith("train_") and f"env.{key}" not in self.settings)
        }
        if (seeds := self.settings.get("env.train_seeds")) and "env.screen_seeds" not in self.settings:
            of_the_suite["protocol.train_seeds"] = seeds  # an earlier release recorded only where RoboTwin's list was
        digests = {"model.path": self.start_sha256, "demos.path": self.settings.get("demos.content")}
        digests |= {key.removesuffix(_DIGEST): value for key, value in self.settings.items() if key.endswith(_DIGEST)}
        return Training(
            command=self.command,
            settings={key: value for key, value in self.settings.items() if not key.endswith(_DIGEST)} | of_the_suite,
            digests={key: str(digest) for key, digest in digests.items() if digest},
            changes=self.changes,
        )


def read_runs(paths: Sequence[Path], may_be_absent: bool = False) -> list[Run]:
    """Each of these run folders or results files once, named by as little of its path as distinguishes it."""
    paths = [path for path in paths if path.name not in (run_folder.PAGE, run_folder.TABLE)] or paths  # of SWEEP/*
    unique = list({os.path.realpath(path): Path(os.path.abspath(path)) for path in paths}.values())  # noqa: PTH100
    return [read_run(path, _short_name(path, unique), may_be_absent=may_be_absent) for path in unique]


def _short_name(path: Path, paths: Sequence[Path]) -> str:
    for length in range(2 if path.name in _RESULT_FILES else 1, len(path.parts)):
        if all(other == path or other.parts[-length:] != path.parts[-length:] for other in paths):
            return "/".join(path.parts[-length:])
    return str(path)


def read_run(path: Path, name: str, has_ended: bool = False, may_be_absent: bool = False) -> Run:
    if may_be_absent and not (os.path.isfile(path) or _is_run(path)):  # noqa: PTH113
        return Run(path, name, state="failed")  # a job that was refused leaves nothing
    if not os.path.exists(path):  # noqa: PTH110 (pathlib raises for a name that is too long, or a closed folder)
        raise InputError(f"{path} does not exist. Name a run folder or its {RESULTS}.")
    run = _read_folder(path, name, has_ended) if path.is_dir() else _read_file(path, name)
    if run.command == "eval" and run.training is None and run.latest and run.latest.is_earlier:
        run.training = _trace(run.latest)
    return run


def read_origin(checkpoint: Path) -> Training | None:
    """How a checkpoint was trained, if it lies in the folder of the run that saved it."""
    checkpoint = Path(os.path.realpath(checkpoint))
    step, folder = _step_of(checkpoint), checkpoint.parent.parent
    if step is None or checkpoint.parent.name != "checkpoints" or not _is_run(folder):
        return None
    run = _read_folder(folder, folder.name)
    if run.command not in LEARNING or run.training is None:
        return None
    is_last = run.state == "finished" and step == max([0, *(row["step"] for row in run.metrics)])
    choice = {"step": None if is_last else step, "best": step == run.best_step}
    return run.training.model_copy(update=choice | {"picked_on_scored_scenes": step in run.steps_validated_on_test})


def best_step(folder: Path, metrics: Sequence[Row]) -> int | None:
    """The step of checkpoints/best. In a copy of the run, that link may have become a folder, or be missing."""
    files = run_folder.RunFolder(folder)
    if os.path.islink(files.best):  # noqa: PTH114
        return _step_of(files.best.readlink())
    if not (files.best.exists() or any(row.get("eval/held_out") for row in metrics)):
        return None
    rows = [row for row in metrics if all(is_number(row.get(key, 0)) for key in _CHOSEN_BY)]
    return retention.best_step(rows, files.saved_steps() or None)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < LARGEST  # NaN fails this too


def unfinished(results: Results) -> str:
    return f"The run has not finished. These are its results at step {results.checkpoint.step}."


def _trace(results: Results) -> Training | None:
    """For an evaluation that did not record it. The run folder must still hold the weights that were scored."""
    weights = results.checkpoint
    with contextlib.suppress(InputError, OSError, ValueError):
        path = Path(weights.path or "")
        folder = path if _is_run(path) else path.parent.parent
        last = read_results(folder / RESULTS).checkpoint
        if last.sha256 == weights.sha256:
            return read_origin(folder / "checkpoints" / f"step_{last.step:06d}")
        if folder != path and path.is_dir() and _step_of(path) != last.step:
            return read_origin(path)
    return None


def _step_of(checkpoint: Path) -> int | None:
    found = re.fullmatch(r"step_(\d{1,18})", checkpoint.name)
    return int(found[1]) if found else None


def _read_file(file: Path, name: str) -> Run:
    results, run = read_results(file), Run(file, name)
    if file.name in _RESULT_FILES and (file.parent / CONFIG).is_file():
        run = _read_folder(file.parent, name)
    complete_protocol(results, run.settings)
    step = results.checkpoint.step
    if run.folder is None or (step == 0 and run.command in LEARNING):  # the latter scores the starting weights
        run.metrics = [row for row in run.metrics if row["step"] == 0]
        _describe_by_results(run, results)
    elif run.state != "finished":
        results.warnings.append(unfinished(results))
        if run.training and run.command in LEARNING:
            run.training = results.training or run.training
            if step != run.training.settings.get(f"{run.command}.steps"):
                run.training = run.training.model_copy(update={"step": step})
    run.path, run.state = file, "finished"  # this evaluation finished, even if its run did not
    run.results, run.incomplete = (None, results) if results.given_up else (results, None)
    return run


def _describe_by_results(run: Run, results: Results) -> None:
    start, protocol = results.trained_from or results.checkpoint, results.protocol
    run.training, run.start_sha256, run.changes = results.training, start.sha256, []
    if results.trained_from and results.training:
        run.command, run.settings = results.training.command, results.training.settings
        run.changes = results.training.changes
        return
    run.command = TRAINED if results.trained_from else "eval"
    run.settings = {key: value for key, value in run.settings.items() if key == "train.tasks"}
    run.settings |= model_keys_of(protocol)
    run.settings |= {"model.path": start.path, "precision": protocol.get("precision")}
    run.settings["eval.temperature"] = protocol.get("temperature")


def _read_folder(folder: Path, name: str, has_ended: bool = False) -> Run:
    if not _is_run(folder):
        inner = min(filter(_is_run, folder.glob("*")), default=None)
        hint = f"Name the runs in it, such as {inner}." if inner else "Name the output_dir of a job."
        raise InputError(f"{folder} is no run folder: it has no {CONFIG}, {METRICS} or {RESULTS}. {hint}")
    in_use = not has_ended and is_in_use(folder)  # asked first, as the job may finish at any moment
    run = Run(folder, name, folder=folder)

    def read(file_name: str, reader: Callable[[Path], T]) -> T | None:
        try:
            return reader(folder / file_name) if (folder / file_name).exists() else None
        except (InputError, OSError) as error:
            run.damage.append(str(error))
            return None

    run.metrics, run.faults = read(METRICS, _rows) or [], read(FAULTS, _rows) or []
    run.results, run.incomplete = read(RESULTS, read_results), read(INCOMPLETE, read_results)
    run.failure = read(FAILURE, lambda file: limits.read_limited(file, _FAILURE_BYTES).decode(errors="replace"))
    if record := read(RECORD, lambda file: read_record(file, claim.RunRecord, claim.FORMAT_VERSION)):
        run.command, run.settings, run.changes = record.command.partition(" ")[0], record.settings, record.changes
        run.start_sha256, finished = record.start_sha256, record.finished
        if not (finished or in_use) and run.results and _was_refused_more_steps(run, folder, run.results):
            run.settings["train.steps"], finished = run.results.checkpoint.step, True
    else:
        run.settings = read(CONFIG, _settings) or {}
        finished = _infer_record(run)
    for results in filter(None, (run.results, run.incomplete)):
        complete_protocol(results, run.settings)
    if finished:
        run.state = "finished"
    elif in_use:
        run.state, run.failure = "running", None  # any failure was an earlier job's
    else:
        run.state = "unfinished" if run.failure is None else "failed"
    run.best_step = best_step(folder, run.metrics)
    recorded = run.latest.training if run.latest else None
    if run.latest and not run.settings:
        _describe_by_results(run, run.latest)
    elif run.command not in LEARNING:
        run.training = recorded
    else:
        run.training = run.recorded_training()
        if run.training and recorded and run.latest and run.latest.trained_from:
            _merge_recorded_training(run.training, recorded)
    return run


def _merge_recorded_training(training: Training, recorded: Training) -> None:
    """The job had the suite's code, so it knew the roles of a user's own keys."""
    schema = schema_of(training.settings.get("env.suite"))
    for key in training.settings.keys() - recorded.settings.keys() - schema.roles.keys():
        if key.startswith("env."):
            del training.settings[key]
    training.digests = recorded.digests | training.digests


def _was_refused_more_steps(run: Run, folder: Path, results: Results) -> bool:
    """An earlier release marked a finished run as unfinished before it found that the run could not be continued.

    Only finishing removes the list of the last evaluation's episodes.
    """
    step, files = results.checkpoint.step, run_folder.RunFolder(folder)
    return (
        run.command == "train"
        and "name" not in results.protocol
        and run.failure is None
        and 0 < step == max([0, *(row["step"] for row in run.metrics)])
        and files.latest_checkpoint() == files.checkpoint(step)
        and not (files.checkpoint(step) / RESUME / "manifest.json").exists()
        and not (folder / ".episodes.jsonl").exists()
    )


def _infer_record(run: Run) -> bool:
    """The first release wrote no run.json. Returns whether the run finished."""
    logged = {key for row in run.metrics for key in row}
    trained = "rollout/success_rate" in logged or bool(run.results and run.results.trained_from)
    run.command = "sft" if "sft/loss" in logged else "train" if trained else "eval"
    if run.results is None:
        return False
    weights = run.results.checkpoint
    run.start_sha256 = (run.results.trained_from or weights).sha256
    always_succeeded = bool(run.metrics) and run.metrics[-1].get("rollout/success_rate") == 1
    ended_early = always_succeeded and run.metrics[-1]["step"] == weights.step
    return weights.step == run.settings.get(f"{run.command}.steps", weights.step) or ended_early


def _is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (RECORD, CONFIG, METRICS, RESULTS, INCOMPLETE))  # noqa: PTH110


def _rows(file: Path) -> list[Row]:
    if file.stat().st_size > _LINES_BYTES:
        raise limits.past(str(file), _LINES_BYTES, "bytes", "Is it the right file?")
    return JsonLines(file).rows


def _settings(file: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in read_yaml(file).items():
        settings |= {f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {str(name): value}
    settings.pop("format_version", None)
    if isinstance(settings.get(PARAMS), dict):
        settings |= {f"{PARAMS}.{name}": value for name, value in settings.pop(PARAMS).items()}
    return settings
