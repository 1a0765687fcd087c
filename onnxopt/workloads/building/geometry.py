"""Check shapes that ONNX's inference lets pass, most of all those of convolutions and MatMuls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.graph import Operand
from onnxopt.workloads.building.signature import Arguments, Axis
from onnxopt.workloads.case import Shape


def per_axis(name: str, values: Sequence[int], count: int) -> Shape:
    """Return an attribute with `count` values, where a single one stands for all."""
    if len(values) not in (1, count):
        raise InvalidInputError(f"attrs.{name}: expected {count} values, got {len(values)}")
    return tuple(values) * (count // len(values))


def window_attributes(given: Arguments, rank: int) -> dict[str, Any]:
    """Return a convolution's or pool's attributes, with a value for each of `rank` axes."""
    if rank < 1:
        raise InvalidInputError("expected an input with a batch, channels and further axes")
    attributes = dict(given)
    for name in ("strides", "dilations", "kernel_shape", "output_padding", "pads"):
        if name in given:
            attributes[name] = per_axis(name, given[name], 2 * rank if name == "pads" else rank)
    if given["auto_pad"] == "NOTSET":
        del attributes["auto_pad"]
    elif any(attributes.pop("pads", ())):
        raise InvalidInputError("attrs: expected either pads or auto_pad, got both")
    return attributes


def check_shape(name: str, tensor: Operand | None, expected: Shape) -> None:
    """Check an input, if the case gives it."""
    if tensor and tensor.shape != expected:
        raise InvalidInputError(
            f"inputs.{name}.shape: expected {list(expected)}, got {list(tensor.shape)}"
        )


def check_scales(name: str, scales: Shape, x: Shape, axis: int, block: int) -> None:
    """Check the shape of scales or zero points for each index, or each block, of an axis."""
    if not -len(x) <= axis < len(x):
        raise InvalidInputError(f"inputs.{name}.shape: expected [1], as x has no axis {axis}")
    expected = [x[axis]]
    if block:
        expected = list(x)
        expected[axis] = math.ceil(x[axis] / block)
    if list(scales) != expected:
        raise InvalidInputError(
            f"inputs.{name}.shape: expected [1] or {expected}, got {list(scales)}"
        )


def spatial_rank(x: Shape, w: Shape) -> int:
    """Return the number of axes that a convolution slides along."""
    if not 3 <= len(x) <= 5 or len(w) != len(x) or 0 in (*x[1:], *w):
        raise InvalidInputError(
            "expected an input and weights of the same rank, from 3 to 5, and not empty; "
            f"got {list(x)} and {list(w)}"
        )
    return len(x) - 2


@dataclass(frozen=True)
class ConvolutionSizes:
    """The sizes of a convolution, with pads in ONNX's order: every start, then every end."""

    x: Shape
    w: Shape
    groups: int
    dilations: Shape
    pads: Shape
    transposed: bool = False

    @property
    def channels(self) -> int:
        """The number of output channels."""
        return self.w[1] * self.groups if self.transposed else self.w[0]

    @property
    def least_sizes(self) -> Shape:
        """The smallest input, by spatial axis, that surely gives an output."""
        rank = len(self.dilations)
        reach = [(size - 1) * d + 1 for size, d in zip(self.w[2:], self.dilations, strict=True)]
        padding = [self.pads[axis] + self.pads[axis + rank] for axis in range(rank)]
        margins = [covered - padded for covered, padded in zip(reach, padding, strict=True)]
        return tuple(2 - margin if self.transposed else margin for margin in margins)

    def depth(self, strides: Shape) -> float:
        """Return how many products an output sums, on average."""
        depth = math.prod(self.w) / self.channels
        if self.transposed:
            return depth / min(math.prod(strides), math.prod(self.w[2:]))
        return depth

    def check_channels(self) -> None:
        expected = self.w[0] if self.transposed else self.w[1] * self.groups
        if self.w[0] % self.groups or self.x[1] != expected:
            groups = "1 group" if self.groups == 1 else f"{self.groups} groups"
            raise InvalidInputError(
                f"an input with {self.x[1]} channels does not fit weights {list(self.w)} "
                f"in {groups}"
            )

    def check_fit(self) -> None:
        if any(size < least for size, least in zip(self.x[2:], self.least_sizes, strict=True)):
            raise InvalidInputError(
                f"an input {list(self.x)} is too small for the kernel {list(self.w[2:])} "
                f"with pads {list(self.pads)}"
            )

    def operations(self, output: Shape) -> int:
        return 2 * math.prod(self.x if self.transposed else output) * math.prod(self.w[1:])

    def axes(self, name: str) -> list[Axis]:
        """Return the batch and the spatial axes, which keep a border and an interior."""
        spatial = enumerate(self.least_sizes, 2)
        return [Axis(((name, 0),), 1), *(Axis(((name, i),), max(n, 1) + 4) for i, n in spatial)]


def check_matmul(a: Shape, depth: int) -> None:
    """Check that the rows of `a` are as long as the weights' columns."""
    if not a or a[-1] != depth:
        raise InvalidInputError(f"an input {list(a)} does not fit weights of depth {depth}")


def row_axes(name: str, shape: Shape) -> list[Axis]:
    """Return the axes that make up the rows of a MatMul."""
    return [Axis(((name, axis),), 2) for axis in range(len(shape) - 1)]
