"""Find why a session with no options gives other results, by trying settings until it agrees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from onnxopt.models.graph_index import GraphIndex, tensor_type
from onnxopt.models.model_files import Model
from onnxopt.models.tracing import Array, element_type
from onnxopt.validation.agreement import is_identical
from onnxopt.validation.reference import stock
from onnxopt.validation.reference.stock import Settings
from onnxopt.validation.reference.unsigned import unsigned_groups, with_zero_points
from onnxopt.validation.report import DefaultCause

Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class _Remedy:
    cause: str
    settings: Settings = stock.DEFAULT
    edit: Callable[[Model], Model] | None = None
    edit_text: str = ""

    @property
    def finding(self) -> DefaultCause:
        return DefaultCause(self.cause, self.edit_text or str(self.settings))


_SATURATION = "its uint8 x int8 kernels saturate on this CPU"


def quantized_once(model: Model) -> Model:
    """Return the model with an Identity for each QuantizeLinear that repeats another.

    ORT merges those only if they share their constants, and never drops an output of the model.
    """
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    overridable = {value.name for value in proto.graph.input}
    first: dict[tuple[int, bytes], str] = {}
    shared = {
        tensor.name: first.setdefault(
            (tensor.data_type, model.array(tensor).tobytes()), tensor.name
        )
        for tensor in proto.graph.initializer
        if not tensor.dims and tensor.name not in overridable
    }
    results: dict[tuple[object, ...], str] = {}
    for node in proto.graph.node:
        node.input[:] = [shared.get(name, name) for name in node.input]
        if node.op_type == "QuantizeLinear":
            operation = (*node.input, *(each.SerializeToString() for each in node.attribute))
            if (earlier := results.setdefault(operation, node.output[0])) != node.output[0]:
                node.CopyFrom(onnx.helper.make_node("Identity", [earlier], list(node.output)))
    return Model(proto, model.folder, model.held)


def _with_static_shapes(feeds: Outputs, model: Model) -> Model:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    del proto.graph.value_info[:]
    for value in proto.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in proto.graph.input:
        if value.name in feeds:
            value.type.CopyFrom(tensor_type(feeds[value.name]))
    return Model(proto, model.folder, model.held)


def _remedies(
    index: GraphIndex, feeds: Outputs, fallback_operators: Container[str], threads: Settings
) -> Iterator[_Remedy]:
    """Yield what may matter for a graph. One that lets groups fuse comes before one for kernels."""
    dequantized = [node.input[0] for node in index.nodes if node.op_type == "DequantizeLinear"]
    activations = [name for name in dequantized if name not in index.stored]
    if any(element_type(index, name) == onnx.TensorProto.INT8 for name in activations):
        yield _Remedy("it runs some int8 QDQ groups in float", stock.FUSE_INT8)
    if threads.threads > 1:
        yield _Remedy("it quantizes the hidden states of several sequences together", threads)
    if stock.cpu_saturates():
        yield _Remedy(_SATURATION, Settings(config=(("session.x64quantprecision", "1"),)))
        # Some models do not load with that setting, such as those whose weights share a zero point.
        yield _Remedy(_SATURATION, edit=unsigned_groups, edit_text="uint8 weights in place of int8")
    yield _Remedy(
        "it fuses other operators at a dynamic shape",
        edit=functools.partial(_with_static_shapes, feeds),
        edit_text="static input shapes",
    )
    if dequantized:
        yield _Remedy("it merges two quantizations in a row", stock.KEEP_DOUBLE_QDQ)
        yield _Remedy(
            "it reads int8 with no zero point as uint8",
            edit=with_zero_points,
            edit_text="a zero point on each DequantizeLinear",
        )
        yield _Remedy("it quantizes float activations before a MatMul", stock.FLOAT_ACTIVATIONS)
        yield _Remedy("it rounds float weights or biases to integers", stock.KEEP_FLOAT_WEIGHTS)
        yield _Remedy(
            "it does not fuse a group whose result is quantized twice alike",
            edit=quantized_once,
            edit_text="one QuantizeLinear in place of each set of equal ones",
        )
    if "Transpose" in fallback_operators:
        # ORT moves a Transpose only toward one that cancels it, and sees none within a region.
        yield _Remedy(
            "it moves a Transpose that stays in place beside a region, and so fuses other nodes",
            stock.KEEP_TRANSPOSES,
        )
    yield _Remedy("it folds float operators into their neighbours", stock.KEEP_FLOAT_OPERATORS)
    yield _Remedy("its changes of layout reorder arithmetic", stock.NO_LAYOUTS)
    yield _Remedy("its fusions change the results", stock.AS_WRITTEN)


def explain(
    index: GraphIndex,
    feeds: Outputs,
    default: Outputs,
    targets: Sequence[Outputs],
    fallback_operators: Container[str],
    threads: Settings = stock.DEFAULT,
) -> tuple[list[DefaultCause], Outputs | None]:
    """Return the settings that change `default`, and which of `targets` they make it, if any.

    `threads` are those that the reference needed.
    """

    def attempt(remedies: Sequence[_Remedy]) -> Outputs | None:
        model = index.model
        for remedy in remedies:
            model = remedy.edit(model) if remedy.edit else model
        settings = functools.reduce(Settings.plus, [remedy.settings for remedy in remedies])
        try:
            return stock.run(model, feeds, settings)
        except stock.StockError:
            return None

    def search(*, keeps_idle: bool) -> tuple[list[_Remedy], Outputs | None]:
        """Add one remedy after another. One that changes nothing is idle."""
        kept: list[_Remedy] = []
        current = default
        for remedy in _remedies(index, feeds, fallback_operators, threads):
            if (outputs := attempt([*kept, remedy])) is None:
                continue
            is_idle = is_same({name: current[name] for name in targets[0]}, outputs)
            if keeps_idle or not is_idle:
                kept.append(remedy)
                current = outputs
            for target in () if is_idle else targets:
                if is_same(target, current):
                    return needed(kept, target), target
        return kept, None

    def needed(remedies: list[_Remedy], target: Outputs) -> list[_Remedy]:
        for earlier in remedies[:-1]:
            fewer = [other for other in remedies if other is not earlier]
            if (outputs := attempt(fewer)) and is_same(target, outputs):
                remedies = fewer
        return remedies

    kept, reached = search(keeps_idle=False)
    if reached is None:
        # Where two causes each keep a group in float, neither remedy changes anything alone.
        together, reached = search(keeps_idle=True)
        kept = together if reached else [each for each in kept if each.settings != stock.AS_WRITTEN]
    return [remedy.finding for remedy in kept], reached


def is_same(wanted: Outputs, outputs: Outputs) -> bool:
    """Tell whether `outputs` holds each of `wanted`, to the bit."""
    return all(is_identical(array, outputs[name]) for name, array in wanted.items())
