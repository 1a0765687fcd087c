"""What fuses into which kernel, what stays on the stock runtime, and why."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from onnxopt.custom_ops.ir.plan import DOMAIN, Plan
from onnxopt.custom_ops.ir.sizes import Hint, evaluate, symbols
from onnxopt.custom_ops.lowering.region import lower
from onnxopt.models.graph_index import label
from onnxopt.models.model_files import Model, ModelSource, load
from onnxopt.models.regions import read_regions, restore
from onnxopt.passes.refusal import Refusal
from onnxopt.pipeline.analysis import Analysis, analyze, region_name
from onnxopt.pipeline.shape_hints import EXTENT, symbol_values

# The input that holds the weights of each operator whose work is a sum of products.
_WEIGHTS = {
    "Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "QLinearConv": 3, "Gemm": 1, "QGemm": 3,
    "MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3,
}  # fmt: skip


@dataclass(frozen=True)
class StepReport:
    """One fused operator. `kernel` is empty, and `launches` zero, where it needs no launch."""

    kind: str
    kernel: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]  # of those nodes
    output: str
    launches: int


@dataclass(frozen=True)
class RegionReport:
    """One region. `intact` is false if its body or weights were edited after it was optimized."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    archs: tuple[str, ...]
    intact: bool
    steps: tuple[StepReport, ...]


@dataclass(frozen=True)
class StockNode:
    """A node that stays on the stock runtime."""

    name: str
    op_type: str
    reason: str


@dataclass(frozen=True)
class InspectReport:
    """How a model runs, or for an original, how it would run once optimized.

    `gpu_share` (of the arithmetic, from 0 to 1) and `launches` are those of one sample.
    """

    optimized: bool
    regions: tuple[RegionReport, ...]
    stock: tuple[StockNode, ...]
    gpu_share: float
    launches: int
    advice: tuple[str, ...]

    @property
    def full_gpu(self) -> bool:
        """Whether the model has a region, and nothing is left on the stock runtime."""
        return bool(self.regions) and not self.stock


def inspect(model: ModelSource | Model, *, freeze_initializers: bool = False) -> InspectReport:
    """Report on an original or an optimized model. This needs no GPU and compiles nothing."""
    loaded = load(model)
    packaged = read_regions(loaded)
    analysis = analyze(restore(loaded), freeze_initializers=freeze_initializers and not packaged)
    if not packaged:
        return inspect_analysis(analysis)
    plans, intact = zip(*((region.plan, region.intact) for region in packaged), strict=True)
    return _report(analysis, plans, intact, _reasons_in(loaded, analysis))


def inspect_analysis(analysis: Analysis, written: Sequence[Plan] = ()) -> InspectReport:
    """Report on what the passes found, and on the plans just `written` from it, if any."""
    hints = symbol_values(analysis, None)[:1]
    plans = written or [lower(region, hints).plan for region in analysis.regions]
    return _report(analysis, plans, [True] * len(written), analysis.stock)


def _report(
    analysis: Analysis,
    plans: Sequence[Plan],
    intact: Sequence[bool],  # of each region of an optimized model
    reasons: Mapping[int, Refusal],
) -> InspectReport:
    hint = symbol_values(analysis, None)[0]
    regions, ours = [], 0
    op_types = {label(node): node.op_type for node in analysis.index.nodes}
    for number, plan in enumerate(plans):
        sizes = plan.values(
            [_sample_shape(analysis, p.name, len(p.shape), hint) for p in plan.inputs]
        )
        ours += sum(max(0, sizes[step.operations]) for step in plan.steps)
        is_intact = not intact or intact[number]
        regions.append(_region_report(region_name(number), plan, sizes, is_intact, op_types))
    nodes = analysis.index.nodes
    theirs = sum(_operations(analysis, nodes[position], hint) for position in reasons)
    return InspectReport(
        optimized=bool(intact),
        regions=tuple(regions),
        stock=tuple(
            StockNode(label(nodes[i]), nodes[i].op_type, r.reason) for i, r in reasons.items()
        ),
        gpu_share=ours / (ours + theirs) if theirs else float(bool(regions)),
        launches=sum(step.launches for region in regions for step in region.steps),
        advice=tuple(dict.fromkeys(reason.advice for reason in reasons.values() if reason.advice)),
    )


def _reasons_in(optimized: Model, analysis: Analysis) -> dict[int, Refusal]:
    """Return the nodes that the file leaves out of its regions, whichever release wrote it."""
    since = Refusal("an earlier release left it out", advice="Optimize the model again.")
    constants, reasons = analysis.values.graph.constants, {}
    for node in optimized.proto.graph.node:
        outputs = [name for name in node.output if name in analysis.index.producers]
        if node.domain != DOMAIN and not all(name in constants for name in outputs):
            position = analysis.index.producers[outputs[0]]
            reasons[position] = analysis.stock.get(position, since)
    return reasons


def _sample_shape(analysis: Analysis, name: str, rank: int, hint: Hint) -> list[int]:
    tensor = analysis.values.named.get(name)
    return [evaluate(size, hint) for size in tensor.shape] if tensor else [1] * rank


def _region_report(
    name: str, plan: Plan, sizes: Sequence[int], intact: bool, op_types: Mapping[str, str]
) -> RegionReport:
    steps = []
    for step in plan.steps:
        kernels = [plan.kernels[x.kernel] for x in step.launches if sizes[x.blocks]]
        names = ", ".join(kernel.producer for kernel in kernels)
        operators = tuple(op_types.get(node, "?") for node in step.nodes)
        steps.append(StepReport(step.kind, names, step.nodes, operators, step.output, len(kernels)))
    inputs, outputs = (tuple(port.name for port in p) for p in (plan.inputs, plan.outputs))
    archs = tuple(target.arch for target in plan.targets)
    return RegionReport(name, inputs, outputs, archs, intact, tuple(steps))


def _operations(analysis: Analysis, node: onnx.NodeProto, hint: Hint) -> int:
    """Estimate a stock node's arithmetic: its products if it sums any, and else its outputs."""

    def shape(name: str) -> list[int]:
        try:
            sizes = analysis.values.by_name(name).shape
        except Refusal:
            return []
        origins = analysis.values.origins  # asking for a tensor may add symbols
        sample = {key: hint.get(key, EXTENT if origins[key][1] else 1) for key in symbols(*sizes)}
        return [evaluate(size, sample) for size in sizes]

    counted = node.input[0] if node.op_type == "ConvTranspose" else node.output[0]
    count, position = math.prod(shape(counted)), _WEIGHTS.get(node.op_type)
    if position is not None and position < len(node.input):
        is_conv = "Conv" in node.op_type
        count *= 2 * math.prod(
            shape(node.input[position])[1:] if is_conv else shape(node.input[0])[-1:]
        )
    return max(1, count)
