"""Turn a draft into a launch of the plan."""

from __future__ import annotations

from collections.abc import Iterator

from onnxopt.custom_ops.ir import plan
from onnxopt.custom_ops.ir.ops import Requirement
from onnxopt.custom_ops.ir.sizes import Dim, Formula, product
from onnxopt.custom_ops.lowering import registry
from onnxopt.custom_ops.lowering.context import Context
from onnxopt.custom_ops.lowering.emission.draft import Draft, Member
from onnxopt.custom_ops.lowering.emission.emitter import Emitter
from onnxopt.custom_ops.lowering.emission.plan_builder import Integer, KernelArgument, Pointer
from onnxopt.custom_ops.lowering.emission.sibling_epilogues import ROLES, merge_epilogues
from onnxopt.custom_ops.lowering.kernel_record import KernelRecord
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

_MAX_ROWS = 2**31 - 2**20  # row numbers are int32, and the last tile runs past the end

_Constant = int | tuple[int, ...] | None


def launch(
    record: KernelRecord, schedule: Schedule, when: Dim, domain: Dim, variant: int
) -> plan.Launch:
    """Return the launch of a kernel. It runs where `when` is 1, and could where `domain` is."""
    context, builder, draft = record.context, record.context.builder, record.drafted(schedule)
    kernel, arguments = _kernel(record, schedule)
    if kernel not in builder.kernels and kernel.constants in (k.constants for k in builder.kernels):
        # A first layer may have to broadcast its residual to the batch of a mask. The later ones
        # need not, but one remainder for each row is not worth compiling another kernel.
        general, general_arguments = _kernel(record, schedule, as_broadcast=True)
        if general in builder.kernels:
            kernel, arguments = general, general_arguments
    _require_small_indices(context, draft)
    return plan.Launch(
        kernel=builder.kernels.setdefault(kernel, len(builder.kernels)),
        blocks=builder.size(draft.blocks * when),
        rows=builder.size(draft.rows),
        arguments=arguments,
        variant=variant,
        full_blocks=builder.size(draft.blocks * domain),
        bytes_moved=builder.size(registry.bytes_moved(context, record.op)),
        operations=builder.size(registry.operations(record.op)),
    )


def _kernel(
    record: KernelRecord, schedule: Schedule, *, as_broadcast: bool = False
) -> tuple[plan.Kernel, tuple[plan.Argument, ...]]:
    """Write a kernel's functions. Return it, and the arguments of this launch."""
    context, builder, draft = record.context, record.context.builder, record.drafted(schedule)
    constants: list[tuple[str, _Constant]] = []
    variables: list[tuple[str, KernelArgument]] = []
    for name, member in draft.arguments.items():
        for path, value in _leaves(name, member):
            if isinstance(value, Pointer | Integer | float):
                variables.append((path, value))
            else:
                constants.append((path, value))

    shared: list[KernelArgument] = []
    programs = {
        role: Emitter(context, shared, function, as_broadcast=as_broadcast).write(role)
        for role, function in draft.functions.items()
    }
    variables += [("", value) for value in shared]
    parameters, arguments = zip(*(builder.argument(*pair) for pair in variables), strict=True)
    epilogues = {draft.functions[r].first_column: programs.pop(r) for r in ROLES if r in programs}
    merged = merge_epilogues(epilogues, parameters[len(parameters) - len(shared) :])
    (_, epilogue), *siblings = merged.items()
    for role, (first_column, program) in zip(ROLES[1:], siblings, strict=False):
        programs[role] = program
        constants.append((role.replace("EPILOGUE", "START"), first_column))
    kernel = plan.Kernel(
        record.name,
        parameters,
        tuple(constants),
        epilogue,
        schedule.warps,
        schedule.num_stages,
        tuple(programs.items()),
        schedule.max_registers or None,
    )
    return kernel, arguments


def _leaves(path: str, member: Member) -> Iterator[tuple[str, KernelArgument | _Constant]]:
    """Yield each value with its dotted path, in the order that `triton_kernel.bind` gives them."""
    if isinstance(member, Formula):
        yield path, Integer(member)
    elif isinstance(member, Pointer | Integer | float | int | None):
        yield path, member
    elif isinstance(member, dict):
        for name in sorted(member):
            yield from _leaves(f"{path}.{name}", member[name])
    elif len(known := tuple(n for n in member if isinstance(n, int))) == len(member):
        yield path, known
    else:
        for position, size in enumerate(member):
            assert not isinstance(size, str)
            yield from _leaves(f"{path}.{position}", size)


def _require_small_indices(context: Context, draft: Draft) -> None:
    counts = [draft.rows]
    for function in draft.functions.values():
        counts.append(product(function.op.output.shape[axis] for axis in function.tiling.row_axes))
    message = "the input is too large: split the batch"
    context.requirements += [Requirement(_MAX_ROWS - count, message) for count in counts]
