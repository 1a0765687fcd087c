"""Follow what a model computes from shapes, so that it needs no launch and splits no region."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxopt.custom_ops.sizes import Dim, is_nonnegative
from onnxopt.custom_ops.tensor import FLOAT32, INDICES, Array
from onnxopt.passes.normal_form import dtype_of
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.movement import reshaped, sliced
from onnxopt.passes.translation.site import Site, checked_axis


def follow_sizes(site: Site) -> Array | None:
    """Return the node's output as an array of `Dim`, or None if it does not follow from shapes."""
    node = site.node
    reads_sizes = any(value in site.values.sizes for value in node.inputs)
    if node.domain or node.op_type not in OPERATORS or not (reads_sizes or node.op_type == "Shape"):
        return None
    try:
        return np.asarray(OPERATORS[node.op_type](site), object)
    except Refusal:
        site.shape_sources.clear()
        site.requirements.clear()
        return None


def _operand(site: Site, position: int = 0) -> Array:
    array = site.size_array(position, "input")
    if array is None:
        raise Refusal(f"it lacks input {position}", malformed=True)
    return array


def _known(sizes: list[Dim] | tuple[Dim, ...]) -> list[int]:
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) < len(sizes):
        raise Refusal("it indexes a shape by a size")
    return known


def _shape(site: Site) -> Array:
    x = site.input(0)
    site.shape_sources.append(x)
    return np.array(x.shape[site.attribute("start", 0) : site.attribute("end")], object)


def _gather(site: Site) -> Array:
    data, indices = _operand(site), _operand(site, 1)
    axis = checked_axis(site.attribute("axis", 0), data.ndim)
    for index in _known(list(indices.flat)):
        checked_axis(index, data.shape[axis])
    return data.take(indices.astype(np.int64), axis)


def _slice(site: Site) -> Array:
    data = _operand(site)
    part, counts = sliced(site, data.shape)
    axes = zip(_known(part.starts), part.steps, _known(counts), strict=True)
    return data[np.ix_(*(start + step * np.arange(count) for start, step, count in axes))]


def _reshape(site: Site) -> Array:
    data = _operand(site)
    return data.reshape(_known(reshaped(site, data.shape)))


def _concat(site: Site) -> Array:
    parts = [_operand(site, position) for position in range(len(site.node.inputs))]
    if any(part.ndim != 1 for part in parts):
        raise Refusal("it joins sizes that are not vectors")
    return np.concatenate(parts)


def _cast(site: Site) -> Array:
    if dtype_of(site.attribute("to")) not in (*INDICES, FLOAT32):
        raise Refusal("its type does not hold every size")
    return _operand(site)


def _divide(site: Site) -> Array:
    a, b = _operand(site), _operand(site, 1)
    # An integer Div truncates, which is the floor only from zero on.
    if site.input(1).dtype not in INDICES or not all(map(is_nonnegative, (*a.flat, *b.flat))):
        raise Refusal("it does not divide whole numbers from zero on")
    if 0 in list(b.flat):
        raise Refusal("it divides by zero", malformed=True)
    return a // b


OPERATORS: dict[str, Callable[[Site], Array]] = {
    "Shape": _shape,
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Cast": _cast,
    "Floor": _operand,
    "Div": _divide,
    "Add": lambda site: _operand(site) + _operand(site, 1),
    "Sub": lambda site: _operand(site) - _operand(site, 1),
    "Mul": lambda site: _operand(site) * _operand(site, 1),
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze"], _reshape),
}
