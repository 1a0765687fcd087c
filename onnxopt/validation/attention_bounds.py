"""Carry intervals through a reference, for a step in which a softmax feeds a product.

Elsewhere an error is followed by moving a whole tensor up or down. A softmax ignores that, and a
product's terms would cancel it. Here each operator gets the intervals of its operands instead, and
adds only its own bound. One that is correctly rounded has none, since kernels do as it does.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from onnxopt.validation import float_bounds, fused_bounds, intervals
from onnxopt.validation.intervals import Interval
from onnxopt.validation.replay import Replay
from onnxopt.validation.tracing import MOVEMENT, Array, attribute, producer, source

CLAUSE = "what the bounds of its products, softmax or norm, and quantizations add up to"

OwnBound = Callable[[onnx.NodeProto], Array]
Operands = Sequence[Interval | None]

_SOFTMAXES = ("Softmax", "QLinearSoftmax")
_FLOAT_PRODUCTS = ("FusedMatMul", "Gemm", "MatMul")
# The positions of both operands, of their zero points, of their scales, and of the output's scale.
_BYTE_PRODUCTS = {
    "QLinearMatMul": ((0, 3), (2, 5), (1, 4), 6),
    "QGemm": ((0, 3), (2, 5), (1, 4), 7),
    "MatMulIntegerToFloat": ((0, 1), (4, 5), (2, 3), None),
    "MatMulInteger": ((0, 1), (2, 3), (), None),
}


def has_attention(replay: Replay) -> bool:
    """Tell whether a product follows a softmax."""
    weights: set[str] = set()
    for node in replay.nodes:
        is_weighted = not weights.isdisjoint(node.input)
        if node.op_type in fused_bounds.ATTENTIONS or (
            is_weighted and node.op_type in (*_FLOAT_PRODUCTS, *_BYTE_PRODUCTS)
        ):
            return True
        if node.op_type in _SOFTMAXES or (is_weighted and node.op_type not in ("Shape", "Size")):
            weights.update(node.output)
    return False


class Propagation:
    """The intervals of a reference's tensors. One that has none is certain."""

    def __init__(
        self, replay: Replay, own_bound: OwnBound, *, half: bool, open_softmax: bool
    ) -> None:
        self._replay, self._own_bound, self._half = replay, own_bound, half
        self._open_softmax = open_softmax
        self._intervals: dict[str, Interval] = {}
        with np.errstate(all="ignore"):
            for node in replay.nodes:
                self._visit(node)

    def interval(self, name: str) -> Interval:
        """Return the interval of a tensor."""
        return self._intervals.get(name) or Interval.of(self._replay.values[name])

    def _visit(self, node: onnx.NodeProto) -> None:
        kind, name = node.op_type, node.output[0]
        is_uncertain = any(x in self._intervals for x in node.input)
        if kind in ("Shape", "Size"):
            return
        if kind in fused_bounds.OPERATORS:
            found = fused_bounds.results(self._replay, node, self._operands(node))
            found[name] = found[name].widened(self._own_bound(node))
        elif kind == "Softmax":
            found = {name: self._softmax(node, self.interval(node.input[0]))}
        elif kind == "QLinearSoftmax" and (is_uncertain or self._open_softmax):
            found = {name: self._byte_softmax(node)}
        elif kind in _FLOAT_PRODUCTS and is_uncertain:
            found = {name: self._float_product(node).widened(self._own_bound(node))}
        elif kind in _BYTE_PRODUCTS and is_uncertain:
            found = {name: self._byte_product(node)}
        else:
            found = self._at_the_corners(node)
            if (bound := self._own_bound(node)).any():
                found[name] = (found.get(name) or self.interval(name)).widened(bound)
        for output, interval in found.items():
            value = self._replay.values[output]
            if (interval.low < value).any() or (interval.high > value).any():
                self._intervals[output] = interval

    def _operands(self, node: onnx.NodeProto) -> Operands:
        pairs = zip(node.input, self._replay.operands(node), strict=True)
        return [None if x is None else self._intervals.get(n) or Interval.of(x) for n, x in pairs]

    def _at_the_corners(self, node: onnx.NodeProto) -> dict[str, Interval]:
        """Run a node that rises or falls with each operand, with each at either end."""
        choices: list[Sequence[Array | None]] = []
        for position, value in enumerate(self._replay.operands(node)):
            interval = self._intervals.get(node.input[position])
            if value is not None and position == 0 and self._may_be_an_integer_operator(node):
                step = np.min(np.abs(np.asarray(self._replay.operands(node)[1])), initial=np.inf)
                interval = (interval or Interval.of(value)).widened(step * float_bounds.LEAST_ERROR)
            is_certain = interval is None or value is None
            choices.append([value] if is_certain else [end.astype(value.dtype) for end in interval])
        if all(len(each) == 1 for each in choices):
            return {}
        results = [self._replay.run(node, corner) for corner in itertools.product(*choices)]
        stacks = {name: np.array([r[name] for r in results], np.float64) for name in results[0]}
        return {name: Interval(np.fmin.reduce(x), np.fmax.reduce(x)) for name, x in stacks.items()}

    def _may_be_an_integer_operator(self, node: onnx.NodeProto) -> bool:
        """Tell whether a node ends a group that we run as one, though the reference does not."""
        if node.op_type != "QuantizeLinear":
            return False
        index = self._replay.index
        inner = producer(index, source(index, node.input[0], MOVEMENT))
        makers = (producer(index, source(index, x, MOVEMENT)) for x in inner.input) if inner else ()
        return inner is not None and all(m and m.op_type == "DequantizeLinear" for m in makers)

    def _softmax(self, node: onnx.NodeProto, x: Interval) -> Interval:
        shape = x.low.shape
        flattens = attribute(node, "opset", self._replay.opset) < 13
        default = 1 if flattens and node.op_type == "Softmax" else -1
        axis = attribute(node, "axis", default) % len(shape)
        grouped = (*shape[:axis], math.prod(shape[axis:])) if flattens else shape
        rows = Interval(*(np.moveaxis(end.reshape(grouped), axis, -1) for end in x))
        weights = intervals.softmax(rows, half=self._half)
        return Interval(*(np.moveaxis(end, -1, axis).reshape(shape) for end in weights))

    def _byte_softmax(self, node: onnx.NodeProto) -> Interval:
        _, scale, _, output_scale, *zero_point = self._replay.operands(node)
        x = Interval(
            *(end * np.float64(np.ravel(scale)[0]) for end in self.interval(node.input[0]))
        )
        gain = np.floor(1 / np.ravel(output_scale)[0])
        steps = Interval(*(end * gain for end in self._softmax(node, x)))
        return self._rounded(node, steps, *zero_point)

    def _rounded(
        self, node: onnx.NodeProto, steps: Interval, zero_point: Array | None = None
    ) -> Interval:
        limits = np.iinfo(self._replay.values[node.output[0]].dtype)
        shift = 0 if zero_point is None else zero_point
        return Interval(*(np.clip(np.rint(end) + shift, limits.min, limits.max) for end in steps))

    def _float_product(self, node: onnx.NodeProto) -> Interval:
        """The node itself multiplies the errors, since it may transpose and scale its operands."""
        values = [np.asarray(x) for x in self._replay.operands(node) if x is not None]
        sizes = [np.abs(x) for x in values]
        errors = [
            np.nan_to_num(np.fmax(interval.high - x, x - interval.low), nan=0, posinf=0)
            for x, interval in zip(values, filter(None, self._operands(node)), strict=True)
        ]

        def summed(*operands: Array) -> Array:
            single = [x.astype(np.float32) for x in operands]
            return float_bounds.summed_magnitudes(node, single, self._replay.first_result)

        reach = summed(errors[0], sizes[1] + errors[1], *errors[2:])
        reach = reach + summed(sizes[0], errors[1], *(0 * bias for bias in errors[2:]))
        return Interval.of(self._replay.values[node.output[0]], reach)

    def _byte_product(self, node: onnx.NodeProto) -> Interval:
        positions, zero_positions, scale_positions, output = _BYTE_PRODUCTS[node.op_type]
        given = dict(enumerate(self._replay.operands(node)))
        factors = []
        for position, zero, flag in zip(
            positions, zero_positions, ("transA", "transB"), strict=True
        ):
            ends = (
                end.T if attribute(node, flag) else end
                for end in self._operands(node)[position] or ()
            )
            factors.append(
                Interval(*(end - (0 if given.get(zero) is None else given[zero]) for end in ends))
            )
        sums = intervals.exact_product(*factors)
        if not scale_positions:
            return sums
        scale = math.prod(
            (given[i] for i in scale_positions), start=np.float32(attribute(node, "alpha", 1))
        )
        if output is None or given.get(output) is None:
            around = Interval.of(
                self._replay.values[node.output[0]], 2 * sums.radius * np.abs(scale)
            )
            return around.widened(self._own_bound(node))
        steps = Interval(*(end.astype(np.float32) * (scale / given[output]) for end in sums))
        return self._rounded(node, steps, given.get(output + 1))
