"""Ask ORT whether a node that seems malformed is, in a process that it may crash."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import InvalidInputError
from onnxopt.models import ort_process
from onnxopt.models.graph_index import GraphIndex, label
from onnxopt.models.model_files import fits_one_file
from onnxopt.passes.constants import is_pure
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.values import Values

_EXTENT = 32  # of a dynamic dimension
_SECONDS = 30.0  # on zeros, a Loop may never end


def reject_what_cannot_run(values: Values, reasons: Mapping[int, Refusal]) -> None:
    """Raise the error for the first malformed node that a default session refuses too.

    The session must refuse both the node alone and the model, whose optimizer may fix or drop it.
    """
    index = values.graph.index
    suspects = [
        (index.nodes[i], reason)
        for i, reason in reasons.items()
        # A node that computes a shape only inherits its reader's reason.
        if reason.code is Code.MALFORMED and values.sizes.keys().isdisjoint(index.nodes[i].output)
    ]
    if not suspects:
        return
    with contextlib.closing(ort_process):
        for node, reason in suspects:
            if _fails_alone(values, node) and _model_fails(values):
                message = f"node {label(node)!r} ({node.op_type}) is not valid: {reason.reason}"
                raise InvalidInputError(". ".join(filter(None, [message, reason.advice])))


def _fails_alone(values: Values, node: onnx.NodeProto) -> bool:
    index, outputs = values.graph.index, [name for name in node.output if name]
    part = index.between(values.named.keys() - outputs, outputs)
    if not all(is_pure(index.nodes[position]) for position in part):
        return False  # a failure would prove nothing
    feeds = _zeros(values, index.free_names(part))
    return feeds is not None and _fails(index, feeds, outputs)


def _model_fails(values: Values) -> bool:
    index = values.graph.index
    feeds = _zeros(values, (value.name for value in index.model.proto.graph.input))
    if feeds is None or not fits_one_file(index.model):
        return True  # it cannot be tried, so the node's own failure decides
    return _fails(index, feeds, list(values.graph.outputs))


def _zeros(values: Values, names: Iterable[str]) -> dict[str, Array] | None:
    """Return data for the tensors that are not stored, or None if a type is unknown."""
    feeds = {}
    for name in names:
        if name not in values.graph.index.stored:
            try:
                tensor = values.by_name(name)
            except Refusal:
                return None
            shape = [n if isinstance(n, int) else _EXTENT for n in tensor.shape]
            feeds[name] = np.zeros(shape, tensor.dtype)
    return feeds


def _fails(index: GraphIndex, feeds: Mapping[str, Array], wanted: Sequence[str]) -> bool:
    part = index.extract_for(feeds, wanted)
    needed = {value.name: feeds[value.name] for value in part.graph.input}
    try:
        ort_process.run(part.SerializeToString(), needed, timeout=_SECONDS)
    except ort_process.OrtFailure:
        return True
    except TimeoutError:
        pass  # which proves nothing
    return False
