"""Make the operators that only move or select elements work on bytes.

A quantization with one scale keeps order and acts on each element alone, so it commutes with
them exactly. `Dequantize` sinks below them, toward the convolution that reads it, and `Quantize`
rises above them, toward the kernel whose epilogue can take it.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxopt.passes.normal_form import dequantized, quantization_node, quantization_of
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.working_graph import OURS, WorkingGraph, attribute, is_op

_SELECTORS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "MaxPool")
_PARTIAL_SELECTORS = ("Slice", "Split", "Gather", "Expand", "DepthToSpace", "SpaceToDepth")


def sink_dequantize(graph: WorkingGraph) -> None:
    """Turn `op(Dequantize(x))` into `Dequantize(op(x))`."""
    for node in list(graph.graph):
        source = dequantized(node.inputs[0]) if node.inputs else None
        if not source or not source[1].is_per_tensor or not _only_selects(graph, node):
            continue
        if graph.is_constant(node.outputs[0]):
            continue
        moved = _with_inputs(node, [source[0], *node.inputs[1:]])
        moved.meta["fill"] = int(source[1].zero_point)
        after = [quantization_node("Dequantize", value, source[1]) for value in moved.outputs]
        graph.replace(node, [moved, *after], [n.outputs[0] for n in after])


def raise_quantize(graph: WorkingGraph) -> None:
    """Turn `Quantize(op(x))` into `op(Quantize(x))`, where nothing else reads the floats."""
    pending = [node for node in graph.graph if is_op(node, OURS, "Quantize")]
    while pending:
        node = pending.pop()
        x, quantization = node.inputs[0], quantization_of(node)
        before = x.producer() if x else None
        if not x or not before or not is_op(before, "", "Concat", *_SELECTORS):
            continue
        is_shared = len(x.uses()) > 1 or x.is_graph_output() or len(before.outputs) > 1
        if is_shared or not quantization.is_per_tensor or graph.is_constant(x):
            continue
        count = len(before.inputs) if before.op_type == "Concat" else 1
        raised = [quantization_node("Quantize", v, quantization) for v in before.inputs[:count]]
        moved = _with_inputs(before, [*(n.outputs[0] for n in raised), *before.inputs[count:]])
        graph.replace(node, [*raised, moved], moved.outputs)
        graph.graph.remove(before, safe=True)
        pending += raised


def _with_inputs(node: ir.Node, inputs: list[ir.Value | None]) -> ir.Node:
    return ir.Node(
        "", node.op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs)
    )


def _only_selects(graph: WorkingGraph, node: ir.Node) -> bool:
    if is_op(node, "", "Resize", "Upsample"):
        return bool(attribute(node, "mode", "nearest") == "nearest")
    if is_op(node, "", "Pad"):
        try:
            fill = graph.constant(node, 2, "value")
        except Refusal:
            return False
        return not (attribute(node, "value", 0.0) if fill is None else fill.any())
    if node.op_type == "MaxPool" and len(node.outputs) > 1:
        return False
    return is_op(node, "", *_SELECTORS, *_PARTIAL_SELECTORS)
