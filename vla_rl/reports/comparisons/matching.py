"""Which tasks two evaluations share, and whether their episodes are comparable."""

import itertools
from typing import NamedTuple

from vla_rl.errors import InputError
from vla_rl.reports import protocols
from vla_rl.reports.members import View, members
from vla_rl.reports.protocols import Differences, evaluation_protocol, protocol_differences, spell_difference
from vla_rl.reports.results import Results
from vla_rl.reports.runs import Run
from vla_rl.utils.text import one_line


class Match(NamedTuple):
    numbers: dict[int, int]  # for each shared task's index in B, its index in A
    doubts: list[str]


def match(run_a: Run, run_b: Run) -> Match:
    """They may have other tasks, suites and numbers of trials. A suite that both have must be the same test."""
    a, b = scored(run_a), scored(run_b)
    candidates = list(itertools.product(members(a), members(b)))
    if a.suites or b.suites:
        candidates = [(one, other) for one, other in candidates if one.name == other.name]
        if not candidates:
            names = (", ".join(view.name for view in members(results)) for results in (a, b))
            raise refusal(run_a, run_b, {"suite": (next(names), next(names))})
    differences = [_differences(one, other, is_mixed=bool(a.suites or b.suites)) for one, other in candidates]
    same = [pair for pair, found in zip(candidates, differences, strict=True) if not found]
    matched = {id(view) for pair in same for view in pair}  # an evaluation may hold one suite under several settings
    for (one, other), found in zip(candidates, differences, strict=True):
        if matched.isdisjoint((id(one), id(other))):
            prefix = f"{one.name}'s " if a.suites or b.suites else ""
            raise refusal(run_a, run_b, {prefix + key: pair for key, pair in found.items()})
    numbers = {other.numbers[i]: one.numbers[i] for one, other in same for i in one.numbers if i in other.numbers}
    doubts = [doubt for one, other in same for doubt in protocols.doubts(one.results, other.results)]
    return Match(numbers, list(dict.fromkeys(doubts)))


def _differences(one: View, other: View, is_mixed: bool) -> Differences:
    a, b = one.results, other.results
    trials = [evaluation_protocol(results)["trials"] for results in (a, b)]

    def matters(key: str, first: object, second: object) -> bool:
        if isinstance(first, list) and isinstance(second, list) and [len(first), len(second)] == trials:
            return first[: min(trials)] != second[: min(trials)]  # it lists something for each trial, such as seeds
        return not (is_mixed and key.endswith(" version") and None in (first, second))  # of another suite's simulator

    found = protocol_differences(a, b)
    return {key: pair for key, pair in found.items() if key not in ("tasks", "trials") and matters(key, *pair)}


def refusal(run_a: Run, run_b: Run, differences: Differences) -> InputError:
    reasons = "".join(f"  {one_line(spell_difference(key, *pair))}\n" for key, pair in differences.items())
    are_copies = "suite" in differences and any(task.original for task in scored(run_b).tasks)
    hint = " To set clean against shifted scenes, add --shifts." if are_copies else ""
    return InputError(
        f"{run_a.name} and {run_b.name} were scored under different protocols, so their episodes do not pair up:\n"
        f"{reasons}Score one of them again with `vla-rl eval`, under the other's settings and simulator.{hint}"
    )


def shared_shifts(a: Results, b: Results) -> list[str]:
    """The kinds that both were scored under, with the same draws."""
    return [kind for kind in a.shifts if kind in b.shifts] if a.shift_settings == b.shift_settings else []


def scored(run: Run) -> Results:
    if results := run.results or run.incomplete:
        return results
    if run.command == "collect":
        raise InputError(f"{run.path} holds collected episodes, and no score. Name a run of eval, train or sft.")
    reason = " ".join(run.damage) or f"{run.path} has no results yet. Finish it, or score it with `vla-rl eval`."
    raise InputError(reason)
