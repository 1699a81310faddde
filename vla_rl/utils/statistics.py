"""Confidence intervals, all at 95%, and significance tests."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 0.05  # the significance level
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)
Spread = Literal["ci", "std", "sem"]
SPREADS: dict[Spread, str] = {"ci": "95% t interval", "std": "standard deviation", "sem": "standard error"}


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float]


def wilson_interval(successes: float, episodes: float) -> tuple[float, float]:
    """The 95% interval of a success rate. Unlike the normal one, it holds near 0 and 1."""
    centre = (successes + _Z * _Z / 2) / (episodes + _Z * _Z)
    half = _Z * math.sqrt(successes * (episodes - successes) / episodes + _Z * _Z / 4) / (episodes + _Z * _Z)
    return (0.0 if successes == 0 else centre - half), (1.0 if successes == episodes else centre + half)


def weighted_rate(outcomes: Sequence[bool], weights: Sequence[float]) -> Estimate:
    """Wilson's interval at the effective sample size: Kish's, or that of the observed variance if it is smaller."""
    total = math.fsum(weights)
    rate = math.fsum(itertools.compress(weights, outcomes)) / total
    size = total**2 / math.fsum(weight**2 for weight in weights)
    if 0 < rate < 1:
        variance = math.fsum((w * (won - rate) / total) ** 2 for won, w in zip(outcomes, weights, strict=True))
        size = min(size, rate * (1 - rate) / variance)
    return Estimate(rate, wilson_interval(rate * size, size))


def unpaired_difference(a: Estimate, b: Estimate) -> Estimate:
    """B minus A, for success rates on different episodes: Newcombe's hybrid score interval (1998)."""
    difference = b.value - a.value
    below = math.hypot(b.value - b.interval[0], a.interval[1] - a.value)
    above = math.hypot(b.interval[1] - b.value, a.value - a.interval[0])
    return Estimate(difference, (difference - below, difference + above))


def paired_interval(gained: int, lost: int, pairs: int) -> tuple[float, float]:
    """For the difference of two success rates on the same episodes: Bonett and Price's adjusted Wald interval (2012).

    It adds one pseudo-count each way. With few changed outcomes, the plain interval would shrink to a point.
    """
    up, down = (gained + 1) / (pairs + 2), (lost + 1) / (pairs + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (pairs + 2))
    return max(up - down - half, -1.0), min(up - down + half, 1.0)


def mcnemar(gained: int, lost: int) -> float:
    """McNemar's exact two-sided p-value, from the numbers of episodes whose outcome changed each way."""
    flips = gained + lost
    if abs(gained - lost) <= 1:
        return 1.0
    scale = math.lgamma(flips + 1) - flips * math.log(2)
    tail = (scale - math.lgamma(k + 1) - math.lgamma(flips - k + 1) for k in range(min(gained, lost) + 1))
    return min(2 * math.fsum(map(math.exp, tail)), 1.0)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction for multiple comparisons, which controls the family-wise error rate."""
    corrected, highest = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[index] = highest = max(highest, min(p_values[index] * (len(p_values) - rank), 1.0))
    return corrected


def margin_of_mean(values: ArrayLike, spread: Spread = "ci") -> np.ndarray:
    """Over the first axis, of two values or more. For "ci" it is half the width of Student's t interval."""
    count = len(values := np.asarray(values))
    factor = {"ci": _student_quantile(count - 1), "std": math.sqrt(count), "sem": 1}[spread]
    return factor * values.std(axis=0, ddof=1) / math.sqrt(count)


def difference_of_methods(a: ArrayLike, b: ArrayLike) -> tuple[Estimate, float]:
    """B minus A, and its two-sided p-value. Each side has a row of outcomes for each seed, and a column for each scene.

    Seeds and scenes are crossed random effects. The margin adds, in quadrature, Welch's margin over the seeds and a
    normal one for how the difference varies by scene. A side with one row is a fixed policy.
    """
    sides = np.asarray(a, float), np.asarray(b, float)
    by_scene = sides[1].mean(axis=0) - sides[0].mean(axis=0)
    difference, padded = float(by_scene.mean()), np.append(by_scene, [-1, 1])  # as in `paired_interval`
    seeded = [side for side in sides if len(side) > 1]
    variances = [float(side.mean(axis=1).var(ddof=1)) / len(side) for side in seeded]
    of_seeds, degrees = sum(variances), float(min(map(len, seeded), default=2) - 1)
    if len(sides[0]) == len(sides[1]) and of_seeds:  # otherwise Welch's degrees of freedom give too short an interval
        degrees *= of_seeds**2 / sum(variance**2 for variance in variances)
    in_both = sum(map(min, variances, map(_residual_variance, seeded)))
    of_scenes = max(float(padded.var()) / len(padded) - in_both, 0)
    errors = math.sqrt(of_seeds), math.sqrt(of_scenes)
    half = math.hypot(_student_quantile(degrees) * errors[0], _Z * errors[1])
    interval = max(difference - half, -1.0), min(difference + half, 1.0)
    return Estimate(difference, interval), _level_at_margin(abs(difference), *errors, degrees)


def _residual_variance(outcomes: np.ndarray) -> float:
    """The part of the mean's variance that shows both between seeds and between scenes, and must count only once."""
    seeds, scenes = outcomes.shape
    residuals = outcomes - outcomes.mean(axis=0) - outcomes.mean(axis=1, keepdims=True) + outcomes.mean()
    return float((residuals**2).sum()) / ((seeds - 1) * max(scenes - 1, 1) * outcomes.size)


def _level_at_margin(margin: float, student_error: float, normal_error: float, degrees: float) -> float:
    """The significance level at which a t margin and a normal one add up to `margin`, in quadrature."""

    def student(length: float) -> float:
        return _student_tails(length / student_error, degrees) if student_error else 0.0

    def normal(length: float) -> float:
        return math.erfc(length / normal_error / math.sqrt(2)) if normal_error else 0.0

    if not (student_error and normal_error):
        return max(student(margin), normal(margin))
    angle = _angle_where(lambda angle: student(margin * math.cos(angle)) > normal(margin * math.sin(angle)))
    return student(margin * math.cos(angle))


@functools.lru_cache
def _student_quantile(degrees: float) -> float:
    return math.tan(_angle_where(lambda angle: _student_tails(math.tan(angle), degrees) < LEVEL))


def _student_tails(t: float, degrees: float) -> float:
    return _incomplete_beta(degrees / (degrees + t * t), degrees / 2, 0.5)


def _incomplete_beta(x: float, a: float, b: float) -> float:
    """The regularised function, by its hypergeometric series."""
    if x > 0.5:
        return max(1 - _incomplete_beta(1 - x, b, a), 0.0)
    total, term, k = 0.0, 1.0, 0
    while term > 1e-16 * total:
        total, term, k = total + term, term * x * (a + b + k) / (a + 1 + k), k + 1
    return total * x**a * (1 - x) ** b * math.exp(math.lgamma(a + b) - math.lgamma(a + 1) - math.lgamma(b))


def _angle_where(holds: Callable[[float], bool]) -> float:
    """Bisects from 0 to a right angle, for a condition that holds above some angle."""
    low, high = 0.0, math.pi / 2
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
