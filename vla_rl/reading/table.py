"""The paper's table: methods by suites."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from vla_rl.reading.markup import Figure, Table
from vla_rl.reading.methods import differing, method_settings, name_methods
from vla_rl.reading.protocols import protocol_differences
from vla_rl.reading.results import Results
from vla_rl.reading.runs import TRAINED, Run
from vla_rl.reading.statistics import margin_of_mean
from vla_rl.reading.text import counted, spell_briefly

_LONGEST_TITLE = 80
_FIELDS = ("method", "suite", "success_rate", "interval_low", "interval_high", "interval_over", "runs", "episodes")
_FIELDS_OF_A_RUN = ("run", "suite", "success_rate", "interval_low", "interval_high", "episodes", "checkpoint")


@dataclass
class Cell:
    scores: dict[Run, Results] = field(default_factory=dict)

    @property
    def rates(self) -> list[float]:
        return [results.success_rate for results in self.scores.values()]

    @property
    def interval(self) -> tuple[float, float]:
        """Over the runs, or over its episodes if there is but one."""
        if len(self.scores) == 1:
            return next(iter(self.scores.values())).interval
        mean, margin = fmean(self.rates), margin_of_mean(self.rates)
        return mean - margin, mean + margin

    def text(self) -> str:
        if not self.scores:
            return Figure("failed")
        mean, low, high = (100 * share for share in (fmean(self.rates), *self.interval))
        if len(self.scores) == 1:
            return Figure(f"{mean:.1f} [{low:.1f}, {high:.1f}]")
        return Figure(f"{mean:.1f} ± {high - mean:.1f} (n={len(self.scores)})")

    def record(self) -> list[str | float | None]:
        if not self.scores:
            return [None, None, None, None, 0, 0]
        over, episodes = "runs" if len(self.scores) > 1 else "episodes", sum(r.count for r in self.scores.values())
        return [fmean(self.rates), *self.interval, over, len(self.scores), episodes]


def methods_by_suites(runs: Sequence[Run], given: Mapping[Run, str], transpose: bool = False) -> Table:
    """`given` names the methods of some runs. The others are grouped and named by their settings."""
    found = name_methods([run for run in runs if run not in given]) | dict(given)
    scores = {run: results for run in runs if (results := _final(run))}
    columns, notes = _columns(runs, scores), []
    cells: dict[str, dict[str, Cell]] = defaultdict(lambda: defaultdict(Cell))
    for run in runs:
        cell = cells[found[run]][columns[run]]
        if run not in scores:
            notes.append(f"Left out: {_why_unscored(run)}")
        elif twin := next((other for other, results in cell.scores.items() if _repeats(scores[run], results)), None):
            notes.append(f"Counted once: {run.name} scored the same weights as {twin.name}, so it is no other seed.")
        else:
            cell.scores[run] = scores[run]

    suites = list(dict.fromkeys(columns.values()))
    grid = [["Suite" if transpose else "Method", *suites, "Mean"]]
    for method, row in cells.items():
        means = [fmean(cell.rates) for cell in row.values() if cell.scores]
        mean = f"{100 * fmean(means):.1f}" if len(means) == len(suites) else ""
        grid.append([method, *(row[suite].text() if suite in row else "" for suite in suites), mean])
    split = [suite for suite in dict.fromkeys(run.suite for run in runs) if suite not in suites]
    if len(suites) == 1 or split:  # a mean would count one suite twice
        grid = [row[:-1] for row in grid]
    notes += [
        f"{suite} was scored under several protocols, kept apart here. vla-rl compare says how they differ."
        for suite in split
    ]
    return Table(
        [list(column) for column in zip(*grid, strict=True)] if transpose else grid,
        [[*_FIELDS], *([method, s, *row[s].record()] for method, row in cells.items() for s in suites if s in row)],
        [*_legend(cells), *notes, *_mixtures(cells), *_warnings(scores, len(runs))],
        is_whole=len(scores) == len(runs),
    )


def run_by_run(runs: Sequence[Run]) -> Table:
    """A row for each run, as after a sweep over recipes."""
    scores = {run: results for run in runs if (results := _final(run))}
    grid = [["Run", "Success", "95% interval", "Episodes", "Checkpoint"]]
    records: list[list[str | float | None]] = [[*_FIELDS_OF_A_RUN]]
    for run in runs:
        if results := scores.get(run):
            rate, (low, high), weights = results.success_rate, results.interval, results.checkpoint.path or ""
            grid.append([run.name, f"{rate:.1%}", f"{low:.0%} to {high:.0%}", str(results.count), weights])
            records.append([run.name, run.suite, rate, low, high, results.count, weights])
        else:
            grid.append([run.name, "failed", "", "", ""])
            records.append([run.name, *[None] * (len(_FIELDS_OF_A_RUN) - 1)])
    if is_whole := len(scores) == len(runs):
        grid.append(["Mean", f"{fmean(results.success_rate for results in scores.values()):.1%}", "", "", ""])
    notes = [_why_unscored(run) for run in runs if run not in scores]
    columns = _columns(list(scores), scores)
    notes += [f"{run.name} was scored on {column}." for run, column in columns.items() if column != run.suite]
    return Table(grid, records, [*notes, *_warnings(scores, len(runs))], is_whole)


def _final(run: Run) -> Results | None:
    """A score from along the way, or from a part of the episodes, would pass for a final one in a table."""
    return run.results if run.state == "finished" and not run.incomplete else None


def _why_unscored(run: Run) -> str:
    if run.damage:
        return " ".join(run.damage)
    if run.incomplete:
        return f"{run.name} could not play {counted(len(run.incomplete.unplayed), 'validation episode')}."
    if run.state == "finished":
        return f"{run.name} was not scored. Score it with vla-rl eval."
    why = f"{run.name} {'failed' if run.state == 'failed' else 'has not finished'}."
    return why + (
        f" For its score at step {run.results.checkpoint.step}, name its results.json." if run.results else ""
    )


def _repeats(a: Results, b: Results) -> bool:
    return a.checkpoint.sha256 is not None and a.checkpoint.sha256 == b.checkpoint.sha256


def _columns(runs: Sequence[Run], scores: Mapping[Run, Results]) -> dict[Run, str]:
    """A column holds one protocol. Where a suite has several, each is titled by what sets it apart."""
    protocols: dict[str, list[Results]] = defaultdict(list)  # one example of each, by suite

    def place(run: Run) -> int | None:
        known = enumerate(protocols[run.suite])
        return next((i for i, other in known if run.latest and not protocol_differences(run.latest, other)), None)

    for run, results in scores.items():
        if place(run) is None:
            protocols[run.suite].append(results)

    def titles(suite: str) -> list[str]:
        known = protocols[suite]
        if len(known) < 2:
            return [suite]
        own = [{key: pair[0] for b in known for key, pair in protocol_differences(a, b).items()} for a in known]
        spelt = [", ".join(f"{key}={spell_briefly(value)}" for key, value in values.items()) for values in own]
        fit = len(set(spelt)) == len(spelt) and max(map(len, spelt)) <= _LONGEST_TITLE
        return [f"{suite} ({text if fit else f'protocol {number}'})" for number, text in enumerate(spelt, 1)]

    by_suite = {suite: titles(suite) for suite in {run.suite for run in runs}}
    return {run: by_suite[run.suite][place(run) or 0] for run in runs}


def _legend(cells: Mapping[str, Mapping[str, Cell]]) -> list[str]:
    sizes = {len(cell.scores) for row in cells.values() for cell in row.values()}
    parts = ["Validation success in percent."]
    parts += ["Mean ± half of the 95% t interval over n runs."] * (max(sizes) > 1)
    parts += ["A single run has the 95% interval over its episodes, which says nothing of other seeds."] * (1 in sizes)
    return [" ".join(parts)]


def _mixtures(cells: Mapping[str, Mapping[str, Cell]]) -> Iterator[str]:
    """What a row's name hides."""
    for method, row in cells.items():
        settings = method_settings([run for cell in row.values() for run in cell.scores])
        for run, values in settings.items():
            values["command"] = run.command
        scored = [cell for cell in row.values() if cell.scores]
        within = dict.fromkeys(key for cell in scored for key in differing(settings[run] for run in cell.scores))
        if any(len(cell.scores) > 1 and run.command == TRAINED for cell in scored for run in cell.scores):
            yield f"{method}: results without their run folders are averaged, and may have been trained differently."
        if within:
            yield f"{method}: runs that are averaged differ in {', '.join(within)}."
        # Each suite has its own weights and robot.
        between = [key for key in differing(settings.values()) if not key.startswith("model.")] if scored else []
        if between := [key for key in between if key not in within]:
            yield f"{method}: the suites' runs differ in {', '.join(between)}."


def _warnings(scores: Mapping[Run, Results], total: int) -> list[str]:
    names = defaultdict(list)
    for run, results in scores.items():
        skipped = [f"Skipped, and in no rate: {counted(len(results.skipped), 'scene')}."]
        for warning in dict.fromkeys([*run.damage, *results.warnings, *skipped * bool(results.skipped)]):
            names[warning].append(run.name)
    return [warning if len(found) == total else f"{', '.join(found)}: {warning}" for warning, found in names.items()]
