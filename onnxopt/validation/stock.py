"""The reference: the stock runtime's CPU kernels, arranged to be right on every CPU."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from onnxopt.errors import InvalidInputError
from onnxopt.models.graph_index import GraphIndex, tensor_type
from onnxopt.models.model_files import Model, embed, fits_one_file, save
from onnxopt.validation.misreadings import misreads_a_bias
from onnxopt.validation.tracing import Array
from onnxopt.validation.unsigned import unsigned

_FUSION_SETTINGS = {
    "session.qdqisint8allowed": "1",  # int8 groups fuse too, on every CPU
    "session.disable_double_qdq_remover": "1",  # it would merge two roundings into one
    "session.qdq_matmulnbits_accuracy_level": "1",  # the default quantizes float activations
    "session.optimized_model_external_initializers_file_name": "fused.data",
}
# These change what a graph computes, or hide one float operator within another.
_UNWANTED_REWRITES = (
    "WeightBiasQuantization", "ConvActivationFusion", "GemmActivationFusion", "ConvAddFusion",
    "ConvMulFusion", "ConvBNFusion", "DivMulFusion", "GemmSumFusion", "MatMulScaleFusion",
)  # fmt: skip


class StockError(InvalidInputError):
    """The stock runtime refuses a model or its inputs."""


@contextlib.contextmanager
def _stock_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtime's exceptions share no narrower base
        raise StockError(" ".join(str(error).split())) from error


@contextlib.contextmanager
def session_source(model: Model) -> Iterator[bytes | str]:
    """Yield what an InferenceSession opens: bytes, or a path for a model too large for them."""
    if fits_one_file(model):
        yield model.to_bytes()
        return
    with tempfile.TemporaryDirectory(prefix="onnxopt-") as folder:
        save(model, Path(folder, "model.onnx"))
        yield str(Path(folder, "model.onnx"))


def _session(model: Model, fused_file: Path | None = None) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if fused_file:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(fused_file)
        for key, value in _FUSION_SETTINGS.items():
            options.add_session_config_entry(key, value)
    with session_source(model) as source, _stock_errors():
        return ort.InferenceSession(
            source,
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=list(_UNWANTED_REWRITES),
            enable_fallback=False,
        )


def run(model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Run `model` just as it is written, and return its outputs by name."""
    session = _session(model)
    names = list(dict.fromkeys(output.name for output in model.proto.graph.output))
    needed = {x.name: feeds[x.name] for x in model.proto.graph.input if x.name in feeds}
    options = ort.RunOptions()
    options.log_severity_level = 4
    with _stock_errors():
        return dict(zip(names, session.run(names, needed, options), strict=True))


def part(index: GraphIndex, given: Mapping[str, Array], wanted: Sequence[str]) -> Model:
    """Return the piece of a graph that computes `wanted`, in a form that cannot saturate."""
    return unsigned(Model(index.extract_for(given, list(dict.fromkeys(wanted)))))


def _with_open_sizes(model: Model) -> Model:
    """ONNX infers some sizes wrongly, and the runtime then refuses a graph that it could run."""
    for value in model.proto.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return model


def fused(model: Model) -> Model:
    """Return `model` with each QDQ group as the integer operator that the runtime makes of it."""
    with tempfile.TemporaryDirectory(prefix="onnxopt-") as folder:
        path = Path(folder, "fused.onnx")
        _session(model, path)
        proto = embed(Model(onnx.load(path, load_external_data=False), path.parent))
    if misreads_a_bias(GraphIndex(model), GraphIndex(Model(proto))):
        raise StockError("its fusion ignores the scale of a bias")
    return unsigned(Model(proto))


class Reference:
    """What the stock runtime gives for some tensors of a graph, and the graph that it ran."""

    def __init__(
        self,
        index: GraphIndex,
        given: Mapping[str, Array],
        wanted: Sequence[str],
        *,
        keep_intermediates: bool = False,
    ) -> None:
        def evaluate(model: Model) -> None:
            self.graph = model.proto.graph
            self.model = model
            if keep_intermediates:
                made = (name for node in self.graph.node for name in node.output)
                names = [name for name in made if name and name not in wanted]
                self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
            self.values = {**given, **run(model, given)}

        written = part(index, given, wanted)
        try:
            evaluate(fused(written))
        except StockError:
            # The runtime fuses some groups that its integer kernels then refuse or misread. They
            # have no integer equivalent, so they mean what is written.
            evaluate(_with_open_sizes(written))


def with_values(
    index: GraphIndex, known: Mapping[str, Array], names: Sequence[str]
) -> Mapping[str, Array]:
    """Return `known`, and the reference's value for each of `names` that it lacks."""
    missing = [name for name in names if name not in known]
    return Reference(index, known, missing).values if missing else known


@functools.cache
def cpu_saturates() -> bool:
    """Tell whether the stock uint8 x int8 convolution overflows 16 bits on this CPU."""
    channels = 64
    x = np.full((1, channels, 4, 4), 255, np.uint8)
    parameters = {
        "one": np.float32(1),
        "zero": np.uint8(0),
        "w": np.full((channels, channels, 1, 1), 127, np.int8),
        "w_zero": np.int8(0),
        "y_scale": np.float32(255 * channels),
    }
    inputs = ["x", "one", "zero", "w", "one", "w_zero", "y_scale", "zero"]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("QLinearConv", inputs, ["y"])],
        "probe",
        [onnx.helper.make_value_info("x", tensor_type(x))],
        [onnx.ValueInfoProto(name="y")],
        [onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in parameters.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 13)]
    model = Model(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8))
    return bool((run(model, {"x": x})["y"] != 127).any())
