"""Read how a tensor gets its data: listed under `data`, or drawn from a `dist`."""

from __future__ import annotations

import math

import numpy as np

from onnxopt.workloads.building.data import integer_range
from onnxopt.workloads.case import Fill
from onnxopt.workloads.reading.fields import SCHEMAS, Field, Keys

# The keys that each distribution takes beside its seed.
DISTRIBUTIONS = {
    "randint": ("min", "max"),
    "uniform": ("min", "max", "scale", "offset", "signed"),
    "normal": ("mean", "std", "scale", "offset"),
    "edges": ("mean", "std"),
    "constant": ("value",),
    "linearMod": ("step", "mod", "offset"),
    "empty": (),
}
_PARAMETERS = dict.fromkeys(key for keys in DISTRIBUTIONS.values() for key in keys)
_DATA_FORMS = [form for form in SCHEMAS["data"]["anyOf"] if "properties" in form]
DATA_KINDS = {kind: form for form in _DATA_FORMS for kind in form["properties"]["kind"]["enum"]}
_ANY_DATA = {"properties": [k for f in _DATA_FORMS for k in f["properties"]], "required": ["kind"]}
_LARGEST_HALF = 65504
_LARGEST_STEP = 2**31


def read_fill(tensor: Field, keys: Keys, dtype: str, size: int) -> Fill | None:
    """Return the data of a tensor that stores `size` elements, or None if it names none."""
    if "data" in keys and "dist" in keys:
        raise tensor.error("expected either data or dist, got both")
    dist = keys["dist"].choice(DISTRIBUTIONS) if "dist" in keys else _implied_dist(keys)
    for key in _PARAMETERS:
        if key in keys and key not in DISTRIBUTIONS.get(dist, ()):
            if not tensor.document.is_published:
                takers = " or ".join(name for name, taken in DISTRIBUTIONS.items() if key in taken)
                raise keys[key].error(f"belongs to the dist {takers}")
            tensor.document.ignored[key] = None
    if "data" in keys:
        return read_data(keys["data"], dtype, size)
    return _drawn(tensor, keys, dist, dtype) if dist else None


def _implied_dist(keys: Keys) -> str:
    if "data" in keys:
        return ""
    if keys.keys() & {"min", "max"}:
        return "uniform"
    return "normal" if keys.keys() & {"scale", "offset"} else ""


def read_data(field: Field, dtype: str, size: int) -> Fill:
    """Read the value of a key `data`."""
    kind = field.record(_ANY_DATA)["kind"].choice(DATA_KINDS)
    keys = field.record(DATA_KINDS[kind])
    match kind:
        case "constant":
            return Fill("cycle", (_element(keys["value"], dtype),))
        case "linspace":
            return Fill("linspace", (_finite(keys, "start", 0), _finite(keys, "end", 0)))
        case "fillFloat32":
            defaults = {"sinStep": 0.13, "cosStep": 0.29, "scale": 1, "offset": 0}
            return Fill("wave", tuple(_finite(keys, *default) for default in defaults.items()))
    elements = _elements(keys["values"], dtype, least=min(size, 1))
    if kind == "values" and len(elements) != size:
        raise keys["values"].expected(f'{size} values (the kind "cycle" repeats fewer)')
    return Fill("cycle", elements)


def _element(field: Field, dtype: str) -> float:
    if dtype == "bool" and isinstance(field.value, bool):
        return field.value
    if not dtype.startswith("float"):
        return field.integer(*integer_range(dtype))
    number = field.number()
    with np.errstate(over="ignore"):
        if math.isfinite(number) and np.isinf(np.array(float(number), dtype)):
            raise field.expected(f"a number that fits {dtype}")
    return number


def _elements(field: Field, dtype: str, least: int) -> tuple[float, ...]:
    """Read a list. Plain numbers within range, of which there may be many, are taken at once."""
    is_float = dtype.startswith("float")
    if isinstance(field.value, list) and field.value:
        kinds = {int, float} if is_float else {int}
        low, high = (-_LARGEST_HALF, _LARGEST_HALF) if is_float else integer_range(dtype)
        if all(type(item) in kinds and low <= item <= high for item in field.value):
            field.document.spend(len(field.value))
            return tuple(field.value)
    return tuple(_element(item, dtype) for item in field.items(least=least))


def _finite(keys: Keys, key: str, default: float) -> float:
    if key not in keys:
        return default
    if not abs(keys[key].number()) < 1e38:
        raise keys[key].expected("a finite number")
    return keys[key].number()


def _integer(keys: Keys, key: str, default: int, low: int, high: int) -> int:
    return keys[key].integer(low, high) if key in keys else default


def _drawn(tensor: Field, keys: Keys, dist: str, dtype: str) -> Fill:
    is_float = dtype.startswith("float")
    match dist:
        case "empty":
            return Fill("cycle", (0,))
        case "constant":
            if "value" not in keys:
                raise tensor.error("the key 'value' is missing")
            return Fill("cycle", (_element(keys["value"], dtype),))
        case "linearMod":
            if "mod" not in keys:
                raise tensor.error("the key 'mod' is missing")
            step = _integer(keys, "step", 1, -_LARGEST_STEP, _LARGEST_STEP)
            offset = _integer(keys, "offset", 0, -_LARGEST_STEP, _LARGEST_STEP)
            return Fill("ramp", (step, keys["mod"].integer(1, 2**62), offset))
        case "edges" if not is_float:
            raise keys["dist"].expected(f'"randint" for {dtype}')
        case "normal" | "edges":
            mean = _finite(keys, "mean", _finite(keys, "offset", 0))
            deviation = _finite(keys, "std", abs(_finite(keys, "scale", 1)))
            if deviation < 0:
                raise keys["std"].expected("a number that is not negative")
            return Fill("normal" if dist == "normal" else "edges", (mean, deviation))
        case "uniform" if is_float or keys.keys() & {"scale", "offset"}:
            return _bounded(tensor, Fill("uniform", _interval(keys)))
    if is_float:  # every float type holds these integers exactly
        low, high = (_integer(keys, *end, -2048, 2048) for end in (("min", 0), ("max", 1)))
        return _bounded(tensor, Fill("randint", (low, high)))
    least, greatest = integer_range(dtype)
    left_out = int(dist == "uniform")  # its `max` is the first integer that is not drawn
    low = _integer(keys, "min", least, least, greatest)
    end = _integer(keys, "max", greatest + left_out, least, greatest + left_out)
    return _bounded(tensor, Fill("randint", (low, end - left_out if end > low else end)))


def _interval(keys: Keys) -> tuple[float, float]:
    low, high = 0.0, 1.0
    if keys.keys() & {"scale", "offset"}:
        scale, offset = abs(_finite(keys, "scale", 1)), _finite(keys, "offset", 0)
        is_signed = keys["signed"].boolean() if "signed" in keys else True
        low, high = offset - scale if is_signed else offset, offset + scale
    return _finite(keys, "min", low), _finite(keys, "max", high)


def _bounded(tensor: Field, fill: Fill) -> Fill:
    low, high = fill.values
    if low > high:
        raise tensor.error(f"min is {low}, expected at most max, which is {high}")
    return fill
