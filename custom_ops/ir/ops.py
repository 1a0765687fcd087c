"""Fused operators: one anchor, or none, and the elementwise stages that follow it.

A fused operator may nest others, in five ways:

| Field | The nested operator |
|---|---|
| `prologues` | Computes an input as it is loaded |
| `preamble` | Computes a scalar for the stages |
| `anchor` | Of a composite or of attention: runs first, and its output stays on the chip |
| `side_outputs` | Runs after the stages, and stores more |
| `siblings` | Is another MatMul of the same input, or like it has no anchor (horizontal fusion) |

Only the pass that makes one kind, and the kernels that run it, need to know it. All other code asks
what the operator `reads`, `computes` and `writes`, and visits or rebuilds its `parts`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TypeAlias

from onnxopt.custom_ops.ir.anchors import Anchor, Concat, Movement, Reshape, Transpose
from onnxopt.custom_ops.ir.expressions import Expr, Load
from onnxopt.custom_ops.ir.notation import Notation
from onnxopt.custom_ops.ir.sizes import Dim, Shape, symbol_name
from onnxopt.custom_ops.ir.tensor import Tensor

PROLOGUES_APART, IN_TWO, SUMS_APART = "prologues apart", "in two", "sums apart"
SIBLINGS_APART = "siblings apart"

Rewrite: TypeAlias = Callable[["FusedOp"], "FusedOp"]


class Nested(NamedTuple):
    """An operator that runs in another's kernel."""

    op: FusedOp
    is_stored: bool  # whether its output reaches memory
    runs_after: bool = False  # the stages of the other


class Use(NamedTuple):
    """One reading of a tensor from memory.

    Each input of an anchor is a use. So are all the loads of one tensor by the stages of one
    part of an operator, together. So is being an output of the region, for which `op` is None.
    """

    tensor: Tensor
    op: FusedOp | None
    by_anchor: bool = False


