"""Anchor ops that turn a scatter into a gather, whose result depends on no order of threads.

A *place* is what one row of the indices names: a slice of the data, counted in row-major order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from onnxopt.custom_ops.ir.anchors import Anchor
from onnxopt.custom_ops.ir.sizes import Shape


@dataclass(frozen=True, eq=False)
class ScatterIndex(Anchor):
    """For each place, the number of the last update that goes there, from 1, or else 0.

    The input has a row for each update, which indexes axes of these `extents`. An index that is out
    of range fails the run with `message`. It takes no epilogue.

    With `links`, the updates are numbered from the last, so each place has its first. The places
    are then followed by an entry for each number: that of the next update of the same place.
    """

    kind = "scatter index"
    extents: Shape
    message: str
    links: bool = False


@dataclass(frozen=True, eq=False)
class ScatterReduce(Anchor):
    """Each place of the data, reduced with its updates in their order.

    The inputs are the data and the updates, as matrices, and a `ScatterIndex` with links. The first
    `axes` of the output count the places.
    """

    kind = "scatter reduce"
    reduction: Literal["add", "mul", "min", "max"]
    axes: int

    def __str__(self) -> str:
        return f"scatter {self.reduction}"
