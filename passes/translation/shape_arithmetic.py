"""Follow what a model computes from shapes, so that it needs no launch and splits no region."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from onnxopt.custom_ops.ir.sizes import Dim, is_nonnegative, maximum, minimum, product
from onnxopt.custom_ops.ir.tensor import BOOL, FLOAT32, INDICES, INT64, Array, DType
from onnxopt.passes import stock
from onnxopt.passes.normalizing.normal_form import dtype_of
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.float_sizes import as_float
from onnxopt.passes.translation.movement import reshaped, sliced
from onnxopt.passes.translation.site import Site, checked_axis
from onnxopt.passes.translation.values import Sizes, Values
from onnxopt.passes.working_graph import permutation


def follow_sizes(site: Site) -> list[Sizes] | None:
    """Return the node's outputs, or None if they do not follow from shapes and constants."""
    node, graph = site.node, site.values.graph
    names = [graph.name(value) for value in node.outputs]
    if not graph.constants.from_shapes.issuperset(names):
        return None
    try:
        if folded := _fold(site.values, names):
            return folded
        if not node.domain and node.op_type in OPERATORS:
            array, dtype = OPERATORS[node.op_type](site), _result_type(site)
            if dtype == FLOAT32 and node.op_type in ("Cast", "Add", "Sub", "Mul"):
                array = np.asarray(np.frompyfunc(functools.partial(as_float, site), 1, 1)(array))
            return [Sizes.of(np.asarray(array, object), dtype, site.shape_sources)]
    except Refusal:
        if node.op_type in ("Shape", "Size"):  # which have no kernel to try next
            raise
        site.shape_sources.clear()
        site.requirements.clear()
    return None


def _fold(values: Values, names: list[str]) -> list[Sizes] | None:
    """Have ORT compute what follows from known sizes, whatever the operators."""
    index = values.graph.index
    read = index.free_names(index.between(values.named, names))
    read = [name for name in read if name not in values.graph.constants]
    given = {name: values.sizes[name] for name in read if name in values.sizes}
    if len(given) < len(read) or not all(sizes.is_known for sizes in given.values()):
        return None
    feeds = {name: sizes.array for name, sizes in given.items()}
    sources = [x for sizes in given.values() for x in sizes.sources]
    arrays = [stock.evaluate(index, feeds, name, fused=False) for name in names]
    return [Sizes.of(array, array.dtype, sources) for array in arrays]


def _result_type(site: Site) -> DType:
    op_type = site.node.op_type
    if op_type == "Cast":
        return dtype_of(site.attribute("to"))
    fixed = {"Shape": INT64, "Size": INT64, "Equal": BOOL}
    if op_type in fixed:
        return fixed[op_type]
    return _type(site, 1 if op_type == "Where" else 0)


def _type(site: Site, position: int) -> DType:
    sizes = site.values.sizes_of(site.node.inputs[position])
    return sizes.dtype if sizes else site.input(position).dtype


def _operand(site: Site, position: int = 0) -> Array:
    array = site.size_array(position, "input")
    if array is None:
        raise Refusal(f"it lacks input {position}", Code.MALFORMED)
    return array


def _operands(site: Site) -> list[Array]:
    """Return all the inputs of a node that broadcasts them."""
    operands = [_operand(site, position) for position in range(len(site.node.inputs))]
    site.broadcast(*(operand.shape for operand in operands))
    return operands


def _known(sizes: list[Dim] | tuple[Dim, ...]) -> list[int]:
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) < len(sizes):
        raise Refusal("it indexes a shape by a size")
    return known


def _shape(site: Site) -> Array:
    if sizes := site.values.sizes_of(site.node.inputs[0]):
        shape, sources = sizes.array.shape, sizes.sources
    else:
        x = site.input(0)
        shape, sources = x.shape, (x,)
    site.shape_sources += sources
    return np.array(shape[site.attribute("start", 0) : site.attribute("end")], object)


