"""Carry intervals through a step's reference, node by node.

Each operator gets the intervals of its operands, and adds only its own bound. One that is correctly
rounded has none, since a kernel computes it as ORT does. Where a tensor may take one of a few
values and nothing between them, as after a tie, the walk forks and follows each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from onnxopt.models.tracing import MOVEMENT, Array, attribute, producer, source
from onnxopt.validation.agreement import is_identical, ulp
from onnxopt.validation.bounds import (
    float_bounds,
    fused_bounds,
    intervals,
    matmul_intervals,
    norm_bounds,
    rotary_bounds,
)
from onnxopt.validation.bounds.alternatives import Alternative, alternatives
from onnxopt.validation.bounds.intervals import Interval
from onnxopt.validation.bounds.structure import Structure
from onnxopt.validation.reference.replay import Replay

Operands = Sequence[Interval | None]

# Float operators that add no bound of their own.
_ELEMENTWISE = frozenset({
    "Abs", "Add", "Clip", "Div", "HardSigmoid", "LeakyRelu", "Max", "Min", "Mul", "Neg", "Relu",
    "Sub",
})  # fmt: skip


@dataclass(frozen=True)
class Branch:
    """One choice at every fork so far. A tensor that has no interval is certain."""

    replay: Replay
    intervals: dict[str, Interval] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # for the report, if a result passes only on this branch

    def interval(self, name: str) -> Interval:
        """Return the interval of a tensor."""
        return self.intervals.get(name) or Interval.of(self.replay.value(name))

    def operands(self, node: onnx.NodeProto) -> Operands:
        """Return the intervals of a node's inputs."""
        return [self.interval(name) if name else None for name in node.input]

    def choosing(self, choice: Alternative) -> Branch:
        """Return the branch on which some tensors have other values."""
        kept = {name: x for name, x in self.intervals.items() if name not in choice.values}
        if choice.source in self.intervals:
            kept |= dict.fromkeys(choice.values, self.intervals[choice.source])
        notes = (*self.notes, choice.note) if choice.note else self.notes
        return Branch(self.replay.with_values(choice.values), kept, notes)


def branches(replay: Replay, structure: Structure, *, half_weights: bool) -> Iterator[Branch]:
    """Yield each complete branch. The first is that of ORT's own values.

    With `half_weights`, attention may round its weights to float16.
    """
    return _Walk(structure, half_weights and structure.has_attention).from_node(0, Branch(replay))


