"""The type and shape of every value, whether a region computes it or a fallback node."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, apply, where
from onnxopt.custom_ops.ir.ops import Requirement, SourceNode
from onnxopt.custom_ops.ir.sizes import Dim, Formula, Shape, evaluate, symbol, symbol_name, symbols
from onnxopt.custom_ops.ir.tensor import FLOATS, INT64, Array, DType, Tensor
from onnxopt.models.graph_index import is_name
from onnxopt.passes.normalizing.normal_form import dtype_of
from onnxopt.passes.refusal import Code, Refusal, saved_by_ort
from onnxopt.passes.shape_inference import (
    InferenceFailure,
    infer_outputs,
    is_size_exact,
    onnx_defines,
)
from onnxopt.passes.translation.zero_copies import RuledOut
from onnxopt.passes.working_graph import WorkingGraph
from onnxopt.samples.kv_cache import KvCache, find_kv_cache

_SMALL_CONSTANT = 64  # elements; inference needs the values of shapes, axes and the like
_SAMPLES = (1, 37, 100_003)  # sizes: below and above any limit that a formula may hold


@dataclass(frozen=True)
class Sizes:
    """A tensor that follows from constants and the shapes of `sources`."""

    array: Array  # of `Dim` if it has any that is not known yet, and else of `dtype`
    dtype: DType
    sources: tuple[Tensor, ...]
    nodes: tuple[SourceNode, ...] = ()  # those that compute it
    requirements: tuple[Requirement, ...] = ()  # of those nodes

    @staticmethod
    def of(array: Array, dtype: DType, sources: list[Tensor]) -> Sizes:
        if array.dtype == object and not any(isinstance(size, Formula) for size in array.flat):
            array = np.asarray(array, dtype)
        return Sizes(array, dtype, tuple(dict.fromkeys(sources)))

    @property
    def is_known(self) -> bool:
        return bool(self.array.dtype != object)

    def expression(self) -> Expr:
        """Return the elements as a kernel computes them, each from an argument."""
        (_, first), *others = np.ndenumerate(self.array)
        value = apply("to_long", first)  # arithmetic on sizes may pass 2**31
        for place, size in others:
            is_here = (apply("equal", Coordinate(axis), index) for axis, index in enumerate(place))
            value = where(functools.reduce(operator.and_, is_here), apply("to_long", size), value)
        if self.dtype == INT64:
            return value
        return apply("to_float" if self.dtype in FLOATS else "to_int", value)


@dataclass(frozen=True)
class Padding:
    """How a tensor follows from a smaller one, which a convolution may read in its place."""

    source: Tensor
    before: Shape
    after: Shape
    fill: float
    shape_sources: tuple[Tensor, ...]
    nodes: tuple[SourceNode, ...]


class Values:
    """Tensors by value. Those that come from outside get a symbol for each dynamic dimension.

    ORT does not check that axes of one name have one size, so each has a symbol of its own, but for
    those that `merged` maps to another's.
    """

    def __init__(
        self,
        graph: WorkingGraph,
        merged: Mapping[str, str] | None = None,
        ruled_out: RuledOut | None = None,
        exact_in_float: frozenset[Dim] = frozenset(),
    ) -> None:
        proto = graph.index.model.proto.graph
        self.graph = graph
        self.ruled_out = ruled_out or RuledOut()
        self.exact_in_float = exact_in_float  # the sizes that float32 must not round
        self.named: dict[str, Tensor] = {}
        self.origins: dict[str, tuple[Tensor, int]] = {}  # the first place of each symbol
        # What a symbol probably is, for choosing kernels: a size, or an input and its axis.
        self.likely: dict[str, int | tuple[str, int]] = {}
        self.axis_names: dict[str, str] = {}  # what the model calls the axis of each symbol
        self.sizes: dict[str, Sizes] = {}
        self.paddings: dict[Tensor, Padding] = {}
        self._unnamed: dict[ir.Value, Tensor | Refusal] = {}
        self._from_optimizer: set[str] = set()
        self._declared = {value.name: value.type for value in (*proto.value_info, *proto.output)}
        self._types = {value.name: self._input_type(value, merged or {}) for value in proto.input}
        self._known: set[str] = set(self._types)

    @functools.cached_property
    def kv_cache(self) -> KvCache | None:
        """The cache of a decoder."""
        return find_kv_cache(self.graph.index)

    def are_declared_equal(self, a: Dim, b: Dim) -> bool:
        """Tell, from a few samples, whether two sizes are equal wherever axes of one name are."""
        used = symbols(a, b)
        if not used <= self.axis_names.keys():
            return False
        names = sorted({self.axis_names[key] for key in used})
        samples = (
            {key: least + names.index(self.axis_names[key]) for key in used} for least in _SAMPLES
        )
        return all(evaluate(a, sizes) == evaluate(b, sizes) for sizes in samples)

    def define(self, value: ir.Value, result: Tensor | Refusal) -> None:
        """Record a translated value, or why it could not be translated."""
        name = self.graph.name(value)
        if not name:
            self._unnamed[value] = result
        elif isinstance(result, Tensor):
            result.name, self.named[name] = name, result
            self._known.add(name)
        elif result.code is Code.SAVED_BY_ORT:
            self._from_optimizer.add(name)

    def sizes_of(self, value: ir.Value | None) -> Sizes | None:
        """Return a value's sizes, if it follows from shapes."""
        return None if value is None else self.sizes.get(self.graph.name(value))

    def tensor(self, value: ir.Value, dtype: DType | None, rank: int | None) -> Tensor:
        """Return the tensor of a value. `dtype` and `rank` stand in where nothing tells them."""
        name = self.graph.name(value)
        if not name:
            if isinstance(result := self._unnamed[value], Refusal):
                raise result
            return result
        return self.by_name(name, dtype, rank)

    def by_name(self, name: str, dtype: DType | None = None, rank: int | None = None) -> Tensor:
        """Return a tensor of the original."""
        if name in self.graph.constants:
            return Tensor.of(self.graph.constants.value(name, "input"))
        if name not in self.named:
            for position in self.graph.index.between(self._known, [name]):
                self._infer(self.graph.index.nodes[position])
            self.named[name] = self._outside_tensor(name, dtype, rank)
        return self.named[name]

    def _input_type(self, value: onnx.ValueInfoProto, merged: Mapping[str, str]) -> onnx.TypeProto:
        """Return an input's type, with a symbol's name on each dynamic dimension."""
        kind = copy.deepcopy(value.type)
        for axis, dim in enumerate(kind.tensor_type.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                continue
            key = _symbol_key(value.name, axis)
            if is_name(dim.dim_param):
                readable = f"{dim.dim_param}[{axis}]"
                key = key if readable in self.likely else readable
                self.axis_names[key] = dim.dim_param
            self.likely[key] = value.name, axis
            dim.dim_param = merged.get(key, key)
        return kind

    def _outside_tensor(self, name: str, dtype: DType | None, rank: int | None) -> Tensor:
        declared = self._types.get(name, onnx.TypeProto()).tensor_type
        dtype = dtype_of(declared.elem_type) if declared.elem_type else dtype
        if dtype is None or (rank is None and not declared.HasField("shape")):
            if name in self._from_optimizer:  # to declare it would not help
                raise saved_by_ort()
            raise Refusal(
                "the type or the rank of its input {tensor} is unknown",
                Code.UNKNOWN_TYPE,
                tensor=name,
                advice="Declare the type and rank of inputs, and of custom operators' outputs.",
            )
        dims = [*declared.shape.dim]
        if not declared.HasField("shape"):
            dims = [onnx.TensorShapeProto.Dimension()] * (rank or 0)
        shape: list[Dim] = []
        tensor = Tensor(dtype, (), name)
        for axis, dim in enumerate(dims):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
                continue
            key = dim.dim_param or _symbol_key(name, axis)
            self.likely.setdefault(key, (name, axis))
            self.origins.setdefault(key, (tensor, axis))
            shape.append(symbol(key))
        tensor.shape = tuple(shape)
        return tensor

    def _type(self, name: str) -> onnx.TypeProto:
        if tensor := self.named.get(name):
            dims = [n if isinstance(n, int) else symbol_name(n) for n in tensor.shape]
            kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
            return onnx.helper.make_tensor_type_proto(kind, dims)
        if name not in self._types and (data := self.graph.index.initializers.get(name)):
            return onnx.helper.make_tensor_type_proto(data.data_type, data.dims)
        return self._types.get(name, onnx.TypeProto())

    def _infer(self, node: onnx.NodeProto) -> None:
        """Infer the types of a fallback node's outputs, or else take the declared type and rank."""
        inferred, constants = {}, self.graph.constants
        if onnx_defines(node, self.graph.opsets):  # ORT infers wrong types for some of its own
            types = {name: self._type(name) for name in node.input if name}
            with contextlib.suppress(InferenceFailure, Refusal):
                data = {
                    name: onnx.numpy_helper.from_array(constants.value(name, "input"))
                    for name, kind in types.items()
                    if name in constants and _is_small(kind)
                }
                inferred = infer_outputs(node, self.graph.opsets, types, data)
        for name in node.output:
            kind = inferred.get(name, onnx.TypeProto())
            is_stale = not kind.tensor_type.HasField("shape") and name in self._declared
            self._types[name] = kind = copy.deepcopy(self._declared[name] if is_stale else kind)
            self._known.add(name)
            for axis, dim in enumerate(kind.tensor_type.shape.dim):
                is_known = dim.HasField("dim_value") or dim.dim_param in self.likely
                if is_stale or not is_known or not is_size_exact(node, axis):
                    self._forget(dim, _symbol_key(name, axis), axis)

    def _forget(self, dim: onnx.TensorShapeProto.Dimension, key: str, axis: int) -> None:
        """Give a dimension a new symbol. What it was said to be becomes a hint."""
        self.likely[key] = max(dim.dim_value, 0) or self.likely.get(dim.dim_param, ("", axis))
        dim.dim_param = key


def _symbol_key(tensor: str, axis: int) -> str:
    return f"{tensor}.shape[{axis}]"


def _is_small(kind: onnx.TypeProto) -> bool:
    dims = kind.tensor_type.shape.dim
    return len(dims) <= 1 and all(dim.dim_value <= _SMALL_CONSTANT for dim in dims)
