"""The per-task table: a row for each task, and a column for each method."""

from collections.abc import Iterable, Sequence

from vla_rl.reports.methods.cells import FIELDS, SPREAD_FIELDS, Cell, Cells, Record
from vla_rl.reports.methods.columns import Column
from vla_rl.reports.tables.markup import Table


def by_task(cells: Cells, columns: Sequence[Column]) -> Table:
    """Each suite ends in its score over all tasks."""
    grid = [["Suite", "Task", *cells]]
    records: list[Record] = [["method", "suite", "task", "name", *FIELDS, *SPREAD_FIELDS]]
    for column in columns:
        whole = {method: row[column] for method, row in cells.items() if column in row}
        names = _task_names(column)
        by_method = {method: _tasks(cell, names) for method, cell in whole.items()}
        rows = [(task, name, {method: own[task] for method, own in by_method.items()}) for task, name in names.items()]
        for task, name, found in (*rows, (None, "all", whole)):
            grid.append([column.title, name, *(found.get(method, Cell()).text() for method in cells)])
            records += [[m, column.title, task, name, *cell.record(), *cell.spreads()] for m, cell in found.items()]
    return Table(grid, records, [], is_whole=True)


def _task_names(column: Column) -> dict[int, str]:
    return dict(sorted(item for results in column.scores.values() for item in results.task_names.items()))


def _tasks(cell: Cell, tasks: Iterable[int]) -> dict[int, Cell]:
    found = {task: Cell(spread=cell.spread) for task in tasks}
    for run in cell.scores:
        for task in run.results.tasks if run.results else ():
            found[task.task].scores[run] = task
    return found