class _Walk:
    def __init__(self, structure: Structure, half_weights: bool) -> None:
        self._structure, self._half_weights = structure, half_weights

    def from_node(self, start: int, branch: Branch) -> Iterator[Branch]:
        for position, node in enumerate(branch.replay.nodes[start:], start):
            name = node.output[0]
            if others := alternatives(branch.replay, node):
                yield from self.from_node(position + 1, self._after(node, branch))
                for choice in others:
                    fork = branch.choosing(choice)
                    fork = fork if choice.source else self._after(node, fork)
                    yield from self.from_node(position + 1, fork)
                return
            branch = self._after(node, branch)
            if name in branch.intervals and self._structure.forks_at(node):
                value = branch.replay.values[name]
                ends = (end.astype(value.dtype) for end in branch.intervals[name])
                for levels in (value, *(end for end in ends if not is_identical(end, value))):
                    fork = branch.choosing(Alternative({name: levels}))
                    yield from self.from_node(position + 1, fork)
                return
        yield branch

    def _after(self, node: onnx.NodeProto, branch: Branch) -> Branch:
        """Return the branch with the intervals of a node's outputs."""
        with np.errstate(all="ignore"):
            found = self._results(node, branch)
        values = branch.replay.values
        uncertain = {
            name: x
            for name, x in found.items()
            if (x.low < values[name]).any() or (x.high > values[name]).any()
        }
        return replace(branch, intervals={**branch.intervals, **uncertain})

    def _results(self, node: onnx.NodeProto, branch: Branch) -> dict[str, Interval]:
        kind, name = node.op_type, node.output[0]
        if not self._structure.follows_from_data(node):
            return {}
        is_uncertain = any(x in branch.intervals for x in node.input)
        if kind == "Softmax":
            return {name: self._softmax(node, branch, branch.interval(node.input[0]))}
        if kind == "QLinearSoftmax" and (is_uncertain or self._structure.is_rounding(node)):
            return {name: self._at_most_one_lsb(node, branch, self._int8_softmax(node, branch))}
        if kind == "QuantizeLinear":
            return self._quantized(node, branch)
        if kind in fused_bounds.ATTENTIONS:
            half = self._half_weights
            return fused_bounds.attention(branch.replay, node, branch.operands(node), half)
        if kind == rotary_bounds.OPERATOR:
            return {name: rotary_bounds.result(branch.replay, node, branch.operands(node))}
        found = self._moved(node, branch) if is_uncertain else {}
        if float_bounds.has_bound(node) and branch.replay.values[name].dtype.kind == "f":
            found[name] = (found.get(name) or branch.interval(name)).widened(
                self._own_bound(node, branch.replay)
            )
        return found

    def _moved(self, node: onnx.NodeProto, branch: Branch) -> dict[str, Interval]:
        """Return how far the errors of a node's operands move its outputs."""
        replay, name = branch.replay, node.output[0]
        if node.op_type in matmul_intervals.OPERATORS:
            return {name: matmul_intervals.result(replay, node, branch.operands(node))}
        if node.op_type in norm_bounds.OF_ACTIVATIONS:
            return fused_bounds.norm(replay, node, branch.operands(node))
        if node.op_type == "LogSoftmax":  # its row's logarithm moves by the largest error at most
            error = branch.interval(node.input[0]).reach(replay.value(node.input[0]))
            rows = _rows(node, replay, error)
            of_row = np.broadcast_to(rows.max(-1, keepdims=True, initial=0), rows.shape)
            of_row = _from_rows(node, replay, of_row, error.shape)
            return {name: Interval.of(replay.values[name], error + of_row)}
        uncertain = {x for x in node.input if x in branch.intervals}
        is_float = replay.values[name].dtype.kind == "f"
        if is_float and len(uncertain) > 1 and len(roots := _roots(node, branch)) == 1:
            return {name: _along(roots.pop(), name, branch)}
        return _at_the_corners(node, replay, branch.intervals)

    def _own_bound(self, node: onnx.NodeProto, replay: Replay) -> Array:
        result = replay.values[node.output[0]]
        bound = float_bounds.slack(node, replay.operands(node), result, replay.first_result)
        bias = 0.0
        if rounding := self._structure.next_rounding(node):
            half_lsb = np.max(_scales(rounding, replay), initial=0) / 2
            bias = float_bounds.bias_rounding(replay, node)
            if bias > half_lsb * (1 + float_bounds.LEAST_ERROR):
                bias = 0.0  # such a bias must be added as a float
        return np.asarray(np.nan_to_num(bound, nan=0, posinf=0) + ulp(result) + bias)

    def _quantized(self, node: onnx.NodeProto, branch: Branch) -> dict[str, Interval]:
        replay, x = branch.replay, node.input[0]
        operands = dict(branch.intervals)
        if self._structure.has_attention:
            is_inexact = _may_be_an_integer_operator(node, replay)
        else:
            is_inexact = self._structure.is_rounding(node)
        if is_inexact:
            least = float_bounds.LEAST_ERROR * np.min(_scales(node, replay), initial=np.inf)
            operands[x] = branch.interval(x).widened(least + ulp(replay.value(x)))
        found = _at_the_corners(node, replay, operands)
        return {name: self._at_most_one_lsb(node, branch, y) for name, y in found.items()}

    def _at_most_one_lsb(self, node: onnx.NodeProto, branch: Branch, y: Interval) -> Interval:
        """A quantization moves further only because an earlier one has moved."""
        if any(name in branch.intervals for name in self._structure.roundings_before(node)):
            return y
        value = branch.replay.values[node.output[0]].astype(np.float64)
        return Interval(np.maximum(y.low, value - 1), np.minimum(y.high, value + 1))

    def _softmax(self, node: onnx.NodeProto, branch: Branch, x: Interval) -> Interval:
        rows = Interval(*(_rows(node, branch.replay, end) for end in x))
        weights = intervals.softmax(rows, half=self._half_weights)
        return Interval(*(_from_rows(node, branch.replay, end, x.low.shape) for end in weights))

    def _int8_softmax(self, node: onnx.NodeProto, branch: Branch) -> Interval:
        given = (np.asarray(0 if x is None else x) for x in (*branch.replay.operands(node), None))
        x, scale, _, output_scale, zero_point, *_ = given
        scores = Interval(*(end * scale.item() for end in branch.interval(node.input[0])))
        gain = np.floor(1 / output_scale).item()
        levels = Interval(*(end * gain for end in self._softmax(node, branch, scores)))
        return levels.rounded(zero_point.ravel(), x.dtype)


