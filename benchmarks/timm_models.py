"""Build timm classifiers with seeded weights, as int8 and fp16 ONNX files, with no download."""

from __future__ import annotations

import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx
import timm
import torch
from onnxruntime import quantization

from onnxopt.benchmark.rivals import fp16_copy
from onnxopt.models.model_files import Model

INPUT, OUTPUT = "input", "logits"
IMAGE = (3, 224, 224)


def images(count: int) -> Any:
    """Return noise with structure at every scale, which is what photographs have."""
    levels = (torch.randn(count, 3, side, side) for side in (2, 7, 28, 224))
    return sum(torch.nn.functional.interpolate(x, IMAGE[1:], mode="bilinear") for x in levels) / 1.5


def network(name: str) -> Any:
    """Return a network whose activations keep a useful range from the first layer to the last."""
    torch.manual_seed(0)
    model = timm.create_model(name).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # timm starts residual branches at zero, where no fault in them would show.
            gain = 1.0 if layer.weight.any() else 0.3
            layer.weight.uniform_(0.7 * gain, 1.1 * gain)
            layer.bias.normal_(0.3, 0.2)
            layer.momentum = 1.0
            layer.train()
    model(images(8))  # sets the statistics of every batch norm
    return model.eval()


def build(name: str, int8_format: str) -> dict[str, Model]:
    """Return the network as "float", "fp16" and, by ONNX Runtime's own tools, "int8"."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        exported, prepared, int8_path = (
            Path(folder, f"{step}.onnx") for step in ("exported", "prepared", "int8")
        )
        torch.onnx.export(
            network(name),
            (images(1),),
            exported,
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_axes={INPUT: {0: "batch"}, OUTPUT: {0: "batch"}},
            opset_version=18,
            dynamo=False,  # many times faster, and it gives the same layers
        )
        quantization.quant_pre_process(exported, prepared)
        _quantize(prepared, int8_path, int8_format)
        plain = Model(onnx.load(prepared))
        return {"float": plain, "fp16": fp16_copy(plain), "int8": Model(onnx.load(int8_path))}


def _quantize(source: Path, target: Path, int8_format: str) -> None:
    weights = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    if int8_format == "dynamic":
        quantization.quantize_dynamic(source, target, **weights)
        return
    formats = {"qoperator": quantization.QuantFormat.QOperator, "qdq": quantization.QuantFormat.QDQ}
    quantization.quantize_static(
        source,
        target,
        _Calibration(),
        quant_format=formats[int8_format],
        activation_type=quantization.QuantType.QUInt8,
        **weights,
    )


class _Calibration:
    def __init__(self) -> None:
        self._batches = iter(images(8).split(2))

    def get_next(self) -> dict[str, Any] | None:
        batch = next(self._batches, None)
        return None if batch is None else {INPUT: batch.numpy()}
