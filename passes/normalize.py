"""Bring every producer's spelling into the one form of `normal_form`."""

from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxopt.passes.integer_groups import form_groups
from onnxopt.passes.move_bytes import raise_quantize, sink_dequantize
from onnxopt.passes.spell_as_qdq import spell_as_qdq
from onnxopt.passes.working_graph import WorkingGraph


def normalize(graph: WorkingGraph) -> None:
    """Rewrite the graph."""
    spell_as_qdq(graph)
    sink_dequantize(graph)
    form_groups(graph, quantized_only=("Add", "Mul", "Softmax"))
    RemoveUnusedNodesPass()(graph.model)
    # These three round otherwise as integer operators, so a raised Quantize must not join them.
    raise_quantize(graph)
    form_groups(graph)
    RemoveUnusedNodesPass()(graph.model)
