"""The generalisation table: a row for each method and each part of its evaluation."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from vla_rl.reports.generalisation import Part
from vla_rl.reports.methods.cells import Cell, Cells, Formatted, Record, format_mean, over_runs
from vla_rl.reports.results import Change
from vla_rl.reports.tables.markup import Table
from vla_rl.utils.statistics import Estimate

_HEADER = ("Method", "Suite", "Part", "Before", "After", "Change", "Forgetting", "Tasks above 0%")
_FIELDS = (
    *("method", "suite", "part", "success_rate", "interval_low", "interval_high", "interval_over", "runs", "episodes"),
    *("tasks_above_zero", "shift_in_training", "runs_with_start", "before", "tasks_above_zero_before", "forgetting"),
    *("change", "change_low", "change_high"),
)
_LEGEND = (
    "Change is from step 0, in points, paired by scene. Forgetting is the percentage of the scenes solved at step 0 "
    "that now fail."
)
_IN_TRAINING = {True: " (seen in training)", False: " (not seen in training)", None: ""}


def by_part(cells: Cells) -> Table:
    grid, records = [list(_HEADER)], [Record(_FIELDS)]
    for method, row in cells.items():
        for column, cell in row.items():
            for title in cell.titles:
                found = [parts[title] for parts in cell.parts.values() if title in parts]
                texts, numbers = _row(cell.of_part(title), found)
                grid.append([method, column.title, title + _IN_TRAINING[_in_training(found)], *texts])
                records.append([method, column.title, title, *numbers])
    return Table(grid, records, [_LEGEND], is_whole=True)


def shows_changes(cells: Cells) -> bool:
    """Whether a trained run has parts besides the whole."""
    runs = (parts for row in cells.values() for cell in row.values() for parts in cell.parts.values())
    return any(sum(part.change is not None for part in parts.values()) > 1 for parts in runs)


def _row(cell: Cell, found: Sequence[Part]) -> tuple[list[str], Record]:
    changes: list[Change] = [part.change for part in found if part.change]
    differences = [Estimate(change.difference, change.interval) for change in changes]
    before, forgetting = _mean(c.before for c in changes), _mean(c.forgetting for c in changes)
    above = _mean(c.tasks_above_zero[0] for c in changes), _mean(part.score.tasks_above_zero for part in found)
    texts = [_percent(before), cell.text(), format_mean(differences, "+", cell.spread), _percent(forgetting)]
    texts.append(Formatted(" to ".join(_percent(share) for share in above if share is not None)))
    seen = {True: "yes", False: "no", None: None}[_in_training(found)]
    change = [over_runs(differences).value, *over_runs(differences).interval] if changes else [None] * 3
    return texts, [*cell.record(), above[1], seen, len(changes), before, above[0], forgetting, *change]


def _in_training(found: Sequence[Part]) -> bool | None:
    return found[0].in_training if len({part.in_training for part in found}) == 1 else None


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _percent(share: float | None) -> Formatted:
    return Formatted("" if share is None else f"{100 * share:.1f}")
