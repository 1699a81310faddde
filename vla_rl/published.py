"""What is known of published checkpoints, and is in none of their files."""

import re
from typing import Any

from vla_rl.config.model import ModelSettings

HORIZONS = "published_horizons"  # by suite, in what a checkpoint was trained with
SIMPLEVLA_HORIZON = 512  # on every LIBERO suite, where OpenVLA-OFT's scores have from 220 to 520
_LIBERO_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90")


def known_of(path: str | None) -> dict[str, Any]:
    """For a Hub id."""
    if re.fullmatch(r"Haozhan72/[^/]*libero[^/]*/?", path or "", re.IGNORECASE):
        return {HORIZONS: dict.fromkeys(_LIBERO_SUITES, SIMPLEVLA_HORIZON)}
    return {}


def protocol_of(settings: ModelSettings) -> str | None:
    """The evaluation protocol of a checkpoint that is not on this machine, as far as its name tells."""
    return "simplevla" if known_of(settings.path) else None
