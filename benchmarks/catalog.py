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


CONVOLUTIONAL = ("resnet50", "mobilenetv2_100", "mobilenetv3_large_100", "rexnet_100")
TRANSFORMERS = ("bert-base", "vit-base")
ENCODERS = {
    "bert-base": Encoder("bert", layers=12, width=768, heads=12),
    "vit-base": Encoder("vit", layers=12, width=768, heads=12),
    "bert-test": Encoder("bert", layers=2, width=32, heads=2),
    "vit-test": Encoder("vit", layers=2, width=32, heads=2),
}
"""Any other name is one of timm's."""
TOKENS = 128  # in a sequence

STATIC_TARGET = 1.5  # times as fast as the fp16 model on stock CUDA
DYNAMIC_TARGET = 10  # times as fast as the same file on the faster stock provider
