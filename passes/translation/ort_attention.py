"""ORT's own attention operators, with the masks of its CPU kernel.

A mask adds `mask_filter_value` to a score, so a row that is masked throughout still has weights.
"""

from __future__ import annotations

import numpy as np

from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, Load, as_expr, where
from onnxopt.custom_ops.ir.sizes import distance, minimum
from onnxopt.custom_ops.ir.tensor import FLOAT32, FLOATS, INT32, Tensor
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.attention import Heads, after_past, merge_heads, split_heads
from onnxopt.passes.translation.dynamic import rescaled_matmul
from onnxopt.passes.translation.fused_layers import with_weights
from onnxopt.passes.translation.kv_cache import appended, require_presents, returns_a_cache
from onnxopt.passes.translation.movement import part_of
from onnxopt.passes.translation.run_time import choose, is_equal
from onnxopt.passes.translation.sampling import sample
from onnxopt.passes.translation.site import Site, Translator

_MASK_FILTER_VALUE = -10000.0
_SHARED_BUFFER = "its past and its present share one buffer"
_LOWEST = float(np.finfo(FLOAT32).min)


def _is_within_length(site: Site, heads: Heads, mask: Tensor) -> Expr:
    """A vector holds where each row's tokens end. At twice that length, their starts follow."""
    (count,), batch = mask.shape, heads.shape[0]
    if count == batch:
        return heads.column < Load(mask, (0,))
    gaps = [distance(count, length) for length in (batch, 2 * batch, 3 * batch + 2)]
    gap = minimum(gaps[0], minimum(gaps[1], gaps[2]))
    site.require(-gap, "the length of its mask does not fit the batch")
    end, start = (sample(mask, {0: Coordinate(0) + offset}) for offset in (0, batch))
    start = choose(is_equal(count, 2 * batch), start, as_expr(0))
    return (heads.column >= start) & (heads.column < end)


def _is_visible(site: Site, heads: Heads, mask: Tensor) -> Expr:
    if mask.rank == 1:
        return _is_within_length(site, heads, mask)
    if mask.rank not in (2, 3):
        raise Refusal("its mask does not have one, two or three axes")
    batch, *_, columns = mask.shape
    rows = mask.shape[1] if mask.rank == 3 else 1
    is_set = heads.beside_scores(site.reshape(mask, (batch, 1, rows, columns)), "mask") > 0
    if mask.rank == 3 or columns == heads.shape[3]:
        return is_set
    return choose(is_equal(columns, 1), as_expr(np.True_), is_set)  # ORT ignores a single column


def _attend(site: Site, heads: Heads, mask_position: int, bias_position: int | None) -> Tensor:
    terms: list[Expr] = []  # in the order in which they are added to a score
    if bias_position is not None and site.has_input(bias_position):
        bias = site.input(bias_position, [heads.queries.dtype], 4)
        terms.append(heads.beside_scores(bias, "attention bias"))
    if masking := _masking(site, heads, mask_position):
        terms.append(masking)
    return merge_heads(site, heads.attend(lambda score: sum(terms, score)))


def _masking(site: Site, heads: Heads, position: int) -> Expr | None:
    """Return what the masks add to a score."""
    term = None
    if site.has_input(position):
        mask = site.input(position, [INT32])
        site.depend_on(mask)
        filter_value = site.attribute("mask_filter_value", _MASK_FILTER_VALUE)
        term = where(_is_visible(site, heads, mask), 0.0, filter_value)
    if site.attribute("unidirectional") == 1:
        # The last query sees every key, even where there are more keys than queries.
        is_ahead = (heads.column > heads.position) & (heads.row < heads.shape[2] - 1)
        term = where(is_ahead, _LOWEST, 0.0 if term is None else term)
    return term


