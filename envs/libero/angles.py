"""The angles of a BDDL file, which LIBERO's parser would pass to `eval`."""

import ast
import contextlib
import math
import operator
from pathlib import Path
from typing import Any

from vla_rl.errors import InputError

_LONGEST = 100  # characters
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def read_angle(text: str, file: Path | str) -> float:
    """Evaluates numbers, pi and + - * / as `eval` would, and refuses anything else."""
    with contextlib.suppress(SyntaxError, ValueError, ArithmeticError):
        if len(text) <= _LONGEST and math.isfinite(angle := _value(ast.parse(text, mode="eval").body)):
            return angle
    raise InputError(
        f"{file} has {text[:_LONGEST]!r} in a (:yaw_rotation ...). Write radians as a number, or with pi and + - * / "
        f"in at most {_LONGEST} characters, such as -pi/2."
    )


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name("pi") | ast.Attribute(ast.Name("np"), "pi"):
            return math.pi
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError
