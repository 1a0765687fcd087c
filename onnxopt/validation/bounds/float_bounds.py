"""How far two correct implementations of one float operator may lie apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from onnxopt.models.survey import depth_axis
from onnxopt.models.tracing import MOVEMENT, Array, attribute, producer, source
from onnxopt.validation.agreement import largest
from onnxopt.validation.bounds import norm_bounds
from onnxopt.validation.reference.replay import Replay

RunNode = Callable[[onnx.NodeProto, Sequence[Array | None]], Array]

TRANSCENDENTAL_BOUND = "2^-20 of each transcendental's magnitude"
SUM_BOUND = "(4 + 4 sqrt(n)) 2^-24 of the summed magnitudes of n terms"
GEMM_BOUND = "2^-19 of them for tensor cores"

# Float operators whose result leaves an implementation no choice.
EXACT = MOVEMENT | {
    "Abs", "Cast", "CastLike", "Ceil", "Clip", "Concat", "DequantizeLinear", "Floor",
    "GlobalMaxPool", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu",
    "Round", "Sign", "TensorScatter", "Where",
}  # fmt: skip

LEAST_ERROR = 2.0**-10  # in LSBs: some 64 roundings of float32 at the far end of uint8's range
TRANSCENDENTAL = 2.0**-20
_TINY = 2.0**-100  # a smaller result has the absolute bound of this one
_PLAIN = frozenset({
    "Atan", "Celu", "Cos", "Elu", "Erf", "Log", "Pow", "Selu", "Sigmoid", "Sin", "Softplus", "Tanh",
})  # fmt: skip
# These multiply their input by a transcendental, whose error grows by the same factor.
_GATED = frozenset({"BiasGelu", "FastGelu", "Gelu", "Mish", "QuickGelu", "Swish"})
_GEMMS = frozenset({"Conv", "ConvTranspose", "FusedMatMul", "Gemm", "MatMul"})
_REDUCTIONS = frozenset({
    "AveragePool", "GlobalAveragePool", "LpNormalization", "ReduceL2", "ReduceMean", "ReduceSum",
    "Resize",
})  # fmt: skip
_SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
# Tensor cores multiply float32 as three TF32 products, which lose the last bits and truncate sums.
SPLIT_TF32 = 2.0**-19

TRANSCENDENTALS = _PLAIN | _GATED | _SOFTMAXES | {"Exp"}
GEMMS = _GEMMS | {"Einsum", "MatMulNBits", "STFT"}
SUMS = GEMMS | _REDUCTIONS | _SOFTMAXES | norm_bounds.NORMS | {"BatchNormalization"}


def is_exact(node: onnx.NodeProto) -> bool:
    """Tell whether a float operator only moves or selects values."""
    if node.op_type == "Resize":
        return bool(attribute(node, "mode", b"nearest") == b"nearest")
    if node.op_type in ("ScatterElements", "ScatterND"):
        return attribute(node, "reduction") not in (b"add", b"mul")
    return node.op_type in EXACT


def has_bound(node: onnx.NodeProto) -> bool:
    """Tell whether a node is a transcendental or a sum."""
    return node.op_type in TRANSCENDENTALS | SUMS and not is_exact(node)


def sum_bound(terms: float) -> float:
    """Return the bound of a float sum, as a share of its terms' summed magnitudes."""
    return (4 + 4 * math.sqrt(terms)) * 2.0**-24


def slack(node: onnx.NodeProto, operands: Sequence[Array | None], y: Array, run: RunNode) -> Array:
    """Return the bound on each element of `y`, the result of a transcendental or a sum."""
    x, size = np.abs(np.asarray(operands[0], np.float64)), np.abs(y.astype(np.float64))
    if node.op_type == "Pow":
        exponent = np.abs(np.asarray(operands[1], np.float64))
        return np.asarray((4 + exponent) * 2.0**-23 * np.maximum(size, _TINY))
    if node.op_type in _PLAIN:
        return np.asarray(TRANSCENDENTAL * np.maximum(size, 1))
    if node.op_type in _GATED:
        x = np.abs(sum(np.asarray(term, np.float64) for term in operands if term is not None))
        return np.asarray(TRANSCENDENTAL * np.maximum(np.maximum(size, x), 1))
    if node.op_type == "Exp":  # GPUs compute 2^(x log2 e), and the product is rounded
        return np.asarray(TRANSCENDENTAL * np.maximum(size * np.maximum(x / 8, 1), _TINY))
    if node.op_type == "Einsum":  # each operand after the second adds a MatMul
        terms = largest(run(node, [np.ones_like(operand) for operand in operands]))
        relative = (sum_bound(terms) + SPLIT_TF32) * max(len(operands) - 1, 1)
        return np.asarray(relative * summed_magnitudes(node, operands, run).astype(np.float64))
    relative = sum_bound(_terms(node, operands, y))
    if node.op_type == "LogSoftmax":  # the sum's relative error is the logarithm's absolute one
        return np.asarray(relative + TRANSCENDENTAL * np.maximum(size, 1))
    if node.op_type in norm_bounds.NORMS:
        return norm_bounds.slack(node, operands, y, relative)
    relative += SPLIT_TF32 * (node.op_type in GEMMS)
    return np.asarray(relative * summed_magnitudes(node, operands, run).astype(np.float64))


