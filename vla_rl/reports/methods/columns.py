"""A column of a table holds one protocol of one suite."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from vla_rl.protocols.naming import CUSTOM, DEFAULT
from vla_rl.reports import protocols
from vla_rl.reports.earlier import UNRECORDED
from vla_rl.reports.results import Results
from vla_rl.reports.runs import Run
from vla_rl.utils.text import spell_briefly

_LONGEST_TITLE = 80


@dataclass(eq=False)
class Column:
    suite: str
    scores: dict[Run, Results] = field(default_factory=dict)
    title: str = ""

    @property
    def example(self) -> Results | None:
        """The result that records the protocol most fully."""
        return min(self.scores.values(), key=lambda r: (r.protocol_name == UNRECORDED, r.is_earlier), default=None)

    @property
    def protocol(self) -> str | None:
        return self.example.protocol_name if self.example else None

    @property
    def departures(self) -> str:
        return ", ".join(self.example.departures) if self.example else ""

    def accepts(self, results: Results) -> bool:
        return all(protocols.is_one_protocol(results, other) for other in self.scores.values())


def find_columns(runs: Sequence[Run], scores: Mapping[Run, Results]) -> dict[Run, Column]:
    """A run with no score goes where its latest results would, or else into its suite's first column."""
    by_suite: dict[str, list[Column]] = {run.suite: [] for run in runs}
    found = {}
    for run in sorted(runs, key=lambda run: run not in scores):
        columns = by_suite[run.suite]
        column = next((column for column in columns if run.latest and column.accepts(run.latest)), None)
        if column is None and (run in scores or not columns):
            columns.append(column := Column(run.suite))
        found[run] = column or columns[0]
        if run in scores:
            found[run].scores[run] = scores[run]
    for columns in by_suite.values():
        _set_titles(columns)
    return {run: found[run] for run in runs}


def _set_titles(columns: Sequence[Column]) -> None:
    """Columns that would have the same title also show how they differ, or else a number."""
    by_title: dict[str, list[Column]] = {}
    for column in columns:
        column.title = protocols.titled(column.suite, column.example)
        by_title.setdefault(column.title, []).append(column)
    for same in (same for same in by_title.values() if len(same) > 1):
        details = [_what_sets_apart(column, same) for column in same]
        fit = len(set(details)) == len(details) and max(map(len, details)) <= _LONGEST_TITLE
        for number, (column, detail) in enumerate(zip(same, details, strict=True), 1):
            column.title = protocols.titled(column.suite, column.example, [detail if fit else f"variant {number}"])


def _what_sets_apart(column: Column, others: Sequence[Column]) -> str:
    pairs = ((a, b) for a in column.scores.values() for other in others for b in other.scores.values())
    own = {key: pair[0] for a, b in pairs for key, pair in protocols.protocol_differences(a, b).items()}
    return ", ".join(f"{key}={spell_briefly(value)}" for key, value in own.items())


def protocol_of_mean(columns: Sequence[Column]) -> str:
    """A mean has a protocol's name only if every score in it has."""
    names = {column.protocol for column in columns} - {None}
    return "mixed protocols" if len(names) > 1 or split_suites(columns) else str(next(iter(names), DEFAULT))


def protocol_notes(columns: Sequence[Column]) -> Iterator[str]:
    if plain := [column.suite for column in columns if column.title == column.suite and column.scores]:
        yield f"Protocol of {', '.join(plain)}: {DEFAULT}."
    if any(column.protocol == UNRECORDED for column in columns):
        yield "An unrecorded protocol is that of an earlier release's result, on a suite that is not installed here."
    for column in columns:
        pairs = combinations(column.scores.values(), 2)
        for doubt in dict.fromkeys(doubt for a, b in pairs for doubt in protocols.doubts(a, b)):
            yield f"{column.title}: the runs' protocols may differ, as {doubt}."


def split_suites(columns: Sequence[Column]) -> list[str]:
    suites = [column.suite for column in columns]
    return [suite for suite in dict.fromkeys(suites) if suites.count(suite) > 1]


def suite_field(column: Column, columns: Sequence[Column]) -> str:
    """A program that reads only this field must not take a custom score for the benchmark's."""
    is_plain = not column.departures and column.protocol != CUSTOM and column.suite not in split_suites(columns)
    return column.suite if is_plain else column.title
