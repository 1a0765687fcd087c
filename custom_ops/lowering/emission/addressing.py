"""From a kernel's indices to the coordinates, pointers and masks of a tensor's elements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnxopt.custom_ops.ir.sizes import Dim, Shape, is_nonnegative, product, terms
from onnxopt.custom_ops.lowering.emission.draft import Tiling
from onnxopt.custom_ops.lowering.emission.plan_builder import Integer, Pointer
from onnxopt.custom_ops.lowering.emission.program import Name, Program
from onnxopt.custom_ops.lowering.memory.views import VECTOR_BYTES, View, merge_axes


@dataclass(frozen=True)
class Addressing:
    """Writes the index arithmetic for a kernel's output of `shape`, or for a `part` of that."""

    program: Program
    tiling: Tiling
    shape: Shape
    parts: tuple[tuple[int, Dim, Dim], ...] = ()  # each axis that is cut, its start and its extent

    def part(self, starts: Shape, shape: Shape) -> Addressing:
        """Return the addressing of a tensor of `shape`, whose first element lies at `starts`."""
        axes = zip(range(len(shape)), starts, shape, strict=True)
        return replace(self, parts=tuple(cut for cut in axes if cut[1:] != (0, self.shape[cut[0]])))

    @property
    def column_axes(self) -> tuple[int, ...]:
        return self.tiling.column_axes

    @property
    def column_extent(self) -> Dim:
        """The number of real columns, of the whole output where they merge several axes."""
        extents = {axis: extent for axis, _, extent in self.parts if (axis,) == self.column_axes}
        return product(extents.get(axis, self.shape[axis]) for axis in self.column_axes)

    def address(
        self, view: View, strides: Mapping[int, Dim], *, whole_tile: bool, period: Dim | None = None
    ) -> tuple[Name, tuple[bool, bool]]:
        """Return the pointers for `strides` along the output's axes.

        Beside them, tell whether they vary with the rows and with the columns. With a `period`,
        the view starts again after that many rows.
        """
        pointers = self.program.shared_argument(replace(Pointer.to(view), offset=0))
        start = view.offset - sum(first * strides.get(axis, 0) for axis, first, _ in self.parts)
        if start != 0:
            pointers = self.program.emit("add", pointers, self._variable(start, long=True))
        varies = {}
        for index, axes in self.tiling.indices.items():
            runs = merge_axes([self.shape[a] for a in axes], [strides.get(a, 0) for a in axes])
            is_inner = index == "columns" and axes == (view.inner_axis,)
            if not runs and index != "images" and (whole_tile or is_inner):
                # Only index 0 is live, so any stride will do that keeps the vectors aligned.
                runs = [(1, 1 if index == "columns" else VECTOR_BYTES)]
            extents = [extent for extent, _ in runs]
            for position, (_, stride) in enumerate(runs):
                if stride != 0 or whole_tile:
                    digit = self._digit(index, extents, position)
                    if index == "rows" and period is not None:
                        digit = self.program.emit("remainder", digit, self._size(period))
                    pointers = self.offset(pointers, view, digit, stride)
            varies[index] = any(stride != 0 for _, stride in runs)
        # An image is always a real one, but in a prologue `live` also tells the real columns.
        return pointers, (varies["rows"], varies["columns"])

    def row_period(self, view: View) -> Dim | None:
        """Return a view's number of rows, if broadcasting it to the output can only repeat them.

        Its rows then lie evenly, and its shape is the output's but for a dynamic outermost axis.
        """
        axes = self.tiling.row_axes
        if self.parts or len(axes) < 2 or len(view.shape) != len(self.shape):
            return None
        differing = {axis for axis, size in enumerate(view.shape) if size != self.shape[axis]}
        if isinstance(view.shape[axes[0]], int) or not differing <= {axes[0]}:
            return None
        match merge_axes([view.shape[a] for a in axes], [view.strides[a] for a in axes]):
            case [(rows, stride)] if stride != 1:  # a remainder would break up vector loads
                return rows
        return None

    def offset(self, pointers: Name, view: View, index: Name, stride: Dim) -> Name:
        """Return the pointers `index` strides on."""
        emit = self.program.emit
        if stride != 1:
            length = view.storage.length
            if not isinstance(length, int) or length >= 2**30:
                index = emit("to_long", index)
            index = emit("mul", index, self._size(stride, long=True))
        return emit("add", pointers, index)

    def coordinate(self, axis: int, *, long: bool = False) -> Name:
        """Return each element's index along an axis of the whole output, as int32 or int64."""
        cast = "to_long" if long else "to_int"
        for index, axes in self.tiling.indices.items():
            if axis in axes:
                extents = [self.shape[other] for other in axes]
                return self.program.emit(cast, self._digit(index, extents, axes.index(axis)))
        zero = self.program.emit("mul", "rows", 0)
        return self.program.emit(cast, zero) if long else zero

    def mask(self, *, by_rows: bool, columns: Dim | None, always: bool = False) -> Name | None:
        """Return where an access is real, if it varies by rows and covers this many `columns`.

        That is None if it is real everywhere. With `always`, the mask has the tile's whole shape.
        """
        emit, reach = self.program.emit, self.tiling.column_reach
        conditions: list[Name] = ["live"] if by_rows else []
        first_column: Dim = 0
        for axis, start, extent in self.parts:
            if (axis,) == self.column_axes:
                first_column = start
            else:
                if axis in self.column_axes:  # the part's columns are spread among the others
                    columns = self.column_extent
                coordinate = self.coordinate(axis)
                conditions.append(emit("less_equal", self._size(start), coordinate))
                conditions.append(emit("less", coordinate, self._size(start + extent)))
        if columns is not None:
            end = first_column + columns
            if first_column != 0:
                conditions.append(emit("less_equal", self._size(first_column), "columns"))
            if always or reach is None or not is_nonnegative(end - reach):
                conditions.append(emit("less", "columns", self._size(end, long=True)))
        mask = conditions[0] if conditions else None
        for condition in conditions[1:]:
            assert mask
            mask = emit("and", mask, condition)
        return mask

    def _digit(self, index: Name, extents: Sequence[Dim], position: int) -> Name:
        """Return the coordinate along one of the axes, of these extents, that `index` merges."""
        if (inner := product(extents[position + 1 :])) != 1:
            index = self.program.emit("quotient", index, self._size(inner))
        if product(extents[:position]) != 1:
            index = self.program.emit("remainder", index, self._size(extents[position]))
        return index

    def _size(self, size: Dim, *, long: bool = False) -> Name:
        """Known sizes are literals, from which the compiler learns the alignment."""
        return size if isinstance(size, int) else self._variable(size, long=long)

    def _variable(self, size: Dim, *, long: bool) -> Name:
        """Return a size as an argument times a literal, which keeps its alignment known."""
        factor = math.gcd(VECTOR_BYTES, *(coefficient for _, coefficient in terms(size)))
        argument = Integer(size // factor, "i64" if long else "i32", hints_alignment=False)
        value = self.program.shared_argument(argument)
        return value if factor == 1 else self.program.emit("mul", value, factor)
