"""Rotary embeddings, ONNX's and ORT's, as one expression that loads both channels of a pair."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, Guard, Load, apply, as_expr, where
from onnxopt.custom_ops.ir.sizes import product
from onnxopt.custom_ops.ir.tensor import FLOATS, INT64, Tensor
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.attention import merge_heads, split_heads
from onnxopt.passes.translation.sampling import sample
from onnxopt.passes.translation.site import Site, Translator

_TOKENS, _CHANNELS = 2, 3  # among the axes that `split_heads` gives


@dataclass(frozen=True)
class Rotation:
    """Turns pairs of a head's first channels by an angle that depends on the token's position.

    `position` gives a token's row in the tables. Without it they have a row for each token.
    """

    site: Site
    cos: Tensor
    sin: Tensor
    position: Callable[[Expr], Expr] | None
    is_interleaved: bool

    @staticmethod
    def of(
        site: Site,
        x: Tensor,
        tables: int,
        position: Callable[[Expr], Expr] | None,
        attribute: str = "interleaved",
    ) -> Rotation:
        """Return the rotation of `x` whose cosines are the input `tables`, with the sines next."""
        rank, message = 2 if position else 3, "its cosines and sines do not fit its input"
        cos, sin = (site.input(tables + i, [x.dtype], rank) for i in range(2))
        site.require_that(cos.rank == sin.rank == rank, message)
        for a, b in zip(cos.shape, sin.shape, strict=True):
            site.require_equal(a, b, message)
        if position:
            site.require(cos.shape[0] - 1, message)
        else:
            site.require_equal(cos.shape[0], x.shape[0], message)
            site.require_equal(cos.shape[1], x.shape[-2], message)
        return Rotation(site, cos, sin, position, site.attribute(attribute) == 1)

    def rotated(self, x: Tensor) -> Tensor:
        """Add the rotation of heads."""
        return self.site.emit(self.element(x, Coordinate(_TOKENS)), x.dtype, x.shape)

    def element(self, x: Tensor, token: Expr) -> Expr:
        """Return an element of the rotated `x`, at this token and the output's other indices."""
        pairs, channel = self.cos.shape[-1], Coordinate(_CHANNELS)
        self.site.require(x.shape[_CHANNELS] - 2 * pairs, "it rotates more channels than there are")
        if self.is_interleaved:
            is_first = apply("not", channel & 1)
            partner, pair = apply("xor", channel, 1), apply("shift_right", channel, 1)
        else:
            is_first = channel < pairs
            partner = where(is_first, channel + pairs, channel - pairs)
            pair = where(is_first, channel, partner)
        own, other = sample(x, {_TOKENS: token}), sample(x, {_TOKENS: token, _CHANNELS: partner})
        if self.position:
            row = self.position(token)
            is_known = (row >= 0) & (row < self.cos.shape[0])
            row = Guard(row, is_known, f"{self.site.label}: a position is out of range")
            places = {0: row, 1: pair}
        else:
            places = {1: token, 2: pair}
        cos, sin = sample(self.cos, places), sample(self.sin, places)
        turned = apply("fma", own, cos, where(is_first, other * -1.0, other) * sin)
        is_whole = x.shape[_CHANNELS] == 2 * pairs
        return turned if is_whole else where(channel < 2 * pairs, turned, own)


def given_positions(site: Site, position: int, x: Tensor) -> Callable[[Expr], Expr]:
    """Return what looks a token of the heads `x` up in an input of position ids."""
    ids, message = site.input(position, [INT64], 2), "it does not have a position for each token"
    site.require_that(ids.rank == 2, message)
    site.require_equal(ids.shape[0], x.shape[0], message)
    site.require_equal(ids.shape[1], x.shape[_TOKENS], message)
    return lambda token: sample(ids, {1: token})


def _rotate(site: Site, x: Tensor, heads: Tensor, rotation: Rotation) -> Tensor:
    width = site.attribute("rotary_embedding_dim", 0) or heads.shape[_CHANNELS]
    pairs = rotation.cos.shape[-1]
    if isinstance(width, int) and isinstance(pairs, int) and width != 2 * pairs:
        raise Refusal("its tables do not have one angle for each pair of channels that it rotates")
    site.require_equal(
        width, 2 * pairs, "its tables do not have an angle for each pair of channels"
    )
    y = rotation.rotated(heads)
    return y if x.rank == 4 else merge_heads(site, y)


def _onnx_rotary_embedding(site: Site) -> Tensor:
    x = site.input(0, FLOATS)
    heads = split_heads(site, x, site.attribute("num_heads", 0))
    position = given_positions(site, 3, heads) if site.has_input(3) else None
    return _rotate(site, x, heads, Rotation.of(site, heads, 1, position))


def _ort_rotary_embedding(site: Site) -> Tensor:
    x, ids = site.input(0, FLOATS), site.input(1, [INT64])
    count = site.attribute("num_heads", 0)
    if x.rank == 3 and not count:  # a head is as wide as the tables say
        width, pairs = x.shape[2], site.input(2, None, 2).shape[-1]
        if not (isinstance(width, int) and isinstance(pairs, int)):
            raise Refusal("the size of its heads is not fixed")
        count = width // max(2 * pairs, 1)
    heads = split_heads(site, x, count)

    def counted(token: Expr) -> Expr:
        """One number is the position of the first token."""
        return token + (Load(ids, (as_expr(0),)) if ids.rank and ids.data is None else ids)

    if ids.rank < 2:
        site.require_equal(product(ids.shape), 1, "it does not have a position for each token")
    position = counted if ids.rank < 2 else given_positions(site, 1, heads)
    return _rotate(site, x, heads, Rotation.of(site, heads, 2, position))


TRANSLATORS: dict[str, Translator] = {"RotaryEmbedding": _onnx_rotary_embedding}
MICROSOFT_TRANSLATORS: dict[str, Translator] = {"RotaryEmbedding": _ort_rotary_embedding}
