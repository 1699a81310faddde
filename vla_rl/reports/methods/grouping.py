"""Runs as methods: the rows of a table, the curves of a figure, and the two sides of a comparison."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError, check_choice
from vla_rl.reports.exposure import leak
from vla_rl.reports.generalisation import parts_by_title
from vla_rl.reports.methods.cells import Cell
from vla_rl.reports.methods.columns import Column, find_columns
from vla_rl.reports.methods.naming import between_algorithms, name_methods, split_method
from vla_rl.reports.results import Results
from vla_rl.reports.runs import Run, read_runs
from vla_rl.utils.statistics import Spread
from vla_rl.utils.text import counted

T = TypeVar("T")
Paths = Sequence[str | os.PathLike[str]]  # run folders or results files


class Grouping(NamedTuple):
    names: dict[Run, str]  # of each run's method
    given: dict[Run, str]  # the names that the user chose
    notes: list[str]

    @property
    def runs(self) -> list[Run]:
        return list(self.names)


class Scored(NamedTuple):
    cells: dict[str, dict[Column, Cell]]  # by method
    columns: list[Column]
    notes: list[str]


def group_runs(paths: Paths, methods: Mapping[str, Paths] | None = None, by_algorithm: bool = False) -> Grouping:
    """`methods` names some runs. The others are named by their settings: see `name_methods`."""
    places: dict[str, str] = {}
    for name, own in (methods or {}).items():
        if not own:
            raise InputError(f"--method {name} names no runs. Write --method NAME RUN [RUN ...].")
        for path in map(expand_home, own):
            if (other := places.setdefault(os.path.realpath(path), name)) != name:
                raise InputError(f"{path} is under both --method {other} and --method {name}. Keep one.")
    found = read_runs([expand_home(path) for own in (paths, *(methods or {}).values()) for path in own])
    if not found:
        raise InputError("Name some run folders, such as runs/*")
    if not (runs := [run for run in found if run.command != "collect"]):
        raise InputError("These folders hold collected episodes, and no score. Name runs of eval, train or sft.")
    given = {run: places[place] for run in runs if (place := os.path.realpath(run.path)) in places}
    names, notes = _name(runs, given, by_algorithm)
    notes += [f"Left out: {run.name} holds collected episodes." for run in found if run not in runs]
    return Grouping({run: names[run] for run in runs}, given, notes)


def _name(runs: Sequence[Run], given: Mapping[Run, str], by_algorithm: bool) -> tuple[dict[Run, str], list[str]]:
    unnamed = [run for run in runs if run not in given]
    names, notes = name_methods(unnamed, by_algorithm), []
    if keys := between_algorithms(unnamed):
        notes.append(f"The algorithms' runs also differ in {', '.join(keys)}.")
    for name in dict.fromkeys(given.values()):
        rows = split_method(name, [run for run in runs if given.get(run) == name])
        if taken := set(rows.values()) & set(names.values()):
            raise InputError(f"Other runs already have the name {min(taken)}. Put them under --method too.")
        names |= rows
        if len(set(rows.values())) > 1:
            notes.append(f"{name}: its runs differ in more than their seed, so they are kept apart.")
    # A run that has no score yet joins its peers.
    marks = {(names[run], run.suite): leak(run) for run in runs if final(run)}
    for run in runs:
        if mark := leak(run) if final(run) else marks.get((names[run], run.suite)):
            names[run] += f" ({mark})"
    return names, notes


def score_methods(names: Mapping[Run, str], spread: Spread = "ci") -> Scored:
    """A cell for each method and protocol."""
    scores = final_scores(names)
    found, parts, notes = find_columns(list(names), scores), parts_by_title(list(scores)), []
    cells: dict[str, dict[Column, Cell]] = defaultdict(dict)
    for run, name in names.items():
        cell = cells[name].setdefault(found[run], Cell(spread=spread))
        if run not in scores:
            cell.unscored.append(run)
            notes.append(f"Left out: {why_unscored(run)}")
        elif twin := twin_of(run, cell.scores):
            notes.append(counted_once(run, twin))
            cell.parts[twin] |= parts[run] | cell.parts[twin]  # it may have been scored under other shifts
        else:
            cell.scores[run], cell.parts[run] = scores[run], parts[run]
    return Scored(dict(cells), list(dict.fromkeys(found.values())), notes)


def final(run: Run) -> Results | None:
    """In a table, an intermediate or incomplete score would be mistaken for a final one."""
    return run.results if run.state == "finished" and not run.incomplete else None


def final_scores(runs: Iterable[Run]) -> dict[Run, Results]:
    return {run: results for run in runs if (results := final(run))}


def why_unscored(run: Run) -> str:
    if run.damage:
        return " ".join(run.damage)
    if run.incomplete and run.state != "running":
        return f"{run.name} could not complete {counted(len(run.incomplete.given_up), 'validation episode')}."
    if run.state == "finished":
        return f"{run.name} was not scored. Score it with vla-rl eval."
    why = {"failed": "failed", "running": "is still running", "unfinished": "has not finished"}[run.state]
    hint = f" For its score at step {run.results.checkpoint.step}, name its results.json." if run.results else ""
    return f"{run.name} {why}.{hint}"


def twin_of(run: Run, others: Iterable[Run]) -> Run | None:
    """The first of `others` that ended with the same weights."""
    weights = {one: results.checkpoint.sha256 for one, results in final_scores([*others, run]).items()}
    own = weights.pop(run, None)
    return next((other for other in weights if own and weights[other] == own), None)


def counted_once(run: Run, twin: Run) -> str:
    return f"Counted once: {run.name} scored the same weights as {twin.name}, so it is no other seed."


def in_order(items: Iterable[T], order: Sequence[str], names: Callable[[T], Sequence[str]]) -> list[T]:
    """Those that `order` names come first. An item's `names` go from the most specific to the least."""
    return sorted(items, key=lambda item: next((order.index(n) for n in names(item) if n in order), len(order)))


def check_order(order: Sequence[str], known: Iterable[str]) -> None:
    choices = dict.fromkeys(known)
    for name in order:
        check_choice("name in --order", name, choices)
