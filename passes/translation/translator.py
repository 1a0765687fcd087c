"""Walk the normal form, and translate each node that a kernel can run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.sizes import Dim, symbol_name
from onnxopt.custom_ops.ir.tensor import Tensor
from onnxopt.models.graph_index import label
from onnxopt.passes.refusal import Code, Refusal, reading_a_node, saved_by_ort
from onnxopt.passes.translation import (
    attention,
    dynamic,
    einsum,
    elementwise,
    float_layers,
    fused_layers,
    fused_norms,
    grid_sample,
    group_query_attention,
    kv_cache,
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
    stft,
)
from onnxopt.passes.translation.float_sizes import needed_exactly
from onnxopt.passes.translation.shape_arithmetic import follow_sizes
from onnxopt.passes.translation.site import Site, Translator
from onnxopt.passes.translation.values import Sizes, Values
from onnxopt.passes.translation.zero_copies import RuledOut, ZeroCopy
from onnxopt.passes.working_graph import OURS, WorkingGraph, is_op

CanRun = Callable[[FusedOp], str | None]
"""Returns why no kernel can run an operator, or None."""

OPSETS = range(7, 30)
_MICROSOFT_ACTIVATIONS = ("Gelu", "QuickGelu")
_PLAIN = {
    **attention.TRANSLATORS,
    **dynamic.TRANSLATORS,
    **einsum.TRANSLATORS,
    **elementwise.TRANSLATORS,
    **float_layers.TRANSLATORS,
    **kv_cache.TRANSLATORS,
    **movement.TRANSLATORS,
    **norms.TRANSLATORS,
    **recurrent.TRANSLATORS,
    **reductions.TRANSLATORS,
    **sampling.TRANSLATORS,
    **ranges.TRANSLATORS,
    **resize.TRANSLATORS,
    **rotary.TRANSLATORS,
    **grid_sample.TRANSLATORS,
    **scatter.TRANSLATORS,
    **stft.TRANSLATORS,
}
TRANSLATORS: dict[str, dict[str, Translator]] = {
    "": {name: _PLAIN[name] for name in _PLAIN if name != "QuickGelu"},
    "com.microsoft": {
        **{name: _PLAIN[name] for name in _MICROSOFT_ACTIVATIONS},
        **dynamic.MICROSOFT_TRANSLATORS,
        **fused_layers.MICROSOFT_TRANSLATORS,
        **fused_norms.MICROSOFT_TRANSLATORS,
        **group_query_attention.MICROSOFT_TRANSLATORS,
        **ort_attention.MICROSOFT_TRANSLATORS,
        **rotary.MICROSOFT_TRANSLATORS,
        **recurrent.MICROSOFT_TRANSLATORS,
    },
    OURS: {
        **quantized.GROUP_TRANSLATORS,
        **quantized_layers.GROUP_TRANSLATORS,
        **norms.GROUP_TRANSLATORS,
        **reductions.GROUP_TRANSLATORS,
        **resize.TRANSLATORS,
    },
}
_FUSED_FLOAT_MATMULS = ("Attention", "GroupQueryAttention", "MultiHeadAttention", "FusedMatMul")
_WEIGHT_ONLY = ("MatMulNBits", "MatMulBnb4", "MatMulFpQ4")
_OPTIMIZERS_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
_OPTIMIZERS_OPERATORS = ("NhwcMaxPool", "NhwcConv", "NhwcFusedConv", "FusedConv", "FusedGemm")


@dataclass
class Translation:
    """The operators, in order, and why each other tensor of the original is not among them."""

    values: Values
    ops: list[FusedOp] = field(default_factory=list)
    refusals: dict[str, Refusal] = field(default_factory=dict)
    equal_axes: list[tuple[str, str]] = field(default_factory=list)  # symbols that could be one
    zero_copies: list[ZeroCopy] = field(default_factory=list)  # those that the shapes follow
    conditions: list[Dim] = field(default_factory=list)  # ORT fails where one is negative


def translate(graph: WorkingGraph, can_run: CanRun, *, float_models: bool = False) -> Translation:
    """Translate the graph. Float layers need a quantized one in the model, or `float_models`.

    Where it turns out that two axes of one name must be equal, they then share a symbol. Where it
    turns out that a Reshape cannot copy a size, its output then has the plain shape. So has a size
    that float32 must not round.
    """
    merged: dict[str, str] = {}
    ruled_out, exact = RuledOut(), frozenset[Dim]()
    while True:
        translation = _translate_all(Values(graph, merged, ruled_out, exact), can_run, float_models)
        is_simpler = ruled_out.extend(translation.zero_copies, translation.conditions)
        exact |= needed_exactly(translation.conditions)
        is_simpler |= exact != translation.values.exact_in_float
        if not translation.equal_axes and not is_simpler:
            return translation
        for pair in translation.equal_axes:
            kept, gone = (merged.get(key, key) for key in pair)
            merged = {key: kept if to == gone else to for key, to in merged.items()} | {gone: kept}


def _translate_all(values: Values, can_run: CanRun, float_models: bool) -> Translation:
    graph, translation = values.graph, Translation(values)
    is_float_model = not (float_models or float_layers.has_quantized_matmul(graph))
    for node in graph.graph:
        if graph.is_constant(node.outputs[0]):
            if (earlier := node.meta.get("refusal")) and earlier.code is Code.MALFORMED:
                translation.refusals[graph.name(node.outputs[0])] = earlier
            continue
        site = Site(node, values, _label(graph, node))
        try:
            with reading_a_node():
                if followed := follow_sizes(site):
                    _define_sizes(site, followed)
                    continue
                if is_float_model:
                    _refuse_a_float_layer(node)
                results = _translate(site, can_run)
        except Refusal as refusal:
            for value in node.outputs:
                values.define(value, refusal)
                translation.refusals[graph.name(value)] = refusal
            continue
        for value, result in results.items():
            values.define(value, result)
        translation.equal_axes += _namesakes(values, site.equal_sizes)
        translation.zero_copies += site.zero_copies
        translation.conditions += [*site.ort_conditions, *(r.slack for r in site.requirements)]
        sources, requirements = tuple(dict.fromkeys(site.shape_sources)), site.all_requirements
        translation.ops += [
            replace(op, requirements=requirements, shape_sources=sources) for op in site.ops
        ]
    return translation


def _namesakes(values: Values, pairs: list[tuple[Dim, Dim]]) -> Iterator[tuple[str, str]]:
    """Yield the pairs that are different input axes of one name."""
    names = values.axis_names
    for a, b in (map(symbol_name, pair) for pair in pairs):
        if a and b and a != b and a in names and names[a] == names.get(b):
            yield a, b


def _refuse_a_float_layer(node: ir.Node) -> None:
    """ORT has float kernels of its own."""
    if is_op(node, "", *float_layers.TRANSLATORS):
        raise node.meta.get("refusal") or node.meta["no group"]
    is_contraction = node.op_type == "Einsum" and len(node.inputs) > 1
    is_layer = is_contraction or node.op_type in (*_FUSED_FLOAT_MATMULS, *recurrent.TRANSLATORS)
    if is_layer and node.op_type in TRANSLATORS.get(node.domain, ()):
        raise Refusal("its input is not quantized", Code.NOT_QUANTIZED)


def _define_sizes(site: Site, followed: list[Sizes]) -> None:
    values, nodes, requirements = site.values, site.source_nodes, site.all_requirements
    for value, sizes in zip(site.node.outputs, followed, strict=True):
        values.sizes[values.graph.name(value)] = replace(
            sizes, nodes=nodes, requirements=requirements
        )
        values.define(value, Tensor(sizes.dtype, sizes.array.shape))


def _translate(site: Site, can_run: CanRun) -> dict[ir.Value, Tensor]:
    node = site.node
    translator = TRANSLATORS.get(node.domain, {}).get(node.op_type)
    if "refusal" in node.meta:
        raise node.meta["refusal"]
    if not translator:
        raise node.meta.get("no group") or _unknown(node)
    if site.opset not in OPSETS:
        advice = f"Convert the model to an opset from {OPSETS[0]} to {OPSETS[-1]}."
        raise Refusal(f"the model's opset is {site.opset}", advice=advice)
    result = translator(site)
    tensors = [result] if isinstance(result, Tensor) else result
    results = {value: y for value, y in zip(node.outputs, tensors, strict=False) if y}
    if any(y.uses() or y.is_graph_output() for y in node.outputs if y not in results):
        raise Refusal("its optional outputs are used")
    for op in site.ops:
        if reason := can_run(op):
            raise Refusal(reason)
    return results


def _unknown(node: ir.Node) -> Refusal:
    if node.domain in _OPTIMIZERS_DOMAINS or is_op(node, "com.microsoft", *_OPTIMIZERS_OPERATORS):
        return saved_by_ort()
    if is_op(node, "com.microsoft", *_WEIGHT_ONLY):
        return Refusal(
            "its input is float, and only its weights are quantized, in blocks",
            Code.WEIGHT_ONLY,
            advice="Run it on CUDAExecutionProvider, or run `onnxopt quantize` on the float model.",
        )
    name = f"{node.domain}.{node.op_type}".lstrip(".")
    return Refusal(f"onnxopt has no kernel for {name}", Code.NO_KERNEL)


def _label(graph: WorkingGraph, node: ir.Node) -> str:
    position = graph.index.producers.get(graph.name(node.outputs[0]))
    return node.op_type if position is None else f"node {label(graph.index.nodes[position])!r}"
