"""PTX's types as NumPy's, and the error of a kernel that goes wrong."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from onnxopt.errors import OnnxOptError

Values = npt.NDArray[Any]
"""A value for each thread of a batch: [blocks, threads], or 1 along an axis where all are equal.

Most of a kernel's address arithmetic is the same in every block, and is thus done once.
"""
Mask = Values | None
"""Some of a batch's threads, or None for all."""
Type = np.dtype[Any]

BOOL, U8, U16, U32, U64 = map(np.dtype, ("?", "u1", "u2", "u4", "u8"))
S32, S64, F16, F32, F64 = map(np.dtype, ("i4", "i8", "f2", "f4", "f8"))
UNSIGNED: dict[int, Type] = {1: U8, 2: U16, 4: U32, 8: U64}
CHUNKS: dict[int, Type] = {**UNSIGNED, 16: np.dtype("c16")}  # types that only carry so many bytes
WARP = 32


class SimulationError(OnnxOptError):
    """A kernel's code is damaged or unknown, or does what a GPU would refuse or leave to chance."""


@functools.cache
def type_of(name: str) -> Type:
    """Return the NumPy type of one such as "s32". Untyped bits are unsigned."""
    if name == "pred":
        return BOOL
    kind = {"b": "u", "u": "u", "s": "i", "f": "f"}[name[0]]
    return np.dtype(f"{kind}{int(name[1:]) // 8}")


def reinterpret(values: Values, dtype: Type) -> Values:
    """Return the same bits as another type, cut short or extended as their own type says."""
    if values.itemsize != dtype.itemsize:
        if values.dtype.kind == "f":
            values = values.view(UNSIGNED[values.itemsize])
        values = values.astype(UNSIGNED[dtype.itemsize])
    return values.view(dtype)


def split(values: Values, dtype: Type) -> Values:
    """Return each value's narrower parts along a new last axis, the lowest first."""
    return values[..., None].view(dtype)


def join(parts: list[Values]) -> Values:
    """Return values that hold the bits of all these, the lowest first."""
    if len(parts) == 1:
        return parts[0].view(CHUNKS[parts[0].itemsize])
    joined = np.empty((*np.broadcast(*parts).shape, len(parts)), parts[0].dtype)
    for index, part in enumerate(parts):
        joined[..., index] = part
    return joined.view(CHUNKS[joined.itemsize * len(parts)])[..., 0]


def both(mask: Mask, condition: Values) -> Values:
    """Return the threads of `mask` for which a condition holds."""
    return condition if mask is None else mask & condition


def select(mask: Mask, *arrays: Values) -> list[Values]:
    """Return the elements of each array at the threads of `mask`, flat and in step."""
    if mask is None:
        return [array.reshape(-1) for array in np.broadcast_arrays(*arrays)]
    chosen, *whole = np.broadcast_arrays(mask, *arrays)
    return [array[chosen] for array in whole]
