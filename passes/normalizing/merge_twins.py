"""Quantize a tensor once, where several nodes do so alike.

Tools for quantization-aware training give every reader a QuantizeLinear of its own. Left so, the
floats would have to reach memory. Each repeat becomes a `Twin`: another name for the first's bytes.
"""

import onnx_ir as ir

from onnxopt.passes.normalizing.normal_form import quantization_of
from onnxopt.passes.working_graph import OURS, WorkingGraph, is_op


def merge_twins(graph: WorkingGraph) -> None:
    """Rewrite the graph."""
    firsts: dict[tuple[ir.Value | None, bytes], ir.Node] = {}
    for node in list(graph.graph):
        if is_op(node, OURS, "Quantize") and not graph.is_constant(node.outputs[0]):
            quantization = quantization_of(node)
            first = firsts.setdefault((node.inputs[0], quantization.scale.tobytes()), node)
            if first is not node and quantization.same_as(quantization_of(first)):
                twin = ir.Node(OURS, "Twin", first.outputs)
                graph.replace(node, [twin], twin.outputs)
