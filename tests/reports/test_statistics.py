import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl.utils.statistics import holm, margin_of_mean, mcnemar, paired_interval

COUNTS = st.integers(0, 300)


def test_the_paired_interval_covers_the_true_difference_and_the_test_keeps_its_level():
    rng, coverages = np.random.default_rng(0), []
    chances = [(0, 0), (0.02, 0), (0.02, 0.02), (0.1, 0.02), (0.1, 0.1), (0.3, 0.05), (0.4, 0.4), (0.7, 0.01)]
    for pairs, (up, down) in itertools.product((10, 50, 500), chances):
        draws = rng.multinomial(pairs, [up, down, 1 - up - down], 20_000)
        codes, counts = np.unique(draws[:, 0] * 1000 + draws[:, 1], return_counts=True)
        flips = [divmod(code, 1000) for code in codes.tolist()]
        intervals = np.array([paired_interval(*flip, pairs) for flip in flips])
        coverages.append(np.average((intervals[:, 0] <= up - down) & (up - down <= intervals[:, 1]), weights=counts))
        assert coverages[-1] > 0.935, (pairs, up, down)
        if up == down:
            assert np.average([mcnemar(*flip) < 0.05 for flip in flips], weights=counts) < 0.053
    assert np.mean(coverages[-5:]) < 0.96  # and it is no wider than it has to be


@given(COUNTS, COUNTS, COUNTS)
def test_the_paired_interval_holds_its_estimate_and_turns_with_the_order(gained, lost, rest):
    pairs = gained + lost + rest + (not gained + lost + rest)
    low, high = paired_interval(gained, lost, pairs)
    assert -1 <= low <= (gained - lost) / pairs <= high <= 1 and low < high
    assert paired_interval(lost, gained, pairs) == pytest.approx((-high, -low))


@given(COUNTS, COUNTS)
def test_mcnemars_p_is_the_binomial_tail(gained, lost):
    tail = Fraction(sum(math.comb(gained + lost, k) for k in range(min(gained, lost) + 1)), 2 ** (gained + lost))
    assert mcnemar(gained, lost) == pytest.approx(float(min(2 * tail, 1)), rel=1e-9, abs=0)


def test_holms_correction():
    assert holm([0.04, 0.01, 0.03, 0.6, 0.9]) == pytest.approx([0.12, 0.05, 0.12, 1, 1])


@pytest.mark.parametrize(
    ("size", "t"), [(2, 12.7062), (3, 4.3027), (4, 3.1824), (5, 2.7764), (10, 2.2622), (31, 2.0423)]
)
def test_the_margin_over_seeds_agrees_with_students_table(size, t):
    values = np.arange(size) ** 2 / 1000
    assert margin_of_mean(values.tolist()) == pytest.approx(t * values.std(ddof=1) / size**0.5, rel=1e-4)
