"""Which runs are seeds of one method, and what to call it."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from vla_rl.config.validation import PARAMS
from vla_rl.reports.results import Training
from vla_rl.reports.roles import schema_of
from vla_rl.reports.runs import LEARNING, TRAINED, Run
from vla_rl.utils.text import spell

WEIGHTS, STEP = "model.path", "checkpoint.step"
_ALGORITHM, _ADVANTAGE = "algorithm.name", "algorithm.advantage"
_OWN_ADVANTAGES = ("grpo", "gae")  # of GRPO and PPO
_DEMOS, _CONFIG_FILES, _PLATFORM = "demos.path", "model.small_files", "model.platform."
_FUNCTION_FILE = re.compile(r" in a file with sha256 (\w+)")  # as run.json records the user's own functions


class Method(NamedTuple):
    command: str
    settings: dict[str, Any]  # those that affect what was learnt, or how it acts. `{}` stands for the suite's name
    digests: dict[str, str]


def name_methods(runs: Sequence[Run], by_algorithm: bool = False) -> dict[Run, str]:
    """The command, and the settings in which runs of that command on one suite differ.

    With `by_algorithm`, and whenever some run is not GRPO, each algorithm stands in for `train` as its own command.
    """
    methods = find_methods(runs)
    always = {}
    if by_algorithm or any(run.algorithm not in (None, "grpo") for run in runs):
        methods = {run: m._replace(command=(run.algorithm or "").upper() or m.command) for run, m in methods.items()}
        always = {run: _variations(methods[run]) for run in runs if run.algorithm}
    details = _distinguishing(methods, always)
    return {run: " ".join([methods[run].command, *details[run]]) for run in runs}


def _variations(method: Method) -> list[str]:
    """The keys without which the algorithm's name would mislead."""
    usual = {_ADVANTAGE: _OWN_ADVANTAGES, "algorithm.reward": (), "algorithm.loss": ("ppo",)}
    return [key for key, values in usual.items() if method.settings.get(key) not in (None, *values)]


def between_algorithms(runs: Sequence[Run]) -> list[str]:
    """The keys that several algorithms read, and in which their runs on one suite differ."""
    methods, keys = find_methods([run for run in runs if run.algorithm]), []
    for peers in _grouped(methods).values():
        if len({run.algorithm for run in peers}) > 1:
            keys += _distinguishing_keys([methods[run].settings for run in peers])
    return [key for key in dict.fromkeys(keys) if key != _ALGORITHM and not schema_of(None).role(key).algorithm]


def split_method(name: str, runs: Sequence[Run]) -> dict[Run, str]:
    """The rows of runs that the user gave one name. Those that are not seeds of one method get their own."""
    methods = find_methods([run for run in runs if run.command != "eval" or run.latest], as_seeds=True)
    details, commands = _distinguishing(methods, {}), defaultdict(set)
    for run, method in methods.items():
        commands[run.suite].add(method.command)
    is_mixed = any(len(found) > 1 for found in commands.values())
    names = {run: " ".join([name, *[method.command] * is_mixed, *details[run]]) for run, method in methods.items()}
    return {run: names.get(run) or next(iter(names.values()), name) for run in runs}


def find_methods(runs: Sequence[Run], as_seeds: bool = False) -> dict[Run, Method]:
    """With `as_seeds`, the user says that they are: an evaluation then counts by how its weights were trained."""
    methods = {run: _with_platform(_method(run, as_seeds), run) for run in runs}
    for peers in _grouped(methods).values():
        if as_seeds and all(run.training and run.training.best for run in peers):
            for run in peers:
                methods[run].settings[STEP] = "best"
        _name_files_by_content({run: methods[run] for run in peers})
        _fill_from_peers([methods[run] for run in peers])
    return methods


def differing(settings: Iterable[dict[str, Any]]) -> list[str]:
    first, *others = settings
    every_key = dict.fromkeys(itertools.chain(first, *others))
    return [key for key in every_key if any(other.get(key) != first.get(key) for other in others)]


def _method(run: Run, as_seeds: bool) -> Method:
    if run.training and run.command in LEARNING:
        return _of_training(run.training, run)
    scored = schema_of(None).method_of("eval", run.settings)
    if run.command == TRAINED:
        step = run.latest and run.latest.checkpoint.step
        scored |= {STEP: step} if as_seeds else {"run": run.name}  # nothing says that another was trained alike
    elif as_seeds:
        for key in (_CONFIG_FILES, "model.adapt"):  # each checkpoint has its own, and is adapted once
            scored.pop(key, None)
        return _scored_with(_of_training(run.training, run), scored) if run.training else Method("eval", scored, {})
    digests = {WEIGHTS: run.start_sha256} if run.start_sha256 else {}
    return Method(run.command, {WEIGHTS: run.settings.get(WEIGHTS)} | scored, digests)


def _with_platform(method: Method, run: Run) -> Method:
    """A preset counts by what it chose: other keys, and the platform that the results spell out."""
    platform = run.latest.protocol.get("platform") if run.latest else None
    parts = {f"{_PLATFORM}{key}": value for key, value in platform.items()} if isinstance(platform, dict) else {}
    return method._replace(settings={key: v for key, v in method.settings.items() if key != "model.preset"} | parts)


