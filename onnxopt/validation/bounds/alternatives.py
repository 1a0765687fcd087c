"""Results other than ORT's that a node may have, where ORT is inconsistent or wrong."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnxopt.models.graph_index import label
from onnxopt.models.tracing import Array
from onnxopt.validation.agreement import is_identical
from onnxopt.validation.bounds import norm_bounds
from onnxopt.validation.reference import float32
from onnxopt.validation.reference.replay import Replay

_MAXIMUM_SIGNS = {
    "GlobalMaxPool": 1, "MaxPool": 1, "ReduceMax": 1, "ReduceMin": -1, "ArgMax": 1, "ArgMin": -1,
}  # fmt: skip
# Their definition leaves no choice for integers, and ONNX's NumPy implementation follows it.
_INTEGER_OPERATORS = frozenset({
    "Abs", "ArgMax", "ArgMin", "Clip", "Max", "Min", "Mod", "ReduceMax", "ReduceMin", "ReduceSum",
    "Sign",
})  # fmt: skip
_INTEGER_MATMULS = frozenset({"MatMulInteger", "QLinearMatMul"})


class Alternative(NamedTuple):
    """Values for a node's outputs, and what to tell the user if a result needs it."""

    values: dict[str, Array]
    note: str = ""
    source: str = ""  # the tensor that the node passes on unchanged, with its interval


def alternatives(replay: Replay, node: onnx.NodeProto) -> list[Alternative]:
    """Return the results that a right kernel may have in place of ORT's."""
    kinds = (_optional, _of_a_maximum, _of_a_dynamic_range, _of_an_stft, _true_result)
    found = (choice for kind in kinds for choice in kind(replay, node))
    return [choice for choice in found if _is_a_change(replay, choice)]


def _is_a_change(replay: Replay, choice: Alternative) -> bool:
    pairs = [(value, replay.values[name]) for name, value in choice.values.items()]
    return all(a.shape == b.shape for a, b in pairs) and not all(is_identical(*x) for x in pairs)


def _optional(replay: Replay, node: onnx.NodeProto) -> Iterator[Alternative]:
    if name := float32.without_optional_step(replay.index, node):
        yield Alternative({node.output[0]: replay.value(name).astype(np.float32)}, source=name)


def _of_a_maximum(replay: Replay, node: onnx.NodeProto) -> Iterator[Alternative]:
    """ORT keeps or drops a NaN by its place in a vector, and an ArgMax may give its index.

    For a window of minus infinity, some of its kernels give that and others the lowest float.
    """
    if (sign := _MAXIMUM_SIGNS.get(node.op_type)) is None:
        return
    data, others = replay.value(node.input[0]), replay.operands(node)[1:]
    if data.dtype.kind != "f" or ((x := sign * data) > -np.inf).all():
        return
    note = nan_note(node)

    def reduced(values: Array) -> Array:
        return replay.first_result(node, [np.asarray(sign * values, data.dtype), *others])

    if node.op_type.startswith("Arg"):
        yield Alternative({node.output[0]: reduced(np.where(np.isnan(x), -np.inf, x))}, note)
        return
    result, lowest = replay.values[node.output[0]], np.finfo(data.dtype).min
    has_nan = sign * reduced(np.isnan(x)) > 0
    yield Alternative({node.output[0]: np.where(has_nan, result.dtype.type("nan"), result)}, note)
    largest = sign * reduced(np.where(x > lowest, x, lowest))
    for floor in (lowest, -np.inf):
        skipping = sign * np.where(largest > lowest, largest, floor)
        yield Alternative({node.output[0]: np.asarray(skipping, result.dtype)}, note)


def _of_a_dynamic_range(replay: Replay, node: onnx.NodeProto) -> Iterator[Alternative]:
    """By its place, a NaN spoils ORT's range or hides other elements from it. Ours skips it."""
    if node.op_type != "DynamicQuantizeLinear":
        return
    if (is_nan := np.isnan(x := replay.value(node.input[0]))).any():
        values = replay.run(node, [np.where(is_nan, x.dtype.type(0), x)])  # every range holds 0
        values[node.output[0]] = np.where(is_nan, np.uint8(0), values[node.output[0]])
        yield Alternative(values, nan_note(node))


def nan_note(node: onnx.NodeProto) -> str:
    """Return what to tell the user where a NaN has reached a node that ORT runs erratically."""
    return (
        f"A NaN or an infinity reaches the {node.op_type} {label(node)!r}. ONNX Runtime is not "
        "consistent with itself there, so keeping it and skipping it both pass."
    )


def _of_an_stft(replay: Replay, node: onnx.NodeProto) -> Iterator[Alternative]:
    """An infinity leaves no bin of its frame finite. The order of the sums decides what each is."""
    if node.op_type == "STFT" and np.isinf(replay.value(node.input[0])).any():
        y = replay.values[node.output[0]]
        note = (
            f"An infinity reaches the STFT {label(node)!r}. "
            "In the frames that hold it, NaN and either infinity all pass."
        )
        for value in np.array([np.nan, np.inf, -np.inf], y.dtype):
            yield Alternative({node.output[0]: np.where(np.isfinite(y), y, value)}, note)


def _true_result(replay: Replay, node: onnx.NodeProto) -> Iterator[Alternative]:
    """ORT has known faults: in int64 beyond 32 bits, in a MatMul of no terms, and in a norm."""
    result = replay.values[node.output[0]]
    if node.op_type in norm_bounds.NORMS and np.isnan(result).any():
        with np.errstate(all="ignore"):
            true = norm_bounds.true_result(node, replay.operands(node))
        value, authority = np.where(np.isnan(result), true, result), "float64 arithmetic"
    elif _is_suspect(replay, node):
        feeds = {name: replay.value(name) for name in node.input if name}
        results = ReferenceEvaluator(node, opsets={"": replay.opset}).run(None, feeds)
        value = np.asarray(next(iter(results)))
        authority = "ONNX's reference implementation"
    else:
        return
    note = (
        f"ONNX Runtime is wrong at the {node.op_type} {label(node)!r}. "
        f"Our kernel gives the true result, as {authority} does."
    )
    yield Alternative({node.output[0]: np.asarray(value, result.dtype)}, note)


def _is_suspect(replay: Replay, node: onnx.NodeProto) -> bool:
    if node.op_type in _INTEGER_MATMULS:
        return not replay.value(node.input[0]).size
    if node.op_type not in _INTEGER_OPERATORS:
        return False
    x = replay.value(node.input[0])
    return x.dtype == np.int64 and x.size > 0
