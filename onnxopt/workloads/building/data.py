"""Make the data of a tensor, the same on every run."""

from __future__ import annotations

import math
import zlib

import numpy as np

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.workloads.case import Fill, TensorSpec

# Random data repeats after this many elements. It is a prime, so no tile or row lines up with it.
_PERIOD = 4_194_301
# Edge values stay within the start of a tensor, as they would slow a division that is timed.
_EDGE_ELEMENTS = 4096


def generate(name: str, tensor: TensorSpec) -> Array:
    """Return the data of a dense tensor. Where it has no seed, `name` gives one."""
    fill = tensor.fill or _usual_fill(tensor.dtype)
    seed = zlib.crc32(name.encode(errors="replace")) if tensor.seed is None else tensor.seed
    random = np.random.default_rng(seed)
    count = tensor.size if fill.kind in ("linspace", "coordinates") else min(tensor.size, _PERIOD)
    data = np.resize(
        _converted(_draw(fill, count, tensor.dtype, random), tensor.dtype), tensor.size
    )
    if fill.kind == "edges":
        start = data[: min(tensor.size // 8, _EDGE_ELEMENTS)]
        chosen = random.random(start.size) < 0.5
        start[chosen] = random.choice(_edges(tensor.dtype), int(chosen.sum()))
    return data.reshape(tensor.shape)


def integer_range(dtype: str) -> tuple[int, int]:
    """Return the least and the greatest value of a type that is not a float."""
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _usual_fill(dtype: str) -> Fill:
    if dtype.startswith("float"):
        return Fill("normal", (0, 1))
    least, greatest = integer_range(dtype)
    return Fill("randint", (-127, 127) if least else (0, min(greatest, 255)))


def _converted(numbers: Array, dtype: str) -> Array:
    """Real numbers become the nearest integers that the type has."""
    if numbers.dtype.kind == "f" and not dtype.startswith("float"):
        least, greatest = integer_range(dtype)
        numbers = np.clip(np.rint(numbers), least, np.nextafter(greatest + 1.0, 0))
    with np.errstate(over="ignore"):
        return numbers.astype(dtype)


def _draw(fill: Fill, count: int, dtype: str, random: np.random.Generator) -> Array:
    if fill.kind == "cycle":
        return np.array(fill.values, dtype)
    if fill.kind == "wave":
        sine_step, cosine_step, scale, offset = fill.values
        index = np.arange(count)
        wave: Array = (np.sin(index * sine_step) + np.cos(index * cosine_step)) / 2
        return offset + scale * wave
    if fill.kind == "ramp":
        step, modulus, offset = fill.values
        return (np.arange(count) * step + offset) % modulus
    if fill.kind == "coordinates":
        sizes = [max(int(size), 1) for size in fill.values]
        places, rows = math.prod(sizes), math.ceil(count / len(sizes))
        chosen = random.choice(places, rows, replace=rows > places)
        return np.stack(np.unravel_index(chosen, sizes), axis=-1)
    first, second = fill.values
    if fill.kind == "linspace":
        return np.linspace(first, second, count)
    if fill.kind == "randint":
        wide = np.uint64 if dtype == "uint64" else np.int64
        return random.integers(int(first), int(second), count, wide, endpoint=True)
    if fill.kind == "uniform":
        return random.uniform(first, second, count)
    return random.normal(first, second, count)


def _edges(dtype: str) -> Array:
    """Return the special floats, and the corners of hardswish and ReLU6."""
    limits = np.finfo(dtype)
    huge = min(float(limits.max), 1e37)  # beyond it, PyTorch's hardswish overflows on the way
    special = [np.nan, np.inf, -np.inf, 0.0, -0.0, huge, -huge]
    return np.array([*special, limits.smallest_subnormal, -3, 3, 6], dtype)