def _at_the_corners(
    node: onnx.NodeProto, replay: Replay, known: dict[str, Interval]
) -> dict[str, Interval]:
    """Run a node that rises or falls with each operand, with each at either end.

    A square or a magnitude turns at zero, so that is tried too.
    """
    values = dict(zip(node.input, replay.operands(node), strict=True))
    ends = {
        name: [x.astype(np.asarray(value).dtype) for x in _extremes(node, name, known[name])]
        for name, value in values.items()
        if name in known
    }
    if not ends:
        return {}
    corners = (dict(zip(ends, each, strict=True)) for each in itertools.product(*ends.values()))
    results = [replay.run(node, [(values | x)[name] for name in node.input]) for x in corners]
    return {
        name: Interval.around(replay.values[name], [result[name] for result in results])
        for name in results[0]
    }


def _extremes(node: onnx.NodeProto, name: str, x: Interval) -> list[Array]:
    turns = node.op_type in ("Abs", "Pow") or list(node.input) == [name, name]
    return [*x, np.clip(0, *x)] if turns else [*x]


def _roots(node: onnx.NodeProto, branch: Branch) -> set[str]:
    """Return the uncertain tensors of which a node's result is an elementwise function."""
    if node.op_type not in _ELEMENTWISE:
        return set()
    roots = set()
    for name in filter(branch.intervals.__contains__, node.input):
        earlier = producer(branch.replay.index, name)
        roots |= (earlier and _roots(earlier, branch)) or {name}
    return roots


def _along(root: str, name: str, branch: Branch) -> Interval:
    """Move one tensor to either end. The factors of a HardSwish, say, cannot move apart."""
    replay = branch.replay
    ends = (end.astype(replay.values[root].dtype) for end in branch.intervals[root])
    results = [replay.with_values({root: end}).values[name] for end in ends]
    # Near an extremum, the roundings on the way matter more than the slope.
    return Interval.around(replay.values[name], results).widened(ulp(replay.values[name]))


def _scales(rounding: onnx.NodeProto, replay: Replay) -> Array:
    return np.abs(np.asarray(replay.operands(rounding)[1], np.float64))


def _may_be_an_integer_operator(quantize: onnx.NodeProto, replay: Replay) -> bool:
    """Tell whether a node ends a QDQ group that we may fuse, though the reference does not."""
    index = replay.index
    inner = producer(index, source(index, quantize.input[0], MOVEMENT))
    producers = (producer(index, source(index, x, MOVEMENT)) for x in inner.input) if inner else ()
    return inner is not None and all(x and x.op_type == "DequantizeLinear" for x in producers)


def _row_axis(
    node: onnx.NodeProto, replay: Replay, shape: tuple[int, ...]
) -> tuple[tuple[int, ...], int]:
    """Return a shape in which a softmax runs along one axis, and that axis."""
    flattens = attribute(node, "opset", replay.opset) < 13
    default = 1 if flattens and node.op_type != "QLinearSoftmax" else -1
    axis = attribute(node, "axis", default) % len(shape)
    return (*shape[:axis], math.prod(shape[axis:])) if flattens else shape, axis


def _rows(node: onnx.NodeProto, replay: Replay, x: Array) -> Array:
    grouped, axis = _row_axis(node, replay, x.shape)
    return np.moveaxis(x.reshape(grouped), axis, -1)


def _from_rows(node: onnx.NodeProto, replay: Replay, rows: Array, shape: tuple[int, ...]) -> Array:
    return np.moveaxis(rows, -1, _row_axis(node, replay, shape)[1]).reshape(shape)
