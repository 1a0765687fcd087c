"""Derive a kernel's tolerance from the graph that the stock runtime ran, and apply it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from onnxopt.models.graph_index import GraphIndex, tensor_type
from onnxopt.models.model_files import Model
from onnxopt.validation import float_bounds, stock
from onnxopt.validation.agreement import differs, distance, largest
from onnxopt.validation.report import Rule
from onnxopt.validation.tracing import MOVEMENT, Array, attribute

# Float operators whose result leaves an implementation no choice.
_EXACT = MOVEMENT | {
    "Abs", "Cast", "CastLike", "Ceil", "Clip", "Concat", "DequantizeLinear", "Floor",
    "GlobalMaxPool", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu",
    "Round", "Sign", "Where",
}  # fmt: skip
_MOST_NUDGES = 3**5


class Comparison(NamedTuple):
    """How a result differs from the reference."""

    different: int
    mismatches: int
    largest_difference: float
    would_pass: str


def compare_exactly(ours: Array, expected: Array) -> Comparison:
    """Compare two tensors that must be identical."""
    if (problem := _other_kind(ours, expected)) is not None:
        return problem
    different = differs(ours, expected)
    return _summary(ours, expected, different, different)


def _other_kind(ours: Array, expected: Array) -> Comparison | None:
    if (ours.dtype, ours.shape) == (expected.dtype, expected.shape):
        return None
    count = max(expected.size, 1)
    found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (ours, expected))
    return Comparison(count, count, 0.0, f"none: the result is {found}, expected {wanted}")


def _summary(ours: Array, expected: Array, different: Array, wrong: Array) -> Comparison:
    gap = largest(distance(ours[different], expected[different]))
    would_pass = ""
    if wrong.any():
        gaps = distance(ours[wrong], expected[wrong])
        if not np.isfinite(gaps).all():
            would_pass = "none: NaN or infinity on one side only"
        elif expected.dtype.kind == "f":
            units = largest(gaps / _last_place(expected[wrong]))
            would_pass = f"{largest(gaps):.3g}, or {units:.3g} units in the last place"
        else:
            would_pass = f"{largest(gaps):.0f} step{'s' * (largest(gaps) > 1)}"
    return Comparison(int(different.sum()), int(wrong.sum()), gap, would_pass)


def _last_place(values: Array) -> Array:
    with np.errstate(all="ignore"):
        spacing = np.spacing(np.abs(values)).astype(np.float64)
    return np.asarray(np.nan_to_num(spacing, nan=0, posinf=0))


class Tolerance:
    """The rule for one tensor of a reference that kept its intermediates."""

    def __init__(self, reference: stock.Reference, output: str) -> None:
        self._model, self._values, self._output = reference.model, reference.values, output
        self._index = GraphIndex(reference.model)
        order = self._index.between((), [output])
        self._nodes = [self._index.nodes[position] for position in order]

        # For each tensor that depends on the data: the float operators since its last
        # quantization, and the quantizations before it that ended float arithmetic.
        floats: dict[str, set[int]] = {value.name: set() for value in reference.graph.input}
        roundings: dict[str, set[int]] = {name: set() for name in floats}
        for position, node in enumerate(self._nodes):
            sources = [name for name in node.input if name in floats]
            if not sources or node.op_type in ("Shape", "Size"):
                continue
            open_floats = set().union(*(floats[name] for name in sources))
            rounded = set().union(*(roundings[name] for name in sources))
            makes_floats = self._values[node.output[0]].dtype.kind == "f"
            if node.op_type == "Resize":
                inexact = attribute(node, "mode", b"nearest") != b"nearest"
            else:
                inexact = makes_floats and node.op_type not in _EXACT
            if inexact:
                open_floats.add(position)
            if open_floats and not makes_floats and node.op_type in ("QuantizeLinear", "Resize"):
                open_floats, rounded = set(), rounded | {position}
            for name in node.output:
                floats[name], roundings[name] = open_floats, rounded
        self._floats = [self._nodes[i] for i in sorted(floats.get(output, ()))]
        self._roundings = [self._nodes[i] for i in sorted(roundings.get(output, ()))]
        self._half = any(value.dtype == np.float16 for value in self._values.values())

    @property
    def rule(self) -> Rule:
        """The loosest clause of the numerical contract that applies."""
        return "one step" if self._roundings else "float" if self._floats else "exact"

    def __str__(self) -> str:
        operators = {node.op_type for node in self._floats}
        clauses = []
        if self._roundings:
            last = [node.output[0] for node in self._roundings] == [self._output]
            clauses.append("one step" if last else "one step at a quantization within the kernel")
        if operators:
            clauses.append("one unit in the last place")
        if operators & float_bounds.TRANSCENDENTALS:
            clauses.append(float_bounds.TRANSCENDENTAL_BOUND)
        if operators & float_bounds.SUMS:
            clauses.append(float_bounds.SUM_BOUND)
            if self._half:
                clauses.append(float_bounds.HALF_SUM_BOUND)
        return ", plus ".join(clauses) or "no mismatch"

    def compare(self, ours: Array) -> Comparison:
        """Compare a kernel's result with the reference."""
        expected = self._values[self._output]
        if (problem := _other_kind(ours, expected)) is not None:
            return problem
        wrong = different = differs(ours, expected)
        if different.any():
            spread = self._float_spread()
            for candidate in self._candidates():
                allowed = spread
                if self._floats and expected.dtype.kind == "f":
                    allowed = spread + _last_place(candidate)
                wrong = wrong & differs(ours, candidate) & ~(distance(ours, candidate) <= allowed)
                if not wrong.any():
                    break
        return _summary(ours, expected, different, wrong)

    def _candidates(self) -> Iterator[Array]:
        """Yield the reference, then what it becomes as rounded tensors move by one step."""
        yield self._values[self._output]
        names = [node.output[0] for node in self._roundings]
        nudges = (
            dict(zip(moved, signs, strict=True))
            for count in range(1, len(names) + 1)
            for moved in itertools.combinations(names, count)
            for signs in itertools.product((-1, 1), repeat=count)
        )
        for nudge in itertools.islice(nudges, _MOST_NUDGES):
            yield self._replay(nudge)

    def _float_spread(self) -> Array:
        """Return how far the output moves as each float operator moves by its own bound."""
        expected = self._values[self._output]
        spread = np.zeros(expected.shape if self._floats else ())
        for node in self._floats:
            if node.op_type in float_bounds.TRANSCENDENTALS | float_bounds.SUMS:
                name = node.output[0]
                result, operands = self._values[name], self._operands(node, self._values)
                with np.errstate(all="ignore"):
                    bound = float_bounds.slack(node, operands, result, self._half, self._first)
                bound = np.nan_to_num(bound, nan=0, posinf=0) + _last_place(result)
                spread += self._effect(name, bound)
        # The runtime rounds a dequantized value to float16 or does not, as its neighbours have it.
        for node in self._nodes if self._floats and self._half else ():
            if node.op_type == "DequantizeLinear" and (name := node.output[0]) in self._values:
                spread += self._effect(name, _last_place(self._values[name].astype(np.float16)))
        return spread

    def _effect(self, name: str, bound: Array) -> Array:
        """Return how far the output moves as one tensor moves by `bound`, up or down."""
        expected = self._values[self._output]
        down, up = (distance(self._replay({name: b}), expected) for b in (-bound, bound))
        return np.asarray(np.nan_to_num(np.fmax(down, up), nan=0, posinf=0))

    def _replay(self, changes: Mapping[str, Array | int]) -> Array:
        """Return the output when each of `changes` is added to the tensor that it names."""
        values, changed = dict(self._values), set[str]()
        for node in self._nodes:
            if changed.intersection(node.input):
                values.update(self._run(node, self._operands(node, values)))
                changed.update(filter(None, node.output))
            if (name := node.output[0]) in changes:
                values[name] = _add(values[name], changes[name])
                changed.add(name)
        return values[self._output]

    def _operands(self, node: onnx.NodeProto, values: Mapping[str, Array]) -> list[Array | None]:
        initializers = self._index.initializers
        return [
            self._model.array(initializers[name]) if name in initializers else values.get(name)
            for name in node.input
        ]

    def _run(self, node: onnx.NodeProto, operands: Sequence[Array | None]) -> dict[str, Array]:
        pairs = zip(node.input, operands, strict=True)
        feeds = {name: np.asarray(array) for name, array in pairs if array is not None}
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [onnx.helper.make_value_info(name, tensor_type(x)) for name, x in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        source = self._model.proto
        proto = onnx.ModelProto(
            ir_version=source.ir_version, opset_import=source.opset_import, graph=graph
        )
        return stock.run(Model(proto), feeds)

    def _first(self, node: onnx.NodeProto, operands: Sequence[Array | None]) -> Array:
        return self._run(node, operands)[node.output[0]]


def _add(array: Array, change: Array | int) -> Array:
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.asarray(array + change, array.dtype)
    limits = np.iinfo(array.dtype)
    return np.asarray(np.clip(array.astype(np.int32) + change, limits.min, limits.max), array.dtype)
