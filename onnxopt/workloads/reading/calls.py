"""Read one operator with its inputs and attributes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxopt.workloads.building.graph import onnx_type
from onnxopt.workloads.building.operators import OPERATORS
from onnxopt.workloads.building.signature import Operator, Parameter
from onnxopt.workloads.case import DTYPES, Attribute, Call, TensorSpec
from onnxopt.workloads.messages import unknown
from onnxopt.workloads.reading import limits
from onnxopt.workloads.reading.fields import Field
from onnxopt.workloads.reading.implied import implied_attributes
from onnxopt.workloads.reading.names import match_by_position, match_names
from onnxopt.workloads.reading.tensors import read_input

_LARGEST_ATTRIBUTE = 2**31 - 1
_LARGEST_TYPE_CODE = 64


def read_call(
    op: str,
    inputs: Field,
    attrs: Field,
    *,
    chained: bool = False,
    outputs: Mapping[str, TensorSpec] | None = None,
) -> tuple[Call, dict[str, TensorSpec]]:
    """Return a call of `op`, and its inputs by the names that the spec has for them.

    A call that is `chained` leaves an input for the result before it. `outputs` are declared.
    """
    operator = OPERATORS[op]
    values = _attributes(operator, attrs)
    meant = _input_names(operator, inputs, values, chained=chained)
    tensors = _tensors(operator, {meant[key]: field for key, field in inputs.entries().items()})
    if both := tensors.keys() & values.keys():
        raise attrs.error(f"{min(both)!r} is among the inputs too")
    call = Call(op, tensors, values)
    if outputs:
        call = replace(call, attrs=values | implied_attributes(call, list(outputs.values())))
    for parameter in operator.attrs:
        if parameter.required and not parameter.takes_tensor and parameter.name not in call.attrs:
            raise attrs.error(f"{op} needs {parameter.name!r}")
    missing = operator.missing(call)
    if chained:
        open_inputs = operator.left_open(call)
        if not open_inputs or not open_inputs[0].is_fed:
            raise inputs.error(f"leave one input of {op} out, for the result of the link before")
        missing = missing[1:]
    if missing:
        raise inputs.error(f"{op} needs {', '.join(repr(p.name) for p in missing)}")
    return call, {key: tensors[name] for key, name in meant.items()}


def _input_names(
    operator: Operator, inputs: Field, attributes: Mapping[str, Attribute], *, chained: bool
) -> dict[str, str]:
    """Return the parameter that each key of `inputs` is for."""
    known = [parameter.name for parameter in operator.inputs]
    meant, unknown_keys = match_names(inputs, known)
    if operator.member:
        if len(unknown_keys) > limits.LIST_ATTRIBUTE:
            raise inputs.expected(f"at most {limits.LIST_ATTRIBUTE} tensors")
        taken = {parameter.name for parameter in operator.parameters}
        for key in unknown_keys:
            if key in taken or not key.isidentifier():
                raise inputs.error(f"{key!r:.60} cannot be the name of an input")
        return meant | {key: key for key in unknown_keys}
    if operator.schema and not chained:
        given = {*meant.values(), *attributes}
        unfilled = [p.name for p in operator.inputs if p.required and p.name not in given]
        meant |= match_by_position(unknown_keys, unfilled)
    for key in unknown_keys:
        if key not in meant:
            raise inputs.error(unknown("key", key, known))
    return meant


def _tensors(operator: Operator, given: Mapping[str, Field]) -> dict[str, TensorSpec]:
    parameters = {parameter.name: parameter for parameter in operator.inputs}
    if operator.member:
        parameters |= {name: operator.member(name) for name in given if name not in parameters}
    tensors = {}
    dtypes: dict[str, str] = {}
    for name, parameter in parameters.items():
        if name not in given:
            continue
        tensor = read_input(given[name], dtypes.get(parameter.type_name, parameter.dtype))
        if parameter.type_name:
            dtypes.setdefault(parameter.type_name, tensor.dtype)
        # Specs for runtimes that lack int64 give sizes in 32 bits, which ONNX mostly refuses.
        is_narrow = tensor.dtype == "uint32" or (tensor.dtype == "int32" and name != "indices")
        tensors[name] = (
            replace(tensor, dtype="int64") if parameter.is_sizes and is_narrow else tensor
        )
    return tensors


def _attributes(operator: Operator, attrs: Field) -> dict[str, Attribute]:
    parameters = {parameter.name: parameter for parameter in operator.attrs}
    meant, unknown_keys = match_names(attrs, list(parameters))
    if unknown_keys:
        raise attrs.error(unknown("key", unknown_keys[0], parameters))
    stated = {meant[key]: field for key, field in attrs.entries().items()}
    values = {}
    for name, parameter in parameters.items():
        if name in stated:
            values[name] = _attribute(stated[name], parameter)
        elif parameter.default is not None:
            values[name] = parameter.default
    return values


def _attribute(field: Field, parameter: Parameter) -> Attribute:
    is_list = isinstance(field.value, list)
    items = field.items(limits.LIST_ATTRIBUTE) if is_list else [field]
    match parameter.kind:
        case "integer" if isinstance(field.value, bool) and parameter.least < 0:
            return int(field.value)  # ONNX has no other flags
        case "integer":
            return field.integer(parameter.least, _LARGEST_ATTRIBUTE)
        case "integers":
            return tuple(item.integer(parameter.least, _LARGEST_ATTRIBUTE) for item in items)
        case "numbers":
            return tuple(item.number() for item in items)
        case "setting" | "operand" if is_list and parameter.type_name:
            return tuple(item.number() for item in items)
        case "flag":
            return field.boolean()
        case "word":
            return field.choice(parameter.words) if parameter.words else field.text()
        case "words":
            return tuple(item.text() for item in items)
        case "dtype" if isinstance(field.value, str):
            return onnx_type(field.choice(DTYPES)).value
        case "dtype":
            return field.integer(0, _LARGEST_TYPE_CODE)
    return field.number()
