"""Replace the calls of a model's own functions by the functions' nodes.

What a call becomes depends on that call alone, and not on the order or the number of the others.
So an original and an optimized file can be compared once both are inlined.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from onnxopt.custom_ops.ir.plan import DOMAIN
from onnxopt.models.graph_index import GraphIndex, label, subgraphs
from onnxopt.models.model_files import Model
from onnxopt.models.protos import copy_without
from onnxopt.models.survey import nested_nodes


def inlined(model: Model) -> Model:
    """Return the model with the calls of its main graph inlined. It keeps every definition."""
    functions = Functions(model)
    if not any(map(functions.is_call, model.proto.graph.node)):
        return model
    proto = copy_without(model.proto, "graph")
    proto.graph.CopyFrom(copy_without(model.proto.graph, "node"))
    for node in model.proto.graph.node:
        proto.graph.node.extend(functions.nodes_of(node) or [node])
    imported = {_domain(entry.domain) for entry in proto.opset_import}
    for domain, version in functions.opsets.items():
        if domain not in imported:
            proto.opset_import.add(domain=domain, version=version)
    return replace(model, proto=proto)


class Functions:
    """A model's functions, without its regions and those in whose place a runtime has a kernel."""

    def __init__(self, model: Model) -> None:
        proto = model.proto
        self._definitions = {
            (f.domain, f.name, f.overload): f
            for f in proto.functions
            if f.domain not in (DOMAIN, "com.microsoft") and not onnx.defs.has(f.name, f.domain)
        }
        self.opsets: dict[str, int] = {}  # the model's, and those that only a function imports
        for imports in (proto.opset_import, *(f.opset_import for f in self._definitions.values())):
            for entry in imports:
                self.opsets.setdefault(_domain(entry.domain), entry.version)
        self._taken = {value.name for value in proto.graph.input}
        if self._definitions:
            index = GraphIndex(model)
            self._taken.update(index.stored, index.producers)

    def is_call(self, node: onnx.NodeProto) -> bool:
        """Tell whether a node calls one of these functions."""
        return (node.domain, node.op_type, node.overload) in self._definitions

    def nodes_of(self, call: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        """Return the nodes that a call stands for, or None if it is none or cannot be inlined."""
        used = list(self._called_by([call], set())) if self.is_call(call) else []
        if not used or not all(map(self._fits_the_model, used)):
            return None
        # Until the function's own names have a prefix, those of the call could clash with them.
        inputs = [f"{DOMAIN}/input{n}" if name else "" for n, name in enumerate(call.input)]
        outputs = [f"{DOMAIN}/output{n}" for n in range(len(used[0].output))]
        alone = copy_without(call, "input", "output")
        alone.input.extend(inputs)
        alone.output.extend(outputs)
        try:
            nodes = self._inline(alone, used)
        except (ValueError, ir.passes.PassError):  # such as for a graph as an attribute
            return None
        given = dict(zip(inputs, call.input, strict=True))
        given.update(pair for pair in zip(outputs, call.output, strict=False) if pair[1])
        prefix = f"{next(filter(None, call.output), '')}/{call.op_type}/"

        def new_name(name: str) -> str:
            return given.get(name) or (name and _unused(prefix + name, self._taken))

        for node in nodes:
            node.name = f"{label(call)}/{node.name}"
            _rename(node, new_name)
        return nodes

    def _called_by(
        self, nodes: Iterable[onnx.NodeProto], seen: set[tuple[str, str, str]]
    ) -> Iterator[onnx.FunctionProto]:
        for node in nested_nodes(nodes):
            key = (node.domain, node.op_type, node.overload)
            if key in self._definitions and key not in seen:
                seen.add(key)
                yield self._definitions[key]
                yield from self._called_by(self._definitions[key].node, seen)

    def _fits_the_model(self, function: onnx.FunctionProto) -> bool:
        """Tell whether a node makes each output, and means the same under the model's opsets."""
        ends = [*function.input, *function.output]
        own = {_domain(entry.domain): entry.version for entry in function.opset_import}
        operators = {(n.op_type, _domain(n.domain)) for n in nested_nodes(function.node)}
        return len(set(ends)) == len(ends) and all(
            _revision(op_type, domain, own[domain])
            == _revision(op_type, domain, self.opsets[domain])
            for op_type, domain in operators
            if domain in own
        )

    def _inline(self, call: onnx.NodeProto, used: list[onnx.FunctionProto]) -> list[onnx.NodeProto]:
        graph = onnx.GraphProto(node=[call])
        graph.input.extend(onnx.ValueInfoProto(name=name) for name in call.input if name)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in call.output)
        model = ir.from_proto(onnx.ModelProto(ir_version=10, graph=graph, functions=used))
        for function in model.functions.values():
            function.opset_imports.clear()  # they need not equal the model's, only fit
            function.sort()
            for node in function:
                node.name = node.name or node.op_type
        InlinePass()(model)
        NameFixPass()(model)  # the inliner leaves the names of a subgraph's inputs as they are
        return [ir.to_proto(node) for node in model.graph]


def _revision(op_type: str, domain: str, opset: int) -> int | None:
    has_schema = onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain).since_version if has_schema else None


def _rename(node: onnx.NodeProto, new_name: Callable[[str], str]) -> None:
    for inner in nested_nodes([node]):
        inner.input[:] = map(new_name, list(inner.input))
        inner.output[:] = map(new_name, list(inner.output))
        for graph in subgraphs(inner):
            for value in (*graph.input, *graph.output, *graph.value_info):
                value.name = new_name(value.name)
            for tensor in graph.initializer:
                tensor.name = new_name(tensor.name)


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
