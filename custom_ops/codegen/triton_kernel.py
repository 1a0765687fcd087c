"""Turn a plan's description of a kernel into Triton objects. Imported by workers only."""

from __future__ import annotations

import functools
import hashlib
import importlib
import linecache
import sys
import types
from collections.abc import Callable
from typing import Any

from onnxopt.custom_ops.codegen import instructions
from onnxopt.custom_ops.ir.plan import Instruction, Kernel, Parameter
from onnxopt.errors import InvalidInputError

PRODUCERS = ("conv", "depthwise", "direct", "elementwise", "pool", "reduce", "softmax")


def producer_function(kernel: Kernel) -> Any:
    """Return the hand-written kernel."""
    if kernel.producer not in PRODUCERS:
        raise InvalidInputError(f"the plan names an unknown kernel: {kernel.producer!r}")
    module = importlib.import_module(f"onnxopt.custom_ops.kernels.{kernel.producer}")
    return getattr(module, kernel.producer)


@functools.cache
def _epilogue_function(program: tuple[Instruction, ...]) -> Any:
    text = instructions.source(program)
    # Triton's cache knows a constant function by its name alone, so the name holds the content.
    name = f"epilogue_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(text, name, "exec"), module.__dict__)
    return module.epilogue


def bind(
    kernel: Kernel, variable: Callable[[int, Parameter], Any], constant: Callable[[Any], Any]
) -> dict[str, Any]:
    """Return a value for each parameter of the producer's function, in its order.

    A parameter that the plan omits is None. "pads.1" is an element of the tuple `pads`.
    """
    values: dict[str, Any] = {"EPILOGUE": constant(_epilogue_function(kernel.epilogue))}
    values.update((name, constant(value)) for name, value in kernel.constants)
    extras = []
    for index, parameter in enumerate(kernel.parameters):
        if parameter.name:
            values[parameter.name] = variable(index, parameter)
        else:
            extras.append(variable(index, parameter))
    values["arguments"] = tuple(extras)
    for key in sorted(key for key in values if "." in key):
        name = key.partition(".")[0]
        values[name] = (*values.get(name, ()), values[key])
    return {name: values.get(name, constant(None)) for name in producer_function(kernel).arg_names}
