"""The networks that are timed, and what each is to reach."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Encoder:
    """The size of a transformer."""

    kind: Literal["bert", "vit"]
    layers: int
    width: int
    heads: int


@dataclass(frozen=True)
class Decoder:
    """The size of a GPT-2."""

    layers: int
    width: int
    heads: int
    words: int
    cached: int  # tokens in the KV cache at the middle step of those that are timed


CONVOLUTIONAL = ("resnet50", "mobilenetv2_100", "mobilenetv3_large_100", "rexnet_100")
TRANSFORMERS = ("bert-base", "vit-base")
SEQUENTIAL = ("gpt2", "crnn")
ENCODERS = {
    "bert-base": Encoder("bert", layers=12, width=768, heads=12),
    "vit-base": Encoder("vit", layers=12, width=768, heads=12),
    "bert-test": Encoder("bert", layers=2, width=32, heads=2),
    "vit-test": Encoder("vit", layers=2, width=32, heads=2),
}
DECODERS = {
    "gpt2": Decoder(layers=12, width=768, heads=12, words=50257, cached=128),
    "gpt2-test": Decoder(layers=2, width=32, heads=2, words=99, cached=8),
}
CRNNS = {"crnn": 256, "crnn-test": 16}  # the hidden size of their LSTMs
TOKENS = 128  # in an encoder's sequence


@dataclass(frozen=True, eq=False)
class Family:
    """How a kind of network is timed."""

    formats: tuple[str, ...]
    large_batch: int
    extent: int  # of a dynamic axis other than the batch


CNN = Family(("qoperator",), large_batch=128, extent=224)
ENCODER = Family(("qdq", "dynamic"), large_batch=32, extent=TOKENS)
DECODER = Family(("dynamic",), large_batch=8, extent=1)
CRNN = Family(("dynamic",), large_batch=32, extent=256)


def family(name: str) -> Family:
    """Return the family of a network. A name that is not listed here is one of timm's."""
    for names, found in ((ENCODERS, ENCODER), (DECODERS, DECODER), (CRNNS, CRNN)):
        if name in names:
            return found
    return CNN


# How many times as fast onnxopt is to be on an H100 or H200.
CNN_TARGETS_OVER_FP16 = {1: 3.0, 128: 6.0}  # by batch size, over fp16 on stock CUDA
CNN_TARGETS_OVER_TORCH = {1: 2.0, 128: 2.5}  # by batch size, over torch.compile
STATIC_TARGET = 1.5  # an encoder, over its fused fp16 model on stock CUDA
DYNAMIC_TARGET = 10  # an encoder, over the same file on the faster stock provider
SEQUENTIAL_TARGET = 5  # a decoding step or a CRNN, over the same
SEQUENTIAL_TARGET_OVER_FP16 = 1
