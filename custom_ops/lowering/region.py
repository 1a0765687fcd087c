"""Lower a whole region, step by step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxopt.custom_ops.ir import anchors, ops, plan
from onnxopt.custom_ops.ir.sizes import Hint, evaluate, is_nonnegative, symbol_name
from onnxopt.custom_ops.ir.tensor import Array, Tensor
from onnxopt.custom_ops.lowering import registry
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.emission.plan_builder import PlanBuilder, onnx_type
from onnxopt.custom_ops.lowering.forms import Candidate, Variants, lower_operator
from onnxopt.custom_ops.lowering.memory.movement import lower_movement
from onnxopt.custom_ops.lowering.memory.placement import place
from onnxopt.custom_ops.lowering.memory.staging import Stager
from onnxopt.custom_ops.lowering.memory.views import Storage, View
from onnxopt.custom_ops.lowering.ranges import delegate_ranges
from onnxopt.custom_ops.lowering.tiling.gpu_spec import H100, GpuSpec
from onnxopt.custom_ops.lowering.tiling.schedules import Chooser, Schedule, Task, by_rule


@dataclass(frozen=True)
class Lowered:
    """A plan that has no code yet, and whose constants are not yet spans."""

    plan: plan.Plan
    constants: Sequence[Array]
    candidates: Sequence[Candidate] = ()  # for the autotuner


def lower(
    region: ops.Region,
    hints: Sequence[Hint],
    choose: Chooser = by_rule,
    *,
    gpu: GpuSpec = H100,
) -> Lowered:
    """Plan a region. `hints` are values of its symbols for which to choose kernels."""
    builder = PlanBuilder(_dimensions(region))
    context = Context(builder, hints, gpu)
    context.views.update(_dense_views("input", region.inputs))
    places = place(region, _dense_views("output", region.outputs))
    context.views.update(places)
    stager, idle = Stager(context, region), delegate_ranges(context, region)

    steps, candidates = [], []
    sources: dict[Tensor, list[str]] = {}  # what each tensor with no name follows from
    after_open_softmax: set[Tensor] = set()
    for number, op in enumerate(region.ops):
        context.start_step(number)
        if isinstance(op.anchor, anchors.Movement):
            launched = lower_movement(context, op, places.get(op.output))
        else:
            launched = [] if op in idle else stager.staged(op)
        parts = [lower_operator(context, each, choose) for each in launched]
        candidates += [candidate for part in parts for candidate in part.candidates]
        made = {stage.output for stage in op.computes}
        shapes = (x for part in op.parts() for x in part.shape_sources if x not in made)
        given = [*op.reads, *shapes]
        names = list(dict.fromkeys(name for x in given for name in sources.get(x, [x.name])))
        sources.update((y, names) for y in op.writes if not y.name)
        is_open = _has_dynamic_softmax(op) or not after_open_softmax.isdisjoint(op.reads)
        after_open_softmax.update(y for y in op.writes if is_open and not y.name)
        steps.append(replace(_step(context, op, names, parts), open_softmax=is_open))

    requirements = dict.fromkeys([*region.requirements, *context.requirements])
    checks = [
        plan.Check(builder.size(r.slack), r.message)
        for r in requirements
        if not is_nonnegative(r.slack)
    ]
    input_ports, output_ports = _ports(builder, region.inputs), _ports(builder, region.outputs)
    memory = builder.memory({s: evaluate(s.length, hints[-1]) for s in builder.scratch})
    draft = plan.Plan(
        version=plan.VERSION,
        fingerprint="",
        sizes=tuple(builder.sizes),
        checks=tuple(checks),
        inputs=input_ports,
        outputs=output_ports,
        constants=(),
        scratch=memory.scratch,
        faults=tuple(builder.faults),
        buffers=memory.buffers,
        kernels=tuple(builder.kernels),
        targets=(),
        steps=tuple(steps),
        kernel_revision=plan.KERNEL_REVISION,
        zeroed=memory.zeroed,
        grows=region.grows,
    )
    return Lowered(draft, builder.constants, candidates)


def tasks(region: ops.Region, hints: Sequence[Hint], *, gpu: GpuSpec = H100) -> list[Task]:
    """Return every choice that lowering the region makes."""
    found = []

    def note(task: Task) -> tuple[Schedule, ...]:
        found.append(task)
        return by_rule(task)

    lower(region, hints, note, gpu=gpu)
    return found


def _has_dynamic_softmax(op: ops.FusedOp) -> bool:
    softmaxes = (part.anchor for part in op.parts() if isinstance(part.anchor, anchors.Softmax))
    return any(softmax.scale is not None for softmax in softmaxes)


def _dimensions(region: ops.Region) -> dict[str, tuple[int, int]]:
    """Return the input and the axis at which each symbol is first seen."""
    dimensions: dict[str, tuple[int, int]] = {}
    for index, tensor in enumerate(region.inputs):
        for axis, size in enumerate(tensor.shape):
            if name := symbol_name(size):
                dimensions.setdefault(name, (index, axis))
    return dimensions


def _dense_views(kind: plan.BufferKind, tensors: Sequence[Tensor]) -> dict[Tensor, View]:
    return {
        x: View.dense(Storage(kind, x.length, index), x.dtype, x.shape)
        for index, x in enumerate(tensors)
    }


def _ports(builder: PlanBuilder, tensors: Sequence[Tensor]) -> tuple[plan.Port, ...]:
    return tuple(
        plan.Port(index, t.name, onnx_type(t.dtype), tuple(map(builder.size, t.shape)))
        for index, t in enumerate(tensors)
    )


def _step(
    context: Context, op: ops.FusedOp, inputs: Sequence[str], parts: Sequence[Variants]
) -> plan.Step:
    builder = context.builder
    *sides, output = (builder.placement(context.views[y]) for y in op.writes)
    nodes = dict.fromkeys(node for part in op.parts() for node in part.nodes)
    return plan.Step(
        kind=op.kind,
        nodes=tuple(node.label for node in nodes),
        inputs=tuple(inputs),
        output=op.output.name,
        placement=output,
        launches=tuple(launch for part in parts for launch in part.launches),
        operations=builder.size(registry.operations(op)),
        bytes_moved=builder.size(sum(part.bytes_moved for part in parts)),
        side_outputs=tuple(
            plan.SideOutput(y.name, place)
            for y, place in zip(op.writes, sides, strict=False)
            if y.name
        ),
    )
