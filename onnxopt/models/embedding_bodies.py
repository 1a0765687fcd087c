"""ORT's embedding operators as they stand in a function's body, and back.

Its inference gives their outputs the wrong types, which only a function minds. A quantized one
therefore becomes the float one, which gives the same bits, on tables that ORT dequantizes once as
it loads. The sum gets a type only from ids of a known rank, so that rank is hidden.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx.helper import make_node

from onnxopt.custom_ops.ir.plan import DOMAIN

PREFIX = f"{DOMAIN}/embedding/"
_FLOAT, _QUANTIZED = OPERATORS = "EmbedLayerNormalization", "QEmbedLayerNormalization"
_TABLES = range(2, 7)  # among the inputs. After the mask come their scales, then their zero points
_FIRST_SCALE = 8


def definition(original: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yield nodes that compute the same. The outputs of all but the last start with `PREFIX`."""
    node = copy.deepcopy(original)
    if node.op_type == _QUANTIZED:
        parameters = node.input[_FIRST_SCALE:]
        for position, scale, zero_point in zip(
            _TABLES, parameters, parameters[len(_TABLES) :], strict=False
        ):
            if table := node.input[position]:
                name = node.input[position] = f"{PREFIX}{position}/{node.output[0]}"
                yield from _dequantized(table, scale, zero_point, name)
        node.op_type = _FLOAT
        del node.input[_FIRST_SCALE:]
    elif len(node.output) > 2:
        node.input[0] = f"{PREFIX}ids/{node.output[0]}"
        yield from with_hidden_rank(original.input[0], node.input[0], rank=2)
    yield node


def restored(last: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]) -> onnx.NodeProto:
    """Return the node whose definition ends in `last`. `producers` has the others by output."""
    node = copy.deepcopy(last)
    if reshape := producers.get(node.input[0]):
        node.input[0] = reshape.input[0]
    if node.input[_TABLES[0]] in producers:
        parts = [_parts(node.input[position], producers) for position in _TABLES]
        tables, scales, zero_points = zip(*parts, strict=True)
        node.op_type = _QUANTIZED
        node.input[_TABLES.start : _TABLES.stop] = tables
        node.input.extend([*scales, *zero_points])
    return node


def _dequantized(table: str, scale: str, zero_point: str, name: str) -> Iterator[onnx.NodeProto]:
    """ORT would run a DequantizeLinear of the whole table in every run."""
    values, zero, steps = (f"{name}/{part}" for part in ("values", "zero", "steps"))
    yield make_node("Cast", [table], [values], to=onnx.TensorProto.FLOAT)
    yield make_node("Cast", [zero_point], [zero], to=onnx.TensorProto.FLOAT)
    yield make_node("Sub", [values, zero], [steps])
    yield make_node("Mul", [steps, scale], [name])


def _parts(name: str, producers: Mapping[str, onnx.NodeProto]) -> tuple[str, str, str]:
    """Return the table, the scale and the zero point that `_dequantized` was given."""
    if not name:
        return "", "", ""
    steps, scale = producers[name].input
    table, zero_point = (producers[floats].input[0] for floats in producers[steps].input)
    return table, scale, zero_point


def with_hidden_rank(x: str, name: str, *, rank: int) -> Iterator[onnx.NodeProto]:
    """Yield nodes that hand `x` on as `name`, whose shape inference cannot find."""
    shape, both, sizes = (f"{name}/{part}" for part in ("shape", "both", "sizes"))
    yield make_node("Shape", [x], [shape])
    yield make_node("Constant", [], [both], value=onnx.numpy_helper.from_array(np.ones(rank, bool)))
    yield make_node("Compress", [shape, both], [sizes])
    yield make_node("Reshape", [x, sizes], [name])
