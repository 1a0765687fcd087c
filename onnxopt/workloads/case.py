"""A case as plain data, whichever kind of file described it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from onnxopt.errors import InvalidInputError

DTYPES = (
    "float16",
    "float32",
    "float64",
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
)
KNOBS = ("DP4A_DIRECT_SPATIAL_TILE", "DP4A_DIRECT_OC_TILE", "DP4A_DIRECT_IC_TILE")
# What each type of metric reports per second, and how many of the counted things make one unit.
METRIC_UNITS = {"gflops": ("GFLOP/s", 1e9), "bandwidth": ("GB/s", 1e9), "rate": ("1/s", 1.0)}

Shape = tuple[int, ...]
Tile = tuple[int, int, int]


class UnsupportedFormError(InvalidInputError):
    """A valid call that we build no model for. A log counts these; in a spec it is an error."""

    def __init__(self, form: str) -> None:
        super().__init__(f"no model is built for a call {form}")
        self.form = form


@dataclass(frozen=True)
class Fill:
    """A tensor's data.

    `values` are those to repeat (cycle), the two ends (linspace, randint, uniform), the mean and
    the deviation (normal, edges), two frequencies, a scale and an offset (wave), a step, a
    modulus and an offset (ramp), or the sizes of the axes into which distinct `coordinates` point.
    """

    kind: Literal[
        "cycle", "linspace", "randint", "uniform", "normal", "edges", "wave", "ramp", "coordinates"
    ]
    values: tuple[float, ...]


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that does not exist yet. Its operator chooses what is left as None."""

    dtype: str
    shape: Shape
    strides: Shape | None = None  # in elements; None where it is dense and row-major
    fill: Fill | None = None
    seed: int | None = None
    is_fed: bool | None = None  # whether it is an input of the model, and else a constant

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def is_stated(self) -> bool:
        """Tell whether the spec fixes every element, whichever program makes them."""
        return not self.size or (self.fill is not None and self.fill.kind in ("cycle", "linspace"))


@dataclass(frozen=True)
class StatedOutput:
    """The values of an output, and how far a result may lie from them."""

    tensor: TensorSpec
    tolerance: float
    relative_tolerance: float


Attribute = bool | int | float | str | tuple[float, ...] | tuple[str, ...]


@dataclass(frozen=True)
class Call:
    """One operator of a case. `attrs` holds its defaults too."""

    op: str
    inputs: dict[str, TensorSpec]
    attrs: dict[str, Attribute]
    outputs: dict[str, int] = field(default_factory=dict)  # the position of each that is declared


@dataclass(frozen=True)
class ModelFile:
    """A whole model, and those of its inputs that the case describes."""

    path: Path
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


@dataclass(frozen=True)
class Metric:
    """An `amount` of work in one run, to be reported per second."""

    name: str
    type: str
    amount: float


@dataclass(frozen=True)
class Case:
    """A workload: a chain of calls, each reading the result of the one before, or a model."""

    spec: str
    name: str
    work: tuple[Call, ...] | ModelFile
    preset: str = ""
    tags: tuple[str, ...] = ()
    metrics: tuple[Metric, ...] = ()
    tiles: tuple[Tile, ...] = ()  # what `--tune` sweeps
    stated: dict[str, StatedOutput] = field(default_factory=dict)
    error: str = ""  # why a case of a published file has no work


@dataclass(frozen=True)
class Spec:
    """The cases of one or more files."""

    cases: tuple[Case, ...]
    left_out: dict[str, int] = field(default_factory=dict)  # rows that made no case, by cause
    repeats: int = 0  # rows that share the case of an earlier one
    ignored: tuple[str, ...] = ()  # what the files hold for another runtime


def shape_text(shape: Iterable[object]) -> str:
    """Return a shape as names and reports show it."""
    return "x".join(map(str, shape)) or "scalar"
