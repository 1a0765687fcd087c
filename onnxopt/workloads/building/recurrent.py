"""What LSTM, GRU and RNN need beyond their schemas."""

from __future__ import annotations

import math
from typing import Any

from onnxopt.custom_ops.ir.recurrent_ops import GATES
from onnxopt.errors import InvalidInputError
from onnxopt.workloads.building.geometry import check_shape
from onnxopt.workloads.building.graph import Graph, Operand
from onnxopt.workloads.building.int8_layer import INT8_DEVIATION
from onnxopt.workloads.building.signature import Axis, Family, Tensors
from onnxopt.workloads.case import Call, Fill
from onnxopt.workloads.messages import unknown

_GATES = {**GATES, "DynamicQuantizeLSTM": GATES["LSTM"]}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_STATES = ("initial_h", "initial_c")
_LEAST_STEPS = 4


def _prepare(graph: Graph, op_type: str, tensors: Tensors, attributes: dict[str, Any]) -> None:
    """Check the shapes, and choose weights with which the gates do not saturate."""
    x, r = tensors["X"], tensors["R"]
    assert x is not None and r is not None
    if len(x.shape) != 3 or len(r.shape) != 3:
        raise InvalidInputError(
            f"expected X and R of rank 3, got {list(x.shape)} and {list(r.shape)}"
        )
    is_quantized = "R_scale" in tensors  # its weights are transposed
    hidden = attributes.setdefault("hidden_size", r.shape[1 if is_quantized else 2])
    if (direction := attributes.get("direction", "forward")) not in _DIRECTIONS:
        raise InvalidInputError(f"attrs.direction: {unknown('value', direction, _DIRECTIONS)}")
    directions = _DIRECTIONS[direction]
    gates, depths = _GATES[op_type] * hidden, {"W": x.shape[2], "R": hidden}
    steps, batch = x.shape[1::-1] if attributes.get("layout") else x.shape[:2]
    state = (batch, directions) if attributes.get("layout") else (directions, batch)
    shapes = {
        **{
            name: (directions, depth, gates) if is_quantized else (directions, gates, depth)
            for name, depth in depths.items()
        },
        **dict.fromkeys(_STATES, (*state, hidden)),
        "B": (directions, 2 * gates),
        "P": (directions, 3 * hidden),
        "sequence_lens": (batch,),
    }
    for name, shape in shapes.items():
        check_shape(name, tensors.get(name), shape)

    for name, depth in depths.items():
        deviation = 1 / math.sqrt(max(depth, 1))
        if is_quantized:
            _choose_quantization(graph, tensors, name, deviation)
        else:
            graph.fill_unless_given(tensors[name], Fill("normal", (0, deviation)))
    for name in (*_STATES, "B", "P"):
        graph.fill_unless_given(tensors.get(name), Fill("uniform", (-0.5, 0.5)))
    graph.fill_unless_given(tensors["sequence_lens"], Fill("randint", (min(steps, 1), steps)))


def _choose_quantization(graph: Graph, tensors: Tensors, weights: str, deviation: float) -> None:
    scale, zero_point = deviation / INT8_DEVIATION, tensors[f"{weights}_zero_point"]
    graph.fill_unless_given(tensors[f"{weights}_scale"], Fill("uniform", (scale / 2, 1.5 * scale)))
    if zero_point and zero_point.dtype == "uint8":
        graph.fill_unless_given(zero_point, Fill("cycle", (128,)))


def _operations(tensors: Tensors, result: Operand) -> int:
    x, *weights = (tensor for name in ("X", "W", "R") if (tensor := tensors[name]))
    return 2 * math.prod(x.shape[:2]) * sum(tensor.size for tensor in weights)


def _axes(call: Call) -> list[Axis]:
    """Return the batch and, unless the case gives the lengths, the time steps."""
    batch, time = (0, 1) if call.attrs.get("layout") else (1, 0)
    members = [(name, batch) for name in ("X", *_STATES) if name in call.inputs]
    if lengths := call.inputs.get("sequence_lens"):
        members.append(("sequence_lens", 0))
    has_lengths = "sequence_lens" in call.attrs or (lengths and lengths.fill)
    return [Axis(tuple(members), 2), *([] if has_lengths else [Axis((("X", time),), _LEAST_STEPS)])]


RECURRENT = dict.fromkeys(_GATES, Family(("sequence_lens", *_STATES), _prepare, _axes, _operations))
