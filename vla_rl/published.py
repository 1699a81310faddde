"""What is known of published checkpoints, and is in none of their files."""

import re
from typing import Any

HORIZONS = "published_horizons"  # by suite, in what a checkpoint was trained with
SIMPLEVLA_HORIZON = 512  # on every LIBERO suite, where OpenVLA-OFT's scores have from 220 to 520
_LIBERO_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90")


def known_of(path: str | None) -> dict[str, Any]:
    """For a Hub id."""
    if re.fullmatch(r"Haozhan72/[^/]*libero[^/]*/?", path or "", re.IGNORECASE):
        return {HORIZONS: dict.fromkeys(_LIBERO_SUITES, SIMPLEVLA_HORIZON)}
    return {}


def published_horizon(trained_with: dict[str, Any], suite: str) -> Any:
    """That of the published scores of a checkpoint, or of the one that it was trained from. None if unknown."""
    horizons = trained_with.get(HORIZONS)
    return horizons.get(suite) if isinstance(horizons, dict) else None
