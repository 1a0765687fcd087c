"""A decoder with a KV cache, decomposed and named as Optimum exports it, with seeded weights."""

import numpy as np
import onnx

from tests import kv_cache_layers
from tests.builders import GraphBuilder

VOCABULARY, POSITIONS, HEADS, SIZE = 50, 200, 4, 8
WIDTH, F32 = HEADS * SIZE, np.float32


class Decoder(GraphBuilder):
    """GPT-2's layers. With `groups`, Llama's rotary embeddings and grouped heads.

    With `crosses`, each layer also attends to the cached keys and values of an encoder.
    """

    def __init__(self, *, layers=1, groups=None, crosses=False, quantized=True, names=None):
        super().__init__(opset=18)
        self.quantized, self.groups = quantized, groups
        self.axis_names = names or {}
        self.outputs = []
        ids = self.named("input_ids", np.int64, ["batch", "new"])
        mask = self.named("attention_mask", np.int64, ["batch", "total"])
        positions = self.named("position_ids", np.int64, ["batch", "new"])
        x = self.Gather(self.random(F32, (VOCABULARY, WIDTH)) / 3, ids)
        if groups:
            frequencies = np.tile(F32(100) ** -np.linspace(0, 1, SIZE // 2, dtype=F32), 2)
            self.angles = self.Mul(self.Unsqueeze(self.Cast(positions, to=1), [1, 3]), frequencies)
        else:
            x = self.Add(x, self.Gather(self.random(F32, (POSITIONS, WIDTH)) / 3, positions))
        if crosses:
            frames = self.named("encoder_attention_mask", np.int64, ["batch", "frames"])
        for layer in range(layers):
            x = self.Add(x, self.self_attention(self.norm(x), mask, layer))
            if crosses:
                x = self.Add(x, self.cross_attention(self.norm(x), frames, layer))
            x = self.Add(x, self.linear(self.Relu(self.linear(self.norm(x)))))
        self.outputs.insert(0, self.renamed(self.linear(self.norm(x), VOCABULARY), "logits"))

    def finished(self):
        return self.model(*self.outputs)

    def named(self, name, dtype, dims):
        dims = [self.axis_names.get(dim, dim) for dim in dims]
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(onnx.helper.make_tensor_value_info(name, kind, dims))
        return name

    def renamed(self, last, name):
        assert self.nodes[-1].output[0] == last
        self.nodes[-1].output[0] = name
        return name

    def norm(self, x):
        return self.LayerNormalization(x, np.ones(WIDTH, F32))

    def linear(self, x, width=WIDTH):
        if not self.quantized:
            return self.MatMul(x, self.random(F32, (WIDTH, width)) / 17)
        steps, scale, zero = self.DynamicQuantizeLinear(x, outputs=3)
        sums = self.MatMulInteger(steps, self.random(np.uint8, (WIDTH, width)), zero, np.uint8(128))
        return self.Mul(self.Cast(sums, to=1), self.Mul(scale, 0.004))

    def heads(self, x, count, *, rotates=False):
        y = self.Reshape(self.linear(x, count * SIZE), [0, 0, count, SIZE])
        y = self.Transpose(y, perm=[0, 2, 1, 3])
        if not (rotates and self.groups):
            return y
        first, second = self.Split(y, axis=3, num_outputs=2, outputs=2)
        turned = self.Concat(self.Neg(second), first, axis=3)
        return self.Add(self.Mul(y, self.Cos(self.angles)), self.Mul(turned, self.Sin(self.angles)))

    def self_attention(self, x, mask, layer):
        count, presents = self.groups or HEADS, []
        for kind in ("key", "value"):
            past = self.named(
                f"past_key_values.{layer}.{kind}", F32, ["batch", count, "past", SIZE]
            )
            present = self.Concat(past, self.heads(x, count, rotates=kind == "key"), axis=2)
            self.outputs.append(present := self.renamed(present, f"present.{layer}.{kind}"))
            if self.groups:
                copies = self.Expand(self.Unsqueeze(present, [2]), [1, 1, HEADS // count, 1, 1])
                present = self.Reshape(copies, [0, HEADS, -1, SIZE])
            presents.append(present)
        cached, total = (self.Gather(self.Shape(y), 2) for y in (past, present))
        rows = self.Unsqueeze(self.Range(cached, total, 1), [1])
        is_visible = self.And(self.LessOrEqual(self.Range(0, total, 1), rows), self.is_real(mask))
        return self.attend(self.heads(x, HEADS, rotates=True), *presents, is_visible)

    def cross_attention(self, x, mask, layer):
        keys, values = (
            self.named(
                f"past_key_values.{layer}.encoder.{kind}", F32, ["batch", HEADS, "frames", SIZE]
            )
            for kind in ("key", "value")
        )
        return self.attend(self.heads(x, HEADS), keys, values, self.is_real(mask))

    def is_real(self, mask):
        return self.Cast(self.Unsqueeze(mask, [1, 2]), to=onnx.TensorProto.BOOL)

    def attend(self, queries, keys, values, is_visible):
        scores = self.Mul(self.MatMul(queries, self.Transpose(keys, perm=[0, 1, 3, 2])), 1 / SIZE)
        y = self.MatMul(self.Softmax(self.Where(is_visible, scores, np.finfo(F32).min)), values)
        return self.linear(self.Reshape(self.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, WIDTH]))


class FusedDecoder(Decoder):
    """Its attention is a GroupQueryAttention that rotates, as onnxruntime-genai exports it."""

    def self_attention(self, x, mask, layer):
        size, kinds = 16, ("key", "value")  # ORT rotates no smaller head
        pasts = [
            self.named(f"past_key_values.{layer}.{kind}", F32, ["batch", 1, "past", size])
            for kind in kinds
        ]
        y, *_ = self.GroupQueryAttention(
            self.linear(x, WIDTH + 2 * size), None, None, *pasts,
            *kv_cache_layers.lengths_of(self, mask), *kv_cache_layers.tables(size // 2),
            num_heads=WIDTH // size, kv_num_heads=1, do_rotary=1, outputs=3, domain="com.microsoft",
        )  # fmt: skip
        self.nodes[-1].output[1:] = presents = [f"present.{layer}.{kind}" for kind in kinds]
        self.outputs += presents
        return self.linear(y)

    def _type_by_zero_point(self, name, constants):
        return onnx.TensorProto.FLOAT
