"""GridSample, as loads at computed indices, in the order of ORT's arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxopt.custom_ops.ir.expressions import Expr, Load, apply, as_expr, where
from onnxopt.custom_ops.ir.sizes import Dim
from onnxopt.custom_ops.ir.tensor import FLOATS, Tensor
from onnxopt.passes.translation.cubic import keys_weights
from onnxopt.passes.translation.elementwise import FLOAT_FUNCTIONS
from onnxopt.passes.translation.sampling import require_content, sample
from onnxopt.passes.translation.site import Site, Translator

_MODES = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
_MODES_BEFORE_OPSET_20 = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
_FURTHEST = 2.0**62  # ORT moves a pixel coordinate beyond this, or a NaN, to the lower border
_CUBIC_COEFFICIENT = np.float32(-0.75)


@dataclass(frozen=True)
class _Tap:
    """One pixel along one axis."""

    index: Expr  # which `sample` limits to the axis
    weight: Expr


@dataclass(frozen=True)
class _Axis:
    """A spatial axis of the image."""

    extent: Dim
    aligns_corners: bool
    reflects: bool

    @property
    def borders(self) -> tuple[Expr, Expr]:
        """The pixel coordinates of the grid's -1 and 1."""
        margin = 0.0 if self.aligns_corners else -0.5
        return as_expr(margin), apply("to_float", self.extent) - (1 + margin)

    def taps(self, normalized: Expr, mode: str) -> list[_Tap]:
        """Return the pixels that a coordinate of the grid blends."""
        if self.aligns_corners:
            place = (normalized + 1.0) / 2.0 * apply("to_float", self.extent - 1)
        else:
            place = ((normalized + 1.0) * apply("to_float", self.extent) - 1.0) / 2.0
        place = where(apply("abs", place) <= _FURTHEST, place, self.borders[0])
        if mode == "nearest":
            return [_Tap(self._index(FLOAT_FUNCTIONS["Round"](place), 0), as_expr(1.0))]
        low = apply("floor", place)
        if mode == "linear":
            first, weights = 0, [low + 1.0 - place, place - low]
        else:
            fraction = apply("abs", place - (low - 1.0) - 1.0)
            first, weights = -1, keys_weights(fraction, _CUBIC_COEFFICIENT)
        return [_Tap(self._index(low, step), w) for step, w in enumerate(weights, first)]

    def _index(self, pixel: Expr, step: int) -> Expr:
        if self.reflects:
            return _to_index(self._reflected(pixel + float(step)))
        return _to_index(pixel) + step

    def _reflected(self, place: Expr) -> Expr:
        """It is NaN where the borders coincide, and then any index leads to the only pixel."""
        low, high = self.borders
        is_below, span = place < low, high - low
        beyond = where(is_below, low - place, place - high)
        turns = apply("floor", beyond / span)
        rest, is_odd = beyond - turns * span, apply("floor", turns * 0.5) < turns * 0.5
        mirrored = where(apply("xor", is_below, is_odd), low + rest, high - rest)
        return where(beyond > 0.0, mirrored, place)


def _to_index(pixel: Expr) -> Expr:
    """Convert to int32. What is outside the image stays there, for all four taps."""
    return apply("to_int", apply("saturate", pixel, -4.0, 2.0**31 - 256))


def _total(terms: Sequence[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


def _grid_sample(site: Site) -> Tensor:
    x = site.input(0, FLOATS)
    grid, rank = site.input(1, FLOATS, x.rank), x.rank - 2
    modes = _MODES if site.opset >= 20 else _MODES_BEFORE_OPSET_20
    mode = modes.get(site.attribute("mode"), "") if site.attribute("mode") else "linear"
    padding = site.attribute("padding_mode", "zeros")
    site.require_that(bool(mode), "its mode is not one of its opset")
    site.require_that(padding in ("zeros", "border", "reflection"), "its padding is unknown")
    is_volume = rank == 3 and mode != "cubic"  # ONNX has it from opset 20, and ORT before
    site.require_that(rank == 2 or is_volume, "its mode is not for an input of this rank")
    site.require_equal(grid.rank, x.rank, "its inputs differ in rank")
    site.require_equal(grid.shape[-1], rank, "its grid does not have a coordinate for each axis")
    site.require_equal(x.shape[0], grid.shape[0], "its inputs differ in their batch")
    shape = [*x.shape[:2], *grid.shape[1:-1]]
    require_content(site, x, shape)

    aligns_corners, taps = bool(site.attribute("align_corners", 0)), []
    for axis in range(2, x.rank):  # the grid's coordinates are in the opposite order
        normalized = Load(grid, (0, *range(2, x.rank), as_expr(x.rank - 1 - axis)))
        along = _Axis(x.shape[axis], aligns_corners, reflects=padding == "reflection")
        taps.append(along.taps(normalized, mode))

    def pixel(corner: Sequence[_Tap]) -> Expr:
        indices = {axis: tap.index for axis, tap in enumerate(corner, 2)}
        value = sample(x, indices)
        for axis, index in indices.items() if padding == "zeros" else ():
            value = where((index >= 0) & (index < x.shape[axis]), value, 0.0)
        return value

    def blend(*chosen: _Tap) -> Expr:
        if len(chosen) == rank:
            return pixel(chosen)
        return _total([tap.weight * blend(*chosen, tap) for tap in taps[len(chosen)]])

    corners = list(itertools.product(*taps))
    if mode == "nearest":
        return site.emit(pixel(corners[0]), x.dtype, shape)
    if (rank, mode, padding, aligns_corners) == (2, "linear", "zeros", False):  # ORT's fast path
        terms = [down.weight * across.weight * pixel((down, across)) for down, across in corners]
        return site.emit(_total(terms), x.dtype, shape)
    return site.emit(blend(), x.dtype, shape)


TRANSLATORS: dict[str, Translator] = {"GridSample": _grid_sample}
