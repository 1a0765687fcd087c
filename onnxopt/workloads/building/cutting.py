"""Cut a case's shapes down until it runs in seconds with no GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.chains import build_chain
from onnxopt.workloads.building.graph import Graph
from onnxopt.workloads.building.operators import OPERATORS
from onnxopt.workloads.building.signature import Axis
from onnxopt.workloads.building.views import Strided
from onnxopt.workloads.case import Call, Shape, TensorSpec, shape_text

MOST_ELEMENTS = 1 << 19
_MOST_OPERATIONS = 3 << 29
# A case that cannot run whole proves as much at this share of the limits, and is done sooner.
_SHARE_ONCE_CUT = 1 / 8


def cut_down(calls: Sequence[Call]) -> tuple[Call, ...]:
    """Halve the batch, then the longest other axis, until the case is small or cannot shrink.

    Weights and their channels, broadcasts, and the kind of each view all stay.
    """
    current, graph = tuple(calls), build_chain(calls)
    axes = OPERATORS[calls[0].op].axes(calls[0]) if _load(graph) > 1 else []
    batch = axes[:1]
    while axes and _load(graph) > _SHARE_ONCE_CUT:
        axis = max(axes, key=lambda axis: (axis in batch, _size(current[0], axis)))
        half = max((_size(current[0], axis) + 1) // 2, axis.least)
        size = math.ceil(half / axis.multiple) * axis.multiple
        shrunk = _shrunk(current, graph, axis, size) if size < _size(current[0], axis) else None
        if shrunk:
            current, graph = shrunk
        else:
            axes.remove(axis)
    return current


def _shrunk(
    calls: Sequence[Call], graph: Graph, axis: Axis, size: int
) -> tuple[tuple[Call, ...], Graph] | None:
    """Return the chain with an axis of `size`, unless something needs it as long as it is."""
    try:
        resized = _resized_chain(calls, graph, dict.fromkeys(axis.members, size))
        smaller = build_chain(resized)
    except InvalidInputError:
        return None
    before, after = graph.link_results[0].size, smaller.link_results[0].size
    # With the sizes of its result fixed, a Resize would do something else.
    given = calls[0].attrs.keys() | calls[0].inputs.keys()
    is_fixed = after == before and bool(given & {"sizes", "output_shape"})
    return None if is_fixed or not after else (resized, smaller)


def describe_cut(full: Mapping[str, TensorSpec], cut: Mapping[str, TensorSpec]) -> str:
    """Say which inputs shrank, or nothing where none did."""
    return ", ".join(
        f"{name} {shape_text(tensor.shape)} to {shape_text(cut[name].shape)}"
        for name, tensor in full.items()
        if tensor.shape != cut[name].shape
    )


def _load(graph: Graph) -> float:
    """Return the size of a case as a share of what runs whole."""
    tensors = [*graph.link_results, *(graph.operands[name] for name in graph.inputs)]
    return max(graph.operations / _MOST_OPERATIONS, *(v.size / MOST_ELEMENTS for v in tensors))


def _size(call: Call, axis: Axis) -> int:
    name, index = axis.members[0]
    return call.inputs[name].shape[index]


def _resized_chain(
    calls: Sequence[Call], before: Graph, sizes: Mapping[tuple[str, int], int]
) -> tuple[Call, ...]:
    """Resize the first call. Side inputs of later links follow the result that they meet."""
    resized = [_resized_call(calls[0], sizes)]
    for call, old in zip(calls[1:], before.link_results, strict=False):
        new = build_chain(resized).result
        fed = {p.name for p in OPERATORS[call.op].inputs_of(call) if p.is_fed}
        following = {
            (name, axis): new.shape[axis]
            for name in fed & call.inputs.keys()
            for axis in range(-min(len(call.inputs[name].shape), len(old.shape), len(new.shape)), 0)
            if call.inputs[name].shape[axis] == old.shape[axis]
        }
        resized.append(_resized_call(call, following))
    return tuple(resized)


def _resized_call(call: Call, sizes: Mapping[tuple[str, int], int]) -> Call:
    inputs = dict(call.inputs)
    for (name, axis), size in sizes.items():
        shape = list(inputs[name].shape)
        shape[axis] = size
        inputs[name] = _resized(inputs[name], tuple(shape))
    return replace(call, inputs=inputs)


def _resized(tensor: TensorSpec, shape: Shape) -> TensorSpec:
    strides = Strided.of(tensor.shape, tensor.strides).strides_at(shape) if tensor.strides else None
    return replace(tensor, shape=shape, strides=strides)
