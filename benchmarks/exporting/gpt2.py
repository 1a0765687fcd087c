"""One step of GPT-2 with seeded weights. The KV cache is an input, and one token longer an output.

It has the inputs and outputs that Optimum's exports have, and the same decomposed attention.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from benchmarks.catalog import DECODERS, Decoder

_POSITIONS = 1024
_WEIGHT_DEVIATION = 0.02  # of GPT-2's embeddings before training


class _FusedAttention(torch.autograd.Function):  # type: ignore[misc]
    """Exports as ONNX Runtime's MultiHeadAttention. Its optimizer would miss the pattern."""

    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any, *cache: Any) -> Any:
        return tuple(x.clone() for x in (query, *cache))  # the tracer needs only types and ranks

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, *cache: Any) -> Any:
        absent = graph.op("prim::Constant")
        absent.setType(torch._C.OptionalType.ofTensor())
        inputs = (query, key, value, absent, absent, absent, *cache)
        heads = cache[0].type().varyingSizes()[1]
        outputs = graph.op(
            "com.microsoft::MultiHeadAttention",
            *inputs,
            num_heads_i=heads,
            unidirectional_i=1,
            outputs=3,
        )
        pairs = zip(outputs, (query, *cache), strict=True)
        return tuple(y.setType(x.type().with_sizes([None] * x.type().dim())) for y, x in pairs)


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, size: Decoder, *, is_fused: bool) -> None:
        super().__init__()
        width = size.width
        self.heads, self.is_fused = size.heads, is_fused
        self.qkv, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def _attend(self, x: Any, mask: Any, past_key: Any, past_value: Any) -> Any:
        width = self.output.in_features
        depth = width // self.heads
        projected = self.qkv(x).split(width, 2)
        if self.is_fused:
            return _FusedAttention.apply(*projected, past_key, past_value)
        query, key, value = (
            y.view(*y.shape[:2], self.heads, depth).permute(0, 2, 1, 3) for y in projected
        )
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
        if torch.jit.is_tracing():
            mixed = (query @ key.transpose(-1, -2) / math.sqrt(depth) + mask).softmax(-1) @ value
        else:  # PyTorch's own fused kernels
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        merged = mixed.permute(0, 2, 1, 3).contiguous()
        return merged.view(*merged.shape[:2], width), key, value

    def forward(self, x: Any, mask: Any, *cache: Any) -> Any:
        first, second = self.norms
        mixed, key, value = self._attend(first(x), mask, *cache)
        x = self.output(mixed) + x
        return self.feed_forward(second(x)) + x, key, value


class _Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(self, size: Decoder, *, is_fused: bool) -> None:
        super().__init__()
        self.words, self.places = (nn.Embedding(n, size.width) for n in (size.words, _POSITIONS))
        self.layers = nn.ModuleList(_Layer(size, is_fused=is_fused) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, ids: Any, is_real: Any, positions: Any, *past: Any) -> Any:
        x = self.words(ids) + self.places(positions)
        keys = torch.arange(is_real.shape[1], device=ids.device)
        queries = torch.arange(ids.shape[1], device=ids.device) + past[0].shape[2]
        is_seen = (keys <= queries[:, None]) & is_real[:, None, None, :].bool()
        mask = (1.0 - is_seen.to(x.dtype)) * torch.finfo(x.dtype).min
        present = []
        for layer, key, value in zip(self.layers, past[::2], past[1::2], strict=True):
            x, *cache = layer(x, mask, key, value)
            present += cache
        return nn.functional.linear(self.norm(x), self.words.weight), *present


def network(name: str, *, is_fused: bool = False) -> Any:
    """Return one of `DECODERS`. One that `is_fused` is only for export, and takes no padding."""
    torch.manual_seed(0)
    model = _Gpt2(DECODERS[name], is_fused=is_fused).eval().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):  # so that no fault hides behind a one or a zero
            layer.weight.uniform_(0.7, 1.3)
            layer.bias.normal_(0, 0.1)
        elif isinstance(layer, nn.Embedding):
            layer.weight.normal_(0, _WEIGHT_DEVIATION)
    return model


def _cache_names(name: str, prefix: str) -> list[str]:
    layers = range(DECODERS[name].layers)
    return [f"{prefix}.{layer}.{part}" for layer in layers for part in ("key", "value")]


def step(name: str, count: int) -> dict[str, Any]:
    """Return the inputs for one new token in each of `count` sequences."""
    size = DECODERS[name]
    cache = (count, size.heads, size.cached, size.width // size.heads)
    return {
        "input_ids": torch.randint(size.words, (count, 1)),
        "attention_mask": torch.ones(count, size.cached + 1, dtype=torch.int64),
        "position_ids": torch.full((count, 1), size.cached),
        **{past: torch.randn(cache) for past in _cache_names(name, "past_key_values")},
    }


def input_axes(name: str) -> dict[str, dict[int, str]]:
    """Return the dynamic axes of each input, but for the batch."""
    tokens = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    return tokens | {past: {2: "past"} for past in _cache_names(name, "past_key_values")}


def output_axes(name: str) -> dict[str, dict[int, str]]:
    """Return the same for each output."""
    return {"logits": {1: "new"}} | {cache: {2: "total"} for cache in _cache_names(name, "present")}
