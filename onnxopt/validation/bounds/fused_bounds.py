"""The intervals of fused attention and of norms, which hide their inner tensors.

Each lies around ORT's own result. Attention is worked out here only for the width. The masks matter
to that, since a key that has no weight adds no error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from onnxopt.models.tracing import Array, attribute
from onnxopt.validation.agreement import ulp
from onnxopt.validation.bounds import float_bounds, intervals, norm_bounds, rotary_bounds
from onnxopt.validation.bounds.intervals import Interval
from onnxopt.validation.reference.replay import Replay

ATTENTIONS = frozenset({"Attention", "GroupQueryAttention", "MultiHeadAttention", "QAttention"})

_ONE_PASS = 128  # terms; ORT adds a longer dot product to its mask in pieces, rounding each
_SUM_OUTPUT = 3  # of a skip norm
_STACKED_CACHES = {"Attention": 4, "QAttention": 8}  # ORT's input with the past keys and values


def attention(
    replay: Replay, node: onnx.NodeProto, ranges: Sequence[Interval | None], half: bool
) -> dict[str, Interval]:
    """Return the intervals of a fused attention and of its present cache.

    With `half`, its weights may be float16.
    """
    kind = _GroupQueryAttention if node.op_type == "GroupQueryAttention" else _Attention
    y, keys, values = kind(node, replay.operands(node), ranges, half).results()
    results = [y, keys, values]
    if node.domain == "com.microsoft" and node.op_type in _STACKED_CACHES and any(node.output[1:]):
        results[1] = Interval(*map(np.stack, zip(keys, values, strict=True)))
    found = {}
    for name, x in zip(node.output, results, strict=False):
        if name and (value := replay.values[name]).shape == x.low.shape:
            # At most its width, so that an interval in the wrong place cannot excuse a kernel.
            error = np.minimum(x.reach(value), 2 * x.radius)
            found[name] = Interval.of(value, error + ulp(value) * (x is y or error > 0))
    return found


def norm(
    replay: Replay, node: onnx.NodeProto, ranges: Sequence[Interval | None]
) -> dict[str, Interval]:
    """Return how far the errors of a norm's operands move its outputs."""
    values = replay.operands(node)
    reaches = [x and x.reach(np.asarray(value)) for x, value in zip(ranges, values, strict=True)]
    errors = dict(zip((0, _SUM_OUTPUT), norm_bounds.moved(node, values, reaches), strict=True))
    return {
        name: Interval.of(replay.values[name], errors[position])
        for position, name in enumerate(node.output)
        if name and position in errors
    }


def _each(x: Interval, change: Callable[[Array], Array]) -> Interval:
    """Apply a function that rises or falls with its argument."""
    a, b = map(change, x)
    return Interval(np.minimum(a, b), np.maximum(a, b))


def _sum(a: Interval, b: Interval) -> Interval:
    """Add in float32, in which a large mask swallows a score."""
    low, high = (np.float32(x + y).astype(np.float64) for x, y in zip(a, b, strict=True))
    return Interval(np.asarray(low), np.asarray(high))


def _where(condition: Array, value: float, x: Interval) -> Interval:
    return _each(x, lambda end: np.where(condition, value, end))


