"""The operators of ONNX and of the stock runtime as cases. Their schemas say what they take."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building import geometry, onnx_layers
from onnxopt.workloads.building.data import integer_range
from onnxopt.workloads.building.graph import Graph, Operand
from onnxopt.workloads.building.onnx_parameters import FAMILIES, LAYERS, input_parameter, parameters
from onnxopt.workloads.building.schemas import Schema, all_schemas
from onnxopt.workloads.building.signature import (
    OUTPUT_COUNT,
    OUTPUT_DTYPE,
    Arguments,
    Axis,
    Operator,
    Parameter,
    Tensors,
    broadcast_axes,
)
from onnxopt.workloads.building.transformers import KV_CACHES
from onnxopt.workloads.case import Call

_MOST_OUTPUTS = 256
# No shorter axis is cut, so a list of sizes, axes or pads is never taken for one.
_LEAST_CUT = 16
# For other sizes, a single number stands for a list of one.
_SCALAR_SIZES = ("indices", "frame_step", "frame_length")


def _build(
    schema: Schema, formals: tuple[Parameter, ...], graph: Graph, arguments: Arguments
) -> Operand:
    tensors = _tensors(graph, formals, arguments)
    attributes = _attributes(schema, arguments, tensors)
    if schema.op_type in LAYERS:
        result = onnx_layers.build(graph, schema, tensors, attributes)
        return _with_quantization(graph, schema, result, tensors)
    if family := FAMILIES.get(schema.op_type):
        family.prepare(graph, schema.op_type, tensors, attributes)
    else:
        _check(schema.op_type, tensors, attributes)
    count = _output_count(schema, tensors, arguments)
    result, *_ = graph.call(
        schema.op_type, list(tensors.values()), attributes, domain=schema.domain, outputs=count
    )
    if family:
        graph.operations += family.operations(tensors, result)
    return _with_quantization(graph, schema, result, tensors)


def _tensors(
    graph: Graph, formals: tuple[Parameter, ...], arguments: Arguments
) -> dict[str, Operand | None]:
    """Return the node's inputs in order. Numbers take the type of the tensors that they meet."""
    given = {name: value for name, value in arguments.items() if isinstance(value, Operand)}
    if not given:
        raise InvalidInputError("inputs: expected at least one tensor")
    dtypes = {p.type_name: given[p.name].dtype for p in formals if p.type_name and p.name in given}
    tensors: dict[str, Operand | None] = {}
    for parameter in formals:
        value = arguments.get(parameter.name)
        if value is not None and not isinstance(value, Operand):
            dtype = dtypes.get(parameter.type_name, parameter.dtype)
            data = _array(parameter.name, value, dtype)
            is_list = parameter.is_sizes and parameter.name not in _SCALAR_SIZES
            value = graph.literal(np.atleast_1d(data) if is_list else data, dtype)
        tensors[parameter.name] = value
    members = {name: operand for name, operand in given.items() if name not in tensors}
    if members and tensors[formals[-1].name] is None:
        del tensors[formals[-1].name]
    return tensors | members


def _array(name: str, value: Any, dtype: str) -> Array:
    """Return the number, or the numbers, that `attrs` has under `name`."""
    if not dtype.startswith("float"):
        low, high = integer_range(dtype)
        numbers = value if isinstance(value, tuple) else (value,)
        if not all(low <= number <= high and number == int(number) for number in numbers):
            raise InvalidInputError(f"attrs.{name}: expected {dtype}, got {value}")
    with np.errstate(over="ignore"):
        return np.array(value, dtype)


def _attributes(schema: Schema, arguments: Arguments, tensors: Tensors) -> dict[str, Any]:
    given = {name: arguments[name] for name in schema.attributes if name in arguments}
    data = next(filter(None, tensors.values()))
    if "auto_pad" in given:
        given = geometry.window_attributes(given, len(data.shape) - 2)
    attributes: dict[str, Any] = {}
    for name, value in given.items():
        match schema.attributes[name]:
            case "FLOAT":
                attributes[name] = float(value)
            case "FLOATS":
                attributes[name] = tuple(map(float, value))
            case "TENSOR":
                dtype = arguments.get(OUTPUT_DTYPE, "float32")
                attributes[name] = ir.tensor(_array(name, (value,), dtype))
            case _:
                attributes[name] = value
    return {name: value for name, value in attributes.items() if value != ()}


