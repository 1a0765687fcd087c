"""The graph that the passes rewrite.

The model itself is never edited, so nothing in it can be lost. The working graph mirrors its live
nodes, and remembers which of its values are tensors of the original: only those can cross between
a region and the stock runtime, and only those can be checked against it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.models.graph_index import GraphIndex, subgraphs
from onnxopt.passes.constants import Constants
from onnxopt.passes.refusal import Refusal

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
    """An `onnx_ir` model of the original's nodes, with its constants at hand."""

    def __init__(self, index: GraphIndex, overridable: Collection[str]) -> None:
        proto = index.model.proto
        self.index = index
        self.outputs = dict.fromkeys(value.name for value in proto.graph.output)
        order = index.between((), self.outputs)
        self.constants = Constants(index, order, overridable)
        self.opsets = {"": 13}  # for a model that has only operators of com.microsoft
        self.opsets.update((_domain(entry.domain), entry.version) for entry in proto.opset_import)
        self.input_types = {x.name: x.type.tensor_type.elem_type for x in proto.graph.input}
        self._schemas = onnx.checker.C.CheckerContext()
        self._schemas.ir_version = max(proto.ir_version, 3)
        self._schemas.opset_imports = self.opsets
        self._names: dict[str | None, str] = {}
        self._values: dict[str, ir.Value] = {}
        self.graph = ir.Graph([], [], nodes=[], opset_imports={**self.opsets, OURS: 1})
        self.model = ir.Model(self.graph, ir_version=10)
        for position in order:
            self._mirror(index.nodes[position], index.reads[position])
        self.graph.outputs.extend(dict.fromkeys(map(self._value, self.outputs)))

    def name(self, value: ir.Value) -> str:
        """Return the name of a value in the original, which is empty for one of our making."""
        return self._names.get(value.name, "")

    def is_constant(self, value: ir.Value) -> bool:
        """Tell whether a value is a constant of the original."""
        return self.name(value) in self.constants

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
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.graph.remove(node, safe=True)

    def _mirror(self, node: onnx.NodeProto, reads: Sequence[str]) -> None:
        domain = _domain(node.domain)
        if (domain, node.op_type) == ("", "Constant"):
            return
        inputs = [self._value(name) if name else None for name in node.input]
        refusal = self._schema_violation(node)
        is_alias = (domain, node.op_type) == ("", "Identity") and not refusal
        if is_alias and node.output[0] not in self.outputs:
            self._values[node.output[0]] = self._value(node.input[0])
            return
        inputs += [self._value(name) for name in reads if name not in node.input]
        attributes = [
            ir.serde.deserialize_attribute(a) for a in node.attribute if a.type in _PLAIN_ATTRIBUTES
        ]
        for a in node.attribute:  # its data may be external, which only the model can read
            if node.op_type == "ConstantOfShape" and a.HasField("t"):
                attributes.append(ir.AttrTensor(a.name, ir.tensor(self.index.model.array(a.t))))
        outputs = [self._new_value(name) for name in node.output]
        twin = ir.Node(domain, node.op_type, inputs, attributes, outputs=outputs)
        if refusal:
            twin.domain, twin.meta["refusal"] = _INVALID, refusal
        self.graph.append(twin)

    def _schema_violation(self, node: onnx.NodeProto) -> Refusal | None:
        if node.domain or any(subgraphs(node)) or not onnx.defs.has(node.op_type):
            return None
        try:
            onnx.checker.check_node(node, self._schemas)
        except onnx.checker.ValidationError as error:
            first_line = str(error).partition("\n")[0]
            return Refusal(f"it breaks its operator's schema: {first_line}", malformed=True)
        return None

    def _value(self, name: str) -> ir.Value:
        if name not in self._values:
            self.graph.inputs.append(self._new_value(name))
        return self._values[name]

    def _new_value(self, name: str) -> ir.Value:
        # An alias, so that no name that the rewriter makes up can pass for one of the original's.
        value = self._values[name] = ir.Value(name=f"original{len(self._names)}")
        self._names[value.name] = name
        return value


def operand(node: ir.Node, position: int) -> ir.Value | None:
    """Return an input, or None if the node omits it."""
    return node.inputs[position] if position < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the value of an attribute."""
    return node.attributes[name].value if name in node.attributes else default


def is_op(node: ir.Node | None, domain: str, *op_types: str) -> bool:
    """Tell whether there is a node, and it is one of these operators."""
    return node is not None and node.domain == domain and node.op_type in op_types


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
