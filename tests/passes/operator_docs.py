"""Writes docs/operators.md from the passes: python -m tests.passes.operator_docs"""

import ast
import inspect
import textwrap

from onnxopt.custom_ops.lowering.registry import refusal
from onnxopt.passes import constants, ort_layouts
from onnxopt.passes.normalizing import decompose_to_qdq, integer_groups, normal_form, weights
from onnxopt.passes.translation import (
    activation_matmuls,
    attention,
    cubic,
    dynamic,
    einsum,
    elementwise,
    float_layers,
    fused_layers,
    fused_norms,
    grid_sample,
    group_query_attention,
    kv_cache,
    layer_shapes,
    movement,
    norms,
    ort_attention,
    quantized,
    quantized_layers,
    ranges,
    recurrent,
    reductions,
    resize,
    rotary,
    sampling,
    scatter,
    shape_arithmetic,
    site,
    stft,
    translator,
    values,
)
from tests.paths import ROOT

PAGE = ROOT / "docs" / "operators.md"
INTRODUCTION = f"""\
# Operators

<!-- Written by `python -m tests.passes.operator_docs`. -->

These operators run on the GPU, with dynamic shapes, in opsets {translator.OPSETS[0]} to
{translator.OPSETS[-1]}. Any other node falls back to ONNX Runtime, and `onnxopt inspect MODEL` says
why.
"""
SAMPLING = [resize, sampling, grid_sample, scatter, ranges]
# A title, an introduction, the operators, and the code whose refusals apply to them.
SECTIONS = [
    (
        "Quantization",
        "A QOperator node and its QDQ group have the same limits. Activations are uint8 or int8, "
        "per tensor or per channel.",
        decompose_to_qdq.DECOMPOSITIONS,
        [normal_form.read_quantization, decompose_to_qdq, quantized],
    ),
    (
        "Quantized convolutions and MatMuls",
        "Weights are constants of up to 8 bits. The bias is int32 or float, and the output "
        "quantized or float. MatMul and Gemm may also multiply two per-tensor activations.",
        quantized_layers.GROUP_TRANSLATORS,
        [integer_groups._WeightedOp, weights, quantized_layers, layer_shapes, activation_matmuls],
    ),
    (
        "Dynamic quantization",
        "The range, the scale and the zero point stay on the GPU, and DequantizeLinear may read "
        "them. Weights are uint8 or int8, per tensor or per channel, or for a MatMul a second "
        "activation.",
        {*dynamic.TRANSLATORS, *dynamic.MICROSOFT_TRANSLATORS},
        [dynamic],
    ),
    (
        "Float layers",
        "These run in float32 or float16, in a model that also has a quantized layer. So does a "
        "ConvTranspose with a scale for each input channel. Einsum takes any equation. STFT "
        "needs no quantized layer.",
        [*float_layers.TRANSLATORS, *einsum.TRANSLATORS, *stft.TRANSLATORS],
        [float_layers, layer_shapes, einsum, stft],
    ),
    (
        "Attention",
        "Fused or decomposed, attention is one launch. ONNX's Attention may have grouped heads, a "
        "softcap, a window, lengths, and a causal, boolean or float mask. Those of `com.microsoft` "
        "take an attention bias and every mask that their CPU kernels do. All but QAttention are "
        "float layers. Each may take and return a KV cache, which may be empty.",
        [
            *ort_attention.MICROSOFT_TRANSLATORS,
            *group_query_attention.MICROSOFT_TRANSLATORS,
            *rotary.TRANSLATORS,
            *kv_cache.TRANSLATORS,
        ],
        [attention, ort_attention, group_query_attention, rotary, kv_cache],
    ),
    (
        "Recurrent layers",
        "Each is one MatMul and one launch for all its time steps, in any direction, with lengths "
        "and states. All but DynamicQuantizeLSTM are float layers.",
        [*recurrent.TRANSLATORS, *recurrent.MICROSOFT_TRANSLATORS],
        [recurrent],
    ),
    (
        "Other fused operators",
        "ONNX Runtime's transformer optimizer writes these. FusedMatMul is a float layer.",
        [*fused_layers.MICROSOFT_TRANSLATORS, *fused_norms.MICROSOFT_TRANSLATORS],
        [fused_layers, fused_norms],
    ),
    (
        "Norms",
        "One launch takes a fused or decomposed norm, the add before it, and the activation and "
        "quantization after it.",
        norms.TRANSLATORS,
        [norms],
    ),
    (
        "Elementwise",
        "These join the kernel before them, also across views. A chain from 8 bits to 8 bits "
        "becomes a lookup table. Add, Sub, Mul, Div, Mod, Neg, Abs, Sign and the bitwise operators "
        "also take int32 and int64.",
        elementwise.TRANSLATORS,
        [elementwise],
    ),
    (
        "Pools and reductions",
        "They take floats or quantized tensors. Sums, minima and maxima also take int32 and int64.",
        reductions.TRANSLATORS,
        [reductions],
    ),
    (
        "Views",
        "These need no launch where the layout allows.",
        movement.TRANSLATORS,
        [movement],
    ),
    (
        "Sampling",
        "Resize is nearest, linear or cubic. A Pad with the zero point joins the convolution after "
        "it. A Gather reads a quantized table as it is stored.",
        [name for module in SAMPLING for name in module.TRANSLATORS],
        [cubic, *SAMPLING],
    ),
    (
        "Shape arithmetic",
        "Whatever follows from fixed sizes is folded, whatever the operator. Dynamic dimensions "
        "are followed through these, in 64 bits and with no launch.",
        shape_arithmetic.OPERATORS,
        [],
    ),
    (
        "Any operator",
        "A region needs a quantized convolution or MatMul, unless it is the whole graph.",
        [],
        [constants, values, site, ort_layouts, translator, refusal],
    ),
]
# What the page says for each reason into which a value is formatted.
IN_WORDS = {
    "onnxopt has no … cell with the activation …": (
        "an activation is not Sigmoid, Tanh, Relu or, outside RNN, HardSigmoid, LeakyRelu or Affine"
    ),
    "its state of over … units does not fit in shared memory": (
        f"it has over {recurrent.MAX_HIDDEN} hidden units"
    ),
    "its scale is …, and onnxopt needs a positive one": (
        "the scale of an activation is zero, negative or not finite"
    ),
    "it is quantized to …, which is not an integer type": "it is quantized to float8 or float4",
    "its output is …": "its quantized output is not uint8 or int8",
    "its weights are …": "its weights have more than 8 bits",
    "its input is …": "its input has a type that no kernel reads, such as float64 or int16",
    "it crops in the mode …": "it crops, in a mode other than constant",
    "its mode … has no kernel": ("its coordinates are tf_crop_and_resize or half_pixel_symmetric"),
    "its … depends on …, an initializer that a caller may override; "
    "pass --freeze-initializers if none does": (
        "a parameter depends on an initializer that a caller may override; "
        "pass `--freeze-initializers` if none does"
    ),
    "its … is computed at run time": (
        "its weights, a scale or another parameter are computed at run time"
    ),
    "the type or the rank of its input … is unknown": "the type or the rank of an input is unknown",
    "its … is not made of whole numbers": "a size that it is given is not a whole number",
    "its … depend on the input's shape": "its axes or its steps depend on the input's shape",
    "the model's opset is …": "the model's opset is outside the range above",
    "onnxopt has no kernel for …": "it is not listed on this page",
    "no kernel handles … tensors": "it moves a tensor of a type that no kernel handles",
}


