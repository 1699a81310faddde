"""What a reader of a table or a comparison must know about its runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from vla_rl.reports.exposure import validation_warnings
from vla_rl.reports.methods.cells import Cells
from vla_rl.reports.methods.naming import WEIGHTS, differing, find_methods
from vla_rl.reports.results import Results
from vla_rl.reports.roles import schema_of
from vla_rl.reports.runs import Run
from vla_rl.utils.text import counted


def mixtures(cells: Cells, given: Mapping[Run, str]) -> Iterator[str]:
    """Notes on rows that average runs with different settings."""
    for method, row in cells.items():
        runs = [run for cell in row.values() for run in cell.scores]
        if any(len(cell.scores) > 1 and not run.training for cell in row.values() for run in cell.scores):
            yield f"{method}: nothing records how these weights were trained. They are averaged as --method asks."
        if keys := differing_keys(runs, as_seeds=any(run in given for run in runs)):
            yield f"{method}: the suites' runs differ in {', '.join(keys)}."


def run_warnings(scores: Mapping[Run, Results], total: int) -> list[str]:
    names = defaultdict(list)
    for run, results in scores.items():
        skipped = [f"Skipped, and not scored: {counted(len(results.skipped), 'scene')}."]
        warnings = [*run.damage, *results.warnings, *validation_warnings(run), *skipped * bool(results.skipped)]
        for warning in dict.fromkeys(warnings):
            names[warning].append(run.name)
    return [warning if len(found) == total else f"{', '.join(found)}: {warning}" for warning, found in names.items()]


def differing_keys(runs: Sequence[Run], as_seeds: bool = False) -> list[str]:
    """Each suite has its own robot and simulator, so those count only within a suite."""
    methods = find_methods(runs, as_seeds)
    if len({method.command for method in methods.values()}) != 1:
        return ["their command"] if runs else []
    by_suite = defaultdict(list)
    for run, method in methods.items():
        by_suite[run.suite].append(method.settings)
    within = {key for peers in by_suite.values() for key in differing(peers)}
    schemas = [schema_of(method.settings.get("env.suite")) for method in methods.values()]

    def is_of_a_suite(key: str) -> bool:
        if key.startswith("env."):
            return any(key not in schema.roles or schema.role(key).effect == "scoring" for schema in schemas)
        return key.startswith(("model.", "protocol.")) and key != WEIGHTS

    return [key for key in differing(m.settings for m in methods.values()) if key in within or not is_of_a_suite(key)]
