"""ORT's GroupQueryAttention: causal attention whose sequences each have a length of their own.

`seqlens_k` holds the position of each sequence's last token. The new tokens are written just before
that end, or at the start in a first prompt, which is one that is as long as the total. The present
cache is zero after them, and as long as the total or the past cache, whichever is longer.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, Guard, Load, apply, as_expr, where
from onnxopt.custom_ops.ir.sizes import Dim, maximum, product
from onnxopt.custom_ops.ir.tensor import FLOATS, INT32, Tensor
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.attention import Heads, merge_heads, soft_capped, split_heads
from onnxopt.passes.translation.kv_cache import past_of, require_presents, written
from onnxopt.passes.translation.movement import part_of
from onnxopt.passes.translation.rotary import Rotation, given_positions
from onnxopt.passes.translation.run_time import choose, is_equal
from onnxopt.passes.translation.sampling import sample
from onnxopt.passes.translation.site import Site, Translator

_PAST, _LENGTHS, _TOTAL, _TABLES, _POSITIONS, _BIAS, _SINKS = 3, 5, 6, 7, 9, 10, 11  # its inputs
_TOKENS = 2  # among the axes of heads


def _refuse_other_forms(site: Site) -> None:
    if site.has_input(_SINKS) or site.attribute("smooth_softmax") == 1:
        raise Refusal("its softmax has attention sinks")
    if site.attribute("kv_cache_bit_width"):
        raise Refusal("its KV cache is quantized")
    if site.attribute("sliding_window_cache"):
        raise Refusal("its KV cache keeps only a window")
    if site.attribute("causal") == 0:
        raise Refusal("it is not causal")
    if any(map(site.has_input, range(_SINKS + 1, len(site.node.inputs)))):
        raise Refusal("it has inputs for scales, norms or packed sequences")
    require_presents(site, 2)


def _new_heads(site: Site) -> list[Tensor]:
    """Return the queries, keys and values of the new tokens, which may come packed."""
    x = site.input(0, FLOATS, 3)
    site.require_that(x.rank == 3, "its queries do not have three axes")
    counts = [site.attribute("num_heads", 0), *[site.attribute("kv_num_heads", 0)] * 2]
    site.require_that(min(counts) > 0, "it does not say how many heads it has")
    if not site.has_input(1):
        packed = split_heads(site, x, sum(counts))
        return [part_of(site, packed, 1, sum(counts[:i]), n) for i, n in enumerate(counts)]
    parts = [x, *(site.input(position, [x.dtype], 3) for position in (1, 2))]
    for part in parts[1:]:
        site.require_that(part.rank == 3, "its keys and values do not have three axes")
        if part.shape[1] == 0:
            raise Refusal("it shares the KV cache of another layer")
        for size, wanted in zip(part.shape[:2], x.shape[:2], strict=True):
            site.require_equal(size, wanted, "its queries, keys and values do not fit together")
    return [split_heads(site, part, count) for part, count in zip(parts, counts, strict=True)]


class _Sequences:
    """Where each sequence's new tokens start and end. Its expressions follow the batch's axis."""

    def __init__(self, site: Site, queries: Tensor) -> None:
        self._site, self._count = site, queries.shape[_TOKENS]
        batch, total = queries.shape[0], site.size_array(_TOTAL, "total sequence length")
        if total is None or total.size != 1:
            raise Refusal("its total sequence length is not one number", Code.MALFORMED)
        self.total: Dim = total.item()
        last = site.input(_LENGTHS, [INT32])
        site.require_equal(product(last.shape), batch, "it has no length for each sequence")
        self.is_first = is_equal(self.total, self._count)
        if not site.has_input(_PAST):
            site.require(self.is_first - 1, "it has earlier tokens, and no cache of them")
        self.end = Load(site.reshape(last, [batch]), (0,)) + 1
        self.start = choose(self.is_first, as_expr(0), self.end - self._count)

    def present(self, position: int, new: Tensor, element: Callable[[Expr], Expr]) -> Tensor:
        """Add a present cache. `element` gives what `new` adds to it at one of its tokens."""
        site, row, old = self._site, Coordinate(_TOKENS), as_expr(0.0)
        cached: Dim = 0
        if site.has_input(position):
            past = past_of(site, position, new, _TOKENS)
            cached = past.shape[_TOKENS]
            if cached != 0:
                old = where(row < self.start, sample(past, {_TOKENS: row}), old)
        length = maximum(self.total, cached)
        site.require(self.total - 1, "its total sequence length is not positive")
        fits = (self.end > 0) & (self.end <= length) & (self.start >= 0) & (self.start <= cached)
        start = Guard(self.start, fits, f"{site.label}: a sequence's length does not fit its cache")
        shape = (*new.shape[:_TOKENS], length, new.shape[-1])
        return site.emit(written(old, element, row - start, self._count), new.dtype, shape)


def _rotation(site: Site, queries: Tensor, sequences: _Sequences) -> Rotation | None:
    if site.attribute("do_rotary") != 1:
        return None
    given = given_positions(site, _POSITIONS, queries) if site.has_input(_POSITIONS) else None

    def position(token: Expr) -> Expr:
        """In a first prompt, ORT counts on from the batch's first id and reads no other."""
        token = apply("min", apply("max", token, 0), queries.shape[_TOKENS] - 1)
        if not given:
            return token + sequences.start
        first = Load(site.input(_POSITIONS), (as_expr(0), as_expr(0)))
        return choose(sequences.is_first, first + token, given(token))

    return Rotation.of(site, queries, _TABLES, position, "rotary_interleaved")


