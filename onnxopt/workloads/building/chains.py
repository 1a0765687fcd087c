"""Build the graph of a chain of calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxopt.workloads.building.graph import Graph, Operand
from onnxopt.workloads.building.operators import OPERATORS
from onnxopt.workloads.case import Call
from onnxopt.workloads.messages import located


def build_chain(calls: Sequence[Call]) -> Graph:
    """Return the graph in which each call reads the result of the one before.

    Float links after a quantized one work on its real values, and are then quantized as it was.
    """
    graph = Graph()
    quantization: tuple[Operand, Operand] | None = None
    for index, call in enumerate(calls):
        operator = OPERATORS[call.op]
        with located(f"then[{index - 1}]" if index else ""):
            arguments: dict[str, Any] = dict(call.attrs)
            if index:
                arguments[operator.missing(call)[0].name] = (
                    _requantized(graph, quantization)
                    if operator.reads_quantized
                    else graph.dequantize(graph.result)
                )
            sources = {}
            for parameter in operator.inputs:
                if tensor := call.inputs.get(parameter.name):
                    sources[parameter.name] = graph.unique(parameter.name)
                    arguments[parameter.name] = graph.source(
                        sources[parameter.name],
                        replace(tensor, fill=tensor.fill or parameter.fill_for(tensor.dtype)),
                        constant=parameter.kind == "constant",
                    )
            graph.link_sources.append(sources)
            counted = graph.operations
            graph.link_results.append(operator.build(graph, arguments))
        graph.operations = max(graph.operations, counted + graph.result.size)
        if operator.reads_quantized or graph.result.quantization or call.op == "Cast":
            quantization = graph.result.quantization
    graph.link_results[-1] = _requantized(graph, quantization)
    return graph


def _requantized(graph: Graph, quantization: tuple[Operand, Operand] | None) -> Operand:
    if quantization and graph.result.dtype == "float32":
        return graph.quantize(graph.result, *quantization)
    return graph.result