@dataclass(frozen=True, eq=False)
class Compound(Anchor):
    """An anchor whose kernel runs other operators first."""

    @property
    def nested(self) -> list[Nested]:
        """Those operators, in order."""
        raise NotImplementedError

    def with_nested(self, rewrite: Rewrite) -> Self:
        """Return the anchor with each of them rewritten."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Composite(Compound):
    """`second`, in one kernel with the operator `first`, whose output it takes on the chip.

    That output is an input of `second`, or else the stages after `second` load it.
    """

    kind = "composite"
    first: FusedOp
    second: Anchor
    keeps_first: bool = False  # that output has other readers, so it reaches memory too

    @property
    def nested(self) -> list[Nested]:
        return [Nested(self.first, self.keeps_first)]

    def with_nested(self, rewrite: Rewrite) -> Self:
        return replace(self, first=rewrite(self.first))


@dataclass(frozen=True, order=True)
class SourceNode:
    """A node of the original model."""

    position: int
    label: str
    op_type: str


@dataclass(frozen=True)
class Conversion:
    """What a stage is that only quantizes or dequantizes `source`, with one scale."""

    source: Tensor
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Stage:
    """One tensor of an epilogue. Later stages load it, though it need not reach memory."""

    output: Tensor
    expression: Expr
    conversion: Conversion | None = None
    exact: bool = False  # given the same operands, it is bit-identical to ONNX Runtime

    def formula(self, notation: Notation) -> str:
        """Return the expression as text."""
        if not self.conversion:
            return notation.formula(self.expression)
        direction = "dequantize" if self.output.dtype.kind == "f" else "quantize"
        return f"{direction}({notation.name(self.conversion.source)})"

    @functools.cached_property
    def loads(self) -> list[Load]:
        """The loads of the expression."""
        return [expr for expr in self.expression.walk() if isinstance(expr, Load)]


@dataclass(frozen=True)
class SideOutput:
    """An operator that a kernel runs after its epilogue, and whose output it stores too.

    It has no anchor, or is a `Sum` of the kernel's output. Its element `i` is computed beside
    the kernel's element `starts + i`, and takes that element of each of the kernel's stages.
    """

    op: FusedOp
    starts: Shape


@dataclass(frozen=True)
class Requirement:
    """A condition on the input shapes, which holds where `slack` is zero or more."""

    slack: Dim
    message: str


@dataclass(frozen=True, eq=False)
class FusedOp:
    """One kernel's worth of work. `inputs` are the anchor's; the stages load their own."""

    anchor: Anchor | None
    inputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    requirements: tuple[Requirement, ...] = ()
    shape_sources: tuple[Tensor, ...] = ()  # tensors whose shape alone its source nodes read
    role: Literal["quantize", "dequantize", "copy", "duplicate", "other"] = "other"
    nodes: tuple[SourceNode, ...] = ()  # those whose work it does
    prologues: tuple[FusedOp, ...] = ()  # with no anchor; each makes one of `inputs`
    side_outputs: tuple[SideOutput, ...] = ()
    # Each makes one number, with no anchor. Every block computes it, and the first stores it.
    preamble: tuple[FusedOp, ...] = ()
    siblings: tuple[FusedOp, ...] = ()  # MatMuls of its input, or independent elementwise ops

    def __repr__(self) -> str:
        return self.text(Notation())

    def text(self, notation: Notation) -> str:
        """Return one line: what it writes, then each anchor and stage in the order of running."""
        written = ", ".join(map(notation.declaration, self.writes))
        work = []
        for part in self.parts():
            if anchor := part.last_anchor:
                work.append(f"{anchor} ({', '.join(map(notation.name, part.inputs))})")
            if not isinstance(anchor, Movement):
                work += [f"{notation.name(s.output)} = {s.formula(notation)}" for s in part.stages]
        return f"{written} <- {'; '.join(work)}"

    @property
    def output(self) -> Tensor:
        """The tensor of the last stage."""
        return self.stages[-1].output

    @property
    def kind(self) -> str:
        """What reports call this operator."""
        if isinstance(self.anchor, Composite):
            return f"{self.anchor.first.kind}+{self.anchor.second.kind}"
        if not self.anchor:
            return f"{len(self.siblings) + 1} elementwise" if self.siblings else "elementwise"
        kind = self.anchor.kind
        return f"{len(self.siblings) + 1} {kind}s" if self.siblings else kind

    @property
    def is_view(self) -> bool:
        """Whether it only changes its input's shape, strides or offset."""
        return isinstance(self.anchor, Movement) and not isinstance(self.anchor, Concat)

    @property
    def last_anchor(self) -> Anchor | None:
        """The anchor that reads `inputs`, and whose result the stages take."""
        return self.anchor.second if isinstance(self.anchor, Composite) else self.anchor

    @property
    def feeds_its_anchor(self) -> bool:
        """Whether it is a composite whose first output is read by its second anchor alone."""
        if not isinstance(self.anchor, Composite):
            return False
        between = self.anchor.first.output
        ours = (self, *(side.op for side in self.side_outputs))
        return self.inputs == (between,) and all(between not in op.side_inputs for op in ours)

    @property
    def sums(self) -> list[FusedOp]:
        """The side outputs that sum its output."""
        return [side.op for side in self.side_outputs if side.op.anchor]

    @property
    def is_exact(self) -> bool:
        """Whether, given its anchor's inputs, its output is bit-identical to ONNX Runtime's."""
        return all(stage.exact for stage in self.stages)

    @property
    def is_stored_as_prologue(self) -> bool:
        """`validate` must see whatever is not exact. A dynamic quantization may be shared."""
        return not self.is_exact or bool(self.preamble)

    @functools.cached_property
    def loads(self) -> list[Load]:
        """The loads of its own stages."""
        return [load for stage in self.stages for load in stage.loads]

    @property
    def terms(self) -> list[Expr]:
        """The terms of its own stages' expressions."""
        return [term for stage in self.stages for term in stage.expression.walk()]

    @property
    def side_inputs(self) -> list[Tensor]:
        """What its own stages load and do not compute, constants included."""
        own = {stage.output for stage in self.stages}
        return [x for x in dict.fromkeys(load.tensor for load in self.loads) if x not in own]

    @functools.cached_property
    def nested(self) -> list[Nested]:
        """The operators that run directly within this one, in order."""
        return [
            *(Nested(op, is_stored=True) for op in self.siblings),
            *(self.anchor.nested if isinstance(self.anchor, Compound) else ()),
            *(Nested(op, op.is_stored_as_prologue) for op in self.prologues),
            *(Nested(op, is_stored=True) for op in self.preamble),
            *(Nested(side.op, is_stored=True, runs_after=True) for side in self.side_outputs),
        ]

    def with_nested(self, rewrite: Rewrite) -> FusedOp:
        """Return the operator with each of those rewritten."""
        anchor = self.anchor
        return replace(
            self,
            siblings=tuple(map(rewrite, self.siblings)),
            anchor=anchor.with_nested(rewrite) if isinstance(anchor, Compound) else anchor,
            prologues=tuple(map(rewrite, self.prologues)),
            preamble=tuple(map(rewrite, self.preamble)),
            side_outputs=tuple(replace(side, op=rewrite(side.op)) for side in self.side_outputs),
        )

    @property
    def is_simple(self) -> bool:
        """Whether it is one anchor, or none, and its stages."""
        return not self.nested

    def parts(self) -> Iterator[FusedOp]:
        """Yield this operator and all those nested in it, in the order of running."""
        yield from (part for each in self.nested if not each.runs_after for part in each.op.parts())
        yield self
        yield from (part for each in self.nested if each.runs_after for part in each.op.parts())

    @property
    def computes(self) -> list[Stage]:
        """The stages of all its parts, in the order of running."""
        return [stage for part in self.parts() for stage in part.stages]

    @functools.cached_property
    def uses(self) -> list[Use]:
        """Each reading of a tensor from memory, constants apart."""
        uses = []
        for part in self.parts():
            uses += [Use(x, self, by_anchor=True) for x in part.inputs]
            uses += [Use(x, self) for x in part.side_inputs]
        computed = {stage.output for stage in self.computes}
        return [use for use in uses if use.tensor not in computed and use.tensor.data is None]

    @functools.cached_property
    def reads(self) -> list[Tensor]:
        """The tensors of those uses, once each."""
        return list(dict.fromkeys(use.tensor for use in self.uses))

    @functools.cached_property
    def writes(self) -> list[Tensor]:
        """The tensors that it writes to memory, and last its output."""
        written = []
        for each in self.nested:
            written += each.op.writes if each.is_stored else each.op.writes[:-1]
        return [*written, self.output]

    @functools.cached_property
    def splits(self) -> dict[str, tuple[FusedOp, ...]]:
        """The ways to undo one fusion, by name. Each gives operators that do the same work."""
        splits = {}
        if isinstance(composite := self.anchor, Composite):
            if ways := composite.first.splits.get(PROLOGUES_APART):
                shorter = replace(composite, first=ways[-1])
                splits[PROLOGUES_APART] = (*ways[:-1], replace(self, anchor=shorter))
            splits[IN_TWO] = composite.first, replace(self, anchor=composite.second)
        elif self.prologues:
            splits[PROLOGUES_APART] = (*self.prologues, replace(self, prologues=()))
        elif self.siblings:
            splits[SIBLINGS_APART] = (*self.siblings, replace(self, siblings=()))
        elif self.sums:
            kept = tuple(side for side in self.side_outputs if not side.op.anchor)
            splits[SUMS_APART] = (replace(self, side_outputs=kept), *self.sums)
        return splits

    def unfused(self) -> list[FusedOp]:
        """Return operators that do the same work, of which none can be split."""
        for parts in self.splits.values():
            return [op for part in parts for op in part.unfused()]
        return [self]


