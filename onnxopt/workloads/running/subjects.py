"""Make the model and the data of a case, once it is known that they fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx

from onnxopt.benchmark.launches import region_inputs
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import InvalidInputError
from onnxopt.models.external_data import byte_count
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model, load
from onnxopt.models.regions import PackagedRegion, restore
from onnxopt.samples.generated import make_inputs
from onnxopt.validation.reference.graph import with_values
from onnxopt.workloads.building.chains import build_chain
from onnxopt.workloads.building.cutting import MOST_ELEMENTS, cut_down, describe_cut
from onnxopt.workloads.building.data import generate
from onnxopt.workloads.building.graph import Graph
from onnxopt.workloads.case import Call, Case, ModelFile, TensorSpec
from onnxopt.workloads.messages import unknown
from onnxopt.workloads.running import memory


@dataclass(frozen=True)
class Subject:
    """What is run for a case. A model file has no `calls` and no `graph`."""

    model: Model
    feeds: dict[str, Array]
    cut: str
    calls: tuple[Call, ...] = ()
    graph: Graph | None = None
    generated: tuple[str, ...] = ()  # the tensors whose elements the spec does not state

    @property
    def output_names(self) -> dict[str, str]:
        """The model's name for each output, by the name that the case has for it."""
        if self.graph is not None:
            return {written: output.name for written, output in self.graph.outputs.items()}
        return {output.name: output.name for output in self.model.proto.graph.output}

    @property
    def why_not_as_stated(self) -> str:
        """Why outputs that the spec states need not hold for this data, if so."""
        if self.generated:
            return f"the elements of {self.generated[0]!r} are not stated"
        return "it was cut down; --full-size runs it whole" if self.cut else ""

    def stock_values(self, names: Sequence[str]) -> list[Array]:
        """Return tensors of the model as the stock runtime computes them."""
        values = with_values(GraphIndex(self.model), self.feeds, names)
        return [values[name] for name in names]

    def region_inputs(self, region: PackagedRegion) -> list[Array]:
        return region_inputs(GraphIndex(self.model), self.feeds, region)


def make_subject(case: Case, *, cut: bool, device_bytes: int | None) -> Subject:
    """Return what to run. With `cut`, large shapes are cut down."""
    if isinstance(case.work, ModelFile):
        return _from_file(case.work, cut, device_bytes)
    calls = cut_down(case.work) if cut else case.work
    graph = build_chain(calls)
    weights = sum(tensor.nbytes for tensor in graph.constants.values())
    memory.check_weights(weights)
    # The stock runtime computes what is neither a source nor the result in float32.
    made = sum(max(value.nbytes, 4 * value.size) for value in graph.made())
    memory.check_fits(sum(t.nbytes for t in graph.inputs.values()) + made, weights, device_bytes)
    description = describe_cut(case.work[0].inputs, calls[0].inputs)
    sources = graph.inputs | graph.constants
    generated = tuple(name for name, tensor in sources.items() if not tensor.is_stated)
    return Subject(Model(graph.model()), graph.feeds(), description, calls, graph, generated)


def _from_file(file: ModelFile, cut: bool, device_bytes: int | None) -> Subject:
    model = restore(load(file.path))
    graph = model.proto.graph
    declared = {value.name: value.type.tensor_type for value in graph.input}
    for name in file.inputs:
        if name not in declared:
            raise InvalidInputError(f"inputs: {unknown('input', name, declared)}")
    inputs = _cut_batch(file.inputs, declared) if cut else file.inputs
    weights = sum(map(byte_count, graph.initializer))
    memory.check_fits(sum(tensor.nbytes for tensor in inputs.values()), weights, device_bytes)
    shapes = {name: tensor.shape for name, tensor in inputs.items()}
    feeds = make_inputs(model, shape=shapes, batch=1, extent=224)  # as `bench` does
    for name, tensor in inputs.items():
        if name in feeds and feeds[name].dtype != tensor.dtype:
            raise InvalidInputError(
                f"inputs.{name}.dtype: expected {feeds[name].dtype}, as the model has"
            )
        if tensor.fill or tensor.seed is not None:
            feeds[name] = generate(name, tensor)
    generated = tuple(name for name in feeds if name not in inputs or not inputs[name].is_stated)
    return Subject(model, feeds, describe_cut(file.inputs, inputs), generated=generated)


def _cut_batch(
    inputs: dict[str, TensorSpec], declared: dict[str, onnx.TypeProto.Tensor]
) -> dict[str, TensorSpec]:
    """Shrink the first axis of the inputs in which it is dynamic, all alike."""
    batched = {
        name: tensor
        for name, tensor in inputs.items()
        if tensor.size and any(dim.dim_value <= 0 for dim in declared[name].shape.dim[:1])
    }
    sample = max((math.prod(tensor.shape[1:]) for tensor in batched.values()), default=1)
    most = max(MOST_ELEMENTS // sample, 1)
    return inputs | {
        name: replace(tensor, shape=(min(tensor.shape[0], most), *tensor.shape[1:]))
        for name, tensor in batched.items()
        if tensor.shape
    }
