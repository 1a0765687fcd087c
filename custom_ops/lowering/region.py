"""Lower a whole region, step by step."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxopt.custom_ops.ir import ops, plan
from onnxopt.custom_ops.ir.sizes import Dim, Hint, evaluate, is_nonnegative, product, symbol_name
from onnxopt.custom_ops.ir.tensor import DTYPES, FLOAT64, Array, Tensor
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.convolution import lower_convolution
from onnxopt.custom_ops.lowering.elementwise import lower_elementwise
from onnxopt.custom_ops.lowering.movement import lower_movement
from onnxopt.custom_ops.lowering.placement import place
from onnxopt.custom_ops.lowering.plan_builder import PlanBuilder, onnx_type
from onnxopt.custom_ops.lowering.reductions import lower_pool, lower_softmax, lower_sum
from onnxopt.custom_ops.lowering.schedules import Chooser, Schedule, Task, by_rule
from onnxopt.custom_ops.lowering.views import Storage, View

_LOWERINGS: dict[str, Callable[[Context, ops.FusedOp, View], None]] = {
    "conv": lower_convolution,
    "matmul": lower_convolution,
    "pool": lower_pool,
    "sum": lower_sum,
    "softmax": lower_softmax,
    "elementwise": lambda context, op, output: lower_elementwise(context, op.stages, output),
}


@dataclass(frozen=True)
class Lowered:
    """A plan that has no code yet, and whose constants are not yet spans."""

    plan: plan.Plan
    constants: Sequence[Array]


def refusal(op: ops.FusedOp) -> str | None:
    """Return why no kernel can run `op`, or None if one can."""
    for tensor in (*op.reads, op.output):
        # A float64 can be loaded, in order to be cast.
        if tensor.dtype not in DTYPES and (tensor.dtype != FLOAT64 or tensor is op.output):
            return f"no kernel handles {tensor.dtype} tensors"
    if isinstance(op.producer, ops.Convolution | ops.Pool):
        if len(op.producer.window.kernel) > 3:
            return "no kernel handles more than three spatial axes"
        image = product(op.inputs[0].shape[1:])
        if isinstance(image, int) and image >= 2**30:
            return "one image of the batch has over 2**30 elements"
    return None


def lower(region: ops.Region, hints: Sequence[Hint], choose: Chooser = by_rule) -> Lowered:
    """Plan a region. `hints` are values of its symbols for which to choose kernels."""
    dimensions: dict[str, tuple[int, int]] = {}
    for index, tensor in enumerate(region.inputs):
        for axis, size in enumerate(tensor.shape):
            if name := symbol_name(size):
                dimensions.setdefault(name, (index, axis))
    builder = PlanBuilder(dimensions)
    context = Context(builder, hints, choose)
    for index, x in enumerate(region.inputs):
        context.views[x] = View.dense(Storage("input", _length(x), index), x.dtype, x.shape)
    outputs = {
        y: View.dense(Storage("output", _length(y), index), y.dtype, y.shape)
        for index, y in enumerate(region.outputs)
    }
    places = place(region, outputs)

    steps = []
    sources: dict[Tensor, list[str]] = {}  # what each tensor with no name follows from
    for builder.step, op in enumerate(region.ops):
        context.launches = []
        if isinstance(op.producer, ops.Movement):
            view = lower_movement(context, op, places.get(op.output))
        else:
            _LOWERINGS[op.kind](context, op, view := places[op.output])
        context.views[op.output] = view
        names = [name for x in (*op.reads, *op.shape_sources) for name in sources.get(x, [x.name])]
        if not op.output.name:
            sources[op.output] = names
        steps.append(_step(context, op, tuple(dict.fromkeys(names))))

    requirements = dict.fromkeys([*region.requirements, *context.requirements])
    checks = [
        plan.Check(builder.size(r.slack), r.message)
        for r in requirements
        if not is_nonnegative(r.slack)
    ]
    input_ports, output_ports = _ports(builder, region.inputs), _ports(builder, region.outputs)
    buffers, scratch = builder.memory({s: evaluate(s.length, hints[-1]) for s in builder.scratch})
    draft = plan.Plan(
        version=plan.VERSION,
        fingerprint="",
        sizes=tuple(builder.sizes),
        checks=tuple(checks),
        inputs=input_ports,
        outputs=output_ports,
        constants=(),
        scratch=tuple(scratch),
        faults=tuple(builder.faults),
        buffers=tuple(buffers),
        kernels=tuple(builder.kernels),
        targets=(),
        steps=tuple(steps),
        kernel_revision=plan.KERNEL_REVISION,
    )
    return Lowered(draft, builder.constants)


def tasks(region: ops.Region, hints: Sequence[Hint]) -> list[Task]:
    """Return every choice that lowering the region makes."""
    found = []

    def note(task: Task) -> tuple[Schedule, ...]:
        found.append(task)
        return by_rule(task)

    lower(region, hints, note)
    return found


def _length(tensor: Tensor) -> Dim:
    return product(tensor.shape) * tensor.dtype.itemsize


def _ports(builder: PlanBuilder, tensors: Sequence[Tensor]) -> tuple[plan.Port, ...]:
    return tuple(
        plan.Port(index, t.name, onnx_type(t.dtype), tuple(map(builder.size, t.shape)))
        for index, t in enumerate(tensors)
    )


def _step(context: Context, op: ops.FusedOp, inputs: tuple[str, ...]) -> plan.Step:
    moved = sum(map(_length, (*op.reads, op.output))) if context.launches else 0
    operations = product(op.output.shape)
    producer = op.producer
    if isinstance(producer, ops.MatrixProduct):
        producer = producer.convolution
    if isinstance(producer, ops.Convolution):
        moved += producer.weights.size
        operations *= 2 * math.prod(producer.weights.shape[1:])
        operations //= math.prod(producer.input_dilations)
    elif isinstance(producer, ops.Movement):
        operations = 0
    elif producer:
        operations = product(op.inputs[0].shape)
    return plan.Step(
        kind=op.kind,
        nodes=tuple(node.label for node in op.nodes),
        inputs=inputs,
        output=op.output.name,
        placement=context.builder.placement(context.views[op.output]),
        launches=tuple(context.launches),
        operations=context.builder.size(operations),
        bytes_moved=context.builder.size(moved),
    )
