"""How far a norm may lie from the stock runtime's.

The stock kernels lose accuracy as the mean grows, and ours must not. So the bound is on the
distance from the true result, plus the distance at which the stock runtime's result lies from that.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxopt.validation.tracing import Array, attribute

CLAUSE = "the stock runtime's own error in a norm"

_CENTRED = frozenset({"InstanceNormalization", "LayerNormalization"})
NORMS = _CENTRED | {"RMSNormalization", "SimplifiedLayerNormalization"}


def first_axis(node: onnx.NodeProto) -> int:
    """Return the axis from which on a norm takes its statistics."""
    return 2 if node.op_type == "InstanceNormalization" else int(attribute(node, "axis", -1))


def slack(
    node: onnx.NodeProto, operands: Sequence[Array | None], y: Array, relative: float
) -> Array:
    """Return the bound on each element of `y`, for sums that may be off by `relative`."""
    x, scale, bias = (np.asarray(0 if a is None else a, np.float64) for a in (*operands, None)[:3])
    if node.op_type == "InstanceNormalization":
        scale, bias = (vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in (scale, bias))
    axes = tuple(range(x.ndim))[first_axis(node) :]
    if is_centred := node.op_type in _CENTRED:
        x = x - x.mean(axes, keepdims=True)
    variance = np.mean(x * x, axes, keepdims=True)
    gain = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    # The variance moves each element in proportion, and the mean moves them all by a share of the
    # standard deviation.
    spread = np.abs(x) + is_centred * np.sqrt(variance)
    return np.asarray(relative * spread * np.abs(gain) + np.abs(x * gain + bias - y))