def _bias(site: Site, heads: Heads, total: Dim) -> Expr | None:
    """It needs columns only for the total, and the present cache may be longer."""
    if not site.has_input(_BIAS):
        return None
    bias = site.input(_BIAS, [heads.queries.dtype], 4)
    site.require_that(bias.rank == 4, "its attention bias does not have four axes")
    site.require_equal(bias.shape[3], total, "its attention bias has no column for each token")
    if bias.shape[3] != heads.shape[3]:
        shape = (*bias.shape[:3], heads.shape[3])
        bias = site.emit(sample(bias, {3: Coordinate(3)}), bias.dtype, shape)
    return heads.beside_scores(bias, "attention bias")


def _group_query_attention(site: Site) -> list[Tensor]:
    _refuse_other_forms(site)
    queries, keys, values = _new_heads(site)
    sequences = _Sequences(site, queries)
    rotation = _rotation(site, queries, sequences)

    def key(token: Expr) -> Expr:
        return rotation.element(keys, token) if rotation else sample(keys, {_TOKENS: token})

    heads = Heads(
        site,
        rotation.rotated(queries) if rotation else queries,
        sequences.present(_PAST, keys, key),
        sequences.present(_PAST + 1, values, lambda token: sample(values, {_TOKENS: token})),
    )
    own_end = sequences.start + heads.row + 1
    end = apply("min", own_end, sequences.end)  # they differ in the padding of a first prompt
    is_visible, is_blocked = heads.column < end, None
    if (window := min(site.attribute("local_window_size", -1), 2**31 - 1)) >= 0:
        # ORT's tiled kernel, which has no softcap, lets the window slide off the real tokens.
        is_tiled = not site.attribute("softcap")
        is_visible &= heads.column >= (own_end if is_tiled else end) - window
        is_blocked = apply("not", is_visible)
    bias = _bias(site, heads, sequences.total)

    def score(value: Expr) -> Expr:
        value = soft_capped(site, value)
        return where(is_visible, value if bias is None else value + bias, -math.inf)

    return [merge_heads(site, heads.attend(score, is_blocked)), heads.keys, heads.values]


MICROSOFT_TRANSLATORS: dict[str, Translator] = {"GroupQueryAttention": _group_query_attention}
