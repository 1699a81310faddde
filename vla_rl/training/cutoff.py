"""Ends a training episode once it has taken longer than its task's successes do."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import median

from vla_rl.config.algorithm import AlgorithmSettings
from vla_rl.rollout.trajectory import Outcome
from vla_rl.training.groups import Group

Lengths = dict[int, list[int]]  # of each task's latest successes
_FEWEST, _MOST = 4, 32


def remembered(lengths: Lengths, outcomes: Iterable[Outcome]) -> Lengths:
    """After a step with these outcomes. A task that had no success gets its whole horizon back."""
    new: Lengths = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.spec.id):  # and not as they finished
        new.setdefault(outcome.spec.task, []).extend([outcome.steps] * outcome.success)
    return lengths | {task: (lengths.get(task, []) + found)[-_MOST:] if found else [] for task, found in new.items()}


def cut_off(groups: Iterator[Group], lengths: Lengths, algorithm: AlgorithmSettings) -> Iterator[Group]:
    for group in groups:
        cutoff = _cutoff(lengths.get(group[0].task), algorithm)
        yield [replace(spec, cutoff=cutoff) for spec in group]


def _cutoff(known: list[int] | None, algorithm: AlgorithmSettings) -> int | None:
    if algorithm.cutoff is None:
        return None
    if known is None:
        return algorithm.first_cutoff
    return math.ceil(algorithm.cutoff * median(known)) if len(known) >= _FEWEST else None
