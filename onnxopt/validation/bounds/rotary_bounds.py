"""The interval of a rotary embedding, which adds two products for each channel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxopt.models.tracing import Array, attribute
from onnxopt.validation.agreement import ulp
from onnxopt.validation.bounds.intervals import Interval
from onnxopt.validation.reference.replay import Replay

OPERATOR = "RotaryEmbedding"
CLAUSE = "2^-23 of the two products that a rotation adds"
_PRODUCT_ROUNDING = 2.0**-23  # either side may round each product, or fuse it into the sum


def rotated(x: Interval, cos: Interval, sin: Interval, *, interleaved: bool) -> Interval:
    """Rotate heads by angles whose axes are the batch, the tokens and the pairs."""
    cos, sin = (Interval(*(end[:, None] for end in table)) for table in (cos, sin))
    pairs = cos.low.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    middle, radius = x.middle, x.radius

    def term(channels: slice, table: Interval) -> tuple[Array, Array]:
        value, error = x.middle[..., channels], x.radius[..., channels]
        largest = (np.abs(value) + error) * (np.abs(table.middle) + table.radius)
        product = value * table.middle
        return product, largest * (1 + _PRODUCT_ROUNDING) - np.abs(product)

    for own, other, sign in ((first, second, -1), (second, first, 1)):
        (a, a_error), (b, b_error) = term(own, cos), term(other, sin)
        middle[..., own] = a + sign * b
        radius[..., own] = a_error + b_error + ulp(middle[..., own].astype(np.float32))
    return Interval.of(middle, radius)


def rows(table: Interval, positions: Array) -> Interval:
    """Return a table's angles for each token of each sequence."""
    return Interval(*(end[positions] for end in table))


def result(replay: Replay, node: onnx.NodeProto, ranges: Sequence[Interval | None]) -> Interval:
    """Return the interval of a RotaryEmbedding, ONNX's or ORT's."""
    first_table, ids = (2, 1) if node.domain == "com.microsoft" else (1, 3)
    x, cos, sin = (ranges[i] for i in (0, first_table, first_table + 1))
    assert x and cos and sin
    y = replay.values[node.output[0]]
    if y.ndim == 3:
        count = attribute(node, "num_heads") or y.shape[2] // (2 * cos.low.shape[-1])
        shape = (*y.shape[:2], count, y.shape[2] // count)
        x = Interval(*(end.reshape(shape).swapaxes(1, 2) for end in x))
    if (positions := [*replay.operands(node), None][ids]) is not None:
        if positions.ndim < 2:  # that of the first token
            positions = positions.reshape(1, 1) + np.arange(x.low.shape[2])
        cos, sin = rows(cos, positions), rows(sin, positions)
    radius = rotated(x, cos, sin, interleaved=attribute(node, "interleaved") == 1).radius
    return Interval.of(y, radius if y.ndim == 4 else radius.swapaxes(1, 2).reshape(y.shape))
