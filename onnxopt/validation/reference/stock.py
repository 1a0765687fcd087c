"""Run a model on ORT's CPU kernels, with chosen settings."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnxruntime as ort

from onnxopt.errors import InvalidInputError, raise_machine_fault
from onnxopt.models.graph_index import tensor_type
from onnxopt.models.model_files import Model, embed, fits_one_file, save
from onnxopt.models.tracing import Array

_Level: TypeAlias = ort.GraphOptimizationLevel


@dataclass(frozen=True)
class Settings:
    """The options of a session that can change its results."""

    level: _Level = _Level.ORT_ENABLE_ALL
    config: tuple[tuple[str, str], ...] = ()
    disabled_optimizers: tuple[str, ...] = ()
    threads: int = 0  # for each operator; 0 for ORT's default

    def plus(self, other: Settings) -> Settings:
        """Return both settings together."""
        return Settings(
            min(self.level, other.level, key=int),
            self.config + other.config,
            self.disabled_optimizers + other.disabled_optimizers,
            max(self.threads, other.threads),
        )

    def __str__(self) -> str:
        parts = [f"{key}={value}" for key, value in self.config]
        if self.level != _Level.ORT_ENABLE_ALL:
            parts.append(f"graph_optimization_level={self.level.name}")
        if self.disabled_optimizers:
            parts.append(f"disabled_optimizers={list(self.disabled_optimizers)}")
        if self.threads:
            parts.append(f"intra_op_num_threads={self.threads}")
        return ", ".join(parts)


DEFAULT = Settings()
AS_WRITTEN = Settings(_Level.ORT_DISABLE_ALL)
NO_LAYOUTS = Settings(_Level.ORT_ENABLE_EXTENDED)
FUSE_INT8 = Settings(config=(("session.qdqisint8allowed", "1"),))
KEEP_DOUBLE_QDQ = Settings(config=(("session.disable_double_qdq_remover", "1"),))
FLOAT_ACTIVATIONS = Settings(config=(("session.qdq_matmulnbits_accuracy_level", "1"),))
KEEP_FLOAT_WEIGHTS = Settings(disabled_optimizers=("WeightBiasQuantization",))
KEEP_TRANSPOSES = Settings(
    disabled_optimizers=("TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider")
)
KEEP_FLOAT_OPERATORS = Settings(disabled_optimizers=(
    "ConvActivationFusion", "GemmActivationFusion", "ConvAddFusion", "ConvMulFusion",
    "ConvBNFusion", "DivMulFusion", "GemmSumFusion", "MatMulScaleFusion", "SkipLayerNormFusion",
))  # fmt: skip


class StockError(InvalidInputError):
    """ORT refuses a model or its inputs."""


@contextlib.contextmanager
def _stock_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ORT's exceptions share no narrower base
        raise_machine_fault(error)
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


def _session(model: Model, settings: Settings, saved: Path | None = None) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if any(node.op_type == "ScatterND" for node in model.proto.graph.node):
        options.intra_op_num_threads = 1  # its threads race where indices repeat
    options.graph_optimization_level = settings.level
    options.intra_op_num_threads = settings.threads
    for key, value in settings.config:
        options.add_session_config_entry(key, value)
    if saved:
        options.optimized_model_filepath = str(saved)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", f"{saved.name}.data"
        )
    with session_source(model) as source, _stock_errors():
        return ort.InferenceSession(
            source,
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=list(settings.disabled_optimizers),
            enable_fallback=False,
        )


def run(
    model: Model, feeds: Mapping[str, Array], settings: Settings = AS_WRITTEN
) -> dict[str, Array]:
    """Run `model`, and return its outputs by name."""
    session = _session(model, settings)
    names = list(dict.fromkeys(output.name for output in model.proto.graph.output))
    needed = {x.name: feeds[x.name] for x in model.proto.graph.input if x.name in feeds}
    options = ort.RunOptions()
    options.log_severity_level = 4
    with _stock_errors():
        return dict(zip(names, session.run(names, needed, options), strict=True))


def add_outputs(model: Model, names: Iterable[str]) -> None:
    """Make more tensors of `model` its outputs."""
    outputs = model.proto.graph.output
    present = {"", *(value.name for value in outputs)}
    outputs.extend(onnx.ValueInfoProto(name=n) for n in dict.fromkeys(names) if n not in present)


def optimized(model: Model, settings: Settings) -> Model:
    """Return the graph that ORT makes of `model`."""
    with tempfile.TemporaryDirectory(prefix="onnxopt-") as folder:
        path = Path(folder, "optimized.onnx")
        _session(model, settings, path)
        return Model(embed(Model(onnx.load(path, load_external_data=False), path.parent)))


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
