"""Export speech and text-generation models, and quantize them dynamically, as people publish them.

A decoder is exported as one step, with its KV cache as plain inputs and outputs. It takes an
encoder's output as the keys and values that its first step has cached.
"""

from __future__ import annotations

import importlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from onnxruntime import quantization

from benchmarks.models.pretrained import Data

_CACHED, _NEW, _FRAMES = 7, 3, 11  # tokens while tracing; any others that differ would do
_MEL_BANDS, _MEL_FRAMES = 80, 3000  # Whisper's 30 seconds
_PHONEMES = [0, 50, 83, 54, 156, 57, 135, 0]  # "hello" in Kokoro's vocabulary, between two pads


@dataclass(frozen=True)
class Generative:
    """A model on the Hugging Face Hub, and the part of it that is measured."""

    repository: str
    loader: str  # a class of transformers, or the path of a published int8 file
    part: Literal["encoder", "decoder", "speech"]
    dynamo: bool = False


GENERATIVE = {
    "Whisper-tiny-encoder": Generative("openai/whisper-tiny", "AutoModel", "encoder"),
    "Whisper-tiny-decoder": Generative(
        "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", "decoder"
    ),
    "T5-small-decoder": Generative("google-t5/t5-small", "AutoModelForSeq2SeqLM", "decoder"),
    "DistilGPT2": Generative("distilbert/distilgpt2", "AutoModelForCausalLM", "decoder"),
    "SmolLM2-135M": Generative(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "decoder", dynamo=True
    ),
    "Kokoro-82M": Generative(
        "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx", "speech"
    ),
}


def write_int8(model: Generative, path: Path) -> None:
    """Write the quantized model."""
    if model.part == "speech":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(model.repository, model.loader), path)
        return
    loader = getattr(importlib.import_module("transformers"), model.loader)
    network = loader.from_pretrained(model.repository, dtype="float32").eval().requires_grad_(False)
    if model.part == "encoder":
        _export_encoder(network.get_encoder(), path)
    else:
        export_step(network, path, dynamo=model.dynamo)
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)


def inputs(model: Generative) -> Data | None:
    """Return the data to validate on. A decoder needs none, since seeded data fits its cache."""
    random = np.random.default_rng(0)
    if model.part == "encoder":
        features = random.normal(0, 0.5, (1, _MEL_BANDS, _MEL_FRAMES))
        return {"input_features": features.astype(np.float32)}
    if model.part == "speech":  # the voices are files of their own, so the style is seeded
        style = random.normal(0, 0.15, (1, 256)).astype(np.float32)
        speed = np.full(1, 8, np.float32)  # a frame for each phoneme, which a simulator can afford
        return {"input_ids": np.array([_PHONEMES]), "style": style, "speed": speed}
    return None


def _export_encoder(encoder: Any, path: Path) -> None:
    import torch

    torch.onnx.export(
        encoder,
        (torch.zeros(2, _MEL_BANDS, _MEL_FRAMES),),
        path,
        input_names=["input_features"],
        output_names=["output"],
        dynamic_axes={"input_features": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def export_step(network: Any, path: Path, *, dynamo: bool, opset: int = 18) -> None:
    """Write one decoding step of a model of transformers, with a dynamic batch and lengths."""
    import torch
    import transformers

    crosses = network.config.is_encoder_decoder
    ids, mask = (
        torch.ones(2, _CACHED + _NEW, dtype=torch.long),
        torch.ones(2, _CACHED + _NEW).long(),
    )

    def run(ids: Any, mask: Any, positions: Any, cache: Any, frames: Any) -> Any:
        if not crosses:
            return network(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        # Only the shape of the encoder's output is read, once its keys and values are cached.
        encoded = torch.zeros(ids.shape[0], frames, network.config.d_model)
        given = {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        return network(encoder_outputs=(encoded,), past_key_values=cache, use_cache=True, **given)

    def layers_of(cache: Any) -> dict[str, Any]:
        if not crosses:
            return {"": cache.layers}
        own, cross = cache.self_attention_cache, cache.cross_attention_cache
        return {".decoder": own.layers, ".encoder": cross.layers}

    def tensors_of(cache: Any) -> dict[str, Any]:
        return {
            f"{number}{side}.{kind}": tensor
            for side, layers in layers_of(cache).items()
            for number, layer in enumerate(layers)
            for kind, tensor in (("key", layer.keys), ("value", layer.values))
        }

    past = tensors_of(run(ids[:, :_CACHED], None, None, None, _FRAMES).past_key_values)
    grown = [name for name in past if "encoder" not in name]
    given = {"input_ids": ids[:, _CACHED:].clone(), "attention_mask": mask}
    if not crosses:
        given["position_ids"] = torch.arange(_CACHED, _CACHED + _NEW).repeat(2, 1)

    class Step(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, *tensors: Any) -> Any:
            pairs = list(zip(tensors[len(given) :: 2], tensors[len(given) + 1 :: 2], strict=True))
            cache = transformers.DynamicCache(pairs[: len(grown) // 2])
            if crosses:
                cross = transformers.DynamicCache(pairs[len(grown) // 2 :])
                cache = transformers.EncoderDecoderCache(cache, cross)
            logits = run(tensors[0], tensors[1], tensors[2], cache, tensors[-1].shape[2]).logits
            presents = tensors_of(cache)
            return logits, *(presents[name] for name in grown)

    axes = {name: {0: "batch", 1: "total" if "mask" in name else "new"} for name in given}
    for name in past:
        axes[f"past_key_values.{name}"] = {0: "batch", 2: "past" if name in grown else "frames"}
    options: dict[str, Any] = {"dynamic_axes": axes}
    if dynamo:
        options = {"dynamic_shapes": [tuple(axes.values())], "external_data": False}
    torch.onnx.export(
        Step().eval(),
        (*given.values(), *(x.contiguous() for x in past.values())),
        path,
        input_names=list(axes),
        output_names=["logits", *(f"present.{name}" for name in grown)],
        opset_version=opset,
        dynamo=dynamo,
        verbose=False,
        **options,
    )
