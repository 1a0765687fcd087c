"""Try a malformed node on the stock runtime, in another process, since it may crash there."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np
import onnx

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import InvalidInputError, OnnxOptError
from onnxopt.models.graph_index import GraphIndex, label
from onnxopt.passes import stock
from onnxopt.passes.constants import is_pure
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.values import Values
from onnxopt.support.worker import ONE_THREAD, Worker, serve

_EXTENT = 32  # of an open dimension


def reject_what_cannot_run(values: Values, reasons: Mapping[int, Refusal]) -> None:
    """A node that breaks ONNX's rules may stay, but only if the stock runtime can run it."""
    index = values.graph.index
    malformed = [(index.nodes[i], reason) for i, reason in reasons.items() if reason.malformed]
    if not malformed:
        return
    with contextlib.closing(Worker(__name__, ONE_THREAD)) as worker:
        for node, reason in malformed:
            feeds = _zeros_for(values, node)
            if feeds is not None and not _runs(worker, index, feeds, node.output[0]):
                raise InvalidInputError(
                    f"node {label(node)!r} ({node.op_type}) is not valid: {reason.reason}"
                )


def _runs(worker: Worker, index: GraphIndex, feeds: Mapping[str, Array], name: str) -> bool:
    try:
        worker.call("run", index.extract_for(feeds, [name]).SerializeToString(), feeds)
    except OnnxOptError:
        return False
    return True


def _zeros_for(values: Values, node: onnx.NodeProto) -> dict[str, Array] | None:
    """Return inputs on which to try a node, or None if a failure would prove nothing."""
    index = values.graph.index
    part = index.between(values.named, node.output[:1])
    if not all(is_pure(index.nodes[position]) for position in part):
        return None
    feeds = {}
    for name in index.free_names(part):
        if name not in index.stored:
            try:
                tensor = values.by_name(name)
            except Refusal:
                return None
            shape = [n if isinstance(n, int) else _EXTENT for n in tensor.shape]
            feeds[name] = np.zeros(shape, tensor.dtype)
    return feeds


class _Runtime:
    def run(self, model: bytes, feeds: Mapping[str, Array]) -> None:
        stock.session(model, fused=False).run(None, feeds)


if __name__ == "__main__":
    serve(_Runtime())
