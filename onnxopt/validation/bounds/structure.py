"""Where a step's reference does float arithmetic, and which quantizations end it."""

from __future__ import annotations

import onnx

from onnxopt.validation.bounds import float_bounds, fused_bounds, matmul_intervals, rotary_bounds
from onnxopt.validation.reference.replay import Replay
from onnxopt.validation.report import Rule

_SOFTMAXES = frozenset({"Softmax", "QLinearSoftmax"})
# Each element of their result follows from many of an operand's.
_MIXING = float_bounds.SUMS | fused_bounds.ATTENTIONS | _SOFTMAXES | {*matmul_intervals.OPERATORS}
_MIXING |= {rotary_bounds.OPERATOR}


class Structure:
    """The analysis of the nodes that compute one tensor. Nodes are known by their first output.

    A *rounding* is a quantization whose input may differ from ORT's.
    """

    def __init__(self, replay: Replay, output: str, *, open_softmax: bool) -> None:
        self._output = output
        self._nodes = {node.output[0]: node for node in replay.nodes}
        # For each tensor that follows from the data: the nodes before it, and the float operators
        # since the last quantization.
        inputs = [value.name for value in replay.index.model.proto.graph.input]
        self._upstream: dict[str, frozenset[str]] = dict.fromkeys(inputs, frozenset())
        floats = dict(self._upstream)
        self._roundings: dict[str, frozenset[str]] = {}  # each with the float operators it ends
        for name, node in self._nodes.items():
            sources = [x for x in node.input if x in floats]
            if not sources or node.op_type in ("Shape", "Size"):
                continue
            pending = frozenset[str]().union(*(floats[x] for x in sources))
            if replay.values[name].dtype.kind == "f" and not float_bounds.is_exact(node):
                pending |= {name}
            is_dynamic_softmax = open_softmax and node.op_type == "QLinearSoftmax"
            if is_dynamic_softmax or (pending and node.op_type == "QuantizeLinear"):
                self._roundings[name], pending = pending, frozenset()
            upstream = frozenset({name}).union(*(self._upstream[x] for x in sources))
            for result in filter(None, node.output):
                floats[result], self._upstream[result] = pending, upstream
        self.float_operators = {self._nodes[name].op_type for name in floats.get(output, ())}
        self.has_attention = any(map(self._is_attention, self._nodes.values()))

    @property
    def rule(self) -> Rule:
        """The loosest clause of the numerical contract that applies."""
        return "one step" if self._roundings else "float" if self.float_operators else "exact"

    @property
    def rounds_only_its_result(self) -> bool:
        """Whether the output is that of the only rounding."""
        return list(self._roundings) == [self._output]

    def follows_from_data(self, node: onnx.NodeProto) -> bool:
        """Tell whether a node reads more than constants and shapes."""
        return node.output[0] in self._upstream

    def is_rounding(self, node: onnx.NodeProto) -> bool:
        """Tell whether a node is a rounding."""
        return node.output[0] in self._roundings

    def roundings_before(self, node: onnx.NodeProto) -> list[str]:
        """Return the outputs of the roundings from which a node follows."""
        earlier = self._upstream[node.output[0]] - {node.output[0]}
        return [name for name in self._roundings if name in earlier]

    def next_rounding(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """Return the quantization that ends a float operator's arithmetic."""
        ends = (name for name, floats in self._roundings.items() if node.output[0] in floats)
        return next((self._nodes[name] for name in ends), None)

    def forks_at(self, node: onnx.NodeProto) -> bool:
        """Tell whether the levels next to a tie lead to a few results, with none between them.

        They do where only elementwise operators follow, such as a lookup table.
        """
        name = node.output[0]
        if name not in self._roundings or name == self._output:
            return False
        return not any(map(self._is_mixed, (name, *self.roundings_before(node))))

    def _is_mixed(self, name: str) -> bool:
        return any(
            node.op_type in _MIXING and other != name and name in self._upstream.get(other, ())
            for other, node in self._nodes.items()
        )

    def _is_attention(self, node: onnx.NodeProto) -> bool:
        if node.op_type not in matmul_intervals.OPERATORS:
            return node.op_type in fused_bounds.ATTENTIONS
        earlier = self._upstream.get(node.output[0], ())
        return any(self._nodes[name].op_type in _SOFTMAXES for name in earlier)
