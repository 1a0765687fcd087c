"""ONNX's Attention as two MatMuls and a softmax, and what every form of attention shares.

Fusion finds attention by that structure, so nothing here knows its kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, Load, Result, apply, as_expr, where
from onnxopt.custom_ops.ir.sizes import Dim, Shape, is_positive, product
from onnxopt.custom_ops.ir.tensor import BOOL, FLOAT32, FLOATS, INT64, Tensor
from onnxopt.passes.ort_roundings import attention_blocks_at_the_lowest_float
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.activation_matmuls import multiply
from onnxopt.passes.translation.elementwise import FLOAT_FUNCTIONS
from onnxopt.passes.translation.kv_cache import appended, require_presents, returns_a_cache
from onnxopt.passes.translation.layer_shapes import require_broadcast_to
from onnxopt.passes.translation.run_time import choose, is_equal
from onnxopt.passes.translation.site import Site, Translator

_MASK, _PAST, _LENGTHS = 3, 4, 6  # inputs of ONNX's Attention


def split_heads(site: Site, x: Tensor, heads: int) -> Tensor:
    """Return a view whose axes are the batch, the heads, the tokens and a head's channels."""
    if x.rank == 4:
        return x
    site.require_that(heads > 0, "it does not say how many heads it has")
    site.require_that(x.rank == 3, "its queries, keys or values do not have three or four axes")
    batch, tokens, width = x.shape
    site.require_equal(width % heads, 0, "its heads do not divide its channels")
    return site.transpose(site.reshape(x, (batch, tokens, heads, width // heads)), [0, 2, 1, 3])


def merge_heads(site: Site, x: Tensor) -> Tensor:
    """Undo `split_heads`."""
    batch, heads, tokens, size = x.shape
    return site.reshape(site.transpose(x, [0, 2, 1, 3]), (batch, tokens, heads * size))


@dataclass(frozen=True)
class Heads:
    """Queries, keys and values, as `split_heads` gives them.

    Where several heads of queries share their keys, the scores have an axis for those.
    """

    site: Site
    queries: Tensor
    keys: Tensor
    values: Tensor
    cached: Dim = 0  # how many of the keys are those of earlier steps

    def __post_init__(self) -> None:
        queries, keys, values = (x.shape for x in (self.queries, self.keys, self.values))
        pairs = [(queries[0], keys[0]), *zip(keys[:3], values[:3], strict=True)]
        for a, b in pairs:
            self.site.require_equal(a, b, "its queries, keys and values do not fit together")
        if self._are_grouped:
            if not (isinstance(queries[1], int) and isinstance(keys[1], int)):
                raise Refusal("the number of its heads is not fixed")
            is_whole = keys[1] > 0 and queries[1] % keys[1] == 0
            self.site.require_that(is_whole, "its heads of keys do not divide those of queries")

    @property
    def shape(self) -> Shape:
        """The batch, the heads, the queries and the keys."""
        return (*self.queries.shape[:3], self.keys.shape[2])

    @property
    def row(self) -> Expr:
        """The position of a score's query among the new tokens."""
        return Coordinate(2 + self._are_grouped)

    @property
    def position(self) -> Expr:
        """The position of a score's query among all tokens, the cached ones too."""
        return self.row if self.cached == 0 else self.row + self.cached

    @property
    def column(self) -> Expr:
        """The position of a score's key."""
        return Coordinate(3 + self._are_grouped)

    def beside_scores(self, x: Tensor, what: str) -> Expr:
        """Return a score's element of a tensor that broadcasts to `shape`."""
        require_broadcast_to(self.site, x, self.shape, what)
        return as_expr(self._grouped(x))

    def attend(self, score: Callable[[Expr], Expr], is_blocked: Expr | None = None) -> Tensor:
        """Add the attention. `score` is given the scaled product of a query and a key.

        A weight is zero where `is_blocked`, also in a row that is blocked throughout.
        """
        site, scale = self.site, self._scale
        queries, keys, values = map(self._grouped, (self.queries, self.keys, self.values))
        last = keys.rank - 1
        keys = site.transpose(keys, [*range(last - 1), last, last - 1])
        scores = multiply(site, queries, keys, lambda sums, _: score(sums * scale))
        weight = Result() if is_blocked is None else where(is_blocked, 0.0, Result())
        weights = site.emit(weight, scores.dtype, scores.shape, anchors.Softmax(last), [scores])
        y = multiply(site, weights, values)
        return site.reshape(y, (*self.shape[:3], y.shape[-1])) if self._are_grouped else y

    @property
    def _are_grouped(self) -> bool:
        return self.queries.shape[1] != self.keys.shape[1]

    @property
    def _scale(self) -> float:
        if scale := self.site.attribute("scale"):
            return float(scale)
        if not isinstance(size := self.queries.shape[3], int):
            raise Refusal("the size of its heads is not fixed")
        return float(1 / np.sqrt(FLOAT32.type(size)))

    def _grouped(self, x: Tensor) -> Tensor:
        if not self._are_grouped or x.rank < 3:
            return x
        *batch, heads, rows, columns = x.shape
        if not isinstance(heads, int):
            raise Refusal("the number of its heads is not fixed")
        groups: Dim = 1 if heads == 1 else self.keys.shape[1]
        return self.site.reshape(x, (*batch, groups, heads // groups, rows, columns))


def after_past(site: Site, position: int, new: Sequence[Tensor]) -> tuple[Heads, list[Tensor]]:
    """Return the heads and their present cache. The past keys and values are two inputs."""
    queries, keys, values = new
    if site.has_input(position) or site.has_input(position + 1):
        a, b = (product(site.input(position + i, None, 4).shape[2:3]) for i in range(2))
        site.require_equal(a, b, "its cached keys and values differ in number")
    elif not returns_a_cache(site):
        return Heads(site, queries, keys, values), []
    require_presents(site, 2)
    presents = [appended(site, position, keys), appended(site, position + 1, values)]
    cached = presents[0].shape[2] - keys.shape[2]
    return Heads(site, queries, presents[0], presents[1], cached), presents


def soft_capped(site: Site, score: Expr) -> Expr:
    """Limit a score smoothly to the node's `softcap`, if it has one."""
    cap = site.attribute("softcap", 0.0)
    return FLOAT_FUNCTIONS["Tanh"](score / cap) * cap if cap > 0 else score


def _hidden(site: Site, heads: Heads) -> list[Expr]:
    """Return the conditions on its position under which a query does not see a key."""
    position, column, conditions = heads.position, heads.column, []
    if site.has_input(_LENGTHS):
        lengths = site.vector(_LENGTHS, INT64, heads.shape[0])
        length = apply("to_int", Load(lengths, (0,)))
        conditions.append(column >= length)
        position = position + length - heads.shape[2]  # the queries are the last of the tokens
    if site.attribute("is_causal") == 1:
        _, _, queries, keys = heads.shape
        last = position
        if keys - heads.cached != queries and attention_blocks_at_the_lowest_float(site.opset):
            # In ORT's own kernel, one query after a cache sees every key.
            last = choose(is_equal(queries, 1) * is_positive(heads.cached), as_expr(keys), last)
        conditions.append(column > last)
    if (left := site.attribute("left_window_size", -1)) >= 0:
        conditions.append(position - column > min(left, 2**31 - 1))
    if (right := site.attribute("right_window_size", -1)) >= 0:
        conditions.append(column - position > min(right, 2**31 - 1))
    return conditions


def _bias(site: Site, heads: Heads, blocked: float) -> Expr | None:
    """Return what the masks add to a score."""
    bias = None
    if site.has_input(_MASK):
        mask = site.input(_MASK, [BOOL, heads.queries.dtype])
        width, keys = mask.shape[-1] if mask.rank else 1, heads.shape[3]
        if isinstance(width, int) and isinstance(keys, int) and width < keys:
            raise Refusal("its mask is shorter than its keys")
        site.require_equal(width, keys, "its mask does not have a column for each key")
        bias = heads.beside_scores(mask, "mask")
        if mask.dtype == BOOL:
            bias = where(bias, 0.0, blocked)
    if conditions := _hidden(site, heads):
        is_hidden = functools.reduce(functools.partial(apply, "or"), conditions)
        bias = where(is_hidden, blocked, 0.0 if bias is None else bias)
    return bias


def _attention(site: Site) -> list[Tensor]:
    queries = site.input(0, FLOATS)
    keys, values = (site.input(position, [queries.dtype], queries.rank) for position in (1, 2))
    site.require_that(queries.rank == keys.rank == values.rank, "its inputs differ in rank")
    site.require_that(site.attribute("scale", 1) > 0, "its scale is not positive")
    has_both = site.has_input(_PAST) and site.has_input(_LENGTHS)
    site.require_that(not has_both, "it has both past keys and the lengths of a cache")
    new = [
        split_heads(site, queries, site.attribute("q_num_heads", 0)),
        *(split_heads(site, x, site.attribute("kv_num_heads", 0)) for x in (keys, values)),
    ]
    heads, presents = after_past(site, _PAST, new)
    is_finite = attention_blocks_at_the_lowest_float(site.opset)
    blocked = float(np.finfo(queries.dtype).min) if is_finite else -np.inf
    bias = _bias(site, heads, blocked)

    def score(value: Expr) -> Expr:
        value = soft_capped(site, value)
        return value if bias is None else value + bias

    # A causal mask alone leaves every query the first key.
    has_window = site.attribute("left_window_size", -1) >= 0
    may_block_a_row = has_window or site.has_input(_MASK) or site.has_input(_LENGTHS)
    y = heads.attend(score, bias <= blocked if bias and may_block_a_row else None)
    return [y if queries.rank == 4 else merge_heads(site, y), *presents]


TRANSLATORS: dict[str, Translator] = {"Attention": _attention}
