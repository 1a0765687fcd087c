"""Quantize a convolution or MatMul whose case gives no scales."""

from __future__ import annotations

import math
from typing import Any

from onnxopt.workloads.building.graph import Graph, Operand
from onnxopt.workloads.case import Fill, Shape, TensorSpec, UnsupportedFormError

# Of every input and output. As a power of two, it keeps a bias's scale an exact product.
_SCALE = 2.0**-4
# Off centre, as in real networks, so that wrong padding or a forgotten zero point shows.
_ZERO_POINTS = {"uint8": 121, "int8": -7}
_CHANNEL_SPREAD = (0.8, 1.0, 1.2, 0.9, 1.1)
INT8_DEVIATION = 256 / math.sqrt(12)
_OUTPUT_DEVIATION = 40  # LSBs: the output fills its range, and almost none of it saturates


class Int8Layer:
    """The quantization of a layer whose outputs are sums of `depth` products."""

    def __init__(self, graph: Graph, x: Operand, w: Operand, depth: float) -> None:
        if x.dtype not in _ZERO_POINTS or w.dtype != "int8":
            raise UnsupportedFormError(f"on {x.dtype} with {w.dtype} weights")
        self._graph, self._x, self._w = graph, x, w
        self._gain = _OUTPUT_DEVIATION / (INT8_DEVIATION**2 * math.sqrt(depth))
        self._activation = (
            graph.literal(_SCALE, "float32"),
            graph.literal(_ZERO_POINTS[x.dtype], x.dtype),
        )

    def _per_channel(self, value: Operand, shape: Shape, factor: float) -> tuple[Operand, Operand]:
        scales = Fill("cycle", tuple(spread * self._gain * factor for spread in _CHANNEL_SPREAD))
        zeros = TensorSpec(value.dtype, shape, fill=Fill("cycle", (0,)))
        return (
            self._graph.source("scale", TensorSpec("float32", shape, fill=scales), constant=True),
            self._graph.source("zero_point", zeros, constant=True),
        )

    def qlinear(
        self, op_type: str, channels: int, bias: Operand | None, **attributes: Any
    ) -> Operand:
        """Build the layer as one integer operator."""
        _check_bias(bias, channels)
        weights = (self._w, *self._per_channel(self._w, (channels,), 1))
        inputs = (self._x, *self._activation, *weights, *self._activation, bias)
        return self._graph.node(op_type, *inputs, **attributes).quantized(*self._activation)

    def qdq(
        self, op_type: str, axis: int, channels: int, bias: Operand | None, **attributes: Any
    ) -> Operand:
        """Build the layer as a float operator between quantizations. `axis` is the weights'."""
        _check_bias(bias, channels)
        graph = self._graph
        # In a grouped transposed convolution, no axis of the weights has every channel.
        shape = (channels,) if self._w.shape[axis] == channels else ()
        x = graph.dequantize(self._x.quantized(*self._activation))
        w = graph.dequantize(self._w.quantized(*self._per_channel(self._w, shape, 1)), axis=axis)
        if bias is not None:
            bias = graph.dequantize(bias.quantized(*self._per_channel(bias, shape, _SCALE)), axis=0)
        return graph.quantize(graph.node(op_type, x, w, bias, **attributes), *self._activation)


def _check_bias(bias: Operand | None, channels: int) -> None:
    if bias is not None and (bias.dtype, bias.shape) != ("int32", (channels,)):
        raise UnsupportedFormError("whose bias is not one int32 for each channel")
