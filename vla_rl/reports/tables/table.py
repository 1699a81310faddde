"""The paper's table: methods by suites."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from vla_rl.config.validation import expand_home
from vla_rl.errors import InputError, check_choice
from vla_rl.protocols.naming import DEFAULT
from vla_rl.reports.methods.cells import (
    DETAIL_FIELDS,
    FIELDS,
    SPREAD_FIELDS,
    Cell,
    Cells,
    Record,
    format_mean_of_cells,
    part_titles,
)
from vla_rl.reports.methods.columns import Column, protocol_notes, protocol_of_mean, split_suites, suite_field
from vla_rl.reports.methods.grouping import (
    Grouping,
    Paths,
    Scored,
    check_order,
    final_scores,
    group_runs,
    in_order,
    score_methods,
)
from vla_rl.reports.methods.notes import mixtures, run_warnings
from vla_rl.reports.parts import GROUPS, SUITE
from vla_rl.reports.results import SuccessRate
from vla_rl.reports.runs import Run, read_runs
from vla_rl.reports.tables.by_part import by_part, shows_changes
from vla_rl.reports.tables.by_run import by_run
from vla_rl.reports.tables.by_task import by_task
from vla_rl.reports.tables.markup import FORMATS, Table
from vla_rl.reports.tables.unmixing import unmixed
from vla_rl.utils.statistics import SPREADS, Spread

Layout = Literal["methods", "transpose", "tasks", "each", "generalisation"]


class TableText(NamedTuple):
    text: str  # with its notes, except in CSV
    notes: list[str]
    is_whole: bool  # every run has a final score


class _Printed(NamedTuple):
    """A column as it is printed: a suite's, a part's or the mean."""

    names: list[str]  # its title, and what else `order` may call it
    texts: Sequence[str]


def make_table(
    runs: Paths,
    methods: Mapping[str, Paths] | None = None,
    *,
    format: str = "markdown",
    layout: Layout = "methods",
    spread: Spread = "ci",
    order: Sequence[str] = (),
) -> TableText:
    """`methods` names some runs, and the others are grouped and named by their settings.

    The suites, parts and methods in `order` come first.
    """
    check_choice("format", format, FORMATS)
    check_choice("layout", layout, get_args(Layout))
    check_choice("spread", spread, SPREADS)
    if layout != "each":
        tables = _by_method(group_runs(runs, methods), layout, spread, order)
    elif methods or order or spread != "ci" or not runs:
        raise InputError("--each gives each run that you name a row. It takes no --method, --order or --spread.")
    else:
        tables = [by_run(read_runs(list(map(expand_home, runs)), may_be_absent=True))]
    text = "\n\n".join(map(FORMATS[format], tables[:1] if format == "csv" else tables))
    return TableText(text, tables[0].notes, tables[0].is_whole)


def _by_method(grouping: Grouping, layout: Layout, spread: Spread, order: Sequence[str]) -> list[Table]:
    """Methods by suites are followed by the generalisation table, if the runs have parts that changed in training."""
    scored, scores, count = score_methods(grouping.names, spread), final_scores(grouping.runs), len(grouping.runs)
    whole, columns = _ordered(scored, order)
    cells, apart = whole, unmixed(grouping.names)
    if layout != "generalisation" and apart != grouping.names:
        cells, columns = _ordered(score_methods(apart, spread), order)
    printed = in_order(_printed_columns(cells, columns), order, lambda column: column.names)
    check_order(order, [*(name for column in printed for name in column.names), *cells])
    if layout == "tasks":
        table = by_task(cells, columns)
    elif layout == "generalisation":
        table = by_part(cells)
    else:
        grid = [["Suite" if layout == "transpose" else "Method", *cells], *([c.names[0], *c.texts] for c in printed)]
        grid = grid if layout == "transpose" else [list(row) for row in zip(*grid, strict=True)]
        table = Table(grid, _records(cells, columns), [], is_whole=True)
    notes = [*table.notes, _legend(cells, spread), *protocol_notes(columns), *grouping.notes, *scored.notes]
    notes += [
        f"{suite} was scored under several protocols, kept apart here. vla-rl compare says how they differ."
        for suite in split_suites(columns)
    ]
    notes += [*mixtures(whole, grouping.given), *run_warnings(scores, count)]
    table = table._replace(notes=notes, is_whole=len(scores) == count)
    return [table, by_part(whole)] if layout in ("methods", "transpose") and shows_changes(whole) else [table]


def _ordered(scored: Scored, order: Sequence[str]) -> tuple[Cells, list[Column]]:
    columns = in_order(scored.columns, order, lambda column: (column.title, column.suite))
    rows = in_order(scored.cells.items(), order, lambda item: item[:1])
    return {method: {column: row[column] for column in columns if column in row} for method, row in rows}, columns


def _records(cells: Cells, columns: Sequence[Column]) -> list[Record]:
    records: list[Record] = [["method", "suite", *FIELDS, *DETAIL_FIELDS, *SPREAD_FIELDS]]
    for method, row in cells.items():
        for column, cell in row.items():
            records.append(
                [method, suite_field(column, columns), *cell.record(), *cell.details(column), *cell.spreads()]
            )
    return records


def _printed_columns(cells: Cells, columns: Sequence[Column]) -> Iterator[_Printed]:
    for column in columns:
        found, names = [row.get(column, Cell()) for row in cells.values()], [column.title, column.suite]
        yield _Printed(names, [cell.text() for cell in found])
        for title in part_titles(found):
            stands_alone = len(columns) == 1 and title not in GROUPS.values()
            name = title.removeprefix(f"{SUITE}: ") if stands_alone else f"{column.title}, {title}"
            yield _Printed([name, *names], [cell.of_part(title).text() for cell in found])
        suite_means = [
            Cell({run: mean for run in cell.scores if (mean := _mean_over_suites(run))}, spread=cell.spread)
            for cell in found
        ]
        if any(cell.scores for cell in suite_means):
            name = f"{column.title}, " * (len(columns) > 1) + "Mean over suites"
            yield _Printed([name, *names], [cell.text() for cell in suite_means])
    if len(columns) > 1 and not split_suites(columns):  # a mean would count such a suite twice
        means = [format_mean_of_cells([row.get(column, Cell()) for column in columns]) for row in cells.values()]
        protocol = protocol_of_mean(columns)
        title = "Mean" if protocol == DEFAULT else f"Mean ({protocol})"
        yield _Printed([title, "Mean"], means)


def _mean_over_suites(run: Run) -> SuccessRate | None:
    return run.results.mean_over_suites if run.results else None


def _legend(cells: Cells, spread: Spread) -> str:
    sizes = {len(cell.scores) for row in cells.values() for cell in row.values()}
    parts = ["Success in percent."]
    parts += [f"Mean ± {'half of ' * (spread == 'ci')}the {SPREADS[spread]} over n runs."] * (max(sizes) > 1)
    parts += ["A single run has the 95% interval over its episodes, which says nothing of other seeds."] * (1 in sizes)
    return " ".join(parts)
