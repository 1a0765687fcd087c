"""What the operators that read or write at indices or coordinates need beyond their schemas."""

from __future__ import annotations

from typing import Any

from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.geometry import check_shape
from onnxopt.workloads.building.graph import Graph
from onnxopt.workloads.building.signature import Axis, Family, Tensors
from onnxopt.workloads.case import Call, Fill

_GRID_REACH = 1.1  # the image ends at 1, so some samples meet the padding
_LEAST_SIDE = 8


def _prepare_indices(
    graph: Graph, op_type: str, tensors: Tensors, attributes: dict[str, Any]
) -> None:
    """Keep indices in range. Those of ScatterND differ, or ORT's threads would race to write."""
    data, indices = tensors["data"], tensors["indices"]
    assert data is not None and indices is not None
    updates_shape = indices.shape
    if op_type.endswith("ND"):
        sizes = data.shape[max(attributes.get("batch_dims", 0), 0) :]
        if not indices.shape or not 0 < (depth := indices.shape[-1]) <= len(sizes):
            raise InvalidInputError(
                f"inputs.indices.shape: expected a last size of 1 to {len(sizes)}"
            )
        graph.fill_unless_given(indices, Fill("coordinates", sizes[:depth]))
        updates_shape = (*indices.shape[:-1], *sizes[depth:])
    elif -len(data.shape) <= (axis := attributes.get("axis", 0)) < len(data.shape):
        graph.keep_below(indices, data.shape[axis])
    check_shape("updates", tensors.get("updates"), updates_shape)


def _index_axes(call: Call) -> list[Axis]:
    """Only the number of indices shrinks. Less data would leave them out of range."""
    if "indices" not in call.inputs or "updates" in call.attrs:
        return []
    rank = len(call.inputs["indices"].shape) - call.op.endswith("ND")
    names = [name for name in ("indices", "updates") if name in call.inputs]
    batch_dims = call.attrs.get("batch_dims", 0)  # which the data has too
    assert isinstance(batch_dims, int)
    return [Axis(tuple((name, a) for name in names), 2) for a in range(max(batch_dims, 0), rank)]


def _prepare_grid(graph: Graph, op_type: str, tensors: Tensors, attributes: dict[str, Any]) -> None:
    _, grid = tensors.values()
    graph.fill_unless_given(grid, Fill("uniform", (-_GRID_REACH, _GRID_REACH)))


def _grid_axes(call: Call) -> list[Axis]:
    """Return the batch, and the spatial axes of the image and of the grid."""
    if len(call.inputs) < 2:
        return []
    (image, tensor), (grid, _) = call.inputs.items()
    sides = [side for a in range(2, len(tensor.shape)) for side in ((image, a), (grid, a - 1))]
    return [Axis(((image, 0), (grid, 0)), 2), *(Axis((side,), _LEAST_SIDE) for side in sides)]


def _prepare_window(
    graph: Graph, op_type: str, tensors: Tensors, attributes: dict[str, Any]
) -> None:
    graph.fill_unless_given(tensors["window"], Fill("uniform", (0, 1)))
    attributes.setdefault("onesided", 1)  # ONNX 1.23 forgets this default when it infers shapes


def _signal_axes(call: Call) -> list[Axis]:
    """Return the batch and the samples. The window stays whole."""
    return [Axis((("signal", axis),), 2) for axis in (0, 1)]


INDEXING = {
    **dict.fromkeys(
        ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
        Family(("indices", "updates"), _prepare_indices, _index_axes),
    ),
    "GridSample": Family(("grid", "Grid"), _prepare_grid, _grid_axes),
    "STFT": Family((), _prepare_window, _signal_axes),
}
