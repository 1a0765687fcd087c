"""Build networks with seeded weights, as int8 and fp16 ONNX files, with no download."""

from __future__ import annotations

import importlib
import logging
import math
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.catalog import CRNN, CRNNS, DECODERS, ENCODERS, Decoder, Encoder
from benchmarks.exporting import crnn, encoders, gpt2
from onnxopt.benchmark.baselines import fp16_copy
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import OnnxOptError
from onnxopt.models.model_files import Model
from onnxopt.quantizing.quantizer import quantize

OUTPUT = "logits"
_IMAGE = (224, 224)

_Axes = dict[str, dict[int, str]]  # the names of each tensor's dynamic axes


def _images(count: int, channels: int = 3, size: tuple[int, int] = _IMAGE) -> Any:
    """Return noise with structure at every scale, which is what photographs have."""
    levels = (torch.randn(count, channels, side, side) for side in (2, 7, 28, 224))
    return sum(torch.nn.functional.interpolate(x, size, mode="bilinear") for x in levels) / 1.5


def _reads_text(name: str) -> bool:
    return name in ENCODERS and ENCODERS[name].kind == "bert"


def samples(name: str, count: int) -> dict[str, Any]:
    """Return a batch for each input of a network."""
    if name in DECODERS:
        return gpt2.step(name, count)
    if name in CRNNS:
        return {"input": _images(count, 1, (crnn.HEIGHT, CRNN.extent))}
    return encoders.tokens(count) if _reads_text(name) else {"input": _images(count)}


def network(name: str) -> Any:
    """Return a network whose activations keep a useful range from the first layer to the last."""
    if name in ENCODERS:
        return encoders.network(name)
    if name in DECODERS:
        return gpt2.network(name)
    create = crnn.network if name in CRNNS else importlib.import_module("timm").create_model
    torch.manual_seed(0)
    model = create(name).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # timm starts residual branches at zero, where no fault in them would show.
            gain = 1.0 if layer.weight.any() else 0.3
            layer.weight.uniform_(0.7 * gain, 1.1 * gain)
            layer.bias.normal_(0.3, 0.2)
            layer.momentum = 1.0
            layer.train()
    model(*samples(name, 8).values())  # sets the statistics of every batch norm
    return model.eval()


def build(name: str, int8_format: str) -> dict[str, Model]:
    """Return the network as "float", "fp16" and "int8"."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        exported, prepared = Path(folder, "exported.onnx"), Path(folder, "prepared.onnx")
        _export(name, network(name), exported)
        if name in DECODERS:
            _export(name, gpt2.network(name, is_fused=True), prepared)
            return {
                "float": Model(onnx.load(exported)),
                "fp16": _fp16_decoder(prepared, DECODERS[name]),
                "int8": _quantized_transformer(exported, None, int8_format),
            }
        # Symbolic inference gives up at the slice of positions.
        quantization.quant_pre_process(exported, prepared, skip_symbolic_shape=_reads_text(name))
        plain = Model(onnx.load(prepared))
        data = {key: x.numpy() for key, x in samples(name, 8).items()}
        if name in ENCODERS:
            int8 = _quantized_transformer(exported, data, int8_format)
            return {"float": plain, "fp16": fused_fp16(exported, ENCODERS[name]), "int8": int8}
        int8 = _quantized_cnn(prepared, data, int8_format)
        return {"float": plain, "fp16": fp16_copy(plain), "int8": int8}


def _dynamic_axes(name: str, inputs: Iterable[str]) -> tuple[_Axes, _Axes]:
    """Return those of the inputs and of the outputs, but for the batch."""
    if name in DECODERS:
        return gpt2.input_axes(name), gpt2.output_axes(name)
    if name in CRNNS:
        return {"input": {3: "width"}}, {OUTPUT: {1: "columns"}}
    axes = {1: "sequence"} if _reads_text(name) else {}
    return dict.fromkeys(inputs, axes), {OUTPUT: {}}


def _export(name: str, model: Any, path: Path) -> None:
    example = samples(name, 1)
    inputs, outputs = _dynamic_axes(name, example)
    torch.onnx.export(
        model,
        tuple(example.values()),
        path,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={tensor: {0: "batch"} | axes for tensor, axes in (inputs | outputs).items()},
        opset_version=17 if name in ENCODERS else 18,
        dynamo=False,  # many times faster, and it gives the same layers
    )


def fused_fp16(source: Path, size: Encoder) -> Model:
    """Return a transformer at the stock runtime's best. A weaker baseline is an error."""
    fused = optimize_model(str(source), size.kind, size.heads, size.width, opt_level=0)
    count = fused.get_fused_operator_statistics()["Attention"]
    if count != size.layers:
        raise OnnxOptError(
            f"ONNX Runtime's optimizer fused {count} of {size.layers} attentions, "
            "so its fp16 model would be no fair baseline"
        )
    fused.convert_float_to_float16(keep_io_types=True)
    fused.topological_sort()
    return Model(fused.model)


def _fp16_decoder(source: Path, size: Decoder) -> Model:
    """Return a decoder at the stock runtime's best: fused, and with its cache in fp16 too."""
    fused = optimize_model(str(source), "gpt2", size.heads, size.width, opt_level=0)
    fused.convert_float_to_float16(keep_io_types=[OUTPUT])
    fused.topological_sort()
    return Model(fused.model)


def _quantized_transformer(source: Path, data: dict[str, Array] | None, int8_format: str) -> Model:
    """With `quantize`'s recipe, since ONNX Runtime's own ruins a pretrained transformer.

    Seeded weights cannot show that a layer must stay in float, nor that attention need not.
    """
    is_dynamic = int8_format == "dynamic"
    int8, _ = quantize(source, data, max_error=math.inf, exclude="Softmax", dynamic=is_dynamic)
    return Model(int8)


def _quantized_cnn(source: Path, data: dict[str, Array], int8_format: str) -> Model:
    """With ONNX Runtime's own recipe, as most published files were made."""
    target = source.with_name("int8.onnx")
    weights = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    if int8_format == "dynamic":
        quantization.quantize_dynamic(source, target, **weights)
        return Model(onnx.load(target))
    batches = ({key: x[i : i + 2] for key, x in data.items()} for i in range(0, 8, 2))
    formats = {"qoperator": quantization.QuantFormat.QOperator, "qdq": quantization.QuantFormat.QDQ}
    quantization.quantize_static(
        source,
        target,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        quant_format=formats[int8_format],
        activation_type=quantization.QuantType.QUInt8,
        **weights,
    )
    return Model(onnx.load(target))
