"""Refuse a graph that no runtime can run, in time linear in its size.

This is looser than ONNX's checker on purpose: ONNX Runtime runs many models that the checker
rejects, such as those with unsorted nodes or missing types.
"""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Sequence

import onnx

from onnxopt.errors import InvalidInputError

MAX_NODES = 500_000  # in all graphs, counting a function's body once for each call
MAX_NESTING = 24  # of subgraphs and function calls

_FunctionKey = tuple[str, str, str]


def check_structure(model: onnx.ModelProto) -> None:
    """Raise for a missing graph, a cycle, a tensor with no source or two, or a passed limit."""
    if not model.HasField("graph"):
        raise InvalidInputError("it holds no graph, so it is truncated or not an ONNX model")
    if not model.opset_import:
        raise InvalidInputError("it imports no operator set, so it is truncated or damaged")
    _refuse_broken_text(opset.domain for opset in model.opset_import)
    walk = _Walk(model)
    _refuse_dangling(walk.graph(model.graph, 0), "the graph")


def _refuse_dangling(names: Iterable[str], where: str) -> None:
    for name in names:
        raise InvalidInputError(
            f"{where} uses the tensor {name!r}, which no node, input or initializer provides"
        )


def _refuse_broken_text(names: Iterable[str]) -> None:
    for name in names:
        if not isinstance(name, str):  # protobuf hands over bytes for broken text
            raise InvalidInputError(f"the name {name!r} is not UTF-8 text")


class _Walk:
    """Visits each graph, and each function that is called, once."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.costs: dict[_FunctionKey, tuple[int, int]] = {}  # nodes, and levels of nesting
        self.open_calls: set[_FunctionKey] = set()
        self.nodes = 0
        self.deepest = 0

    def graph(self, graph: onnx.GraphProto, depth: int) -> list[str]:
        """Check `graph`, and return the names that it takes from outside."""
        given = {value.name for value in graph.input}
        given.update(tensor.name for tensor in graph.initializer)
        given.update(tensor.values.name for tensor in graph.sparse_initializer)
        return self._body(graph.node, given, [value.name for value in graph.output], depth)

    def _body(
        self, nodes: Sequence[onnx.NodeProto], given: set[str], outputs: Iterable[str], depth: int
    ) -> list[str]:
        self._count(len(nodes), depth)
        producers: dict[str, int] = {}
        for index, node in enumerate(nodes):
            for name in filter(None, node.output):
                if name in producers or name in given:
                    raise InvalidInputError(f"the tensor {name!r} is defined twice")
                producers[name] = index
        _refuse_broken_text([*given, *producers])
        for node in nodes:
            attributes = (attribute.name for attribute in node.attribute)
            _refuse_broken_text([node.name, node.op_type, node.domain, *attributes])

        used = list(outputs)
        order: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        for index, node in enumerate(nodes):
            names = self._reads(node, depth)
            order.add(index, *(producers[name] for name in names if name in producers))
            used += names
        try:
            order.prepare()
        except graphlib.CycleError as error:
            cycle = [nodes[index] for index in error.args[1][:6]]
            path = " -> ".join(repr(node.name or node.output[0]) for node in cycle)
            raise InvalidInputError(f"the graph has a cycle through {path}") from None
        return [n for n in dict.fromkeys(used) if n and n not in producers and n not in given]

    def _reads(self, node: onnx.NodeProto, depth: int) -> list[str]:
        names = list(node.input)
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                names += self.graph(graph, depth + 1)
        if (key := (node.domain, node.op_type, node.overload)) in self.functions:
            self._call(key, depth)
        return names

    def _call(self, key: _FunctionKey, depth: int) -> None:
        if key in self.costs:
            nodes, levels = self.costs[key]
            self._count(nodes, depth + levels)
            return
        function = self.functions[key]
        if key in self.open_calls:
            raise InvalidInputError(f"the function {function.name!r} calls itself")
        self.open_calls.add(key)
        nodes, deepest, self.deepest = self.nodes, self.deepest, depth
        free = self._body(function.node, set(function.input), function.output, depth + 1)
        _refuse_dangling(free, f"the function {function.name!r}")
        self.costs[key] = (self.nodes - nodes, self.deepest - depth)
        self.deepest = max(self.deepest, deepest)
        self.open_calls.remove(key)

    def _count(self, nodes: int, depth: int) -> None:
        self.nodes += nodes
        self.deepest = max(self.deepest, depth)
        if self.nodes > MAX_NODES:
            raise InvalidInputError(f"it has more than {MAX_NODES:,} nodes, which is the limit")
        if depth > MAX_NESTING:
            raise InvalidInputError(
                f"its subgraphs and functions nest more than {MAX_NESTING} deep, which is the limit"
            )
