"""Bring every producer's spelling into the one form of `normal_form`."""

from onnxopt.passes.normalizing.integer_groups import form_groups
from onnxopt.passes.normalizing.merge_twins import merge_twins
from onnxopt.passes.normalizing.move_bytes import raise_quantize, sink_dequantize
from onnxopt.passes.normalizing.spell_as_qdq import spell_as_qdq
from onnxopt.passes.working_graph import WorkingGraph


def normalize(graph: WorkingGraph) -> None:
    """Rewrite the graph."""
    spell_as_qdq(graph)
    merge_twins(graph)
    sink_dequantize(graph)
    form_groups(graph)
    # A Quantize that has just taken in a Relu may now rise, and then join another group.
    if raise_quantize(graph):
        form_groups(graph)
