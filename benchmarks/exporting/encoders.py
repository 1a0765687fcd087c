"""BERT and ViT classifiers with seeded weights.

They are written out here because ONNX Runtime's transformer optimizer fuses attention in one
pattern, that of most published files. It misses what timm and newer releases of transformers
export, and the baseline would then be far slower than it can be.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from benchmarks.catalog import ENCODERS, TOKENS, Encoder

_WORDS, _POSITIONS, _PATCH, _SIDE = 30522, 512, 16, 224
_MASKED = -10000.0  # which float16 holds


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, size: Encoder) -> None:
        super().__init__()
        width = size.width
        self.heads, self.norm_first = size.heads, size.kind == "vit"
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def _attend(self, x: Any, mask: Any) -> Any:
        width = self.output.in_features
        depth = width // self.heads
        query, key, value = (
            y.view(*y.shape[:2], self.heads, depth).permute(0, 2, 1, 3)
            for y in (self.query(x), self.key(x), self.value(x))
        )
        if torch.jit.is_tracing():
            scores = query @ key.transpose(-1, -2) / math.sqrt(depth)
            mixed = (scores if mask is None else scores + mask).softmax(-1) @ value
        else:  # PyTorch's own fused kernels
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        merged = mixed.permute(0, 2, 1, 3).contiguous()
        return self.output(merged.view(*merged.shape[:2], width))

    def forward(self, x: Any, mask: Any = None) -> Any:
        first, second = self.norms
        if self.norm_first:
            x = self._attend(first(x), mask) + x
            return self.feed_forward(second(x)) + x
        x = first(self._attend(x, mask) + x)
        return second(self.feed_forward(x) + x)


class _Bert(nn.Module):  # type: ignore[misc]
    def __init__(self, size: Encoder) -> None:
        super().__init__()
        self.words, self.places, self.types = (
            nn.Embedding(rows, size.width) for rows in (_WORDS, _POSITIONS, 2)
        )
        self.register_buffer("positions", torch.arange(_POSITIONS)[None])
        self.norm = nn.LayerNorm(size.width)
        self.layers = nn.ModuleList(_Layer(size) for _ in range(size.layers))
        self.head = nn.Sequential(
            nn.Linear(size.width, size.width), nn.Tanh(), nn.Linear(size.width, 2)
        )

    def forward(self, ids: Any, is_real: Any, types: Any) -> Any:
        places = self.places(self.positions[:, : ids.shape[1]])
        x = self.norm(self.words(ids) + self.types(types) + places)
        mask = (1.0 - is_real[:, None, None, :].to(x.dtype)) * _MASKED
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x[:, 0])


class _Vit(nn.Module):  # type: ignore[misc]
    def __init__(self, size: Encoder) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, size.width, _PATCH, _PATCH)
        self.first = nn.Parameter(torch.randn(1, 1, size.width))
        self.places = nn.Parameter(torch.randn(1, (_SIDE // _PATCH) ** 2 + 1, size.width) / 4)
        self.layers = nn.Sequential(*(_Layer(size) for _ in range(size.layers)))
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, 1000)

    def forward(self, images: Any) -> Any:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(images.shape[0], -1, -1), patches], 1) + self.places
        return self.head(self.norm(self.layers(x))[:, 0])


def network(name: str) -> Any:
    """Return one of `ENCODERS`."""
    torch.manual_seed(0)
    size = ENCODERS[name]
    model = (_Bert if size.kind == "bert" else _Vit)(size).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):  # so that no fault hides behind a one or a zero
            layer.weight.uniform_(0.7, 1.3)
            layer.bias.normal_(0, 0.1)
    return model


def tokens(count: int) -> dict[str, Any]:
    """Return a padded batch of two sentences a row."""
    places, lengths = torch.arange(TOKENS), torch.randint(TOKENS // 2, TOKENS + 1, (count, 1))
    is_real = (places < lengths).long()
    return {
        "input_ids": torch.randint(_WORDS, (count, TOKENS)) * is_real,
        "attention_mask": is_real,
        "token_type_ids": (places >= lengths // 2) * is_real,
    }
