"""Values in words, for the terminal, tables and the page alike."""

import re
from collections.abc import Mapping
from typing import Any

_LONGEST_VALUE = 120


def spell(value: Any, unset: str = "unset") -> str:
    """A setting's value, as it would be typed on the command line. `unset` stands for None."""
    if isinstance(value, list | tuple):
        return f"[{','.join(spell(item, unset) for item in value)}]"
    return unset if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def spell_settings(settings: Mapping[str, Any]) -> str:
    """As command-line overrides."""
    return " ".join(f"{key}={spell(value, 'null')}" for key, value in settings.items())


def spell_briefly(value: Any) -> str:
    text, half = spell(value), _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}...{text[-half:]}"


def one_line(text: str) -> str:
    """Without line breaks or anything else that a terminal would act on."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def slug(text: str, longest: int = 50) -> str:
    """For a file's name or a metric's."""
    return re.sub(r"\W+", "_", text)[:longest]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def points(difference: float) -> str:
    """A difference between two success rates, in percentage points."""
    return f"{round(100 * difference, 1) + 0.0:+.1f}"  # adding 0.0 turns -0.0 into 0.0


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
