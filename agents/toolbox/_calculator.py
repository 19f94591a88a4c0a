"""Arithmetic on a syntax tree. Every value is bounded, so no expression takes long."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from .._base import ToolError
from .._core import tool

_MAX_LENGTH = 2000
_MAX_DIGITS = 1000
_LIMIT = 10**_MAX_DIGITS
_SPELLINGS = str.maketrans({"^": "**", "\u00d7": "*", "\u00f7": "/", "\u2212": "-", "\n": " "})


def _power(base: float, exponent: float) -> float:
    if base and exponent * math.log10(abs(base)) > _MAX_DIGITS:
        raise OverflowError
    return base**exponent


def _factorial(number: int) -> int:
    if number > _MAX_DIGITS:
        raise OverflowError
    return math.factorial(number)


def _round(number: float, digits: int | None = None) -> float:
    if digits is not None and abs(digits) > _MAX_DIGITS:
        raise OverflowError
    return round(number, digits)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,  # pyright: ignore[reportUnknownMemberType]
    ast.FloorDiv: operator.floordiv,  # pyright: ignore[reportUnknownMemberType]
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FROM_MATH = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in (*_FROM_MATH, "floor", "ceil", "gcd")},
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "pow": _power,
    "factorial": _factorial,
}
_CONSTANTS = {"pi": math.pi, "e": math.e}
_USAGE = f"Use numbers, + - * / // % **, brackets, and: {', '.join([*_CONSTANTS, *_FUNCTIONS])}"


@tool(idempotent=True)
def calculator(expression: str) -> str:
    """Work out an arithmetic expression, such as (17 + 4) * 2 ** 3 or sqrt(2) / 3."""
    if len(expression) > _MAX_LENGTH:
        raise ToolError(f"The expression is over {_MAX_LENGTH} characters; work it out in parts.")
    try:
        value = _evaluate(ast.parse(expression.translate(_SPELLINGS).strip(" \t="), mode="eval").body)
    except SyntaxError:
        raise ToolError(f"That is not an arithmetic expression. {_USAGE}") from None
    except ZeroDivisionError:
        raise ToolError("The expression divides by zero.") from None
    except OverflowError:
        raise ToolError("A number in that calculation is too large.") from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression is nested too deeply; work it out in parts.") from None
    except (TypeError, ValueError) as error:
        raise ToolError(f"That cannot be worked out: {error}") from None
    # A float holds 15 digits exactly, so 0.1 + 0.2 reads 0.3.
    return str(value) if isinstance(value, int) else f"{value + 0.0:.15g}"


def _evaluate(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as value) if not isinstance(value, bool):
            pass
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_evaluate, arguments))
        case ast.Tuple():
            raise ToolError("Give one expression, with no commas inside its numbers.")
        case _:
            raise ToolError(f"{ast.unparse(node)[:100]} is not arithmetic. {_USAGE}")
    if isinstance(value, complex):
        raise ToolError("The result is not a real number.")
    if not abs(value) < _LIMIT:
        raise OverflowError
    return value
