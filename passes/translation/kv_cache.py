"""The two ways in which a KV cache takes new tokens: appended to it, or written into its rows."""

from __future__ import annotations

from collections.abc import Callable

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, Guard, Load, apply, as_expr, where
from onnxopt.custom_ops.ir.sizes import Dim, maximum
from onnxopt.custom_ops.ir.tensor import DTYPES, INT64, Tensor
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.sampling import sample
from onnxopt.passes.translation.site import Site, Translator, checked_axis


def past_of(site: Site, position: int, new: Tensor, axis: int) -> Tensor:
    """Return the input that holds the tokens before `new`, with its other sizes."""
    past, message = site.input(position, [new.dtype], new.rank), "its cache does not fit its keys"
    site.require_that(past.rank == new.rank, message)
    shape = (*new.shape[:axis], past.shape[axis], *new.shape[axis + 1 :])
    for size, wanted in zip(past.shape, shape, strict=True):
        if size != wanted:
            site.require_equal(size, wanted, message)
    return past if past.shape == shape else site.whole(past, shape)


def appended(site: Site, position: int, new: Tensor) -> Tensor:
    """Add the present cache: the input at `position`, if there is one, and then `new`."""
    if not site.has_input(position):
        return site.reshape(new, new.shape)  # a tensor of its own, since it may be an output
    axis = new.rank - 2
    past = past_of(site, position, new, axis)
    shape = (*new.shape[:axis], past.shape[axis] + new.shape[axis], new.shape[-1])
    return site.move(anchors.Concat(axis), [past, new], shape)


def returns_a_cache(site: Site) -> bool:
    """Tell whether anything reads the present keys or values of a fused attention."""
    return any(y.uses() or y.is_graph_output() for y in site.node.outputs[1:3])


def require_presents(site: Site, count: int) -> None:
    """Hold that a fused attention returns `count` tensors of cache, as ORT needs it to."""
    outputs = site.node.outputs[1 : 1 + count]
    if sum(bool(site.values.graph.name(value)) for value in outputs) < count:
        raise Refusal("it does not return its whole KV cache")
    site.depend_on_every_input()  # a present does not read the queries


def written(old: Expr, new: Callable[[Expr], Expr], token: Expr, count: Dim) -> Expr:
    """Return an element of a cache: `new(token)` if that is one of `count`, or else `old`."""
    return where((token >= 0) & (token < count), new(token), old)


def _tensor_scatter(site: Site) -> Tensor:
    update = site.input(1, DTYPES)
    axis = checked_axis(site.attribute("axis", -2), update.rank)
    site.require_that(axis > 0, "it writes along its batch")
    past = past_of(site, 0, update, axis)
    length, count = past.shape[axis], update.shape[axis]
    site.require(length - count, "its update is longer than its cache")
    if count == 0:
        site.depend_on_every_input()
        return site.reshape(past, past.shape)
    token: Expr = Coordinate(axis)
    if site.has_input(2):
        start: Expr = Load(site.vector(2, INT64, past.shape[0]), (0,))
        is_circular = site.attribute("mode", "linear") == "circular"
        holds = start >= 0 if is_circular else (start >= 0) & (start <= length - count)
        start = Guard(start, holds, f"{site.label}: an index is out of range")
        if is_circular:
            period = maximum(length, 1)
            token = apply("remainder", token - apply("remainder", start, period) + period, period)
        else:
            token = token - start
    value = written(as_expr(past), lambda token: sample(update, {axis: token}), token, count)
    return site.emit(value, past.dtype, past.shape, exact=True)


TRANSLATORS: dict[str, Translator] = {"TensorScatter": _tensor_scatter}