def _gather(site: Site) -> Array:
    data, indices = _operand(site), _operand(site, 1)
    axis = checked_axis(site.attribute("axis", 0), data.ndim)
    for index in _known(list(indices.flat)):
        checked_axis(index, data.shape[axis])
    return data.take(indices.astype(np.int64), axis)


def _scatter(site: Site) -> Array:
    data, indices, updates = (_operand(site, position).copy() for position in range(3))
    is_plain = data.ndim == indices.ndim == 1 and site.attribute("reduction", "none") == "none"
    if not is_plain or indices.shape != updates.shape:
        raise Refusal("it does not replace sizes in a vector")
    for index, size in zip(_known(list(indices)), updates, strict=True):
        data[checked_axis(index, len(data))] = size
    return data


def _slice(site: Site) -> Array:
    source = site.node.inputs[0]
    is_constant = source and site.values.graph.is_constant(source)  # and so may hold fractions
    data = np.asarray(site.constant(0, "input")) if is_constant else _operand(site)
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


def _where(site: Site) -> Array:
    condition, if_true, if_false = _operands(site)
    return np.where(condition.astype(bool), if_true, if_false)


def _transpose(site: Site) -> Array:
    data = _operand(site)
    return data.transpose(permutation(site.node, data.ndim))


def _cast(site: Site) -> Array:
    if dtype_of(site.attribute("to")) not in (*INDICES, FLOAT32):
        raise Refusal("its type does not hold every size")
    return _operand(site)


def _quotient(a: Dim, b: Dim) -> Dim:
    """An integer Div truncates, which is the floor only from zero on."""
    return a // b if is_nonnegative(a) else maximum(a, 0) // b - maximum(-a, 0) // b


def _equal(a: Dim, b: Dim) -> bool:
    if a != b and not is_nonnegative(a - b - 1) and not is_nonnegative(b - a - 1):
        raise Refusal("it compares sizes that are not known")
    return a == b


def _elementwise(function: Callable[[Dim, Dim], Dim]) -> Callable[[Site], Array]:
    def follow(site: Site) -> Array:
        return np.asarray(functools.reduce(np.frompyfunc(function, 2, 1), _operands(site)), object)

    return follow


def _division(function: Callable[[Dim, Dim], Dim]) -> Callable[[Site], Array]:
    def follow(site: Site) -> Array:
        is_positive = all(b != 0 and is_nonnegative(b) for b in _operand(site, 1).flat)
        if _type(site, 0) not in INDICES or not is_positive or site.attribute("fmod", 0):
            raise Refusal("it does not divide whole numbers by positive ones")
        return _elementwise(function)(site)

    return follow


def _product(site: Site) -> Array:
    data = _operand(site)
    if data.ndim != 1 or site.attribute("noop_with_empty_axes", 0):
        raise Refusal("it does not reduce a vector")
    total = product(data.flat)
    if _type(site, 0) == FLOAT32:
        if len(data) > 3:
            raise Refusal("ONNX Runtime multiplies so many floats in an order of its own")
        total = 1
        for size in data:
            total = as_float(site, total * size)
    return np.full((1,) * site.attribute("keepdims", 1), total, object)


OPERATORS: dict[str, Callable[[Site], Array]] = {
    "Shape": _shape,
    "Size": lambda site: np.asarray(product(_shape(site).flat), object),
    "Gather": _gather,
    "ScatterElements": _scatter,
    "Slice": _slice,
    "Concat": _concat,
    "Cast": _cast,
    "ReduceProd": _product,
    "Where": _where,
    "Transpose": _transpose,
    "Neg": lambda site: -_operand(site),
    "Add": _elementwise(lambda a, b: a + b),
    "Sub": _elementwise(lambda a, b: a - b),
    "Mul": _elementwise(lambda a, b: a * b),
    "Min": _elementwise(minimum),
    "Max": _elementwise(maximum),
    "Equal": _elementwise(_equal),
    "Div": _division(_quotient),
    "Mod": _division(lambda a, b: a - a // b * b),
    **dict.fromkeys(["Floor", "Ceil"], _operand),
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze"], _reshape),
}
