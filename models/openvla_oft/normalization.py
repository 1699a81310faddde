"""Between a robot's units and the range -1 to 1 in which the model works."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl.errors import InputError
from vla_rl.platforms import RobotPlatform


@dataclass(frozen=True)
class Bounds:
    low: np.ndarray
    high: np.ndarray
    mask: np.ndarray  # dimensions where it is false pass unchanged

    @classmethod
    def read(cls, statistics: dict[str, Any], key: str, part: str, platform: RobotPlatform) -> "Bounds":
        """`part` is "action" or "proprio"."""
        names = ("q01", "q99") if platform.bounds == "quantiles" else ("min", "max")
        try:
            low, high = (np.array(statistics[key][part][name], np.float64, ndmin=1) for name in names)
            mask = np.array(statistics[key][part].get("mask", np.ones_like(low)), np.float64)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise InputError(
                f"The statistics {key!r} have no lists {' and '.join(names)} under {part!r}. "
                f"Use those that the checkpoint was trained with or, under model.adapt, give the platform "
                f"{part}_low and {part}_high."
            ) from None
        numbers = low.ndim == 1 and low.shape == high.shape == mask.shape and np.isfinite([low, high]).all()
        if not (numbers and (low <= high).all() and np.isin(mask, (0, 1)).all()):
            raise InputError(
                f"The statistics {key!r} are malformed under {part!r}: {' and '.join(names)} must be lists of finite "
                "numbers, the first nowhere above the second, and any mask as long a list of true and false. "
                "Use those that the checkpoint was trained with."
            )
        size = platform.action_size if part == "action" else platform.proprio_size
        if len(low) != size:
            raise InputError(
                f"The checkpoint does not fit this robot: its statistics {key!r} have {len(low)} {part} dimensions, "
                f"and the {platform.name!r} platform has {size}. Choose another model.path, model.platform or "
                f"model.unnorm_key. To fine-tune it for this robot, give the platform {part}_low and {part}_high and "
                "set model.adapt=true."
            )
        return cls(low, high, mask.astype(bool))

    def normalize(self, values: np.ndarray) -> np.ndarray:
        scaled = 2 * (values - self.low) / (self.high - self.low + 1e-8) - 1
        return np.where(self.mask, scaled, values).clip(-1, 1)

    def unnormalize(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.mask, (values + 1) / 2 * (self.high - self.low + 1e-8) + self.low, values)


def statistics_of(platform: RobotPlatform) -> dict[str, Any]:
    """A platform's own ranges, in the layout of a data set's statistics."""
    ranges = {
        "action": (platform.action_low, platform.action_high),
        "proprio": (platform.proprio_low, platform.proprio_high),
    }
    return {part: {"min": low, "q01": low, "q99": high, "max": high} for part, (low, high) in ranges.items() if low}


def choose_statistics(statistics: dict[str, Any], wanted: str | None, hint: str) -> str:
    if wanted is None and len(statistics) == 1:
        return next(iter(statistics))
    for key in (wanted, f"{wanted}_no_noops"):
        if key in statistics:
            return key
    cause = "model.unnorm_key is not set" if wanted is None else f"The checkpoint has no unnorm_key {wanted!r}"
    raise InputError(f"{cause}. Set model.unnorm_key to one of those present: {', '.join(statistics) or 'none'}.{hint}")