def _of_training(training: Training, run: Run) -> Method:
    recorded, command = training.settings, training.command
    schema = schema_of(recorded.get("env.suite"))
    settings = {WEIGHTS: recorded.get(WEIGHTS)} | ({_DEMOS: recorded.get(_DEMOS)} if command == "sft" else {})
    settings |= schema.method_of(command, recorded) | {k: v for k, v in recorded.items() if k.startswith("protocol.")}
    settings |= {"env.suite": PurePath(str(recorded.get("env.suite"))).name, STEP: training.step or "last"}
    settings.pop("demos.content", None)  # it is the digest of demos.path
    digests = dict(training.digests)
    for change in reversed(training.changes):
        key = {"demos.content": _DEMOS}.get(name := str(change.get("key")), name)
        if key in settings or not key.startswith("eval."):
            # Without the step, nothing says that another run made the change at the same point.
            when = f"step {change['step']}" if "step" in change else f"a step of {run.name}"
            settings[key] = f"{spell(change.get('before'))} until {when}, then {spell(settings.get(key))}"
            if key in digests:
                digests[key] += str(settings[key])
    return Method(command, settings, digests)


def _scored_with(method: Method, scored: dict[str, Any]) -> Method:
    """Adds the settings with which the weights were scored, where they are not those of the training."""
    settings = method.settings | {"eval.temperature": scored.get("eval.temperature")}
    for key, value in scored.items():
        if value is not None and value != settings.get(key) and key not in method.digests:
            settings[key] = f"{spell(settings.get(key))}, scored with {spell(value)}"
    return method._replace(settings=settings)


def _name_files_by_content(peers: dict[Run, Method]) -> None:
    """Each file is called by the first path at which its content was found. Two contents at one path get a suffix."""
    for run, method in peers.items():
        method.settings.update({key: _without_suite(value, run) for key, value in method.settings.items()})
    for key in {key for method in peers.values() for key in method.digests}:
        names: dict[str, str] = {}
        paths = {run: spell(method.settings.get(key)) for run, method in peers.items()}
        at_path = {paths[run]: method.digests[key] for run, method in peers.items() if key in method.digests}
        for run, method in peers.items():
            path = paths[run]
            identity = method.digests.get(key) or at_path.get(path, path)
            if identity not in names:
                suffix = identity.removeprefix("sha256:")[:8]
                names[identity] = f"{path}@{suffix}" if path in names.values() else path
            method.settings[key] = names[identity]


def _fill_from_peers(peers: Sequence[Method]) -> None:
    """A run with no results, or of an earlier release, lacks some of what comes with its weights."""
    known: dict[str, dict[str, Any]] = defaultdict(dict)
    for settings in (method.settings for method in reversed(peers)):
        known[spell(settings.get(WEIGHTS))] |= {
            k: v for k, v in settings.items() if k.startswith((_CONFIG_FILES, _PLATFORM))
        }
    for settings in (method.settings for method in peers):
        settings |= known[spell(settings.get(WEIGHTS))] | settings


def _distinguishing(methods: dict[Run, Method], always: dict[Run, list[str]]) -> dict[Run, list[str]]:
    """What differs only from suite to suite, as the checkpoint and often the recipe do, does not split a method."""
    keys: dict[str, dict[str, None]] = defaultdict(dict)
    for (command, _), peers in _grouped(methods).items():
        keys[command] |= dict.fromkeys(key for run in peers for key in always.get(run, ()))
        keys[command] |= dict.fromkeys(_distinguishing_keys([methods[run].settings for run in peers]))

    def detail(key: str, settings: dict[str, Any]) -> str:
        """The user's own function is called by its name, and by its file's digest only if it has several."""
        text = spell(settings.get(key))
        others = {spell(method.settings.get(key)) for method in methods.values()} - {text}
        is_ambiguous = _FUNCTION_FILE.sub("", text) in {_FUNCTION_FILE.sub("", other) for other in others}
        return f"{key}=" + _FUNCTION_FILE.sub(r"@\1" if is_ambiguous else "", text)

    return {
        run: [detail(key, method.settings) for key in keys[method.command] if _is_shown(key, method.settings)]
        for run, method in methods.items()
    }


def _is_shown(key: str, settings: dict[str, Any]) -> bool:
    return key in settings if key.startswith(f"{PARAMS}.") else _is_read(key, settings)


def _distinguishing_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Other weights bring their own `model.*` keys, which would only lengthen the name."""
    by_weights = defaultdict(list)
    for values in settings:
        by_weights[spell(values.get(WEIGHTS))].append(values)
    chosen = {WEIGHTS, *(key for same in by_weights.values() for key in differing(same))}
    found = [key for key in differing(settings) if key in chosen or not key.startswith("model.")]
    if all(own.get(_ADVANTAGE) in _OWN_ADVANTAGES for own in settings):  # it follows from the algorithm
        found = [key for key in found if key != _ADVANTAGE]
    return [key for key in found if differing({key: own.get(key)} for own in settings if _is_read(key, own))]


def _is_read(key: str, settings: dict[str, Any]) -> bool:
    """A method lacks the keys of other algorithms, and of features that it does not use. They stay out of its name."""
    role = schema_of(None).role(key)
    return key in settings or not (role.algorithm or role.needs or key == _ALGORITHM)


def _grouped(methods: dict[Run, Method]) -> dict[tuple[str, str], list[Run]]:
    groups = defaultdict(list)
    for run, method in methods.items():
        groups[method.command, run.suite].append(run)
    return groups


def _without_suite(value: Any, run: Run) -> Any:
    if not isinstance(value, str):
        return value
    words = run.suite.removeprefix("robotwin2_").split("_")
    return re.sub(rf"(?<![a-z0-9]){'[-_]?'.join(map(re.escape, words))}(?![a-z0-9])", "{}", value, flags=re.IGNORECASE)
