"""`vla-rl replay`: runs some episodes of a stored evaluation again, and writes a page about them."""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from vla_rl.config.recipe import changed, resolve
from vla_rl.config.schema import Config
from vla_rl.config.validation import expand_home
from vla_rl.driver.eval_specs import eval_specs
from vla_rl.driver.ranks import Ranks
from vla_rl.driver.replay_weights import Source, config_for, find_source
from vla_rl.driver.results import kind_of
from vla_rl.driver.supervisor import own_cluster
from vla_rl.episode import EpisodeSpec, Outcome
from vla_rl.errors import InputError, RunError, unknown
from vla_rl.jobs import EVAL
from vla_rl.learner.interface import PolicyCalls, StartingWeights
from vla_rl.machine.hardware import Hardware
from vla_rl.preflight.plan import Plan, plan_job
from vla_rl.protocols import simulator
from vla_rl.protocols.naming import describe_protocol
from vla_rl.reports.pages.timelines import Comparison, Track, describe_scene, write_timelines
from vla_rl.reports.pages.writing import check_writable
from vla_rl.reports.results import PACKAGES, Episode, Results
from vla_rl.reports.roles import model_keys_of
from vla_rl.reports.runs import LEARNING, Run, read_run
from vla_rl.runs.folder import REPLAYS, RunFolder
from vla_rl.runs.videos import in_turns
from vla_rl.runtime.cluster import Cluster
from vla_rl.runtime.stopping import StopRequest
from vla_rl.suite import Scenes, Suite, open_suite
from vla_rl.utils import console, disk
from vla_rl.utils.text import counted, one_line, slug, spell, spell_briefly

LIMIT, _MOST_EPISODES, _MOST_CHECKPOINTS = 12, 100, 8
_NOT_FOR_REPLAY = {
    "output_dir": "Name the page's file with --output.",
    "ray.address": "Run it on a node that can hold the model.",
}
PathLike = str | os.PathLike[str]


