"""ONNX's own operators as cases, with the names that ONNX gives their inputs and attributes."""

from __future__ import annotations

import functools
import math

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building import geometry
from onnxopt.workloads.building.graph import Graph, Operand, onnx_type
from onnxopt.workloads.building.signature import (
    Arguments,
    Axis,
    Operator,
    Parameter,
    broadcast_axes,
)
from onnxopt.workloads.case import DTYPES, Call, Fill, Shape

_SCALES = Fill("uniform", (0.01, 0.02))


def _quantization(tensor: str, dtype: str) -> tuple[Parameter, Parameter]:
    return (
        Parameter(f"{tensor}_scale", "constant", fill=_SCALES),
        Parameter(f"{tensor}_zero_point", "constant", dtype=dtype, fill=Fill("cycle", (0,))),
    )


def _operands(data: str, weights: str) -> tuple[Parameter, ...]:
    return (
        *(Parameter(data, "input", dtype="uint8"), *_quantization(data, "uint8")),
        *(Parameter(weights, "constant", dtype="int8"), *_quantization(weights, "int8")),
        *_quantization("y", "uint8"),
    )


def _check_quantization(arguments: Arguments, tensor: str, channels: int = 1) -> None:
    for name in (f"{tensor}_scale", f"{tensor}_zero_point"):
        if (shape := arguments[name].shape) not in ((), (1,), (channels,)):
            expected = f"[1] or [{channels}]" if channels > 1 else "[1]"
            raise InvalidInputError(f"inputs.{name}.shape: expected {expected}, got {list(shape)}")


def _convolution(x: Shape, w: Shape, attrs: Arguments) -> geometry.ConvolutionSizes:
    rank = geometry.spatial_rank(x, w)
    dilations = geometry.per_axis("dilations", attrs["dilations"], rank)
    pads = geometry.per_axis("pads", attrs["pads"], 2 * rank)
    return geometry.ConvolutionSizes(x, w, attrs["group"], dilations, pads)


def _qlinear_conv(graph: Graph, arguments: Arguments) -> Operand:
    sizes = _convolution(arguments["x"].shape, arguments["w"].shape, arguments)
    sizes.check_channels()
    for tensor, channels in (("x", 1), ("w", sizes.channels), ("y", 1)):
        _check_quantization(arguments, tensor, channels)
    if "B" in arguments and arguments["B"].shape != (sizes.channels,):
        raise InvalidInputError(f"inputs.B.shape: expected [{sizes.channels}]")
    if arguments.get("kernel_shape", sizes.w[2:]) != sizes.w[2:]:
        raise InvalidInputError(f"attrs.kernel_shape: expected {list(sizes.w[2:])}, as w has")
    mode = arguments["auto_pad"]
    if mode != "NOTSET" and any(sizes.pads):
        raise InvalidInputError("attrs: expected either pads or auto_pad, got both")
    if not mode.startswith("SAME"):
        sizes.check_fit()
    result = graph.node(
        "QLinearConv",
        *(arguments.get(parameter.name) for parameter in _CONVOLUTION_INPUTS),
        group=sizes.groups,
        strides=geometry.per_axis("strides", arguments["strides"], len(sizes.dilations)),
        dilations=sizes.dilations,
        **({"pads": sizes.pads} if mode == "NOTSET" else {"auto_pad": mode}),
    )
    graph.operations += sizes.operations(result.shape)
    return result.quantized(arguments["y_scale"], arguments["y_zero_point"])


def _qlinear_conv_axes(call: Call) -> list[Axis]:
    return _convolution(call.inputs["x"].shape, call.inputs["w"].shape, call.attrs).axes("x")


def _qlinear_matmul(graph: Graph, arguments: Arguments) -> Operand:
    a, b = arguments["a"], arguments["b"]
    if len(b.shape) != 2:
        raise InvalidInputError(f"inputs.b.shape: expected a matrix, got {list(b.shape)}")
    geometry.check_product(a.shape, b.shape[0])
    for tensor, channels in (("a", 1), ("b", b.shape[1]), ("y", 1)):
        _check_quantization(arguments, tensor, channels)
    result = graph.node("QLinearMatMul", *(arguments[p.name] for p in _operands("a", "b")))
    graph.operations += 2 * math.prod(a.shape) * b.shape[1]
    return result.quantized(arguments["y_scale"], arguments["y_zero_point"])


