"""Call ONNX Runtime's model tools, which work on files and speak through the root logger.

They are imported on first use, since they take as long to import as all the rest.
"""

from __future__ import annotations

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime as ort

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import InvalidInputError, OnnxOptError
from onnxopt.models.model_files import Model, embed, fits_one_file, save

Feeds = Mapping[str, Array]

_PRODUCTS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
# TensorRT takes only symmetric int8 and a float bias, and fuses best where only the inputs of a
# layer are quantized.
_TENSORRT_OPTIONS = {
    "ActivationSymmetric": True,
    "QuantizeBias": False,
    "AddQDQPairToWeight": True,
    "OpTypesToExcludeOutputQuantization": [*_PRODUCTS, "GlobalAveragePool"],
}


def simplified(model: Model) -> Model:
    """Fold constants and batch norms, and inline functions. It adds no operator of ORT's own."""
    with _tool("optimizer", model) as (source, target):
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(target)
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "target.data"
        )
        ort.InferenceSession(source, options, ["CPUExecutionProvider"])
        return _read(target)


def statically_quantized(
    model: Model, calibration: Iterable[Feeds], excluded: Sequence[str]
) -> Model:
    """Return QDQ with uint8 activations, and symmetric int8 weights with a scale per channel.

    Such weights need no correction in the kernels. With int8 activations, a default CPU session
    would run the layers in float, and so give other results than onnxopt.
    """
    return _static(model, calibration, "QUInt8", nodes_to_exclude=list(excluded))


def quantized_for_tensorrt(model: Model, calibration: Iterable[Feeds]) -> Model:
    """Return the QDQ form that TensorRT accepts."""
    op_types = _TENSORRT_OPTIONS["OpTypesToExcludeOutputQuantization"]
    return _static(
        model, calibration, "QInt8", op_types_to_quantize=op_types, extra_options=_TENSORRT_OPTIONS
    )


def _static(
    model: Model, calibration: Iterable[Feeds], activations: str, **settings: object
) -> Model:
    from onnxruntime import quantization

    batches = iter(calibration)
    with _tool("quantizer", model) as (source, target):
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            quant_format=quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType[activations],
            weight_type=quantization.QuantType.QInt8,
            use_external_data_format=not fits_one_file(model),
            **settings,
        )
        return _read(target)


def dynamically_quantized(model: Model, excluded: Sequence[str]) -> Model:
    """Return the model with int8 weights, and activations whose range is found in each run."""
    from onnxruntime import quantization

    with _tool("quantizer", model) as (source, target):
        quantization.quantize_dynamic(
            source,
            target,
            per_channel=True,
            weight_type=quantization.QuantType.QInt8,
            # It renames each Gemm as it turns it into a MatMul, and only then looks at this list.
            nodes_to_exclude=[*excluded, *(f"{name}_MatMul" for name in excluded)],
            use_external_data_format=not fits_one_file(model),
        )
        return _read(target)


def as_fp16(model: Model) -> Model:
    """Return the model in fp16, with the inputs and outputs that it had."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with _tool("fp16 converter", model) as (source, _):
        return Model(convert_float_to_float16(str(source), keep_io_types=True))


@contextlib.contextmanager
def _tool(name: str, model: Model) -> Iterator[tuple[Path, Path]]:
    """Yield a file that holds `model`, and a place for the result."""
    disabled = logging.root.manager.disable
    with tempfile.TemporaryDirectory(prefix="onnxopt-") as folder, warnings.catch_warnings():
        source = Path(folder, "source.onnx")
        save(model, source)
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        try:
            yield source, Path(folder, "target.onnx")
        except (OnnxOptError, MemoryError):
            raise
        except Exception as error:  # the tools' exceptions share no narrower base
            cause = " ".join(str(error).split()) or type(error).__name__
            raise InvalidInputError(f"ONNX Runtime's {name} fails on the model: {cause}") from error
        finally:
            logging.disable(disabled)


def _read(path: Path) -> Model:
    return Model(embed(Model(onnx.load(path, load_external_data=False), path.parent)))
