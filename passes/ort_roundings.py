"""Ask the installed ORT how it rounds, where its releases differ or no formula says."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.passes import stock

_LAST_ATTENTION = 25  # the opset of its newest version


@functools.cache
def softmax_divides_in_double() -> bool:
    """ORT 1.32 does. In 1.30 the float32 product overflows here, and gives the lowest value."""
    quantization = np.float32(0.001), np.uint8(0)
    inputs = [np.zeros(1, np.uint8), *quantization, *quantization]
    return _result("QLinearSoftmax", inputs, domain="com.microsoft", opset=13) == 255


@functools.cache
def quantize_divides_in_half() -> bool:
    """From opset 23 and with a float16 scale, ORT 1.32 does, and 1.30 does not."""
    # The quotient is 100.52, which float16 holds as 100.5.
    return _result("QuantizeLinear", [np.float16(1), np.float16(0.00995)]) == 100


@functools.cache
def attention_blocks_at_the_lowest_float(opset: int) -> bool:
    """ORT's kernel gives zeros for a row of such masks, and ONNX's definition only for one of -inf.

    From opset 25, ORT 1.32 runs the definition.
    """
    one = np.ones((1, 1, 1, 1), np.float32)
    mask = one * np.finfo(np.float32).min
    return _result("Attention", [one, one, one, mask], min(opset, _LAST_ATTENTION)) == 0


@functools.lru_cache(maxsize=2)  # a model is translated several times
def spectra_of_impulses(length: int, onesided: int) -> Array:
    """Return ORT's DFT of each unit vector: samples, by bins, by the real and imaginary part."""
    signal = np.zeros((1, 2 * length - 1, 1), np.float32)
    signal[0, length - 1] = 1
    inputs = [signal, np.int64(1), np.ones(length, np.float32)]
    return _output("STFT", inputs, onesided=onesided)[0, ::-1]


def _result(op_type: str, inputs: Sequence[Any], version: int = 23, **options: Any) -> int:
    return int(_output(op_type, inputs, version, **options).item())


def _output(op_type: str, inputs: Sequence[Any], version: int = 23, **options: Any) -> Array:
    """Return what a node of this opset makes of constants."""
    names = [f"x{position}" for position in range(len(inputs))]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, ["y"], **options)],
        op_type,
        inputs=[],
        outputs=[onnx.ValueInfoProto(name="y")],
        initializer=list(map(onnx.numpy_helper.from_array, map(np.asarray, inputs), names)),
    )
    opsets = [onnx.helper.make_opsetid("", version), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    (result,) = stock.default_session(model.SerializeToString()).run(None, {})
    return np.asarray(result)
