"""Read the description of one tensor."""

from __future__ import annotations

import math

import numpy as np

from onnxopt.workloads.building.views import Strided
from onnxopt.workloads.case import DTYPES, Fill, Shape, TensorSpec
from onnxopt.workloads.messages import located
from onnxopt.workloads.reading import limits
from onnxopt.workloads.reading.fields import Field

# The keys that each distribution takes beside its seed.
DISTRIBUTIONS = {
    "randint": ("min", "max"),
    "uniform": ("min", "max"),
    "normal": ("mean", "std"),
    "edges": ("mean", "std"),
}
_PARAMETERS = ("min", "max", "mean", "std")
INPUT_KEYS = ("dtype", "shape", "strides", "data", "dist", "seed", *_PARAMETERS)
OUTPUT_KEYS = ("dtype", "shape", "dist")


def read_input(field: Field, default_dtype: str) -> TensorSpec:
    """Read an input. With no `default_dtype` it must name its own."""
    keys = field.record(INPUT_KEYS, ["shape"] if default_dtype else ["shape", "dtype"])
    dtype = keys["dtype"].choice(DTYPES) if "dtype" in keys else default_dtype
    shape = _shape(keys["shape"])
    strides = _strides(keys["strides"], shape) if "strides" in keys else None
    seed = keys["seed"].integer(0, 2**64 - 1) if "seed" in keys else None
    if "data" in keys and "dist" in keys:
        raise field.error("expected either data or dist, got both")
    dist = keys["dist"].choice(DISTRIBUTIONS) if "dist" in keys else ""
    for key in _PARAMETERS:
        if key in keys and key not in DISTRIBUTIONS.get(dist, ()):
            takers = " or ".join(name for name, taken in DISTRIBUTIONS.items() if key in taken)
            raise keys[key].error(f"belongs to the dist {takers}")
    fill = None
    if "data" in keys:
        stored = Strided.of(shape, strides).storage_shape if strides else shape
        fill = _listed(keys["data"], dtype, math.prod(stored))
    elif dist:
        fill = _random(keys, dist, dtype)
    return TensorSpec(dtype, shape, strides, fill, seed)


def read_output(field: Field) -> TensorSpec:
    """Read a declared output."""
    keys = field.record(OUTPUT_KEYS, ["dtype", "shape"])
    if "dist" in keys:
        keys["dist"].choice(["empty"])
    return TensorSpec(keys["dtype"].choice(DTYPES), _shape(keys["shape"]))


def _shape(field: Field) -> Shape:
    shape = tuple(size.integer(0, limits.ELEMENTS) for size in field.items(limits.RANK))
    if math.prod(size or 1 for size in shape) > limits.ELEMENTS:
        raise field.error(f"has more than the limit of {limits.ELEMENTS:,} elements")
    return shape


def _strides(field: Field, shape: Shape) -> Shape | None:
    strides = tuple(stride.integer(0, limits.ELEMENTS) for stride in field.items(limits.RANK))
    if len(strides) != len(shape):
        raise field.expected(f"one stride for each of the {len(shape)} axes")
    with located(field.where):
        view = Strided.of(shape, strides)
    if math.prod(view.storage_shape) > limits.ELEMENTS:
        raise field.error(f"span more than the limit of {limits.ELEMENTS:,} elements")
    return None if view.is_dense else strides


def _range(dtype: str) -> tuple[int, int]:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _element(field: Field, dtype: str) -> float:
    if dtype == "bool" and isinstance(field.value, bool):
        return field.value
    if not dtype.startswith("float"):
        return field.integer(*_range(dtype))
    if float(np.finfo(dtype).max) < abs(field.number()) < math.inf:
        raise field.expected(f"a number that fits {dtype}")
    return field.number()


def _listed(field: Field, dtype: str, size: int) -> Fill:
    kind = field.record(("kind", "value", "values"), ["kind"])["kind"]
    if kind.choice(("constant", "values", "cycle")) == "constant":
        return Fill(
            "cycle", (_element(field.record(("kind", "value"), ["value"])["value"], dtype),)
        )
    values = field.record(("kind", "values"), ["values"])["values"]
    elements = _elements(values, dtype, least=min(size, 1))
    if kind.value == "values" and len(elements) != size:
        raise values.expected(f'{size} values (the kind "cycle" repeats fewer)')
    return Fill("cycle", elements)


def _elements(field: Field, dtype: str, least: int) -> tuple[float, ...]:
    """Read a list. Plain numbers within range, of which there may be many, are taken at once."""
    is_float = dtype.startswith("float")
    if isinstance(field.value, list) and field.value:
        kinds = {int, float} if is_float else {int}
        low, high = (-65504, 65504) if is_float else _range(dtype)
        if all(type(item) in kinds and low <= item <= high for item in field.value):
            field.allowance.spend(len(field.value))
            return tuple(field.value)
    return tuple(_element(item, dtype) for item in field.items(least=least))


def _random(keys: dict[str, Field], dist: str, dtype: str) -> Fill:
    is_float = dtype.startswith("float")
    if dist != "randint" and not is_float:
        raise keys["dist"].expected(f'"randint" for {dtype}')

    def parameter(key: str, default: float) -> float:
        if key not in keys:
            return default
        if dist == "randint" and is_float:
            return keys[key].integer(-2048, 2048)  # every float type holds these exactly
        if not abs(_element(keys[key], dtype)) < 1e38:
            raise keys[key].expected("a finite number")
        return _element(keys[key], dtype)

    if dist in ("normal", "edges"):
        mean, deviation = parameter("mean", 0), parameter("std", 1)
        if deviation < 0:
            raise keys["std"].expected("a number that is not negative")
        return Fill("normal" if dist == "normal" else "edges", (mean, deviation))
    widest = (0, 1) if is_float else _range(dtype)
    low, high = parameter("min", widest[0]), parameter("max", widest[1])
    if low > high:
        raise keys["dist"].error(f"min is {low}, expected at most max, which is {high}")
    return Fill("randint" if dist == "randint" else "uniform", (low, high))
