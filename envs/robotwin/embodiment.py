"""RoboTwin's way to name a robot."""

from typing import Any

from vla_rl.errors import InputError

Embodiment = tuple[str] | tuple[str, str, float]  # one two-armed robot, or two arms and the metres between them
STOCK_ROBOT: Embodiment = ("aloha-agilex",)
TWO_PIPERS: Embodiment = ("piper", "piper", 0.6)


def parse_embodiment(given: Any) -> Embodiment:
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if parts == ["piper"]:  # a single arm, which SimpleVLA-RL and RLinf pair like this
        return TWO_PIPERS
    if len(parts) == 1:
        return (str(parts[0]),)
    try:
        left, right, distance = parts
        return str(left), str(right), float(distance)
    except (ValueError, TypeError):
        raise InputError(f"The embodiment {given} should be aloha-agilex, piper or [left, right, metres].") from None


def spell_embodiment(embodiment: Embodiment) -> str:
    """As `env.embodiment` takes it."""
    return ",".join(map(str, embodiment))