def _quantize(graph: Graph, arguments: Arguments) -> Operand:
    _check_quantization(arguments, "y")
    return graph.quantize(arguments["x"], arguments["y_scale"], arguments["y_zero_point"])


def _dequantize(graph: Graph, arguments: Arguments) -> Operand:
    _check_quantization(arguments, "x")
    return graph.dequantize(
        arguments["x"].quantized(arguments["x_scale"], arguments["x_zero_point"])
    )


def _plain(
    op_type: str, parameters: tuple[Parameter, ...], graph: Graph, given: Arguments
) -> Operand:
    """Build one elementwise node. A number in place of a tensor takes the tensors' type."""
    operands = [given.get(p.name) for p in parameters if p.takes_tensor]
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Operand)]
    dtype = next((dtype for dtype in dtypes if dtype != "bool"), "")
    if any(isinstance(operand, int | float) for operand in operands) and "float" not in dtype:
        raise InvalidInputError(f"{op_type} takes a number only beside a float tensor")
    if op_type == "Clip" and any(isinstance(o, Operand) and o.shape for o in operands[1:]):
        raise InvalidInputError("the bounds of Clip are numbers, or have the shape []")
    inputs = [graph.literal(o, dtype) if isinstance(o, int | float) else o for o in operands]
    attributes = {p.name: given[p.name] for p in parameters if not p.takes_tensor}
    floats = {name: float(v) for name, v in attributes.items() if not isinstance(v, str)}
    return graph.node(op_type, *inputs, **attributes | floats)


_CONVOLUTION_INPUTS = (
    *_operands("x", "w"),
    Parameter("B", "constant", required=False, dtype="int32"),
)
_CONVOLUTION_ATTRIBUTES = (
    Parameter("strides", "integers", default=(1,), least=1),
    Parameter("dilations", "integers", default=(1,), least=1),
    Parameter("pads", "integers", default=(0,)),
    Parameter("group", "integer", default=1, least=1),
    Parameter("kernel_shape", "integers", required=False),
    Parameter(
        "auto_pad", "word", default="NOTSET", words=("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    ),
)
_X, _INPUT = Parameter("X", "input"), Parameter("input", "input")
_A, _B = Parameter("A", "operand"), Parameter("B", "operand")
_ELEMENTWISE = {
    **dict.fromkeys(("Relu", "Sigmoid", "HardSwish", "Mish", "Neg"), (_X,)),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), (_A, _B)),
    **dict.fromkeys(("Less", "LessOrEqual", "Greater", "GreaterOrEqual"), (_A, _B)),
    "Tanh": (_INPUT,),
    "LeakyRelu": (_X, Parameter("alpha", "number", default=0.01)),
    "HardSigmoid": (
        _X,
        Parameter("alpha", "number", default=0.2),
        Parameter("beta", "number", default=0.5),
    ),
    "Gelu": (_X, Parameter("approximate", "word", default="none", words=("none", "tanh"))),
    "Clip": (_INPUT, *(Parameter(bound, "operand", required=False) for bound in ("min", "max"))),
    "Where": (
        Parameter("condition", "input", dtype="bool"),
        *(Parameter(name, "operand") for name in ("X", "Y")),
    ),
}

ONNX_OPERATORS = {
    "QLinearConv": Operator(
        (*_CONVOLUTION_INPUTS, *_CONVOLUTION_ATTRIBUTES),
        _qlinear_conv,
        _qlinear_conv_axes,
        reads_quantized=True,
    ),
    "QLinearMatMul": Operator(
        _operands("a", "b"),
        _qlinear_matmul,
        lambda call: geometry.row_axes("a", call.inputs["a"].shape),
        reads_quantized=True,
    ),
    "QuantizeLinear": Operator(
        (Parameter("x", "input"), *_quantization("y", "uint8")), _quantize, broadcast_axes
    ),
    "DequantizeLinear": Operator(
        (Parameter("x", "input", dtype="uint8"), *_quantization("x", "uint8")),
        _dequantize,
        broadcast_axes,
        reads_quantized=True,
    ),
    "Cast": Operator(
        (_INPUT, Parameter("to", "word", words=DTYPES)),
        lambda graph, given: graph.node("Cast", given["input"], to=onnx_type(given["to"])),
        broadcast_axes,
    ),
    **{
        op_type: Operator(
            parameters, functools.partial(_plain, op_type, parameters), broadcast_axes
        )
        for op_type, parameters in _ELEMENTWISE.items()
    },
}
