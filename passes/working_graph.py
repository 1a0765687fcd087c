"""The graph that the passes rewrite.

The model itself is never edited, so nothing in it can be lost. The working graph mirrors its live
nodes, and remembers which of its values are tensors of the original: only those can cross between
a region and a fallback node, and only those can be checked against ORT. Each node also
remembers its sources: the original's nodes whose work it does.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxopt.custom_ops.ir.ops import SourceNode
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.models.graph_index import GraphIndex, label
from onnxopt.passes.constants import Constants
from onnxopt.passes.graph_text import graph_text
from onnxopt.passes.manager import Property
from onnxopt.passes.ort_layouts import OrtLayouts
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.schemas import schema_violation

OURS = "ai.onnxopt.normal"
"""The domain of the normal form's operators, which never reach a file."""

_INVALID = "ai.onnxopt.invalid"  # the domain of nodes that break their schema: no rule matches it
_PLAIN_ATTRIBUTES = (
    onnx.AttributeProto.INT,
    onnx.AttributeProto.INTS,
    onnx.AttributeProto.FLOAT,
    onnx.AttributeProto.FLOATS,
    onnx.AttributeProto.STRING,
)


class WorkingGraph:
    """An `onnx_ir` model of the original's nodes, or with `is_empty` of none, and its constants."""

    def __init__(
        self, index: GraphIndex, overridable: Collection[str], *, is_empty: bool = False
    ) -> None:
        proto = index.model.proto
        self.index = index
        self.outputs = dict.fromkeys(value.name for value in proto.graph.output)
        order = index.between((), self.outputs)
        self.constants = Constants(index, order, overridable)
        self.opsets = {"": 13}  # for a model that has only operators of com.microsoft
        self.opsets.update((_domain(entry.domain), entry.version) for entry in proto.opset_import)
        self.input_types = {x.name: x.type.tensor_type.elem_type for x in proto.graph.input}
        self.layouts = OrtLayouts(index)
        self._names: dict[str | None, str] = {}
        self._values: dict[str, ir.Value] = {}
        self._skipped: dict[str, tuple[SourceNode, ...]] = {}  # Identity nodes, for their readers
        self.graph = ir.Graph([], [], nodes=[], opset_imports={**self.opsets, OURS: 1})
        self.model = ir.Model(self.graph, ir_version=10)
        for position in () if is_empty else order:
            self._mirror(position)
        self.graph.outputs.extend(dict.fromkeys(map(self._value, self.outputs)))

    def __str__(self) -> str:
        inputs = [value for value in self.graph.inputs if not self.is_constant(value)]
        return graph_text(self.graph, self.name, inputs)

    def name(self, value: ir.Value) -> str:
        """Return the name of a value in the original, which is empty for one of our making."""
        return self._names.get(value.name, "")

    def is_constant(self, value: ir.Value) -> bool:
        """Tell whether a value is a constant of the original."""
        return self.name(value) in self.constants

    def has_weights(self, product: ir.Node) -> bool:
        """Tell whether the second operand of a MatMul is stored in the model."""
        value = operand(product, 1)
        while value and not self.name(value) and (producer := value.producer()):
            value = operand(producer, 0)
        return value is None or self.constants.is_stored(self.name(value))

    def constant(self, node: ir.Node, position: int, what: str) -> Array | None:
        """Return an input that must be constant, or None if the node omits it."""
        value = operand(node, position)
        return None if value is None else self.constants.value(self.name(value), what)

    def replace(self, old: ir.Node, new: Sequence[ir.Node], results: Sequence[ir.Value]) -> None:
        """Put nodes in the place of `old`. `results` take over from its outputs, names and all."""
        ir.convenience.replace_nodes_and_values(self.graph, old, [old], new, old.outputs, results)

    def remove_unread(self) -> None:
        """Remove the nodes that no output needs. `onnx_ir`'s pass would also edit the others."""
        for node in reversed(self.graph):
            if not _is_read(node):
                self.graph.remove(node, safe=True)

    def _mirror(self, position: int) -> None:
        node, reads = self.index.nodes[position], self.index.reads[position]
        domain = _domain(node.domain)
        if (domain, node.op_type) == ("", "Constant"):
            return
        inputs = [self._value(name) if name else None for name in node.input]
        refusal = schema_violation(node, self.opsets)
        sources = tuple(source for name in reads for source in self._skipped.pop(name, ()))
        if not self.constants.are_all(node.output):
            sources += (SourceNode(position, label(node), node.op_type),)
        is_alias = (domain, node.op_type) == ("", "Identity") and not refusal
        if is_alias and node.output[0] not in self.outputs:
            self._values[node.output[0]] = self._value(node.input[0])
            self._skipped[node.output[0]] = sources
            return
        inputs += [self._value(name) for name in reads if name not in node.input]
        attributes = [ir.serde.deserialize_attribute(a) for a in node.attribute if _is_plain(a)]
        for a in node.attribute:  # its data may be external, which only the model can read
            if node.op_type == "ConstantOfShape" and a.HasField("t"):
                attributes.append(ir.AttrTensor(a.name, ir.tensor(self.index.model.array(a.t))))
        outputs = [self._new_value(name) for name in node.output]
        mirrored = ir.Node(domain, node.op_type, inputs, attributes, outputs=outputs)
        mirrored.meta["sources"] = sources
        if refusal:
            mirrored.domain = _INVALID
            mirrored.meta["refusal"] = refusal
        self.graph.append(mirrored)

    def _value(self, name: str) -> ir.Value:
        if name not in self._values:
            self.graph.inputs.append(self._new_value(name))
        return self._values[name]

    def _new_value(self, name: str) -> ir.Value:
        # An alias, so that no name that the rewriter makes up can pass for one of the original's.
        value = self._values[name] = ir.Value(name=f"original{len(self._names)}")
        self._names[value.name] = name
        return value


