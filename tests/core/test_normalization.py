"""Between a robot's units and the model's scale."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl import InputError, RobotPlatform
from vla_rl.normalization import Normalizer, statistics_of

STATISTICS = {"q01": [1, 0], "q99": [3, 1], "min": [0, 0], "max": [8, 1], "mean": [2, 0.5], "std": [0.5, 0.5]}


def platform(bounds, **ranges):
    return RobotPlatform(name="arm", action_size=2, chunk_length=1, cameras=["top"], bounds=bounds, **ranges)


def normalizer(bounds, **changes):
    return Normalizer.read({"data": {"action": STATISTICS | changes}}, "data", "action", platform(bounds))


@pytest.mark.parametrize(
    ("bounds", "expected"), [("quantiles", [0.5, 1]), ("min_max", [-0.375, 0.25]), ("mean_std", [1, 6])]
)
def test_ranges_clip_the_mean_and_standard_deviation_do_not_and_the_mask_holds(bounds, expected):
    found = normalizer(bounds, mask=[True, False]).normalize(np.array([[2.5, 0.2], [5, 0.7]]))
    np.testing.assert_allclose(found, np.transpose([expected, [0.2, 0.7]]), atol=1e-6)


@given(st.sampled_from(["quantiles", "min_max", "mean_std"]), st.floats(1, 3), st.floats(0, 1))
def test_unnormalize_undoes_normalize_and_a_platforms_range_maps_to_minus_one_to_one(bounds, first, second):
    scale, values = normalizer(bounds), np.array([first, second])
    np.testing.assert_allclose(scale.unnormalize(scale.normalize(values)), values, atol=1e-9)
    robot = platform(bounds, action_low=[-first, second], action_high=[first, 2])
    scale = Normalizer.read({"arm": statistics_of(robot)}, "arm", "action", robot)
    ends = np.array([robot.action_low, robot.action_high])
    np.testing.assert_allclose(scale.normalize(ends), [[-1, -1], [1, 1]], atol=1e-6)


@pytest.mark.parametrize(("bounds", "changes"), [("mean_std", {"std": [-1, 1]}), ("quantiles", {"q99": [0, 1]})])
def test_a_negative_scale_is_refused(bounds, changes):
    with pytest.raises(InputError, match="malformed"):
        normalizer(bounds, **changes)
