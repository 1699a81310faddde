"""The values of a SimpleVLA-RL command line, read as Hydra reads them."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from vla_rl.errors import InputError
from vla_rl.simplevla import keys

T = TypeVar("T")


class Line:
    """A value is checked only when it is read, so a key that a command has no use for cannot fail it."""

    def __init__(self, overrides: Mapping[str, str | None]) -> None:
        """None is Hydra's `null`."""
        self._texts = {key: text for name, value in overrides.items() for key, text in _flatten(name, value)}
        self._added = {keys.short(name) for name in overrides if name.startswith("+")}
        self._read: set[str] = set()
        for key in self._texts:
            if not keys.is_known(key):
                raise self._unknown(key)

    def __getitem__(self, key: str) -> Any:
        """The value of a key that is translated, or its default."""
        return self.get(key, keys.DEFAULTS[key])

    def get(self, key: str, default: Any) -> Any:
        self._read.add(key)
        return self.peek(key, default)

    def peek(self, key: str, default: Any) -> Any:
        """As `get`, but the key still counts as ignored. The value has the default's type."""
        if self._texts.get(key) == "":
            raise InputError(
                f"{keys.long(key)}= has no value. Is a shell variable unset? Give a value, or leave the key out."
            )
        if not (text := self.text(key)):
            return default
        try:
            if isinstance(default, list):
                items = [item.strip(" '\"") for item in text.strip("[]()").split(",")]
                return [type(default[0])(item) for item in items if item]
            return TypeAdapter(type(default)).validate_python(text)
        except ValueError as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise InputError(f"{keys.long(key)}={text}: {reason}.") from None

    def text(self, key: str, within: tuple[str, ...] = ()) -> str:
        """Without quotes, and with each `${other.key}` replaced. Empty for a key that is absent or null."""

        def replace(reference: re.Match[str]) -> str:
            other = keys.short(reference[1])
            value = "" if other in (key, *within) else self.text(other, (key, *within)) or keys.DEFAULTS.get(other, "")
            if value == "":
                raise InputError(f"{keys.long(key)} refers to {reference[0]}, which has no value. Write the value out.")
            return str(value)

        return re.sub(r"\$\{([^{}]*)\}", replace, (self._texts.get(key) or "").strip("'\""))

    def choose(self, key: str, ours: Mapping[str, T]) -> T:
        if self[key] not in ours:
            raise InputError(f"{keys.long(key)}={self[key]} is not built. Set it to {' or '.join(ours)}.")
        return ours[self[key]]

    def refuse_other_values(self, fixed: Mapping[str, tuple[Any, str]]) -> None:
        for key, (honoured, need) in fixed.items():
            if self.get(key, honoured) != honoured:
                raise InputError(
                    f"{keys.long(key)}={self.text(key)} would change the results, and cannot be honoured: it needs "
                    f"{need}. Set it to {honoured if honoured != '' else 'null'}."
                )

    def check_copies(self, copies: Mapping[str, str]) -> None:
        """An original of 0 was not given, and is chosen with the platform."""
        for copy, original in copies.items():
            value = self[original]
            if self.get(copy, value) != value and (value or isinstance(value, bool)):
                raise InputError(f"{keys.long(copy)}={self.text(copy)} and {keys.long(original)}={value} must agree.")

    def sets(self, key: str) -> bool:
        """Without Hydra's `+`, so that the program which the line was written for has this key."""
        return key not in self._added and bool(self.text(key))

    def under(self, prefix: str) -> list[str]:
        return [key for key in self._texts if key.startswith(prefix)]

    def unread(self) -> list[str]:
        return [key for key in self._texts if key not in self._read]

    def _unknown(self, key: str) -> InputError:
        nearest = difflib.get_close_matches(key, keys.ALL, n=1, cutoff=0.8 if key in self._added else 0.6)
        hint = f" Did you mean {keys.long(nearest[0])!r}?" if nearest else ""
        fork = " If it is your fork's, vla-rl does not have it: remove it." if key in self._added else ""
        return InputError(f"{keys.long(key)!r} is not a key that a SimpleVLA-RL run uses.{hint}{fork}")


def _flatten(name: str, text: str | None) -> Iterator[tuple[str, str | None]]:
    """`a={b:1,c:[2,3]}` is `a.b=1 a.c=[2,3]`."""
    if text and (inner := re.fullmatch(r"\{([^{}]*)\}", text.strip("'\""))):
        for item in filter(str.strip, re.split(r",(?![^\[]*\])", inner[1])):
            key, _, value = item.partition(":")
            yield f"{keys.short(name)}.{key.strip()}", None if value.strip() == "null" else value.strip()
    else:
        yield keys.short(name), text
