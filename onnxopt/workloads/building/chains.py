"""Build the graph of a chain of calls."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.graph import Graph, Operand
from onnxopt.workloads.building.operators import OPERATORS
from onnxopt.workloads.building.signature import OUTPUT_COUNT
from onnxopt.workloads.case import Call
from onnxopt.workloads.messages import located


def build_chain(calls: Sequence[Call]) -> Graph:
    """Return the graph in which each call reads the result of the one before.

    Float links after a quantized one work on its real values, and are then quantized as it was.
    """
    opsets = [OPERATORS[call.op].opsets for call in calls]
    usual, newest = max(map(min, opsets)), max(map(max, opsets))
    if usual != newest:
        with contextlib.suppress(InvalidInputError):  # a type or an attribute may be newer
            return _build(calls, Graph(usual))
    return _build(calls, Graph(newest))


def _build(calls: Sequence[Call], graph: Graph) -> Graph:
    quantization: tuple[Operand, Operand] | None = None
    for index, call in enumerate(calls):
        operator = OPERATORS[call.op]
        with located(f"then[{index - 1}]" if index else ""):
            arguments: dict[str, Any] = dict(call.attrs)
            arguments[OUTPUT_COUNT] = max(call.outputs.values(), default=0) + 1
            if index:
                arguments[operator.left_open(call)[0].name] = (
                    _requantized(graph, quantization)
                    if operator.reads_quantized
                    else graph.dequantize(graph.result)
                )
            sources = _sources(graph, call)
            counted = graph.operations
            graph.link_results.append(operator.build(graph, arguments | sources))
        for parameter in operator.inputs_of(call):  # last, since building may have chosen better
            if source := sources.get(parameter.name):
                graph.fill_unless_given(source, parameter.fill_for(source.dtype))
        graph.operations = max(graph.operations, counted + graph.result.size)
        if operator.reads_quantized or graph.result.quantization or call.op == "Cast":
            quantization = graph.result.quantization
    others = graph.node_outputs(graph.result)[1:]
    graph.link_results[-1] = _requantized(graph, quantization)
    _name_outputs(graph, calls[-1], [graph.result, *others])
    return graph


def _sources(graph: Graph, call: Call) -> dict[str, Operand]:
    """Add the tensors that a call describes."""
    operands, names = {}, {}
    for parameter in OPERATORS[call.op].inputs_of(call):
        if tensor := call.inputs.get(parameter.name):
            is_fed = parameter.is_fed if tensor.is_fed is None else tensor.is_fed
            name = names[parameter.name] = graph.unique(parameter.name)
            operands[parameter.name] = graph.source(name, tensor, constant=not is_fed)
    graph.link_sources.append(names)
    return operands


def _requantized(graph: Graph, quantization: tuple[Operand, Operand] | None) -> Operand:
    if quantization and graph.result.dtype == "float32":
        return graph.quantize(graph.result, *quantization)
    return graph.result


def _name_outputs(graph: Graph, call: Call, results: list[Operand]) -> None:
    """The model's outputs are those that the case declares, the required ones, and a KV cache."""
    schema = OPERATORS[call.op].schema
    formals = enumerate(schema.outputs if schema else ())
    optional = [i for i, formal in formals if formal.optional and not formal.is_present]
    declared = {position: name for name, position in call.outputs.items()}
    for position, result in enumerate(results):
        if position in declared:
            graph.outputs[declared[position]] = result
        elif position == 0 or position not in optional:
            graph.outputs[result.name] = result