def movable_tensors(operators: Iterable[FusedOp]) -> set[Tensor]:
    """Return what can lie anywhere: a kernel writes it, or what it is a rearrangement of."""
    movable: set[Tensor] = set()
    for op in operators:
        rearranges = isinstance(op.anchor, Reshape | Transpose)
        if not op.is_view or (rearranges and op.inputs[0] in movable):
            movable.update(op.writes)
    return movable


@dataclass(frozen=True)
class Region:
    """Operators, in order, that run on the GPU as one unit."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    ops: tuple[FusedOp, ...]
    requirements: tuple[Requirement, ...]

    @functools.cached_property
    def producers(self) -> dict[Tensor, FusedOp]:
        """The operator that writes each tensor."""
        return {y: op for op in self.ops for y in op.writes}

    @functools.cached_property
    def uses(self) -> dict[Tensor, list[Use]]:
        """The uses of each tensor that has any, in order."""
        uses: dict[Tensor, list[Use]] = {}
        leaving = (Use(y, None) for y in self.outputs)
        for use in (*(use for op in self.ops for use in op.uses), *leaving):
            uses.setdefault(use.tensor, []).append(use)
        return uses

    @functools.cached_property
    def extends_a_cache(self) -> bool:
        """Whether it `grows`, or else returns the Concat of an input of a fixed length."""
        joins = (op for op in self.ops if isinstance(op.anchor, Concat))
        returned = (op for op in joins if op.output in self.outputs)
        return self.grows or any(op.inputs[0] in self.inputs for op in returned)

    @functools.cached_property
    def grows(self) -> bool:
        """Whether a Concat appends to a dynamic axis of an input, and an output is that long."""
        given = {size for x in self.inputs for size in x.shape[1:] if symbol_name(size)}
        returned = {size for y in self.outputs for size in y.shape[1:]}
        joins = [(op, op.anchor.axis) for op in self.ops if isinstance(op.anchor, Concat)]
        lengths = [(op.inputs[0].shape[axis], op.output.shape[axis]) for op, axis in joins]
        return any(past in given and total in returned - {past} for past, total in lengths)

    def __repr__(self) -> str:
        notation = Notation()
        lines = [f"inputs {', '.join(map(notation.declaration, self.inputs))}"]
        lines += [op.text(notation) for op in self.ops]
        return "\n".join([*lines, f"outputs {', '.join(map(notation.name, self.outputs))}"])
