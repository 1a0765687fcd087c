"""Elementwise operators. To add an activation, add a line to `FLOAT_FUNCTIONS`."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxopt.custom_ops.ir.expressions import Expr, Operand, apply, as_expr, clip, where
from onnxopt.custom_ops.ir.sizes import product
from onnxopt.custom_ops.ir.tensor import (
    BOOL,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INDICES,
    INT8,
    INT8_TYPES,
    INT32,
    INT64,
    DType,
    Tensor,
)
from onnxopt.passes.float16 import runs_in_float16
from onnxopt.passes.normalizing.normal_form import dtype_of
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.integer_functions import DIVISIONS, INTEGER_FUNCTIONS, never_zero
from onnxopt.passes.translation.powers import power
from onnxopt.passes.translation.sines import arctangent, cosine, sine
from onnxopt.passes.translation.site import Site, Translator


def _exp(x: Expr) -> Expr:
    return apply("exp", x)


def _sigmoid(x: Expr) -> Expr:
    return 1.0 / (_exp(x * -1.0) + 1.0)


def _hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clip(x * alpha + beta, 0.0, 1.0)


def _tanh(x: Expr) -> Expr:
    square = x * x  # near zero the quotient cancels, and the series is exact to float32
    series = x + x * square * (square * (square * (-17 / 315) + 2 / 15) - 1 / 3)
    return where(square < 0.02, series, 1.0 - 2.0 / (_exp(x + x) + 1.0))


def _softplus(x: Expr) -> Expr:
    return clip(x, 0.0, None) + apply("log", _exp(apply("abs", x) * -1.0) + 1.0)


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        return x * _sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1.0)


def _elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x >= 0.0, x, (_exp(x) - 1.0) * alpha)


def _round(x: Expr) -> Expr:
    magnitude = apply("abs", x)  # from 2**23 on, floats are whole, so the sum rounds ties to even
    whole = where(magnitude < 2.0**23, magnitude + 2.0**23 - 2.0**23, magnitude)
    return where(x < 0.0, whole * -1.0, whole)


def _is_infinite(x: Expr, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    below = apply("equal", x, -math.inf if detect_negative else math.nan)
    return apply("or", below, apply("equal", x, math.inf if detect_positive else math.nan))


def _instruction(name: str) -> Callable[..., Expr]:
    return lambda *operands: apply(name, *operands)


def _folded(name: str) -> Callable[..., Expr]:
    return lambda *operands: functools.reduce(_instruction(name), operands)


# A function takes the node's inputs, then its attributes by name.
FLOAT_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": _instruction("add"),
    "Sub": _instruction("sub"),
    "Mul": _instruction("mul"),
    "Div": _instruction("div"),
    "Sum": _folded("add"),
    "Neg": lambda x: x * -1.0,
    "Abs": _instruction("abs"),
    "Reciprocal": lambda x: 1.0 / x,
    "Sqrt": _instruction("sqrt"),
    "Floor": _instruction("floor"),
    "Ceil": _instruction("ceil"),
    "Round": _round,
    "Sign": lambda x: where(x > 0.0, 1.0, where(x < 0.0, -1.0, x)),
    "Exp": _exp,
    "Log": _instruction("log"),
    "Erf": _instruction("erf"),
    "Sin": sine,
    "Cos": cosine,
    "Atan": arctangent,
    "LeakyRelu": lambda x, alpha=0.01: where(x >= 0.0, x, x * alpha),
    "PRelu": lambda x, slope: where(x > 0.0, x, x * slope),
    "ThresholdedRelu": lambda x, alpha=1.0: where(x > alpha, x, 0.0),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Sigmoid": _sigmoid,
    "Swish": lambda x, alpha=1.0: x * _sigmoid(x * alpha),
    "QuickGelu": lambda x, alpha=1.702: x * _sigmoid(x * alpha),
    "Tanh": _tanh,
    "Gelu": _gelu,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (apply("abs", x) + 1.0),
    "Mish": lambda x: x * _tanh(_softplus(x)),
    "Elu": _elu,
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: _elu(x, alpha) * gamma,
}
_ORDER_FUNCTIONS: dict[str, Callable[..., Expr]] = {"Max": _folded("max"), "Min": _folded("min")}
_COMPARISONS: dict[str, Callable[..., Expr]] = {
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Equal": _instruction("equal"),
}
_FLOAT_TESTS: dict[str, Callable[..., Expr]] = {
    "IsNaN": lambda x: apply("not", apply("equal", x, x)),
    "IsInf": _is_infinite,
}
_LOGIC = {name: _instruction(name.lower()) for name in ("And", "Or", "Xor", "Not")}
_NUMBERS = (*INT8_TYPES, *INDICES, *FLOATS)
# Each table goes with the types that it is for.
_TABLES: list[tuple[dict[str, Callable[..., Expr]], tuple[DType, ...]]] = [
    (FLOAT_FUNCTIONS, FLOATS),
    (INTEGER_FUNCTIONS, INDICES),
    (_ORDER_FUNCTIONS, _NUMBERS),
    (_COMPARISONS, DTYPES),
    (_FLOAT_TESTS, FLOATS),
    (_LOGIC, (BOOL,)),
]


def _require_arguments(
    function: Callable[..., Expr], inputs: list[Tensor], attributes: dict[str, object]
) -> None:
    try:
        inspect.signature(function).bind(*inputs, **attributes)
    except TypeError:
        raise Refusal("it has inputs or attributes that onnxopt does not know") from None


def _operand(site: Site, position: int, x: Tensor) -> Expr:
    """Return the input `x` in the full width of its type. One size is a kernel argument."""
    value, sizes = as_expr(x), site.values.sizes_of(site.node.inputs[position])
    if sizes and not sizes.is_known and sizes.array.size == 1:
        site.shape_sources += sizes.sources
        value = sizes.expression()
    # A small constant or a coordinate would be an int32.
    return apply("to_long", value) if x.dtype == INT64 else value


def _is_never_zero(x: Tensor) -> bool:
    return x.data is not None and bool(x.data.all())


def _function(site: Site) -> Tensor:
    name = site.node.op_type
    by_type = {dtype: table[name] for table, dtypes in _TABLES if name in table for dtype in dtypes}
    if name == "Mod" and site.input(0).dtype in FLOATS:
        raise Refusal("it takes a remainder of floats")
    inputs = site.inputs(by_type)
    if len({x.dtype for x in inputs}) != 1:
        raise Refusal("its inputs differ in type", Code.MALFORMED)
    dtype = inputs[0].dtype
    attributes = {key: site.attribute(key) for key in site.node.attributes}
    _require_arguments(by_type[dtype], inputs, attributes)
    operands = [_operand(site, position, x) for position, x in enumerate(inputs)]
    if name in DIVISIONS and dtype in INDICES and not _is_never_zero(inputs[1]):
        operands[1] = never_zero(operands[1], site.label)
    expression = by_type[dtype](*operands, **attributes)
    shape = site.broadcast(*(x.shape for x in inputs))
    result = BOOL if name in _COMPARISONS or name in _FLOAT_TESTS else dtype
    return site.emit(expression, result, shape, exact=name in _ORDER_FUNCTIONS)


def _clip(site: Site) -> Tensor:
    x = site.input(0, _NUMBERS)
    zero = 0.0 if x.dtype in FLOATS else 0
    bounds: list[Operand | None] = [site.attribute("min"), site.attribute("max")]
    if site.node.op_type == "Relu":
        bounds[0] = zero
    elif x.dtype in FLOATS:  # an omitted bound is the type's limit, which infinity passes
        largest = float(np.finfo(x.dtype).max)
        bounds = [site.attribute("min", -largest), site.attribute("max", largest)]
    for position in (1, 2):
        if site.has_input(position):
            bound = bounds[position - 1] = site.input(position, [x.dtype])
            site.require_equal(product(bound.shape), 1, "a bound is not one number")
            if bound.data is None and bound.rank > x.rank:
                raise Refusal("a bound has more axes than its input")
    return site.emit(clip(x, *bounds), x.dtype, x.shape, exact=True)


def _where(site: Site) -> Tensor:
    condition, a = site.input(0, [BOOL]), site.input(1, DTYPES)
    b = site.input(2, [a.dtype])
    shape = site.broadcast(condition.shape, a.shape, b.shape)
    return site.emit(where(as_expr(condition), a, b), a.dtype, shape)


def _pow(site: Site) -> Tensor:
    x, y = site.input(0, FLOATS), site.input(1, FLOATS + INDICES)
    exponent = as_expr(y) if y.dtype in FLOATS else apply("to_float", y)
    return site.emit(power(as_expr(x), exponent), x.dtype, site.broadcast(x.shape, y.shape))


def _batch_normalization(site: Site) -> Tensor:
    x = site.input(0, FLOATS)
    if site.attribute("training_mode", 0) or not site.attribute("spatial", 1) or x.rank < 2:
        raise Refusal("it is not a plain inference-time normalization")
    parameters = [site.constant(position, "parameter") for position in range(1, 5)]
    scale, bias, mean, variance = (
        np.asarray(p, FLOAT32).reshape(-1, *[1] * (x.rank - 2)) for p in parameters
    )
    for parameter in (scale, bias, mean, variance):
        site.require_equal(x.shape[1], len(parameter), "its parameters do not match the channels")
    gain = 1 / np.sqrt(variance + np.float32(site.attribute("epsilon", 1e-5))) * scale
    return site.emit(as_expr(x) * gain + (bias - mean * gain), x.dtype, x.shape)


def rounded(x: Expr, dtype: DType) -> Expr:
    """Return `x` as a tensor of the float type `dtype` would hold it."""
    return apply("to_float", apply("to_half", x)) if dtype == FLOAT16 else x


def _identity(site: Site) -> Tensor:
    x = site.input(0, DTYPES)
    training = site.constant(2, "mode") if site.node.op_type == "Dropout" else None
    if training is not None and training.any():
        raise Refusal("it is in training mode")
    y = site.emit(as_expr(x), x.dtype, x.shape, role="copy", exact=True)
    if padding := site.values.paddings.get(x):
        site.values.paddings[y] = replace(padding, nodes=(*padding.nodes, *site.source_nodes))
    return y


def _to_integer(value: Expr, source: DType, target: DType) -> Expr:
    """On x86 a NaN, or a float that does not fit, gives the lowest integer. A GPU saturates."""
    instruction = "to_long" if target == INT64 else "to_int"
    if source not in FLOATS:
        return apply(instruction, value)
    lowest = float(np.iinfo(target).min)
    return apply(instruction, where(apply("abs", value) < -lowest, value, lowest))


def _is_given_float16(node: ir.Node) -> bool:
    op_type = node.op_type + "Linear" if node.op_type.endswith("uantize") else node.op_type
    return runs_in_float16(op_type)


def _cast(site: Site) -> Tensor:
    x, is_like = site.input(0), site.node.op_type == "CastLike"
    target = site.input(1).dtype if is_like else dtype_of(site.attribute("to"))
    value, source = as_expr(x), site.node.inputs[0]
    if source and (producer := source.producer()) and _is_given_float16(producer):
        value = rounded(value, x.dtype)
    if x.dtype not in DTYPES and not (x.dtype == FLOAT64 and target in FLOATS):
        raise Refusal(f"its input is {x.dtype}")
    if target == x.dtype:
        return _identity(site)
    if target == BOOL:
        value = apply("to_bool", value)
    elif target in FLOATS:
        value = apply("to_float", value)  # ORT takes a float64 to float16 by way of float32 too
        if any(map(_is_given_float16, site.node.successors())):
            value = rounded(value, target)
    else:
        value = _to_integer(value, x.dtype, INT64 if target == INT64 else INT32)
        if target in INT8_TYPES:
            shift = 128 if target == INT8 else 0
            value = ((value + shift) & 255) - shift
    return site.emit(value, target, x.shape)


TRANSLATORS: dict[str, Translator] = {
    **{name: _function for table, _ in _TABLES for name in table},
    "Relu": _clip,
    "Clip": _clip,
    "Where": _where,
    "Pow": _pow,
    "BatchNormalization": _batch_normalization,
    "Cast": _cast,
    "CastLike": _cast,
    "Identity": _identity,
    "Dropout": _identity,
}
