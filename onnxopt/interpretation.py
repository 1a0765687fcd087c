"""Run an optimized model with no GPU: its plans on Triton's interpreter, the rest on the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime as ort

from onnxopt.custom_ops.device import Device
from onnxopt.custom_ops.execution import PlanRun
from onnxopt.custom_ops.interpreter import Interpreter
from onnxopt.custom_ops.plan import DOMAIN
from onnxopt.custom_ops.tensor import Array
from onnxopt.errors import InvalidInputError
from onnxopt.graph_index import GraphIndex, tensor_type
from onnxopt.model_files import Model, ModelSource, load
from onnxopt.regions import read_regions


def interpret(model: ModelSource | Model, feeds: Mapping[str, Array]) -> list[Array]:
    """Return what `session(model).run(None, feeds)` would. It is exact, and slow."""
    loaded = load(model)
    if not any(node.domain == DOMAIN for node in loaded.proto.graph.node):
        raise InvalidInputError("the model has no region of onnxopt's; `inspect` says why")
    with Interpreter(large_tiles=True) as device:
        return run_on(device, loaded, feeds)


def run_on(device: Device, model: Model, feeds: Mapping[str, Array]) -> list[Array]:
    """Return the outputs of an optimized model, with its plans run on `device`."""
    index = GraphIndex(model)
    known = _checked(index, feeds)
    for region in read_regions(model):
        inputs = _compute(index, known, [port.name for port in region.plan.inputs])
        with PlanRun(region.plan, region.blobs, device, inputs) as run:
            known.update(zip(region.node.output, run.run(), strict=True))
    return _compute(index, known, [value.name for value in model.proto.graph.output])


def _checked(index: GraphIndex, feeds: Mapping[str, Array]) -> dict[str, Any]:
    names = [value.name for value in index.model.proto.graph.input]
    if unknown := [name for name in feeds if name not in names]:
        raise InvalidInputError(f"the model has no input {unknown[0]!r}; its inputs are {names}")
    if missing := [name for name in names if name not in feeds and name not in index.stored]:
        raise InvalidInputError(f"no data is given for the input {missing[0]!r}")
    return dict(feeds)


def _compute(index: GraphIndex, known: dict[str, Any], names: Sequence[str]) -> list[Array]:
    """Return tensors, running the stock nodes that make those not yet known."""
    if wanted := [name for name in dict.fromkeys(names) if name not in known]:
        types = {value.name: value.type for value in index.model.proto.graph.input}
        part = index.extract({n: types.get(n) or tensor_type(known[n]) for n in known}, wanted)
        options = ort.SessionOptions()
        options.log_severity_level = 3
        session = ort.InferenceSession(part.SerializeToString(), options, ["CPUExecutionProvider"])
        results = session.run(None, {value.name: known[value.name] for value in part.graph.input})
        known.update(zip(wanted, results, strict=True))
    return [known[name] for name in names]
