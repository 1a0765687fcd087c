"""Read the description of one tensor."""

from __future__ import annotations

import math
from dataclasses import replace

from onnxopt.workloads.building.views import Strided
from onnxopt.workloads.case import DTYPES, Shape, StatedOutput, TensorSpec
from onnxopt.workloads.messages import located
from onnxopt.workloads.reading import fills, limits
from onnxopt.workloads.reading.fields import SCHEMAS, Field, Keys

# Where a spec gives none: values in a file are rounded, and so is the arithmetic that made them.
_USUAL_TOLERANCES = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-5}


def read_input(field: Field, default_dtype: str) -> TensorSpec:
    """Read an input. With no `default_dtype` it must name its own."""
    keys = field.record(SCHEMAS["input"])
    if not default_dtype and "dtype" not in keys:
        raise field.error("the key 'dtype' is missing")
    dtype = keys["dtype"].choice(DTYPES) if "dtype" in keys else default_dtype
    shape = _shape(keys["shape"])
    strides = _strides(keys["strides"], shape) if "strides" in keys else None
    seed = keys["seed"].integer(0, 2**64 - 1) if "seed" in keys else None
    stored = Strided.of(shape, strides).storage_shape if strides else shape
    fill = fills.read_fill(field, keys, dtype, math.prod(stored))
    is_fed = keys["fed"].boolean() if "fed" in keys else None
    return TensorSpec(dtype, shape, strides, fill, seed, is_fed)


def read_output(field: Field) -> TensorSpec:
    """Read a declared output, and its values if it states them."""
    keys = field.record(SCHEMAS["output"])
    is_strict = not field.document.is_published
    if "dist" in keys and is_strict:
        keys["dist"].choice(["empty"])
    tensor = TensorSpec(keys["dtype"].choice(DTYPES), _shape(keys["shape"]))
    if "data" not in keys:
        return tensor
    stated = replace(tensor, fill=fills.read_data(keys["data"], tensor.dtype, tensor.size))
    if stated.is_stated:
        return stated
    if is_strict:
        raise keys["data"].error("fillFloat32 does not fix the values of an output")
    field.document.ignored["fillFloat32 as an output"] = None
    return tensor


def read_stated(field: Field, tensor: TensorSpec, case: Keys) -> StatedOutput:
    """Give an output its own tolerances, or else those among the keys of its `case`."""
    keys = {**case, **field.entries()}
    if "allowNaN" in keys:
        keys["allowNaN"].boolean()  # a NaN is right just where one is stated, with or without it
    given = {key: keys[key].amount() for key in ("tolerance", "relTolerance") if key in keys}
    usual = 0 if given else _USUAL_TOLERANCES.get(tensor.dtype, 0)
    return StatedOutput(tensor, given.get("tolerance", usual), given.get("relTolerance", usual))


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
