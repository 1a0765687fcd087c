"""Run an optimized model with no GPU: its plans on Triton's interpreter, the rest on the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence

import onnxruntime as ort

from onnxopt.custom_ops.devices.device import Device
from onnxopt.custom_ops.devices.execution import PlanRun
from onnxopt.custom_ops.devices.executors import open_device
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import InvalidInputError
from onnxopt.models.graph_index import GraphIndex, tensor_type
from onnxopt.models.model_files import Model, ModelSource, load
from onnxopt.models.regions import read_regions
from onnxopt.validation.relowering import LOWERED_AGAIN, is_for_other_kernels, lower_again

Stock = Callable[[GraphIndex, Mapping[str, Array], Sequence[str]], Mapping[str, Array]]
"""Runs the nodes outside the regions: from the known tensors, it computes the wanted ones."""


def interpret(model: ModelSource | Model, feeds: Mapping[str, Array]) -> list[Array]:
    """Return what `session(model).run(None, feeds)` would. It is exact, and slow."""
    loaded = load(model)
    regions = read_regions(loaded)
    if is_for_other_kernels(regions):
        warnings.warn(LOWERED_AGAIN, stacklevel=2)
        loaded = lower_again(loaded)
        regions = read_regions(loaded)
    if not regions:
        raise InvalidInputError("the model has no region of onnxopt's; `inspect` says why")
    with open_device("interpreter") as device:
        return run_on(device, loaded, feeds, _plain_session)


def run_on(device: Device, model: Model, feeds: Mapping[str, Array], stock: Stock) -> list[Array]:
    """Return the outputs of an optimized model, whose plans run on `device`."""
    index = GraphIndex(model)
    known = _checked(index, feeds)

    def values(names: Sequence[str]) -> list[Array]:
        if wanted := [name for name in dict.fromkeys(names) if name not in known]:
            known.update(stock(index, known, wanted))
        return [known[name] for name in names]

    for region in read_regions(model):
        inputs = values([port.name for port in region.plan.inputs])
        with PlanRun(region.plan, region.blobs, device, inputs) as run:
            known.update(zip(region.node.output, run.run(), strict=True))
    return values([value.name for value in model.proto.graph.output])


def _checked(index: GraphIndex, feeds: Mapping[str, Array]) -> dict[str, Array]:
    names = [value.name for value in index.model.proto.graph.input]
    if unknown := [name for name in feeds if name not in names]:
        raise InvalidInputError(f"the model has no input {unknown[0]!r}; its inputs are {names}")
    if missing := [name for name in names if name not in feeds and name not in index.stored]:
        raise InvalidInputError(f"no data is given for the input {missing[0]!r}")
    return dict(feeds)


def _plain_session(
    index: GraphIndex, known: Mapping[str, Array], wanted: Sequence[str]
) -> dict[str, Array]:
    types = {value.name: value.type for value in index.model.proto.graph.input}
    part = index.extract({n: types.get(n) or tensor_type(known[n]) for n in known}, wanted)
    feeds = {value.name: known[value.name] for value in part.graph.input}
    options = ort.SessionOptions()
    options.log_severity_level = 4
    try:
        session = ort.InferenceSession(part.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(wanted, session.run(None, feeds), strict=True))
    except Exception as error:  # the runtime's exceptions share no narrower base
        raise InvalidInputError(f"a node on the stock runtime failed: {error}") from error