def text(node):
    """Return a string literal, with an ellipsis for each value that is formatted into it."""
    if isinstance(node, ast.JoinedStr):
        return "".join(text(part) or "…" for part in node.values)
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return node.value.replace("{tensor}", "…") if is_text else ""


def reasons(code):
    """Yield the reasons that some code gives for nodes that are valid."""
    nodes = ast.walk(ast.parse(inspect.getsource(code)))
    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        if code is refusal and isinstance(node, ast.Return):
            yield text(node.value)
        elif isinstance(node, ast.Call) and "refusal" in ast.unparse(node.func).lower():
            yield from map(text, [] if "MALFORMED" in ast.unparse(node) else node.args)


def page():
    paragraphs = INTRODUCTION.strip().split("\n\n")
    for title, introduction, operators, sources in SECTIONS:
        names = ", ".join(f"`{name}`" for name in sorted(operators))
        paragraphs += [f"## {title}", introduction, names]
        found = dict.fromkeys(reason for code in sources for reason in reasons(code) if reason)
        if found:
            items = [f"- {IN_WORDS.get(reason, reason)}" for reason in found]
            paragraphs += ["A node falls back if:", items]
    blocks = (
        "\n".join(p if isinstance(p, list) else textwrap.wrap(p, 100)) for p in paragraphs if p
    )
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
