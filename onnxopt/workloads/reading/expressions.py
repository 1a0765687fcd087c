"""Arithmetic over a case's variables and shapes. It is parsed and walked, never evaluated."""

from __future__ import annotations

import ast
import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.case import DTYPES
from onnxopt.workloads.messages import unknown
from onnxopt.workloads.reading import limits

Scope = Mapping[str, Mapping[str, Any]]

_LARGEST = 1e30
_ARITHMETIC: dict[type[ast.AST], Callable[[Any, Any], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {
    "dim": "dim(shape, axis)",
    "numel": "numel(shape)",
    "min": "min(a, b)",
    "max": "max(a, b)",
    "ceil": "ceil(a)",
    "floor": "floor(a)",
    "ceilDiv": "ceilDiv(a, b)",
    "dtypeBytes": "dtypeBytes(dtype)",
}


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> ast.expr:
    """Return the syntax tree of one Python expression."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise InvalidInputError(f"cannot parse {text!r:.80}: {error.msg}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise InvalidInputError(f"cannot parse {text!r:.80}") from error


def evaluate(text: str, scope: Scope) -> Any:
    """Return the value of `text`, in which `a.b` means `scope["a"]["b"]`."""
    if len(text) > limits.TEXT_CHARACTERS:
        raise InvalidInputError(f"an expression has at most {limits.TEXT_CHARACTERS} characters")
    try:
        return _value(parse(text), scope)
    except ZeroDivisionError as error:
        raise InvalidInputError(f"{text!r:.80} divides by zero") from error
    except RecursionError as error:
        raise InvalidInputError(f"{text!r:.80} is nested too deeply") from error


def _value(node: ast.expr, scope: Scope) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Attribute(value=ast.Name(id=group), attr=name) if group in scope:
            if name not in scope[group]:
                known = [f"{group}.{key}" for key in scope[group]]
                raise InvalidInputError(unknown("name", f"{group}.{name}", known))
            return scope[group][name]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_number(operand, scope)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](_number(left, scope), _number(right, scope))
        case ast.Call(func=ast.Name(id=function), args=arguments, keywords=[]):
            return _call(function, arguments, scope)
    allowed = ", ".join(["numbers", *(f"{group}.NAME" for group in scope), "+ - * / // %"])
    raise InvalidInputError(
        f"{_quote(node)} is not allowed; expected {allowed} or {', '.join(_FUNCTIONS)}"
    )


def _call(function: str, arguments: list[ast.expr], scope: Scope) -> float:
    match function, arguments:
        case "numel", [shape]:
            return math.prod(_shape(shape, scope))
        case "dim", [shape, index]:
            sizes, axis = _shape(shape, scope), _number(index, scope)
            if not isinstance(axis, int) or not -len(sizes) <= axis < len(sizes):
                raise InvalidInputError(f"{_quote(shape)} has rank {len(sizes)}: no axis {axis}")
            return sizes[axis]
        case "min" | "max", [a, b]:
            return (min if function == "min" else max)(_number(a, scope), _number(b, scope))
        case "ceil" | "floor", [a]:
            return (math.ceil if function == "ceil" else math.floor)(_number(a, scope))
        case "ceilDiv", [a, b]:
            return -(-_number(a, scope) // _number(b, scope))
        case "dtypeBytes", [dtype]:
            return _item_bytes(dtype, scope)
    if function in _FUNCTIONS:
        raise InvalidInputError(f"wrong number of arguments; expected {_FUNCTIONS[function]}")
    raise InvalidInputError(unknown("function", function, _FUNCTIONS))


def _number(node: ast.expr, scope: Scope) -> float:
    value = _value(node, scope)
    if not isinstance(value, int | float) or not abs(value) < _LARGEST:
        raise InvalidInputError(f"{_quote(node)} is not a number below {_LARGEST:g}")
    return value


def _item_bytes(node: ast.expr, scope: Scope) -> int:
    name = node.value if isinstance(node, ast.Constant) else _value(node, scope)
    if not isinstance(name, str) or name not in DTYPES:
        raise InvalidInputError(unknown("type", str(name), DTYPES))
    return np.dtype(name).itemsize


def _shape(node: ast.expr, scope: Scope) -> list[int]:
    value = _value(node, scope)
    is_list = isinstance(value, list | tuple) and len(value) <= limits.RANK
    if not is_list or not all(isinstance(size, int) for size in value):
        raise InvalidInputError(f"{_quote(node)} is not a shape")
    return list(value)


def _quote(node: ast.expr) -> str:
    return f"{ast.unparse(node)!r:.80}"
