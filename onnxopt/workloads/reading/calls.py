"""Read one operator with its inputs and attributes."""

from __future__ import annotations

from collections.abc import Collection

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.operators import OPERATORS
from onnxopt.workloads.building.signature import Parameter
from onnxopt.workloads.case import Attribute, Call
from onnxopt.workloads.reading import limits
from onnxopt.workloads.reading.fields import Field
from onnxopt.workloads.reading.tensors import read_input

_LARGEST_ATTRIBUTE = 2**31 - 1


def infer_operator(input_names: Collection[str]) -> str:
    """Return the one operator that takes these inputs, or else the one that comes closest."""
    shared = {
        name: sum(parameter.name in input_names for parameter in operator.inputs)
        for name, operator in OPERATORS.items()
    }
    closest = [name for name, count in shared.items() if count == max(shared.values())]
    if len(closest) == 1:
        return closest[0]  # reading its inputs will name any that is misspelt or missing
    fitting = f" (they fit {', '.join(closest[:4])})" if max(shared.values()) else ""
    raise InvalidInputError(
        f'the names of the inputs do not tell the operator{fitting}; add "op" or pass --op'
    )


def read_call(op: str, inputs: Field, attrs: Field, *, chained: bool = False) -> Call:
    """Read a call of `op`. One that is `chained` leaves an input for the result before it."""
    operator = OPERATORS[op]
    given = inputs.record([parameter.name for parameter in operator.inputs])
    stated = attrs.record([parameter.name for parameter in operator.attrs])
    tensors = {
        p.name: read_input(given[p.name], p.dtype) for p in operator.inputs if p.name in given
    }
    values: dict[str, Attribute] = {}
    for parameter in operator.attrs:
        if parameter.name in stated:
            values[parameter.name] = _attribute(stated[parameter.name], parameter)
        elif parameter.default is not None:
            values[parameter.name] = parameter.default
        elif parameter.required and parameter.kind != "operand":
            raise attrs.error(f"{op} needs {parameter.name!r}")
    if both := tensors.keys() & values.keys():
        raise attrs.error(f"{min(both)!r} is among the inputs too")
    call = Call(op, tensors, values)
    missing = operator.missing(call)
    if chained and not (missing and missing[0].kind in ("input", "operand")):
        raise inputs.error(f"leave one input of {op} out, for the result of the link before")
    if missing := missing[chained:]:
        raise inputs.error(f"{op} needs {', '.join(repr(p.name) for p in missing)}")
    return call


def _attribute(field: Field, parameter: Parameter) -> Attribute:
    match parameter.kind:
        case "integer":
            return field.integer(parameter.least, _LARGEST_ATTRIBUTE)
        case "integers":
            items = field.items(limits.LIST_ATTRIBUTE) if isinstance(field.value, list) else [field]
            return tuple(item.integer(parameter.least, _LARGEST_ATTRIBUTE) for item in items)
        case "flag":
            return field.boolean()
        case "word":
            return field.choice(parameter.words)
    return field.number()