def _heads(x: Interval, count: int) -> Interval:
    if x.low.ndim == 4:
        return x
    batch, tokens, width = x.low.shape
    return _each(x, lambda end: end.reshape(batch, tokens, count, width // count).swapaxes(1, 2))


def _columns(x: Interval, widths: Sequence[int]) -> list[Interval]:
    lows, highs = (np.split(end, np.cumsum(widths)[:-1], axis=-1) for end in x)
    return list(map(Interval, lows, highs))


class _Attention:
    def __init__(
        self,
        node: onnx.NodeProto,
        values: Sequence[Array | None],
        ranges: Sequence[Interval | None],
        half: bool,
    ) -> None:
        self._node, self._is_onnx = node, node.domain != "com.microsoft"
        self._values = {i: x for i, x in enumerate(values) if x is not None}
        self._ranges = {i: x for i, x in enumerate(ranges) if x is not None}
        self._half = half

    def results(self) -> list[Interval]:
        """Return the output, and the present keys and values."""
        queries, *new = self._operands()
        presents = self._presents(new)
        sharing = queries.low.shape[1] // new[0].low.shape[1]
        keys, values = (_each(x, lambda end: end.repeat(sharing, 1)) for x in presents)
        scores = self._scores(queries, keys)
        bias = self._bias(scores, cached=keys.low.shape[2] - new[0].low.shape[2])
        if queries.low.shape[-1] > _ONE_PASS:
            rounding = np.spacing(np.abs(bias.low).astype(np.float32))
            scores = scores.widened(np.where(rounding < 1, rounding, 0))
        scores = _sum(scores, bias)
        weights = _where(bias.high == -math.inf, 0, intervals.softmax(scores, half=self._half))
        y = intervals.matmul(weights, values)
        if self._values[0].ndim == 3:
            batch, heads, tokens, size = y.low.shape
            y = _each(y, lambda end: end.swapaxes(1, 2).reshape(batch, tokens, heads * size))
        return [y, *presents]

    def _presents(self, new: Sequence[Interval]) -> list[Interval]:
        stacked = None if self._is_onnx else _STACKED_CACHES.get(self._node.op_type)
        position = stacked or (4 if self._is_onnx else 6)
        if position not in self._ranges:
            return list(new)
        past = self._ranges[position]
        pasts = map(Interval, *past) if stacked else (past, self._ranges[position + 1])
        return [
            Interval(*(np.concatenate(ends, 2) for ends in zip(old, x, strict=True)))
            for old, x in zip(pasts, new, strict=True)
        ]

    def _bias(self, scores: Interval, cached: int) -> Interval:
        return (self._onnx_bias if self._is_onnx else self._ort_bias)(scores, cached)

    def _operands(self) -> list[Interval]:
        """Return the queries, the keys and the values, split into heads."""
        node = self._node
        if self._is_onnx:
            counts = [attribute(node, f"{kind}_num_heads") for kind in ("q", "kv", "kv")]
            return [_heads(self._ranges[i], count) for i, count in enumerate(counts)]
        if node.op_type == "MultiHeadAttention":
            parts = self._with_biases()
        else:
            projected = self._projected()
            thirds = [projected.low.shape[-1] // 3] * 3
            parts = _columns(projected, attribute(node, "qkv_hidden_sizes") or thirds)
        return [_heads(x, attribute(node, "num_heads")) for x in parts]

    def _with_biases(self) -> list[Interval]:
        parts = [self._ranges[i] for i in range(3)]
        if 3 not in self._ranges:
            return parts
        width = self._values[0].shape[-1]
        biases = _columns(self._ranges[3], [width, width, len(self._values[3]) - 2 * width])
        return [_sum(x, b) if x.low.ndim == 3 else x for x, b in zip(parts, biases, strict=True)]

    def _projected(self) -> Interval:
        bias = self._ranges.get(2) or Interval.of(np.zeros(()))
        if self._node.op_type == "Attention":
            sums = intervals.matmul(self._ranges[0], self._ranges[1])
            return _sum(sums.widened(np.spacing(np.abs(bias.middle).astype(np.float32))), bias)
        x = _each(self._ranges[0], lambda end: end - self._values.get(6, 0))
        weights = _each(self._ranges[1], lambda end: end - self._values.get(7, 0))
        scale = self._values[3] * self._values[4]
        return _sum(_each(intervals.exact_matmul(x, weights), lambda end: end * scale), bias)

    def _scores(self, queries: Interval, keys: Interval) -> Interval:
        scale = attribute(self._node, "scale") or queries.low.shape[-1] ** -0.5
        keys = _each(keys, lambda end: end.swapaxes(2, 3))
        scores = _each(intervals.matmul(queries, keys), lambda end: end * scale)
        has_bias = not self._is_onnx and self._node.op_type in ("Attention", "MultiHeadAttention")
        if has_bias and 5 in self._ranges:
            return _sum(scores, self._ranges[5])  # the attention bias, which comes before the masks
        if (cap := attribute(self._node, "softcap", 0)) <= 0:
            return scores
        error = cap * float_bounds.TRANSCENDENTAL
        return _each(scores, lambda end: np.tanh(end / cap) * cap).widened(error)

    def _onnx_bias(self, scores: Interval, cached: int) -> Interval:
        """ORT's kernel takes the lowest float for -inf."""
        *_, rows, columns = scores.low.shape
        position, column = cached + np.arange(rows)[:, None], np.arange(columns)
        bias, is_blocked = Interval.of(np.zeros(())), np.zeros((), bool)
        if (mask := self._values.get(3)) is not None and mask.dtype == bool:
            is_blocked = ~mask
        elif mask is not None:
            bias, is_blocked = self._ranges[3], mask <= np.finfo(mask.dtype).min
        if 6 in self._values:
            lengths = self._values[6].reshape(-1, 1, 1, 1)
            position, is_blocked = position + lengths - rows, is_blocked | (column >= lengths)
        sees_all = rows == 1 and cached > 0  # as in ORT's kernel
        if attribute(self._node, "is_causal") == 1 and not sees_all:
            is_blocked = is_blocked | (column > position)
        for side, gap in (("left", position - column), ("right", column - position)):
            if (size := attribute(self._node, f"{side}_window_size", -1)) >= 0:
                is_blocked = is_blocked | (gap > size)
        return _where(is_blocked, -math.inf, bias)

    def _ort_bias(self, scores: Interval, cached: int) -> Interval:
        batch, _, rows, columns = scores.low.shape
        row, column = np.arange(rows)[:, None], np.arange(columns)
        position = {"Attention": 3, "MultiHeadAttention": 4, "QAttention": 5}[self._node.op_type]
        is_visible = np.ones((), bool)
        if (mask := self._values.get(position)) is not None:
            if mask.ndim == 1:
                bounds = mask.reshape(-1, 1, 1, 1)
                starts = bounds[batch:] if len(mask) == 2 * batch else 0
                is_visible = (starts <= column) & (column < bounds[:batch])
            elif mask.shape[-1] == columns:
                is_visible = (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) > 0
        bias = np.where(is_visible, 0, attribute(self._node, "mask_filter_value", -10000.0))
        if attribute(self._node, "unidirectional") == 1:
            is_ahead = (column > cached + row) & (row < rows - 1)
            bias = np.where(is_ahead, np.finfo(np.float32).min, bias)
        return Interval.of(bias)


class _GroupQueryAttention(_Attention):
    """Each sequence has its own length, and its new tokens end there."""

    @functools.cached_property
    def _ends(self) -> Array:
        return np.asarray(self._values[5].reshape(-1, 1) + 1)

    @functools.cached_property
    def _tokens(self) -> Array:
        """The position of each new token of each sequence."""
        count = self._values[0].shape[1]
        return np.asarray((self._ends - count) * (not self._is_first) + np.arange(count))

    @property
    def _is_first(self) -> bool:
        return bool(self._values[6].item() == self._values[0].shape[1])

    def _operands(self) -> list[Interval]:
        counts = [attribute(self._node, f"{kind}num_heads") for kind in ("", "kv_", "kv_")]
        if 1 in self._ranges:
            parts = [self._ranges[i] for i in range(3)]
        else:
            size = self._values[0].shape[2] // sum(counts)
            parts = _columns(self._ranges[0], [count * size for count in counts])
        heads = list(map(_heads, parts, counts))
        if attribute(self._node, "do_rotary") == 1:
            positions = self._values.get(9, self._tokens)
            if self._is_first and positions.size:
                positions = positions.flat[0] + self._tokens
            cos, sin = (rotary_bounds.rows(self._ranges[i], positions) for i in (7, 8))
            pairing = attribute(self._node, "rotary_interleaved") == 1
            heads[:2] = (rotary_bounds.rotated(x, cos, sin, interleaved=pairing) for x in heads[:2])
        return heads

    def _presents(self, new: Sequence[Interval]) -> list[Interval]:
        def written(past: Array, x: Array) -> Array:
            length = max(self._values[6].item(), past.shape[2])
            present = np.zeros((*x.shape[:2], length, x.shape[3]))
            for sequence, tokens in enumerate(self._tokens):
                present[sequence, :, : tokens[0]] = past[sequence, :, : tokens[0]]
                present[sequence][:, tokens] = x[sequence]
            return present

        return [
            Interval(*map(written, self._ranges.get(position, x), x))
            for position, x in enumerate(new, 3)
        ]

    def _bias(self, scores: Interval, cached: int) -> Interval:
        column, bias = np.arange(scores.low.shape[-1]), Interval.of(np.zeros(()))
        own_ends = self._tokens[:, None, :, None] + 1
        ends = np.minimum(own_ends, self._ends[:, None, :, None])
        is_hidden = column >= ends
        if (window := attribute(self._node, "local_window_size", -1)) >= 0:
            is_hidden |= column < (ends if attribute(self._node, "softcap") else own_ends) - window
        if 10 in self._ranges:
            bias = _each(self._ranges[10], lambda end: end.take(column, -1, mode="clip"))
        return _where(is_hidden, -math.inf, bias)
