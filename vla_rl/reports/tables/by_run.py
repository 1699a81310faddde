"""The table of `--each`: a row for each run, as after a sweep over recipes."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from vla_rl.reports.exposure import leak
from vla_rl.reports.generalisation import parts_by_title
from vla_rl.reports.methods.cells import DETAIL_FIELDS, Cell, Record, part_titles, state
from vla_rl.reports.methods.columns import Column, find_columns, protocol_notes, protocol_of_mean, suite_field
from vla_rl.reports.methods.grouping import final_scores, why_unscored
from vla_rl.reports.methods.notes import differing_keys, run_warnings
from vla_rl.reports.protocols import explain_mismatch, protocol_label
from vla_rl.reports.results import Results
from vla_rl.reports.runs import Run
from vla_rl.reports.tables.markup import Table

_FIELDS = ("run", "suite", "success_rate", "interval_low", "interval_high", "episodes", "checkpoint")


def by_run(runs: Sequence[Run]) -> Table:
    scores = final_scores(runs)
    found = find_columns(list(scores), scores)
    columns = list(dict.fromkeys(found.values()))
    cells = {run: Cell({run: scores[run]}, parts={run: own}) for run, own in parts_by_title(list(scores)).items()}
    titles = part_titles(list(cells.values()))
    header = ["Run", "Success", "95% interval", "Episodes", "Checkpoint", "Protocol"]
    grid = [[*header, *(title[0].upper() + title[1:] for title in titles)]]
    records: list[Record] = [[*_FIELDS, *DETAIL_FIELDS]]
    for run in runs:
        if (results := scores.get(run)) is None:
            grid.append([run.name, state(run)])
            records.append([run.name, *[None] * (len(records[0]) - 1)])
            continue
        rate, (low, high), weights = results.success_rate, results.interval, results.checkpoint.path or ""
        protocol = "; ".join(filter(None, (protocol_label(results), leak(run))))
        parts = ["" if (mean := cells[run].of_part(title).mean) is None else f"{mean:.1%}" for title in titles]
        grid.append(
            [run.name, f"{rate:.1%}", f"{low:.0%} to {high:.0%}", str(results.count), weights, protocol, *parts]
        )
        details = cells[run].details(Column(run.suite, {run: results}))
        records.append([run.name, suite_field(found[run], columns), rate, low, high, results.count, weights, *details])
    if is_whole := len(scores) == len(runs):
        mean = fmean(results.success_rate for results in scores.values())
        grid.append(["Mean", f"{mean:.1%}", "", "", "", protocol_of_mean(columns)])
    notes = [*(why_unscored(run) for run in runs if run not in scores), *_what_differs(scores)]
    notes += [note for note in protocol_notes(columns) if not note.startswith("Protocol of")]  # each row says that
    grid = [[*row, *[""] * (len(grid[0]) - len(row))] for row in grid]
    return Table(grid, records, [*notes, *run_warnings(scores, len(runs))], is_whole)


def _what_differs(scores: Mapping[Run, Results]) -> Iterator[str]:
    """Notes on how the runs of a sweep differ, besides their suites."""
    first_of_suite: dict[str, Run] = {}
    for run, results in scores.items():
        first = first_of_suite.setdefault(run.suite, run)
        if mismatch := explain_mismatch(first.name, scores[first], run.name, results):
            yield mismatch
    if keys := differing_keys(list(scores)):
        yield f"The runs differ in {', '.join(keys)}."