def replay(
    run: PathLike,
    *,
    task: int | str | None = None,
    trial: int | None = None,
    failures: bool = False,
    shift: str | None = None,
    split: Scenes = "validation",
    checkpoints: Sequence[int | PathLike] = (),
    limit: int = LIMIT,
    output: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Returns the page, which is all that it writes. docs/replay.md describes the arguments."""
    overrides = dict(overrides or {})
    checkpoints = [checkpoints] if isinstance(checkpoints, int | str | os.PathLike) else checkpoints
    _check_arguments(split, limit, len(checkpoints), overrides)
    stored, scored = _read(expand_home(run))
    assert stored.folder
    sources = [find_source(stored, name) for name in checkpoints or [scored.checkpoint.step if scored else "last"]]
    if "model.path" in overrides and not any(source.is_start for source in sources):
        raise InputError("model.path says where the run's first weights are now. For other weights, use --checkpoint.")
    configs = [config_for(stored, source, overrides | {"shifts.eval": shift and [shift]}) for source in sources]
    suite = open_suite(configs[0].env)
    sources = [_on_these_scenes(source, configs[0], suite) for source in sources]

    specs = _select(configs[0], suite, split, shift, task, trial)
    if failures:
        scored = sources[0].results or scored
        specs = _failed(specs, scored)
    if len(specs) > limit:
        console.say(f"Replaying {limit} of {len(specs)} episodes, with the tasks in turn. For more, raise --limit.")
    specs = [replace(spec, id=i, timeline=True) for i, spec in enumerate(_spread(specs, limit))]

    asked = {"failures": failures or None, "task": task, "trial": trial, "": shift}
    words = [key if value is True else f"{key}{value}" for key, value in asked.items() if value is not None]
    words += [split] * (split != "validation") + [source.label for source in sources if checkpoints]
    name = f"{slug('_'.join(words) or 'episodes', 150)}.html"
    file = check_writable(expand_home(output) if output else stored.folder / REPLAYS / name, name, "replay")

    columns, warnings = _run(sources, configs, specs)
    comparisons = [Comparison.of(suite, tracks) for tracks in zip(*columns, strict=True)]
    labels = " and ".join(source.label for source in sources)
    about = f"{counted(len(specs), 'scene')} of {stored.suite}, run again with {labels}."
    if failures and scored and stored.command in LEARNING and not sources[0].is_foreign:
        about += f" They failed in the evaluation at step {scored.checkpoint.step}."
    about += f" Changed: {' '.join(f'{k}={spell(v)}' for k, v in overrides.items())}." * bool(overrides)
    try:
        write_timelines(file, f"Replay of {stored.name}", about, comparisons, warnings)
    except OSError as error:
        raise RunError(f"Cannot write {file}: {disk.reason(error)}. Choose another file with --output.") from None
    return file


def _check_arguments(split: str, limit: int, checkpoints: int, overrides: Mapping[str, Any]) -> None:
    if split not in get_args(Scenes):
        raise unknown("--split", split, get_args(Scenes))
    if checkpoints > _MOST_CHECKPOINTS:
        raise InputError(f"A page has room for {_MOST_CHECKPOINTS} checkpoints. Name fewer.")
    most = _MOST_EPISODES // max(checkpoints, 1)
    if not 1 <= limit <= most:
        raise InputError(f"--limit should be from 1 to {most}. Browsers give up on larger pages.")
    for key in overrides.keys() & _NOT_FOR_REPLAY.keys():
        raise InputError(f"`vla-rl replay` does not take {key}. {_NOT_FOR_REPLAY[key]}")


def _read(path: Path) -> tuple[Run, Results | None]:
    """The run, and the evaluation that `path` means: that file, or the folder's latest."""
    named = read_run(path, path.resolve().name)
    if named.folder is None:
        raise InputError(f"{path} is not in its run's folder, which has the settings. Name that folder.")
    run = named if path.is_dir() else read_run(named.folder, named.folder.resolve().name)
    if run.damage or not run.settings:
        raise InputError(next(iter(run.damage), f"{run.folder} has no run.json, so its settings are unknown."))
    if run.command == "collect":
        raise InputError(f"{run.folder} is a data set. Name a run of `train`, `sft` or `eval`.")
    return run, named.latest


def _on_these_scenes(source: Source, config: Config, suite: Suite) -> Source:
    """Another run's evaluation says nothing of these episodes, unless it had the same protocol."""
    is_apart = source.is_foreign and source.results and _other_protocol(source.results, config, suite)
    return source._replace(results=None) if is_apart else source


def _select(
    config: Config, suite: Suite, split: Scenes, shift: str | None, task: int | str | None, trial: int | None
) -> list[EpisodeSpec]:
    specs = [spec for spec in eval_specs(config, suite, [split]) if kind_of(spec) == shift]
    if not specs:
        raise InputError(f"This run has no {split} scenes{' under shifts' * bool(shift)}. Choose another --split.")
    if task is not None:
        tasks, wanted = sorted({spec.task for spec in specs}), set(suite.select_tasks([str(task)]))
        if not (specs := [spec for spec in specs if spec.task in wanted]):
            raise InputError(f"The run does not evaluate task {task}. Choose from {spell_briefly(tasks)}.")
    if trial is not None:
        last = max(spec.trial for spec in specs)
        if not (specs := [spec for spec in specs if spec.trial == trial]):
            raise InputError(f"There is no trial {trial}. The run's trials are numbered 0 to {last}.")
    return specs


def _failed(specs: Sequence[EpisodeSpec], results: Results | None) -> list[EpisodeSpec]:
    if not (known := _evaluated(results, specs)):
        raise InputError(
            "The run has stored no outcomes of these episodes, so its failures are unknown. Leave --failures out, or "
            "score them with `vla-rl eval` and replay that run."
        )
    if not (failed := [spec for spec in specs if spec.id in known and not known[spec.id].success]):
        raise InputError(f"None of these {counted(len(known), 'episode')} failed. Leave --failures out.")
    return failed


def _evaluated(results: Results | None, specs: Sequence[EpisodeSpec]) -> dict[int, Episode]:
    """The stored outcomes, by the specs' ids. The specs share a split and a kind of shift."""
    split, kind = specs[0].split, kind_of(specs[0])
    scores = results and {"validation": results, "train": results.training_scenes}.get(split, results.held_out_scenes)
    scores = scores.shifts.get(kind) if scores and kind else scores
    episodes = {(episode.task, episode.trial): episode for episode in scores.episodes} if scores else {}
    return {spec.id: episodes[spec.task, spec.trial] for spec in specs if (spec.task, spec.trial) in episodes}


def _spread(specs: Sequence[EpisodeSpec], limit: int) -> list[EpisodeSpec]:
    by_task = defaultdict(list)
    for spec in specs:
        by_task[spec.task].append(spec)
    return sorted(in_turns(by_task.values())[:limit], key=lambda spec: spec.id)


def _run(
    sources: Sequence[Source], configs: Sequence[Config], specs: Sequence[EpisodeSpec]
) -> tuple[list[list[Track]], list[str]]:
    """One checkpoint after another, so that the device needs room for only one. Returns their tracks, and warnings."""
    hardware, columns, warnings = Hardware.of_this_machine(), [], []
    with tempfile.TemporaryDirectory(prefix="vla-rl-replay-") as scratch:
        plans = [
            _plan(source, changed(config, {"output_dir": scratch}), hardware, len(specs))
            for source, config in zip(sources, configs, strict=True)
        ]
        with own_cluster(plans[0], hardware) as cluster:
            for source, plan in zip(sources, plans, strict=True):
                outcomes = _roll_out(plan, cluster, hardware, RunFolder(Path(scratch)), specs)
                tracks, warning = _compare(source, plan, outcomes)
                columns.append(tracks)
                warnings += [warning] if warning else []
    if not any(track.outcome.is_scored for tracks in columns for track in tracks):
        first = columns[0][0].outcome
        raise RunError(f"None of the episodes could be run: {first.skipped or first.fault}")
    return columns, warnings


def _plan(source: Source, config: Config, hardware: Hardware, episodes: int) -> Plan:
    plan = plan_job(config, EVAL, hardware)
    assert plan.checkpoint
    plan.checkpoint.fetch_weights()
    if source.sha256 and plan.checkpoint.sha256() != source.sha256:
        raise InputError(
            f"{config.model.path} does not hold the weights that the run had there (sha256 {source.sha256}). If they "
            "have moved, name them as model.path. To see other weights on these scenes, use --checkpoint."
        )
    envs = min(plan.config.rollout.envs_per_rank, episodes)
    return replace(plan, config=resolve(plan.config, {"rollout.envs_per_rank": envs}))


def _roll_out(
    plan: Plan, cluster: Cluster, hardware: Hardware, scratch: RunFolder, specs: Sequence[EpisodeSpec]
) -> list[Outcome]:
    assert plan.checkpoint
    console.say(plan.checkpoint.describe())
    stop, outcomes = StopRequest(0), list[Outcome]()  # with nothing to save, a signal may end it at once
    ranks = Ranks(plan, cluster, hardware.cores_per_rank(plan.config.ranks), stop, scratch)
    with contextlib.ExitStack() as stack:
        stack.callback(ranks.end)
        ranks.start(StartingWeights(plan.checkpoint.folder, plan.checkpoint.new_statistics, None))
        ranks.call(PolicyCalls.load_value_head, plan.checkpoint.folder)
        bar = stack.enter_context(console.progress("replaying", len(specs), "episode", brief=True))

        def keep(outcome: Outcome) -> None:
            outcomes.append(outcome)
            bar.update()

        ranks.roll_out(specs, keep)
    return sorted(outcomes, key=lambda outcome: outcome.spec.id)


def _compare(source: Source, plan: Plan, outcomes: Sequence[Outcome]) -> tuple[list[Track], str | None]:
    """Prints each outcome beside the stored one. The warning says why some may differ."""
    suite, results = open_suite(plan.config.env), source.results
    known = _evaluated(results, [outcome.spec for outcome in outcomes])
    tracks = [Track(source.label, outcome, known.get(outcome.spec.id)) for outcome in outcomes]
    for track in tracks:
        scene = describe_scene(suite, track.outcome.spec)
        console.say(one_line(f"{source.label} | {scene} | {track.result}. {track.verdict}".rstrip()))
    if not (results and (differing := sum(track.differs for track in tracks))):
        return tracks, None
    causes = [*_other_protocol(results, plan.config, suite), *_other_machine(results, plan)]
    why = f"Possible causes: {'; '.join(causes)}."
    warning = f"With {source.label}, {differing} of {counted(len(known), 'episode')} ended otherwise than evaluated. "
    warning += why if causes else "`vla-rl check RECIPE` tests whether the simulator is deterministic."
    console.warn(one_line(warning))
    return tracks, warning


def _other_protocol(results: Results, config: Config, suite: Suite) -> list[str]:
    """How these scenes may differ from those that `results` scored."""
    then, now = results.protocol, describe_protocol(config, suite)
    before = {"env.suite": then.get("suite"), "eval.temperature": then.get("temperature"), **then.get("settings", {})}
    after = {"env.suite": config.env.suite, "eval.temperature": config.eval.temperature, **now["settings"]}
    after["shifts.eval_severity"] = config.shifts.eval_severity
    for key, value in suite.protocol(config.eval.trials).items():  # such as its seeds, and its renderer
        if key in then and f"env.{key}" not in after:
            before[key], after[key] = then[key], value
    found = list(_changes(before | results.shift_settings, after))
    if "source_sha256" in then and then["source_sha256"] != now.get("source_sha256"):
        found.append("the suite's code has changed")
    files = now.get("content", {})  # optional assets may have been downloaded or deleted since
    if any(files.get(name, digest) != digest for name, digest in then.get("content", {}).items()):
        found.append("the simulator's files have changed")
    return found


def _other_machine(results: Results, plan: Plan) -> Iterator[str]:
    """What else changes the rounding, or how the weights act."""
    assert plan.checkpoint
    config = plan.config
    if not (results.protocol.get("deterministic") and config.deterministic):
        yield "without deterministic=true, an action's last bits depend on the batch that it was computed in"
    model = {f"model.{key}": value for key, value in plan.checkpoint.recorded_settings().items()}
    yield from _changes(model_keys_of(results.protocol), model)
    yield from _changes(results.protocol, {"device": config.device, "precision": config.precision})
    versions = {name: version(name) for name in PACKAGES} | simulator.describe(config).versions
    yield from _changes(results.versions, versions)


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key, value in now.items():
        if key in before and spell(before[key]) != spell(value):
            yield f"{key} was {spell_briefly(before[key])}, and is now {spell_briefly(value)}"