def _projected_heads(site: Site, projected: Tensor, past: int) -> tuple[Heads, Tensor | None]:
    """Take apart the result of the fused QKV MatMul. The present stacks the keys and the values."""
    if site.attribute("do_rotary"):
        raise Refusal("it rotates its queries and keys, which ORT's CPU kernel does not")
    if site.attribute("past_present_share_buffer"):
        raise Refusal(_SHARED_BUFFER)
    site.require_that(projected.rank == 3, "its input does not have three axes")
    widths = site.attribute("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    fits = len(widths) == 3 and min(widths) > 0 and sum(widths) == projected.shape[2]
    site.require_that(fits, "its weights are not those of queries, keys and values")
    count = site.attribute("num_heads", 0)
    parts = (part_of(site, projected, 2, sum(widths[:i]), widths[i]) for i in range(3))
    queries, keys, values = (split_heads(site, x, count) for x in parts)
    if not (site.has_input(past) or returns_a_cache(site)):
        return Heads(site, queries, keys, values), None
    require_presents(site, 1)
    if widths[1] != widths[2]:
        raise Refusal("its KV cache stacks keys and values of different sizes")
    batch, _, tokens, size = keys.shape
    both = part_of(site, projected, 2, widths[0], 2 * widths[1])
    stacked = site.transpose(site.reshape(both, (batch, tokens, 2, count, size)), [2, 0, 3, 1, 4])
    present = appended(site, past, stacked)
    keys, values = (
        site.reshape(part_of(site, present, 0, i, 1), present.shape[1:]) for i in (0, 1)
    )
    return Heads(site, queries, keys, values, keys.shape[2] - tokens), present


def _attention(site: Site) -> list[Tensor | None]:
    x, weights = site.input(0, FLOATS, 3), site.constant(1, "weight tensor")
    if weights is None or weights.ndim != 2:
        raise Refusal("its weights are not a matrix", Code.MALFORMED)
    bias = site.vector(2, x.dtype, weights.shape[1]) if site.has_input(2) else None
    projected = with_weights(site, x, weights, lambda sums: sums + bias if bias else sums)
    heads, present = _projected_heads(site, projected, past=4)
    return [_attend(site, heads, mask_position=3, bias_position=5), present]


def _quantized_attention(site: Site) -> list[Tensor | None]:
    projected = rescaled_matmul(site, scales=3, zero_points=6, bias=2)
    heads, present = _projected_heads(site, projected, past=8)
    return [_attend(site, heads, mask_position=5, bias_position=None), present]


def _multi_head_attention(site: Site) -> list[Tensor]:
    if not (site.has_input(1) and site.has_input(2)):
        raise Refusal("its keys and values are packed into one tensor")
    if site.has_input(8) or site.has_input(9):
        raise Refusal(_SHARED_BUFFER)
    dtype, count = site.input(0, FLOATS, 3).dtype, site.attribute("num_heads", 0)
    inputs = [site.input(position, [dtype], 3) for position in range(3)]
    site.require_that(inputs[0].rank == 3, "its queries do not have three axes")
    if site.has_input(3):
        inputs = _with_biases(site, inputs)
    heads, presents = after_past(site, 6, [split_heads(site, x, count) for x in inputs])
    return [_attend(site, heads, mask_position=4, bias_position=5), *presents]


def _with_biases(site: Site, inputs: list[Tensor]) -> list[Tensor]:
    """Keys and values that come split into heads have had their biases added already."""
    widths = [x.shape[-1] * (x.shape[1] if x.rank == 4 else 1) for x in inputs]
    biases, results = site.vector(3, inputs[0].dtype, sum(widths)), []
    for position, x in enumerate(inputs):
        if x.rank == 3:
            bias = part_of(site, biases, 0, sum(widths[:position]), widths[position])
            x = site.emit(as_expr(x) + bias, x.dtype, x.shape, exact=True)
        results.append(x)
    return results


MICROSOFT_TRANSLATORS: dict[str, Translator] = {
    "Attention": _attention,
    "QAttention": _quantized_attention,
    "MultiHeadAttention": _multi_head_attention,
}
