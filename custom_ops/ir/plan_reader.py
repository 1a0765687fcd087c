"""Read a stored plan of any release's format, as a plan of today's.

Only this module, and the provider's own reader, know of the earlier formats:

| Version | What it lacks |
|---|---|
| 2 | `Binary.ptx`, `Kernel.max_registers` and `Plan.grows`, which keep their defaults |
| 1 | Also every other field that has a default, the kernel revision, and a whole fingerprint |
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args

from onnxopt.custom_ops.ir.plan import DAMAGED, VERSION, BufferKind, Plan, Size, SizeOperator
from onnxopt.errors import InvalidInputError
from onnxopt.support import records


def read_plan(text: bytes) -> Plan:
    """Return a plan whose every index is in range. Its `version` is the one that was stored."""
    try:
        data = json.loads(text)
        version = data["version"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidInputError(DAMAGED) from error
    if version not in range(1, VERSION + 1):
        raise InvalidInputError(
            f"the plan has format version {version}, and this onnxopt reads 1 to {VERSION}; "
            "upgrade onnxopt, or optimize the model again with this release"
        )
    plan = records.from_json(Plan, {"kernel_revision": 1, **data}, "plan")
    if not all(0 <= index < length for index, length in _indices(plan)):
        raise InvalidInputError(DAMAGED)
    return _with_variants_named(plan) if version == 1 else plan


def has_whole_fingerprint(plan: Plan) -> bool:
    """Whether the fingerprint also covers the plan itself, and the body's external data."""
    return plan.version > 1


def _indices(plan: Plan) -> Iterator[tuple[int, int]]:
    """Yield each index, with the length of what it points into."""
    for number, (operator, a, b) in enumerate(plan.sizes):
        if operator == "dim":
            yield a, len(plan.inputs)
            yield b, len(plan.inputs[a].shape)
        elif operator != "const":
            yield from ((a, number), (b, number))
    lists = plan.inputs, plan.outputs, plan.constants, plan.scratch, plan.faults
    lengths = dict(zip(get_args(BufferKind), map(len, lists), strict=True))
    yield from ((buffer.index, lengths[buffer.kind]) for buffer in plan.buffers)
    yield from ((piece, len(plan.scratch)) for piece in plan.zeroed)
    sizes = [*plan.scratch, *(check.size for check in plan.checks)]
    sizes += [size for port in (*plan.inputs, *plan.outputs) for size in port.shape]
    for step in plan.steps:
        sizes += [step.operations, step.bytes_moved]
        for place in (step.placement, *(side.placement for side in step.side_outputs)):
            sizes += [place.offset, *place.shape, *place.strides]
            yield place.buffer, len(plan.buffers)
        for launch in step.launches:
            optional = launch.full_blocks, launch.bytes_moved, launch.operations
            sizes += [launch.blocks, launch.rows, *(n for n in optional if n is not None)]
            sizes += [argument.value for argument in launch.arguments if argument.type != "f32"]
            yield launch.kernel, len(plan.kernels)
            yield from ((a.buffer, len(plan.buffers)) for a in launch.arguments)
            yield from ((launch.kernel, len(target.binaries)) for target in plan.targets)
    yield from ((size, len(plan.sizes)) for size in sizes)


def _with_variants_named(plan: Plan) -> Plan:
    """Fill in `variant` and `full_blocks`, which the first format lacks.

    There a variant is one launch. Its blocks are a product with a factor of 0 or 1, which follows
    from conditions that nothing else in the launch depends on.
    """
    table = _SizeTable(plan)
    steps = []
    for step in plan.steps:
        launches = []
        for number, launch in enumerate(step.launches, start=1):
            others = [launch.rows, *(a.value for a in launch.arguments if a.type != "f32")]
            conditions = table.conditions[launch.blocks].difference(
                *(table.conditions[size] for size in others)
            )
            if conditions:
                full_blocks = table.largest(launch.blocks, sorted(conditions))
                launches.append(replace(launch, variant=number, full_blocks=full_blocks))
            else:
                launches.append(launch)
        has_choice = sum(launch.variant > 0 for launch in launches) > 1
        steps.append(replace(step, launches=tuple(launches)) if has_choice else step)
    return replace(plan, sizes=tuple(table.entries), steps=tuple(steps))


class _SizeTable:
    """A plan's sizes, to which more can be added."""

    def __init__(self, plan: Plan) -> None:
        self.entries = list(plan.sizes)
        self.conditions: list[frozenset[Size]] = []  # the outermost ones within each size
        for size, (operator, a, b) in enumerate(plan.sizes):
            if operator in ("const", "dim"):
                self.conditions.append(frozenset())
            elif operator == "min" and ("const", 1, 0) in (plan.sizes[a], plan.sizes[b]):
                self.conditions.append(frozenset({size}))
            else:
                self.conditions.append(self.conditions[a] | self.conditions[b])

    def largest(self, size: Size, conditions: Sequence[Size]) -> Size:
        """Return the most that `size` can be, as each of `conditions` holds or does not."""
        cases = (self._assuming(size, case) for case in self._cases(conditions))
        return functools.reduce(functools.partial(self._add, "max"), cases)

    def _cases(self, conditions: Sequence[Size]) -> Iterator[dict[Size, Size]]:
        truths = [self._add("const", 0, 0), self._add("const", 1, 0)]
        for values in itertools.product(truths, repeat=len(conditions)):
            yield dict(zip(conditions, values, strict=True))

    def _assuming(self, size: Size, case: Mapping[Size, Size]) -> Size:
        if size in case or self.conditions[size].isdisjoint(case):
            return case.get(size, size)
        operator, a, b = self.entries[size]
        return self._add(operator, self._assuming(a, case), self._assuming(b, case))

    def _add(self, operator: SizeOperator, a: int, b: int) -> Size:
        self.entries.append((operator, a, b))
        return len(self.entries) - 1
