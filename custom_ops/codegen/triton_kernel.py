"""Turn a plan's description of a kernel into Triton objects. Imported by workers only."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import linecache
import sys
import types
from collections import defaultdict, namedtuple
from collections.abc import Callable, Mapping
from typing import Any

from onnxopt.custom_ops.codegen import instructions
from onnxopt.custom_ops.ir.plan import Instruction, Kernel, Parameter
from onnxopt.errors import InvalidInputError

_PACKAGE = "onnxopt.custom_ops.kernels"


def producer_function(kernel: Kernel) -> Any:
    """Return the hand-written kernel: the function that is named as its module is."""
    name = f"{_PACKAGE}.{kernel.name}"
    if kernel.name.isidentifier() and importlib.util.find_spec(name):
        module = importlib.import_module(name)
        if hasattr(module, kernel.name):
            return getattr(module, kernel.name)
    raise InvalidInputError(f"the plan names an unknown kernel: {kernel.name!r}")


@functools.cache
def _generated_function(role: str, program: tuple[Instruction, ...]) -> Any:
    text = instructions.source({role: program})
    # Triton knows a constant function by its name alone, so the name holds the content.
    name = f"generated_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(text, name, "exec"), module.__dict__)
    return getattr(module, instructions.function_name(role))


def bind(
    kernel: Kernel, variable: Callable[[int, Parameter], Any], constant: Callable[[Any], Any]
) -> dict[str, Any]:
    """Return a value for each parameter of the producer's function, in its order.

    A parameter that the plan omits is None. "window.pads.1" is an element of the tuple `pads`,
    in the named tuple `window`.
    """
    leaves = {
        role: constant(_generated_function(role, program))
        for role, program in kernel.programs.items()
    }
    for name, value in kernel.constants:
        if "." in name and isinstance(value, tuple):
            leaves.update((f"{name}.{i}", constant(item)) for i, item in enumerate(value))
        else:
            leaves[name] = constant(value)
    extras = []
    for index, parameter in enumerate(kernel.parameters):
        if parameter.name:
            leaves[parameter.name] = variable(index, parameter)
        else:
            extras.append(variable(index, parameter))
    values = {**_grouped(leaves), "arguments": tuple(extras)}
    return {name: values.get(name, constant(None)) for name in producer_function(kernel).arg_names}


def _grouped(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Gather the values whose names start alike. Members stand in the order of their names."""
    values: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, value in leaves.items():
        name, _, rest = path.partition(".")
        (groups[name] if rest else values)[rest or name] = value
    for name, group in groups.items():
        members = _grouped(group)
        if all(map(str.isdigit, members)):
            values[name] = tuple(members[key] for key in sorted(members, key=int))
        else:
            values[name] = _named_tuple(tuple(sorted(members)))(**members)
    return values


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Members", fields)
