"""Make the data of a tensor, the same on every run."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import numpy.typing as npt

from onnxopt.workloads.case import Fill, TensorSpec

Array = npt.NDArray[Any]

# Random data repeats after this many elements. It is a prime, so no tile or row lines up with it.
_PERIOD = 4_194_301
# Edge values stay within the start of a tensor, as they would slow a division that is timed.
_EDGE_ELEMENTS = 4096


def generate(name: str, tensor: TensorSpec) -> Array:
    """Return the data of a dense tensor. Where it has no seed, `name` gives one."""
    fill = tensor.fill or _usual_fill(tensor.dtype)
    seed = zlib.crc32(name.encode(errors="replace")) if tensor.seed is None else tensor.seed
    random = np.random.default_rng(seed)
    period = _draw(fill, min(tensor.size, _PERIOD), tensor.dtype, random)
    with np.errstate(over="ignore"):
        data = np.resize(period.astype(tensor.dtype), tensor.size)
    if fill.kind == "edges":
        start = data[: min(tensor.size // 8, _EDGE_ELEMENTS)]
        chosen = random.random(start.size) < 0.5
        start[chosen] = random.choice(_edges(tensor.dtype), int(chosen.sum()))
    return data.reshape(tensor.shape)


def _usual_fill(dtype: str) -> Fill:
    if dtype.startswith("float"):
        return Fill("normal", (0, 1))
    return Fill("randint", {"bool": (0, 1), "uint8": (0, 255)}.get(dtype, (-127, 127)))


def _draw(fill: Fill, count: int, dtype: str, random: np.random.Generator) -> Array:
    if fill.kind == "cycle":
        return np.array(fill.values, dtype)
    first, second = fill.values
    if fill.kind == "randint":
        return random.integers(int(first), int(second), count, endpoint=True)
    if fill.kind == "uniform":
        return random.uniform(first, second, count)
    return random.normal(first, second, count)


def _edges(dtype: str) -> Array:
    """Return the special floats, and the corners of hardswish and ReLU6."""
    limits = np.finfo(dtype)
    huge = min(float(limits.max), 1e37)  # beyond it, PyTorch's hardswish overflows on the way
    special = [np.nan, np.inf, -np.inf, 0.0, -0.0, huge, -huge]
    return np.array([*special, limits.smallest_subnormal, -3, 3, 6], dtype)
