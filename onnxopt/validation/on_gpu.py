"""Run through the provider, and hold it to the plan that was checked step by step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
import onnxruntime as ort

from onnxopt.errors import raise_machine_fault
from onnxopt.models.graph_index import label, tensor_type
from onnxopt.models.model_files import Model, fits_one_file
from onnxopt.models.regions import PackagedRegion
from onnxopt.models.tracing import Array
from onnxopt.runtime import open_optimized
from onnxopt.validation.reference.stock import session_source
from onnxopt.validation.stepwise import RunFailure


def open_session(model: Model) -> ort.InferenceSession:
    """Return a session on the GPU for a model of any size."""
    if fits_one_file(model):
        return open_optimized(model)
    with session_source(model) as path:
        return open_optimized(str(path))


def run_provider(model: Model, feeds: Mapping[str, Array]) -> list[Array]:
    """Return the outputs of `model` on the GPU."""
    opened = open_session(model)
    try:
        return list(opened.run(None, feeds))
    except Exception as error:  # ORT's exceptions share no narrower base
        raise_machine_fault(error)
        raise RunFailure(f"the provider failed: {error}") from error


def check_provider(
    region: PackagedRegion, inputs: Sequence[Array], planned: Sequence[Array]
) -> None:
    """Raise unless the provider gives the bits that the region's plan gave."""
    plan, node = region.plan, region.node
    feeds = {port.name: array for port, array in zip(plan.inputs, inputs, strict=True)}
    names = [port.name for port in plan.outputs]
    alone = region.index.extract_for(feeds, names)
    for output, array in zip(alone.graph.output, planned, strict=True):
        output.CopyFrom(onnx.helper.make_value_info(output.name, tensor_type(array)))
    for name, a, b in zip(names, run_provider(Model(alone), feeds), planned, strict=True):
        if a.shape != b.shape or a.tobytes() != b.tobytes():
            raise RunFailure(
                f"the provider's {name!r} differs from what the plan of region {label(node)!r} "
                "gives when it is launched step by step"
            )
