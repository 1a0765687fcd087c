"""A small int8 image classifier with seeded weights, for trying onnxopt with no download."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

INPUT, OUTPUT = "input", "logits"
_SIZE, _CLASSES = 64, 10


class _Tensor(NamedTuple):
    """A dequantized activation."""

    name: str
    channels: int
    scale: float


def demo_model(seed: int = 0) -> onnx.ModelProto:
    """Return the network in QDQ form, as ONNX Runtime's quantizer would write it."""
    net = _Network(seed)
    x = net.quantized(INPUT, 3, -2.5, 2.5)
    x = net.conv("stem", x, 32, kernel=3, stride=2)
    pooled = net.node("MaxPool", "pool", x.name, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.quantized(pooled, x.channels, 0, 6)

    branch = net.conv("residual.conv1", x, 32, kernel=3)
    branch = net.conv("residual.conv2", branch, 32, kernel=3, linear=True)
    x = net.quantized(net.node("Add", "residual.add", branch.name, x.name), 32, 0, 10)

    branch = net.conv("inverted.expand", x, 96)
    branch = net.conv("inverted.depthwise", branch, 96, kernel=3, groups=96)
    branch = net.conv("inverted.project", branch, 32, linear=True)
    x = net.quantized(net.node("Add", "inverted.add", branch.name, x.name), 32, -6, 12)

    x = net.quantized(net.node("GlobalAveragePool", "mean", x.name), 32, -6, 12)
    x = net.quantized(net.node("Flatten", "flatten", x.name), 32, -6, 12)
    weights, bias = net.parameters("classifier", x, (_CLASSES, 32))
    net.quantized(net.node("Gemm", "classifier", x.name, weights, bias, transB=1), _CLASSES, -8, 8)
    net.nodes[-1].output[0] = OUTPUT

    graph = helper.make_graph(
        net.nodes,
        "onnxopt demo",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", 3, _SIZE, _SIZE])],
        [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch", _CLASSES])],
        net.initializers,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


class _Network:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []

    def node(self, op_type: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, data: Any, dtype: type[np.generic]) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(data, dtype), name))
        return name

    def quantized(self, name: str, channels: int, low: float, high: float) -> _Tensor:
        """Round to uint8. A range from zero on does the work of a ReLU."""
        step = (high - low) / 255
        scale = self.constant(f"{name}.scale", step, np.float32)
        zero = self.constant(f"{name}.zero", round(-low / step), np.uint8)
        rounded = self.node("QuantizeLinear", f"{name}.q", name, scale, zero)
        result = self.node("DequantizeLinear", f"{name}.dq", rounded, scale, zero)
        return _Tensor(result, channels, step)

    def parameters(self, name: str, x: _Tensor, shape: tuple[int, ...]) -> tuple[str, str]:
        """Add per-channel int8 weights and an int32 bias that keep activations in range."""
        weights = self.random.normal(0, 1 / math.sqrt(math.prod(shape[1:])), shape)
        rows = weights.reshape(shape[0], -1)
        rows -= 0.8 * rows.mean(axis=1, keepdims=True)  # inputs after a ReLU are not centred
        scales = (np.abs(rows).max(axis=1) / 127).astype(np.float32)
        bias_scales = scales * np.float32(x.scale)
        bias = self.random.normal(0.2, 0.3, shape[0]) / bias_scales
        return (
            self._dequantized(
                f"{name}.weight", (rows / scales[:, None]).reshape(shape), scales, np.int8
            ),
            self._dequantized(f"{name}.bias", bias, bias_scales, np.int32),
        )

    def _dequantized(self, name: str, values: Any, scales: Any, dtype: type[np.generic]) -> str:
        inputs = (
            self.constant(f"{name}.q", np.rint(values), dtype),
            self.constant(f"{name}.scale", scales, np.float32),
            self.constant(f"{name}.zero", np.zeros(len(scales)), dtype),
        )
        return self.node("DequantizeLinear", name, *inputs, axis=0)

    def conv(
        self,
        name: str,
        x: _Tensor,
        channels: int,
        *,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        linear: bool = False,
    ) -> _Tensor:
        """Add a convolution and, unless it is linear, a ReLU6."""
        weights, bias = self.parameters(name, x, (channels, x.channels // groups, kernel, kernel))
        geometry = {"strides": [stride] * 2, "pads": [kernel // 2] * 4, "group": groups}
        result = self.node("Conv", name, x.name, weights, bias, **geometry)
        return self.quantized(result, channels, -6 if linear else 0, 6)
