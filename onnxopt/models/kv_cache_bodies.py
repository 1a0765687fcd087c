"""MultiHeadAttention with a KV cache as it stands in a function's body, and back.

ORT's inference gives its present a shape and no type where the lengths are static, which only a
function minds. The shape of the past is therefore hidden.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping

import onnx

from onnxopt.models.embedding_bodies import PREFIX, with_hidden_rank

OPERATOR = "MultiHeadAttention"
_PAST_KEY = 6  # among its inputs


def definition(original: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yield nodes that compute the same. The outputs of all but the last start with `PREFIX`."""
    node = copy.deepcopy(original)
    for past in filter(None, original.input[_PAST_KEY : _PAST_KEY + 1]):
        node.input[_PAST_KEY] = f"{PREFIX}past/{node.output[0]}"
        yield from with_hidden_rank(past, node.input[_PAST_KEY], rank=4)
    yield node


def restored(last: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]) -> onnx.NodeProto:
    """Return the node whose definition ends in `last`. `producers` has the others by output."""
    node = copy.deepcopy(last)
    node.input[:] = [producers[x].input[0] if x in producers else x for x in last.input]
    return node
