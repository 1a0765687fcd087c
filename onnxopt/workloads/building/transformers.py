"""What the fused operators of transformers need beyond their schemas."""

from __future__ import annotations

import math
from typing import Any

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.graph import Graph, Operand
from onnxopt.workloads.building.signature import Axis, Family, Tensors
from onnxopt.workloads.case import Call, Fill

# These end in a hidden size or a head size. In the masks and ids, every axis counts tokens.
_HIDDEN_STATES = ("input", "skip", "query", "key", "value", "Q", "K", "V", "X", "update")
_MASKS = ("mask", "key_padding_mask", "attn_mask", "attention_bias")
_TABLES = {
    "input_ids": ("word_embedding", "word_embedding_quant"),
    "segment_ids": ("segment_embedding", "segment_embedding_quant"),
    "position_ids": ("position_embedding", "position_embedding_quant", "cos_cache"),
}
KV_CACHES = ("past", "past_key", "past_value", "past_cache")
_LENGTHS = ("mask_index", "nonpad_kv_seqlen", "seqlens_k", "write_indices")
_ACTIVATIONS = (*_HIDDEN_STATES, *_MASKS, *_TABLES, *KV_CACHES, *_LENGTHS)
_BROADCAST = ("skip", "attn_mask", "attention_bias")  # these may lack the first axes
_LEAST_TOKENS = 16


def _first(tensors: Tensors, *names: str) -> Operand | None:
    return next(filter(None, map(tensors.get, names)), None)


def _token_count(tensors: Tensors, *names: str) -> int:
    """Return that of the first of these tensors that is given, whether or not it has heads."""
    tensor = _first(tensors, *names)
    return tensor.shape[-2] if tensor and len(tensor.shape) > 1 else 0


def _key_count(tensors: Tensors) -> int:
    new = _token_count(tensors, "K", "key", "query", "input")
    return new + _token_count(tensors, "past_key", "past")


def _prepare(graph: Graph, op_type: str, tensors: Tensors, attributes: dict[str, Any]) -> None:
    """Make ids fit their tables, and integer masks 0 or 1."""
    for name, tensor in tensors.items():
        if tensor and name in _MASKS and tensor.dtype.startswith("int"):
            graph.keep_below(tensor, 2)
        elif tensor and (table := _first(tensors, *_TABLES.get(name, ()))) and table.shape:
            is_start = name == "position_ids" and tensor.size == 1  # the other tokens count on
            following = _token_count(tensors, "input", "query") - 1 if is_start else 0
            graph.keep_below(tensor, table.shape[0] - max(following, 0))
        elif name in ("cos_cache", "sin_cache"):
            graph.fill_unless_given(tensor, Fill("uniform", (-1, 1)))
    if cache := tensors.get("past_cache"):
        room = _token_count(tensors, "past_cache") - _token_count(tensors, "update")
        is_usual = attributes.get("axis", -2) in (-2, len(cache.shape) - 2)
        graph.keep_below(tensors["write_indices"], room + 1 if is_usual else 1)


def _prepare_attention(
    graph: Graph, op_type: str, tensors: Tensors, attributes: dict[str, Any]
) -> None:
    """Also make lengths fit the keys, and choose weights that leave the softmax soft."""
    _prepare(graph, op_type, tensors, attributes)
    keys, queries = _key_count(tensors), _token_count(tensors, "Q", "query", "input")
    if "weights" in tensors and not tensors["bias"]:  # or ORT infers no shape for the result
        raise InvalidInputError(f"inputs: {op_type} needs 'bias'")
    if (weights := tensors.get("weights")) and weights.size and weights.shape:
        graph.fill_unless_given(weights, Fill("normal", (0, 1 / math.sqrt(weights.shape[0]))))
    if (mask := tensors.get("mask_index")) and (x := tensors["input"]):
        if len(mask.shape) > 1:
            graph.keep_below(mask, 2)
        elif mask.shape == x.shape[:1]:
            graph.fill_unless_given(mask, Fill("randint", (min(keys, 1), keys)))
        else:  # every end, and then every start
            graph.fill_unless_given(mask, Fill("linspace", (keys, 0)))
    fewest = min(queries, keys)
    graph.fill_unless_given(tensors.get("nonpad_kv_seqlen"), Fill("randint", (fewest, keys)))
    if total := tensors.get("total_sequence_length"):
        graph.fill_unless_given(total, Fill("cycle", (keys,)))
        stated = graph.stated_data(total)
        last = (keys if stated is None or not stated.size else int(stated.max())) - 1
        graph.fill_unless_given(tensors["seqlens_k"], Fill("cycle", (last,)))


def _attention_operations(tensors: Tensors, result: Operand) -> int:
    """Count Q x K and the weights x V, with the projections where the operator has them."""
    weights = _first(tensors, "weights", "weight")
    tokens = math.prod(result.shape[:-1])
    return 4 * result.size * _key_count(tensors) + (2 * tokens * weights.size if weights else 0)


def _axes(call: Call) -> list[Axis]:
    """Return the batch and the sequence lengths. Axes of one size shrink together."""
    if (call.inputs.keys() | call.attrs.keys()) & {*KV_CACHES, *_LENGTHS}:
        return []  # lengths are tied to one another, or are data
    full_rank = len(next(iter(call.inputs.values())).shape)
    members: dict[str | int, list[tuple[str, int]]] = {}
    for name, tensor in call.inputs.items():
        rank = len(tensor.shape)
        has_tokens = name in _ACTIVATIONS or (name.endswith("_cache") and rank == 3)
        for axis, size in enumerate(tensor.shape if has_tokens else ()):
            is_hidden = name not in (*_MASKS, *_TABLES) and axis == rank - 1
            is_heads = axis == rank - 3 and (rank == 4 or name == "attn_mask")
            is_batch = axis == 0 and (rank >= full_rank or name not in _BROADCAST)
            if size > 1 and not (is_hidden or is_heads):
                members.setdefault("batch" if is_batch else size, []).append((name, axis))
    return [Axis(tuple(m), 2 if key == "batch" else _LEAST_TOKENS) for key, m in members.items()]


TRANSFORMERS = {
    **dict.fromkeys(
        ("Attention", "MultiHeadAttention", "QAttention", "GroupQueryAttention"),
        Family(_ACTIVATIONS, _prepare_attention, _axes, _attention_operations),
    ),
    **dict.fromkeys(
        (
            *("EmbedLayerNormalization", "QEmbedLayerNormalization"),
            *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
            *("RotaryEmbedding", "TensorScatter"),
        ),
        Family(_ACTIVATIONS, _prepare, _axes),
    ),
}