def _check(op_type: str, tensors: Tensors, attributes: Arguments) -> None:
    """Check what ONNX's inference lets pass."""
    x, *rest = tensors.values()
    if x is None:
        return
    if op_type == "Clip" and any(bound and bound.size != 1 for bound in rest):
        raise InvalidInputError("the bounds of Clip are numbers, or have the shape []")
    if op_type in ("QuantizeLinear", "DequantizeLinear"):
        axis, block = attributes.get("axis", 1), attributes.get("block_size", 0)
        for name, operand in list(tensors.items())[1:]:
            if operand and operand.size != 1:
                geometry.check_scales(name, operand.shape, x.shape, axis, block)


def _output_count(schema: Schema, tensors: Tensors, arguments: Arguments) -> int:
    count = sum(not formal.optional for formal in schema.outputs)
    if schema.op_type == "EmbedLayerNormalization":
        count = 2  # ORT's shape inference fails without the optional mask index
    if any(map(tensors.get, (*KV_CACHES, "seqlens_k"))):  # a past needs its present
        count += sum(formal.optional and formal.is_present for formal in schema.outputs)
    if schema.outputs[-1].variadic:
        sizes = tensors.get("split")
        count = sizes.size if sizes else arguments.get("num_outputs", 1)
    if count > _MOST_OUTPUTS:
        raise InvalidInputError(f"has more than the limit of {_MOST_OUTPUTS} outputs")
    return int(max(count, arguments[OUTPUT_COUNT], 1))


def _with_quantization(graph: Graph, schema: Schema, result: Operand, tensors: Tensors) -> Operand:
    """Note a result's scale and zero point, for the next link of a chain."""
    by_lower_case = {name.lower(): operand for name, operand in tensors.items()}
    output = schema.outputs[0].name.lower()
    scale, zero_point = (by_lower_case.get(f"{output}_{part}") for part in ("scale", "zero_point"))
    if scale is None or scale.size != 1 or result.dtype.startswith("float"):
        return result
    return result.quantized(scale, zero_point or graph.literal(0, result.dtype))


def _axes(schema: Schema, formals: tuple[Parameter, ...], call: Call) -> list[Axis]:
    if schema.op_type in LAYERS:
        return onnx_layers.axes(schema.op_type, call)
    if schema.op_type in FAMILIES:
        return FAMILIES[schema.op_type].axes(call)
    if all(parameter.is_fed for parameter in formals) and not schema.attributes:
        return broadcast_axes(call)
    # Which axes must agree is not declared, but those that do have the same size.
    by_size: dict[int, list[tuple[str, int]]] = {}
    for name, tensor in call.inputs.items():
        for axis, size in enumerate(tensor.shape):
            by_size.setdefault(size, []).append((name, axis))
    attrs: Arguments = call.attrs
    least = _LEAST_CUT + max(attrs.get("kernel_shape", ()), default=0)
    multiple = attrs.get("num_groups", 1) * attrs.get("blocksize", 1) ** 2
    return [Axis(tuple(members), least, multiple) for n, members in by_size.items() if n > least]


def _operator(schema: Schema) -> Operator:
    declared = parameters(schema)
    formals = declared[: len(schema.inputs)]
    last = schema.inputs[-1]
    data = next((parameter for parameter in formals if parameter.is_fed), formals[0])
    return Operator(
        declared,
        functools.partial(_build, schema, formals),
        functools.partial(_axes, schema, formals),
        reads_quantized=data.dtype == "uint8",
        member=functools.partial(input_parameter, schema, last) if last.variadic else None,
        schema=schema,
    )


ONNX_OPERATORS = {name: _operator(schema) for name, schema in all_schemas().items()}
