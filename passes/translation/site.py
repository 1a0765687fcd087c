"""What the translation of one node can ask for, and how it writes its operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxopt.custom_ops.ir import anchors, ops
from onnxopt.custom_ops.ir.expressions import Expr, Result
from onnxopt.custom_ops.ir.sizes import Dim, Shape, broadcast, distance, minimum
from onnxopt.custom_ops.ir.tensor import FLOAT32, INT32, Array, DType, Tensor
from onnxopt.passes.normalizing.normal_form import Group
from onnxopt.passes.ort_layouts import SENSITIVE, Layout
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.values import Values
from onnxopt.passes.translation.zero_copies import ZeroCopy
from onnxopt.passes.working_graph import attribute, operand, sources_of

Role: TypeAlias = Literal["quantize", "dequantize", "copy", "duplicate", "other"]
Translator: TypeAlias = Callable[["Site"], Tensor | Sequence[Tensor | None]]
"""Returns the node's outputs, with None for one that it does not compute."""


@dataclass
class Site:
    """One node under translation."""

    node: ir.Node
    values: Values
    label: str  # for errors at run time

    def __post_init__(self) -> None:
        self.ops: list[ops.FusedOp] = []
        self.requirements: list[ops.Requirement] = []
        self.shape_sources: list[Tensor] = []
        self.equal_sizes: list[tuple[Dim, Dim]] = []  # pairs that the node cannot run without
        self.ort_conditions: list[Dim] = []  # ORT fails where one is negative, and we need not
        self.zero_copies: list[ZeroCopy] = []  # those that the output's shape follows
        # What computes a size needs no operator, so its reader answers for it.
        sizes = list(filter(None, map(self.values.sizes_of, self.node.inputs)))
        self.earlier_requirements = tuple(r for each in sizes for r in each.requirements)
        before = dict.fromkeys(source for each in sizes for source in each.nodes)
        self.source_nodes = (*before, *sources_of(self.node))

    @property
    def all_requirements(self) -> tuple[ops.Requirement, ...]:
        """Those of the node, and of the sizes that it reads."""
        return tuple(dict.fromkeys((*self.earlier_requirements, *self.requirements)))

    @property
    def opset(self) -> int:
        """The version of the default domain."""
        return self.values.graph.opsets[""]

    @property
    def group(self) -> Group | None:
        """The quantizations that the node has taken in."""
        return self.node.meta.get("group")

    @property
    def is_as_written(self) -> bool:
        """Whether the node's ends are tensors of the original, between which ORT can fuse."""
        ends = filter(None, (*self.node.inputs, *self.node.outputs))
        is_single = not self.group or all(q.float_type == FLOAT32 for q in self.group.inputs)
        return is_single and all(map(self.values.graph.name, ends))

    def ort_layout(self, rank: int) -> Layout | None:
        """Return the layout in which a default session runs the node, if not as it is written."""
        source = next(node for node in sources_of(self.node) if node.op_type in SENSITIVE)
        return self.values.graph.layouts.of(source.position, rank)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def has_input(self, position: int) -> bool:
        return operand(self.node, position) is not None

    def input(
        self, position: int, dtypes: Iterable[DType] | None = None, rank: int | None = None
    ) -> Tensor:
        """Return an input, which must be of one of `dtypes`. `rank` helps if none is declared."""
        value = operand(self.node, position)
        if value is None:
            raise Refusal(f"it lacks input {position}", Code.MALFORMED)
        quantization = self.group.inputs[0] if self.group else self.node.meta.get("quantization")
        reads_integers = quantization and position == 0 and self.node.op_type != "Quantize"
        dtype = quantization.integer_type if quantization and reads_integers else None
        known = self._known_sizes(position)
        tensor = self.values.tensor(value, dtype, rank) if known is None else Tensor.of(known)
        if dtypes is not None and tensor.dtype not in dtypes:
            is_wide = tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 2
            advice = "Quantize activations to 8 bits." if is_wide else ""
            raise Refusal(f"its input is {tensor.dtype}", advice=advice)
        sizes = self.values.sizes_of(value)
        if sizes and not sizes.is_known:  # a kernel computes it from its arguments
            self.shape_sources += sizes.sources
            return self.emit(sizes.expression(), tensor.dtype, tensor.shape)
        return tensor

    def vector(self, position: int, dtype: DType, length: Dim) -> Tensor:
        """Return an input that has one number for each channel."""
        vector = self.input(position, [dtype], 1)
        message = f"its input {position} is not a vector with a number for each channel"
        self.require_that(vector.rank == 1, message)
        self.require_equal(vector.shape[0], length, message)
        return vector

    def depend_on(self, *inputs: Tensor | None) -> None:
        """Keep inputs that not every output reads. ORT needs them to run the node."""
        self.shape_sources += [x for x in inputs if x and x.name]

    def depend_on_every_input(self) -> None:
        """Keep all inputs with each output, so that a region that has one can hold the node."""
        for position in filter(self.has_input, range(len(self.node.inputs))):
            if sizes := self.values.sizes_of(operand(self.node, position)):
                self.shape_sources += sizes.sources
            elif (x := self.input(position)).data is None:
                self.shape_sources.append(x)

    def inputs(self, dtypes: Iterable[DType] | None = None) -> list[Tensor]:
        return [self.input(position, dtypes) for position in range(len(self.node.inputs))]

    def constant(self, position: int, what: str) -> Array | None:
        """Return an input that must be constant, or None if it is omitted."""
        known = self._known_sizes(position)
        return self.values.graph.constant(self.node, position, what) if known is None else known

    def _known_sizes(self, position: int) -> Array | None:
        sizes = self.values.sizes_of(operand(self.node, position))
        if sizes is None or not sizes.is_known:
            return None
        self.shape_sources += sizes.sources
        return sizes.array

    def size_array(self, position: int, what: str) -> Array | None:
        """Return an input that must follow from shapes and constants, as an array of `Dim`."""
        sizes = self.values.sizes_of(operand(self.node, position))
        if sizes and not sizes.is_known:
            self.shape_sources += sizes.sources
            if sizes.dtype == INT32:  # ORT would wrap around, which a polynomial cannot follow
                for size in sizes.array.flat:
                    self.require(minimum(2**31 - 1 - size, size + 2**31), "a size overflows int32")
            return sizes.array
        data = self.constant(position, what)
        if data is None:
            return None
        if data.dtype.kind not in "biuf" or not np.isfinite(data).all() or (data % 1).any():
            raise Refusal(f"its {what} is not made of whole numbers")
        return data.astype(np.int64).astype(object)

    def sizes(self, position: int, name: str) -> list[Dim] | None:
        """Return a list of sizes that older opsets give as the attribute `name`."""
        array = self.size_array(position, f"{name} input")
        given = self.attribute(name) if array is None else array.reshape(-1)
        return None if given is None else list(given)

    def integers(self, position: int, name: str) -> list[int] | None:
        """Like `sizes`, for values that must be known now."""
        sizes = self.sizes(position, name)
        known = [size for size in sizes or () if isinstance(size, int)]
        if sizes is not None and len(known) < len(sizes):
            raise Refusal(f"its {name} depend on the input's shape")
        return None if sizes is None else known

    def require(self, slack: Dim, message: str) -> None:
        """Hold that `slack` is not negative: now if it is known, and else in every run."""
        if not isinstance(slack, int):
            self.requirements.append(ops.Requirement(slack, f"{self.label}: {message}"))
        else:
            self.require_that(slack >= 0, message)

    def require_that(self, condition: bool, message: str) -> None:
        """Hold what is known now, and true of every valid node."""
        if not condition:
            raise Refusal(message, Code.MALFORMED)

    def require_equal(self, a: Dim, b: Dim, message: str) -> None:
        self.require(-distance(a, b), message)
        self.equal_sizes.append((a, b))

    def broadcast(self, *shapes: Shape) -> Shape:
        """Return the shape to which NumPy would broadcast these."""
        rank = max(map(len, shapes))
        result: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, b in enumerate(shape, rank - len(shape)):
                a = result[axis]
                if a == b or 1 in (a, b):
                    result[axis] = a if b == 1 else b
                    continue
                gap = minimum(distance(a, b), minimum(distance(a, 1), distance(b, 1)))
                self.require(-gap, "the shapes of its inputs do not broadcast")
                result[axis] = broadcast(a, b)
        return tuple(result)

    def emit(
        self,
        expression: Expr,
        dtype: DType,
        shape: Sequence[Dim],
        anchor: anchors.Anchor | None = None,
        inputs: Sequence[Tensor] = (),
        role: Role = "other",
        conversion: ops.Conversion | None = None,
        exact: bool = False,
    ) -> Tensor:
        """Add an operator, and return its output. `exact` promises ORT's bits."""
        stage = ops.Stage(Tensor(dtype, tuple(shape)), expression, conversion, exact)
        op = ops.FusedOp(anchor, tuple(inputs), (stage,), role=role, nodes=self.source_nodes)
        self.ops.append(op)
        return stage.output

    def move(
        self, movement: anchors.Movement, inputs: Sequence[Tensor], shape: Sequence[Dim]
    ) -> Tensor:
        """Add an operator that only moves data."""
        return self.emit(Result(), inputs[0].dtype, shape, movement, inputs)

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        return self.move(anchors.Reshape(), [x], shape)

    def whole(self, x: Tensor, shape: Sequence[Dim], role: Role = "other") -> Tensor:
        """Add a view of all of `x`, whose sizes may have other formulas."""
        everything = anchors.Slice((0,) * x.rank, (1,) * x.rank)
        return self.emit(Result(), x.dtype, shape, everything, [x], role)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return self.move(anchors.Transpose(tuple(order)), [x], [x.shape[axis] for axis in order])


def checked_axis(axis: int, rank: int) -> int:
    """Return an axis counted from the front."""
    if not -rank <= axis < rank:
        raise Refusal(f"its axis {axis} is not one of {rank}", Code.MALFORMED)
    return axis % rank