def bias_rounding(replay: Replay, node: onnx.NodeProto) -> float:
    """Return how far a quantized layer moves where its bias joins the int32 accumulator."""
    if node.op_type not in _GEMMS or not any(node.input[2:3]):
        return 0
    x, weights, stored_bias = (_dequantized(replay, name) for name in node.input[:3])
    if x is None or weights is None:
        return 0
    units = attribute(node, "alpha", 1.0) * np.ravel(x[1]).max() * np.ravel(weights[1])
    bias = attribute(node, "beta", 1.0) * np.ravel(np.asarray(replay.operands(node)[2], np.float64))
    if bias.size != units.size and 1 not in (bias.size, units.size):
        return float(np.abs(units).max() / 2)
    with np.errstate(all="ignore"):
        integers = np.rint(bias / units) if stored_bias is None else np.ravel(stored_bias[0])
        return largest(np.abs(integers * units - bias))


def _dequantized(replay: Replay, name: str) -> list[Array] | None:
    """Return the integers and the scale that a tensor comes from."""
    node = producer(
        replay.index, source(replay.index, name, EXACT - {"DequantizeLinear"} | {"Resize"})
    )
    if node is None or node.op_type != "DequantizeLinear":
        return None
    return [np.asarray(operand, np.float64) for operand in replay.operands(node)[:2]]


def _terms(node: onnx.NodeProto, operands: Sequence[Array | None], y: Array) -> float:
    shapes: list[tuple[int, ...]] = [np.shape(x) for x in operands if x is not None]
    x, *others = shapes
    if node.op_type in norm_bounds.NORMS:
        return math.prod(y.shape[norm_bounds.first_axis(node) :])
    match node.op_type:
        case "Conv":
            return math.prod(others[0][1:])
        case "ConvTranspose":
            return others[0][0] * math.prod(others[0][2:])
        case "Gemm" | "MatMul" | "FusedMatMul" | "MatMulNBits":
            return x[depth_axis(node, len(x))]
        case "STFT":  # the length of its window, or else of its frames
            return others[1][0] if operands[2] is not None else np.asarray(operands[3]).item()
        case "AveragePool":
            return float(math.prod(attribute(node, "kernel_shape")))
        case "LogSoftmax":  # before opset 13 it sums over every axis from `axis` on
            return math.prod(x[attribute(node, "axis", min(1, len(x) - 1)) :])
        case "LpNormalization":
            return x[int(attribute(node, "axis", -1))]
        case "Resize" | "BatchNormalization":
            return 4
    return math.prod(x) / max(y.size, 1)


def summed_magnitudes(
    node: onnx.NodeProto, operands: Sequence[Array | None], run: RunNode
) -> Array:
    """Run `node` so that no term cancels another."""
    if node.op_type == "MatMulNBits":  # its weights are packed, and unit vectors bring them out
        x = np.asarray(operands[0])
        depth = x.shape[-1]
        rows = run(node, [np.eye(depth + 1, depth, dtype=x.dtype), *operands[1:]])
        weights, bias = rows[:-1] - rows[-1], rows[-1]
        return np.asarray(np.abs(x) @ np.abs(weights) + np.abs(bias))
    if node.op_type == "Resize" and attribute(node, "mode") == b"cubic":
        # Some of its weights are negative. Their magnitudes sum to less than 2.
        return np.asarray(2 * np.abs(np.asarray(operands[0])).max((-2, -1), keepdims=True))
    if node.op_type == "STFT":  # the first bin is the sum of a frame
        spectra = run(node, [x if x is None else np.abs(x) for x in operands])
        return np.asarray(np.abs(spectra[:, :, :1]).sum(-1, keepdims=True))
    positive = onnx.NodeProto()
    positive.CopyFrom(node)
    for factor in positive.attribute:
        if factor.name in ("alpha", "beta"):
            factor.f = abs(factor.f)
    terms = 1 if node.op_type in _REDUCTIONS else len(operands)
    changed = [x if x is None or i >= terms else np.abs(x) for i, x in enumerate(operands)]
    if node.op_type == "BatchNormalization" and changed[3] is not None:
        changed[3] = -changed[3]  # the mean is subtracted
    return np.asarray(np.abs(run(positive, changed)))
