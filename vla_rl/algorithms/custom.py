"""A user's own reward, advantage or loss. docs/training.md has the contract, which is public."""

from __future__ import annotations

import functools
import hashlib
import inspect
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl.config import plugins
from vla_rl.config.algorithm import AlgorithmSettings
from vla_rl.errors import InputError, unknown

if TYPE_CHECKING:
    from torch import Tensor

# A function receives only the arguments that it names. So arguments may be added, but never renamed.
ARGUMENTS = {
    "reward": ("success", "reward", "steps", "max_steps", "task", "trial"),
    "advantage": ("rewards", "successes", "steps", "max_steps", "task", "trial"),
    "loss": ("logprobs", "old_logprobs", "advantages", "entropy", "mask", "clip_low", "clip_high"),
}


class Custom:
    """The function behind `algorithm.ROLE=file.py:name`. Each error that it causes names it."""

    def __init__(self, role: str, name: str) -> None:
        self._role, self._name = role, name
        try:
            self._function = plugins.from_file(name)
        except InputError as error:
            raise self.error(f"cannot be loaded. {error}") from None
        except Exception as error:  # whatever the file raises
            raise self.error(f"cannot be loaded: its file raised {self._locate(error)}.") from None
        self._wanted = self._read_signature()

    @classmethod
    def of(cls, algorithm: AlgorithmSettings, role: str) -> Custom | None:
        name = custom_names(algorithm).get(role)
        return cls(role, name) if name else None

    def error(self, problem: str) -> InputError:
        return InputError(f"algorithm.{self._role}={self._name} {problem}")

    def numbers(self, shape: tuple[int, ...], **arguments: Any) -> np.ndarray:
        """Calls a reward or an advantage."""
        result = self._call(arguments)
        try:
            values = np.asarray(result).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError, RuntimeError):
            values = None
        if values is None or values.shape != shape:
            wanted = f"{shape[0]} numbers, one for each episode of the group" if shape else "one number"
            raise self.error(f"must return {wanted}. It returned {result!r:.200}.")
        if not np.isfinite(values).all():
            given = ", ".join(f"{name}={arguments[name]}" for name in self._wanted)
            raise self.error(f"must return finite numbers. It returned {values} for {given}.")
        return values

    def losses(self, **arguments: Any) -> Tensor:
        """Calls a loss. Whether it is finite is left to the caller, since asking makes the GPU wait."""
        result, logprobs = self._call(arguments), arguments["logprobs"]
        if not isinstance(result, type(logprobs)) or result.shape != logprobs.shape:
            raise self.error(
                f"must return a tensor with a loss for each token, shaped like logprobs: {list(logprobs.shape)}. It "
                f"returned {type(result).__name__} {list(getattr(result, 'shape', ()))}. Leave the averaging to "
                "algorithm.loss_average."
            )
        if not result.requires_grad:
            raise self.error("returned a loss without a gradient. Compute it from logprobs, and do not detach it.")
        return result

    def _call(self, arguments: dict[str, Any]) -> Any:
        try:
            return self._function(**{name: arguments[name] for name in self._wanted})
        except Exception as error:
            if "OutOfMemory" in type(error).__name__:  # the update handles this by halving its micro-batch
                raise
            raise self.error(f"raised {self._locate(error)}.") from error

    def _read_signature(self) -> list[str]:
        offered = ARGUMENTS[self._role]
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except (TypeError, ValueError):
            raise self.error(f"must be a function, and is of type {type(self._function).__name__}.") from None
        bound = self._function.keywords if isinstance(self._function, functools.partial) else {}
        wanted = []
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                wanted = list(offered)
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise self.error(f"must take its arguments by keyword, and {parameter.name!r} cannot be given so.")
            elif parameter.name in offered:
                wanted.append(parameter.name)
            elif parameter.name not in bound:  # even with a default, which a later release's argument might replace
                raise self.error(
                    f"cannot be called. {unknown('argument', parameter.name, offered)} Bind any of your own with "
                    "functools.partial."
                )
        return [name for name in wanted if name not in bound]

    def _locate(self, error: Exception) -> str:
        file = str(file_of(self._name))
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def custom_names(algorithm: AlgorithmSettings) -> dict[str, str]:
    """`file.py:name`, by role."""
    return {role: name for role in ARGUMENTS if plugins.in_file(name := getattr(algorithm, role) or "")}


def file_of(name: str) -> Path:
    return Path(name.rpartition(":")[0])


def digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:12]
