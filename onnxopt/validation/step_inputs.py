"""Keep the tensors from which each step's reference starts, and drop each after its last reader."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx

from onnxopt.custom_ops.ir.plan import Placement, Plan, Step
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.tracing import MOVEMENT, Array, attribute, producer, source
from onnxopt.validation import ranges
from onnxopt.validation.bounds.float_bounds import TRANSCENDENTALS
from onnxopt.validation.recurrence import recurrent_node
from onnxopt.validation.reference.graph import Original

_TAKE_A_SHAPE = MOVEMENT | {"Pad", "Resize"}  # after their first input


def stored_by(index: GraphIndex, step: Step) -> dict[str, Placement]:
    """Return the original's tensors that a step stores, each after those that it reads."""
    stored = {side.name: side.placement for side in step.side_outputs if side.name}
    if step.output:
        stored[step.output] = step.placement
    if len(stored) < 2:
        return stored
    order = index.between(set(step.inputs), stored)
    ranks = {name: rank for rank, i in enumerate(order) for name in index.nodes[i].output}
    return {name: stored[name] for name in sorted(stored, key=lambda name: ranks.get(name, -1))}


class StepInputs:
    """The values that one run of a plan has stored so far, and that a later step still needs.

    The results of Shape and Size are found beforehand. Otherwise a step's reference would have to
    compute, or start from, tensors whose values the step never reads.
    """

    def __init__(self, original: Original, plan: Plan, inputs: Sequence[Array]) -> None:
        self._original, self._index = original, original.index
        ports = (port.name for port in plan.inputs)
        self._values = {**original.feeds, **dict(zip(ports, inputs, strict=True))}
        self._entries = frozenset(self._values)
        outputs = [port.name for port in plan.outputs]
        nodes = [self._index.nodes[i] for i in self._index.between(self._entries, outputs)]
        shapes = [node.output[0] for node in nodes if node.op_type in ("Shape", "Size")]
        self._shapes = original.values(self._values, shapes) if shapes else {}
        self.constants = {name for name in shapes if not _reaches_a_transcendental(name, nodes)}

        # For each step and then for the outputs: the reference's inputs, and what holds each.
        self._sources: list[dict[str, str]] = []
        available = set(self._entries)
        self._states: set[str] = set()  # of time loops, which no later reference may run again
        for step in plan.steps:
            stored = list(stored_by(self._index, step))
            wanted = step.inputs[:1] if ranges.finds_a_range(step) else stored
            if node := recurrent_node(self._index, step):
                operands, stored = (list(filter(None, x)) for x in (node.input, node.output))
                self._sources.append(self._sources_for(operands, available, available))
                self._states.update(stored)
            else:
                read = {*step.inputs, *self._states}
                self._sources.append(self._sources_for(wanted, read, available))
            available.update(stored)
        self._sources.append(self._sources_for(outputs, available, available))
        self._last_reader = {
            name: number
            for number, sources in enumerate(self._sources)
            for name in sources.values()
        }

    def given(self, number: int) -> dict[str, Array]:
        """Return the inputs of a step's reference. One more is for the region's outputs."""
        stored = {name: self._values[holder] for name, holder in self._sources[number].items()}
        return {**self._shapes, **stored}

    def advance(self, number: int, stored: Mapping[str, Array]) -> None:
        """Take in what a step has stored."""
        # A later step stores a float16 copy of a state, and its readers may have the float32.
        kept = {name: x for name, x in self._values.items() if name in self._states}
        values = {**self._values, **stored, **kept}
        self._values = {n: x for n, x in values.items() if self._last_reader.get(n, -1) > number}

    def is_read_by_a_step(self, name: str) -> bool:
        """Tell whether some step starts from a tensor."""
        return any(name in sources.values() for sources in self._sources[:-1])

    def _sources_for(
        self, wanted: Sequence[str], inputs: Collection[str], available: set[str]
    ) -> dict[str, str]:
        named = available.intersection(inputs)
        # Given the floats, ORT could not fuse the QDQ group that reads them.
        named -= {name for name in named if name not in wanted and self._integers(name) in named}
        duplicates = {y: x for y in wanted for x in named if x != y and self._quantize_alike(x, y)}
        reached = self._reached(wanted, named | duplicates.keys() | self._entries)
        if not named.issuperset(self._entries.intersection(reached)):
            reached = self._reached(wanted, available | duplicates.keys())
        return {name: name for name in reached if name in available} | duplicates

    def _reached(self, wanted: Sequence[str], stops: set[str]) -> list[str]:
        """Return the tensors at which the nodes that compute `wanted` start."""
        nodes = self._index.between(stops | self._shapes.keys(), wanted)
        return [*self._index.free_names(nodes), *(name for name in wanted if name in stops)]

    def _integers(self, name: str) -> str | None:
        node = producer(self._index, source(self._index, name, MOVEMENT))
        return node.input[0] if node and node.op_type == "DequantizeLinear" else None

    def _quantize_alike(self, a: str, b: str) -> bool:
        """Tell whether two nodes quantize one tensor alike. ORT merges such nodes."""
        nodes = [producer(self._index, name) for name in (a, b)]
        both = [node for node in nodes if node and node.op_type == "QuantizeLinear"]
        if len(both) < 2:
            return False
        if len({source(self._index, x.input[0], frozenset({"Identity"})) for x in both}) > 1:
            return False
        return self._parameters(both[0]) == self._parameters(both[1])

    def _parameters(self, quantize: onnx.NodeProto) -> tuple[object, ...]:
        names = list(filter(None, quantize.input[1:]))
        values = self._original.values(self._values, names)
        scale, zero_point, *_ = (*(values[name].ravel() for name in names), np.zeros(1))
        axis = attribute(quantize, "axis", 1) if scale.size > 1 else None
        return scale.tolist(), zero_point.any() and zero_point.tolist(), axis


def _reaches_a_transcendental(shape: str, nodes: Sequence[onnx.NodeProto]) -> bool:
    """ORT would fold the sine of a position, say, and the bound of the sine would be lost."""
    following = {shape}
    for node in nodes:
        if following.intersection(node.input[:1] if node.op_type in _TAKE_A_SHAPE else node.input):
            if node.op_type in TRANSCENDENTALS:
                return True
            if node.op_type not in ("Shape", "Size"):
                following.update(filter(None, node.output))
    return False