def _is_read(node: ir.Node) -> bool:
    return any(value.uses() or value.is_graph_output() for value in node.outputs)


ALL_READ = Property[WorkingGraph](
    "every node has a reader", lambda graph: all(map(_is_read, graph.graph))
)


def sources_of(*nodes: ir.Node | None) -> tuple[SourceNode, ...]:
    """Return the original's nodes whose work these nodes do."""
    sources = (node.meta.get("sources", ()) for node in nodes if node is not None)
    return tuple(dict.fromkeys(source for each in sources for source in each))


def inherit(new: ir.Node, *old: ir.Node | None) -> ir.Node:
    """Record that `new` does the work of the `old` nodes, and return it."""
    new.meta["sources"] = sources_of(*old)
    return new


def operand(node: ir.Node, position: int) -> ir.Value | None:
    """Return an input, or None if the node omits it."""
    return node.inputs[position] if position < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the value of an attribute."""
    return node.attributes[name].value if name in node.attributes else default


def permutation(transpose: ir.Node, rank: int) -> list[int]:
    """Return the order of a Transpose whose input has this rank."""
    order = list(attribute(transpose, "perm", range(rank)[::-1]))
    if sorted(order) != list(range(rank)):
        raise Refusal(f"its perm {order} does not fit an input of rank {rank}", Code.MALFORMED)
    return order


def is_op(node: ir.Node | None, domain: str, *op_types: str) -> bool:
    """Tell whether there is a node, and it is one of these operators."""
    return node is not None and node.domain == domain and node.op_type in op_types


def _is_plain(attribute: onnx.AttributeProto) -> bool:
    """Other lists of strings, such as a tokenizer's, may be long and need not be text."""
    if attribute.type == onnx.AttributeProto.STRINGS:
        return attribute.name == "activations"
    return attribute.type in _PLAIN_ATTRIBUTES


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
