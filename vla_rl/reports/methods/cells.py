"""A cell of a table: the runs of one method under one protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from vla_rl.reports.exposure import leak
from vla_rl.reports.generalisation import Part
from vla_rl.reports.methods.columns import Column
from vla_rl.reports.parts import ALL, GROUPS
from vla_rl.reports.results import SuccessRate
from vla_rl.reports.runs import Run
from vla_rl.utils.statistics import Estimate, Spread, margin_of_mean

Record = list[str | float | None]
FIELDS = ("success_rate", "interval_low", "interval_high", "interval_over", "runs", "episodes")  # of `Cell.record`
DETAIL_FIELDS = ("protocol", "departures", "leak", *(f"{group}_success_rate" for group in GROUPS))  # of `Cell.details`
SPREAD_FIELDS = ("standard_deviation", "standard_error")  # of `Cell.spreads`
_MOST_PARTS = 24  # of one suite that get columns


class Formatted(str):
    """Text that we formatted ourselves, and that needs no escaping."""


@dataclass
class Cell:
    scores: dict[Run, SuccessRate] = field(default_factory=dict)
    unscored: list[Run] = field(default_factory=list)
    parts: dict[Run, dict[str, Part]] = field(default_factory=dict)  # of the scored runs, by title
    spread: Spread = "ci"  # what follows the ±

    @property
    def estimates(self) -> list[Estimate]:
        return [Estimate(score.success_rate, score.interval) for score in self.scores.values()]

    @property
    def mean(self) -> float | None:
        return over_runs(self.estimates).value if self.scores else None

    @property
    def titles(self) -> list[str]:
        return list(dict.fromkeys(title for found in self.parts.values() for title in found))

    def of_part(self, title: str) -> "Cell":
        scores = {run: found[title].score for run, found in self.parts.items() if title in found}
        return Cell(dict(scores), spread=self.spread)

    def text(self) -> str:
        if not self.scores:
            return Formatted(", ".join(dict.fromkeys(map(state, self.unscored))))
        return format_mean(self.estimates, spread=self.spread)

    def record(self) -> Record:
        if not self.scores:
            return [None, None, None, None, 0, 0]
        over, episodes = "runs" if len(self.scores) > 1 else "episodes", sum(r.count for r in self.scores.values())
        return [self.mean, *over_runs(self.estimates).interval, over, len(self.scores), episodes]

    def spreads(self) -> Record:
        rates = [score.success_rate for score in self.scores.values()]
        return [float(margin_of_mean(rates, "std")), float(margin_of_mean(rates, "sem"))] if rates[1:] else [None, None]

    def details(self, column: Column) -> Record:
        leaks = next(filter(None, map(leak, self.scores)), None)
        return [column.protocol, column.departures, leaks, *(self.of_part(name).mean for name in GROUPS.values())]


Cells = Mapping[str, Mapping[Column, Cell]]


def over_runs(estimates: Sequence[Estimate]) -> Estimate:
    """The mean and its interval over the runs. A single run keeps the interval over its episodes."""
    if len(estimates) == 1:
        return estimates[0]
    values = [estimate.value for estimate in estimates]
    mean, margin = fmean(values), float(margin_of_mean(values))
    return Estimate(mean, (mean - margin, mean + margin))


def format_mean(estimates: Sequence[Estimate], sign: str = "", spread: Spread = "ci") -> Formatted:
    """In percent. A `sign` of "+" is for differences."""
    if not estimates:
        return Formatted()
    if len(estimates) > 1:
        return _with_spread([estimate.value for estimate in estimates], spread, sign)
    [(value, interval)] = estimates
    mean, low, high = (f"{100 * share:{sign}z.1f}" for share in (value, *interval))
    return Formatted(f"{mean} [{low}, {high}]")


def format_mean_of_cells(cells: Sequence[Cell]) -> Formatted:
    """A method's mean over suites. It has a spread if they all scored the same policies, or else the same seeds.

    Each policy or seed gets its own mean first, since its scores on different suites need not be independent.
    """
    if not all(cell.scores for cell in cells):
        return Formatted()
    for identify in (_weights, _seed):
        rates = [{identify(run): score.success_rate for run, score in cell.scores.items()} for cell in cells]
        keys = [key for key in rates[0] if key is not None and all(key in own for own in rates)]
        if len(keys) > 1 and all(len(cell.scores) == len(keys) for cell in cells):
            return _with_spread([fmean(own[key] for own in rates) for key in keys], cells[0].spread)
    return Formatted(f"{100 * fmean(over_runs(cell.estimates).value for cell in cells):.1f}")


def _weights(run: Run) -> str | None:
    return run.results.checkpoint.sha256 if run.results else None


def _seed(run: Run) -> str | None:
    """That of its training."""
    return str(run.training.settings["seed"]) if run.training and "seed" in run.training.settings else None


def _with_spread(values: Sequence[float], spread: Spread, sign: str = "") -> Formatted:
    return Formatted(f"{100 * fmean(values):{sign}z.1f} ± {100 * margin_of_mean(values, spread):.1f} (n={len(values)})")


def state(run: Run) -> str:
    """What a cell shows for a run with no final score."""
    if run.state == "running":
        return run.state
    if run.incomplete or run.damage:
        return "failed"
    return "not scored" if run.state == "finished" else run.state


def part_titles(cells: Sequence[Cell]) -> list[str]:
    titles = dict.fromkeys(title for cell in cells for title in cell.titles if title != ALL)
    return list(titles)[:_MOST_PARTS]
