"""The original nodes of a region as the body of a function, and back.

ONNX Runtime checks types more strictly within a function, and there its own inference for
QLinearConcat fails, so that the model does not load. A body holds that node as its definition
instead: DequantizeLinear, Concat and QuantizeLinear, from which nothing of the node is missing.

Nor does it fill in an attribute's default there, and its own layer norms crash with no
`stash_type`. A body gives them one, marked as ours. `embedding_bodies` and `kv_cache_bodies` fix
three more operators.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator

import onnx

from onnxopt.custom_ops.ir.plan import DOMAIN
from onnxopt.models import embedding_bodies, kv_cache_bodies

_MICROSOFT = "com.microsoft"
_PREFIX = f"{DOMAIN}/concat/"
_LAYER_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")
_STASH_TYPE = onnx.helper.make_attribute("stash_type", onnx.TensorProto.FLOAT, doc_string=DOMAIN)


def to_body(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of a body."""
    for node in nodes:
        if (node.domain, node.op_type) == (_MICROSOFT, "QLinearConcat"):
            yield from _definition(node)
        elif node.domain == _MICROSOFT and node.op_type in embedding_bodies.OPERATORS:
            yield from embedding_bodies.definition(node)
        elif (node.domain, node.op_type) == (_MICROSOFT, kv_cache_bodies.OPERATOR):
            yield from kv_cache_bodies.definition(node)
        elif node.domain == "ai.onnx":  # a function's imports know only the other name
            yield _with_stash_type(_changed(node, "", node.op_type, node.input, node.output))
        else:
            yield _with_stash_type(node)


def from_body(body: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the original nodes."""
    ours: dict[str, onnx.NodeProto] = {}
    for node in body:
        if node.output and node.output[0].startswith((_PREFIX, embedding_bodies.PREFIX)):
            ours[node.output[0]] = node
        elif node.op_type in embedding_bodies.OPERATORS:
            yield embedding_bodies.restored(node, ours)
        elif node.op_type == kv_cache_bodies.OPERATOR:
            yield kv_cache_bodies.restored(node, ours)
        elif node.input and (concat := ours.get(node.input[0])):
            parts = [name for part in concat.input if part in ours for name in ours[part].input]
            inputs = [*node.input[1:], *parts]
            yield _changed(concat, _MICROSOFT, "QLinearConcat", inputs, node.output)
        elif _STASH_TYPE in node.attribute:
            original = copy.deepcopy(node)
            original.attribute.remove(_STASH_TYPE)
            yield original
        else:
            yield node


def _with_stash_type(node: onnx.NodeProto) -> onnx.NodeProto:
    if node.op_type not in _LAYER_NORMS or any(a.name == _STASH_TYPE.name for a in node.attribute):
        return node
    changed = copy.deepcopy(node)
    changed.attribute.append(_STASH_TYPE)
    return changed


def _definition(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    whole = f"{_PREFIX}all/{node.output[0]}"
    parts = {i: f"{_PREFIX}{i}/{node.output[0]}" for i in range(2, len(node.input), 3)}
    for i, part in parts.items():
        yield onnx.helper.make_node(
            "DequantizeLinear", node.input[i : i + 3], [part], domain=_MICROSOFT
        )
    yield _changed(node, "", "Concat", parts.values(), [whole])
    yield onnx.helper.make_node(
        "QuantizeLinear", [whole, *node.input[:2]], node.output, domain=_MICROSOFT
    )


def _changed(
    node: onnx.NodeProto, domain: str, op_type: str, inputs: Iterable[str], outputs: Iterable[str]
) -> onnx.NodeProto:
    changed = onnx.NodeProto()
    changed.CopyFrom(node)
    changed.domain, changed.op_type = domain, op_type
    changed.input[:], changed.output[:] = list(inputs), list(outputs)
    return changed
