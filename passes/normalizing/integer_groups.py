"""Rules that turn QDQ groups into operators on bytes.

A group that has an integer equivalent means that operator, as in ONNX Runtime's own fusion. The
rules build a group in steps: the operator takes in its `Dequantize` nodes, then a bias that
follows it, then its `Quantize`. Where a step is refused, the node keeps the reason.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import RewriteRule, RewriteRuleSet, pattern

from onnxopt.custom_ops.ir.tensor import BYTES, Array
from onnxopt.passes.normalizing.normal_form import (
    Group,
    Quantization,
    QuantizedConstant,
    dequantized,
    quantization_of,
)
from onnxopt.passes.refusal import Refusal, reading_a_node
from onnxopt.passes.working_graph import OURS, WorkingGraph, attribute, is_op, operand

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_POOLS = ("AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum")
_ADVICE = "Quantize the float convolutions and matrix products, inputs and weights alike."


def form_groups(graph: WorkingGraph) -> None:
    """Rewrite the graph."""
    rules = [
        *(_Product(graph, op_type) for op_type in PRODUCTS),
        *(_Pool(graph, op_type) for op_type in (*_POOLS, "Resize", "Upsample")),
        *(_MatMulBias(graph, "Add", position) for position in (0, 1)),
        _RoundTrip(graph, "Quantize"),
        *(_Clamp(graph, op_type) for op_type in ("Relu", "Clip")),
        *(_QuantizedOutput(graph, op_type) for op_type in (*PRODUCTS, *_POOLS)),
        *(_WholeGroup(graph, op_type) for op_type in ("Add", "Mul", "Softmax")),
    ]
    present = {"Quantize", *(node.op_type for node in graph.graph)}
    needed = [rule.build() for rule in rules if rule.op_type in present]
    RewriteRuleSet(needed).apply_to_model(graph.model)
    graph.remove_unread()


class _Rule:
    """A pattern over the operator `op_type`. `rewrite` raises `Refusal` to leave it alone."""

    def __init__(self, graph: WorkingGraph, op_type: str, position: int = 0) -> None:
        self.graph, self.op_type, self.position = graph, op_type, position

    def pattern(self, op: Any, x: Any) -> Any:
        return self._op(op, x, "")

    def rewrite(self, op: Any, root: ir.Node, inner: ir.Node) -> ir.Value:
        raise NotImplementedError

    def build(self) -> RewriteRule:
        def attempt(op: Any, inner: ir.Value, root: ir.Value | None = None, **_: Any) -> Any:
            nodes = _node_of(root or inner), _node_of(inner)
            try:
                with reading_a_node():
                    is_plain = len(nodes[1].outputs) == 1 and not self.graph.is_constant(inner)
                    return self.rewrite(op, *nodes) if is_plain else None
            except Refusal as refusal:
                nodes[1].meta["no group"] = refusal
                return None

        return RewriteRule(self.pattern, attempt)

    def _op(self, op: Any, x: Any, domain: str) -> Any:
        match = getattr(op, self.op_type)
        return match(x, _domain=domain, _allow_other_inputs=True, _outputs=["inner"])

    def _quantized(self, op: Any, x: Any, domain: str) -> Any:
        return op.Quantize(self._op(op, x, domain), _domain=OURS, _outputs=["root"])


class _Product(_Rule):
    """A convolution or matrix product of dequantized bytes and dequantized constant weights."""

    def rewrite(self, op: Any, root: ir.Node, inner: ir.Node) -> ir.Value:
        if not (source := dequantized(inner.inputs[0])):
            raise _refusal_before(inner.inputs[0], "its input is not quantized")
        if not (weights := _quantized_constant(self.graph, operand(inner, 1), "weight tensor")):
            raise _refusal_before(operand(inner, 1), "its weights are not quantized")
        group = Group((source[1],), None, weights, _bias(self.graph, operand(inner, 2)))
        return _emit(op, inner, [source[0]], group)


class _Pool(_Rule):
    """A mean, a sum or a blend of dequantized bytes."""

    def rewrite(self, op: Any, root: ir.Node, inner: ir.Node) -> ir.Value:
        x, quantization = _per_tensor_source(inner.inputs[0])
        return _emit(op, inner, [x, *inner.inputs[1:]], Group((quantization,)))


class _MatMulBias(_Rule):
    """A vector added to a matrix product is its bias."""

    def pattern(self, op: Any, x: Any) -> Any:
        operands = [op.MatMul(x, _domain=OURS, _outputs=["inner"]), pattern.ANY_VALUE]
        return op.Add(*(operands[::-1] if self.position else operands), _outputs=["root"])

    def rewrite(self, op: Any, root: ir.Node, inner: ir.Node) -> ir.Value:
        group: Group = inner.meta["group"]
        bias = _bias(self.graph, root.inputs[1 - self.position])
        values = bias.values if isinstance(bias, QuantizedConstant) else bias
        assert group.weights and values is not None
        is_vector = values.ndim == 1 and values.shape == group.weights.values.shape[1:]
        if group.output or group.bias is not None or not is_vector:
            raise Refusal("what is added to it is not a bias")
        return _emit(op, inner, inner.inputs, replace(group, bias=bias))


class _RoundTrip(_Rule):
    """Quantizing what was dequantized with the same parameters changes nothing."""

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Quantize(x, _domain=OURS, _outputs=["inner"])

    def rewrite(self, op: Any, root: ir.Node, inner: ir.Node) -> ir.Value:
        x, before = _per_tensor_source(inner.inputs[0])
        after = quantization_of(inner)
        # Far from float's limits, the two roundings stay within a fraction of a step.
        is_safe = 1e-30 < before.scale < 1e30 and before.float_type == np.float32
        if not (is_safe and before.same_as(after)):
            raise Refusal("it changes the quantization")
        result: ir.Value = op.Identity(x)
        return result


class _Clamp(_Rule):
    """A Relu or Clip before `Quantize` is a clamp of the bytes, or nothing if they saturate."""

    def pattern(self, op: Any, x: Any) -> Any:
        return self._quantized(op, x, "")

    def rewrite(self, op: Any, root: ir.Node, inner: ir.Node) -> ir.Value:
        quantization, x = _per_tensor_output(root), inner.inputs[0]
        bounds = _clamp_bounds(self.graph, inner)
        if not x:
            raise Refusal("it has no input", malformed=True)
        low, high = (int(quantization.quantize(bound)) for bound in bounds)
        saturates = high - low == 255
        # Clamping afterwards would lift NaN off the lowest byte, and an integer sum is never NaN.
        if not saturates and not is_op(x.producer(), OURS, *PRODUCTS):
            raise Refusal("it clamps more than the quantization does")
        result: ir.Value = op.Quantize(x, _domain=OURS)
        _node_of(result).meta["quantization"] = quantization
        if not saturates:
            result = op.Clip(result, min=low, max=high)
        return result


class _QuantizedOutput(_Rule):
    """A group takes in the `Quantize` that is its only reader."""

    def pattern(self, op: Any, x: Any) -> Any:
        return self._quantized(op, x, OURS)

    def rewrite(self, op: Any, root: ir.Node, inner: ir.Node) -> ir.Value:
        group, output = inner.meta["group"], _per_tensor_output(root)
        if group.output:
            raise Refusal("it quantizes what is quantized already")
        if self.op_type == "AveragePool":
            _require_one_type(group.inputs, output)
        return _emit(op, inner, inner.inputs, replace(group, output=output))


class _WholeGroup(_Rule):
    """An operator whose inputs are all dequantized, and whose only reader quantizes."""

    def pattern(self, op: Any, x: Any) -> Any:
        return self._quantized(op, x, "")

    def rewrite(self, op: Any, root: ir.Node, inner: ir.Node) -> ir.Value:
        inputs, quantizations = zip(*map(_per_tensor_source, inner.inputs), strict=True)
        output = _per_tensor_output(root)
        _require_one_type(quantizations, output)
        return _emit(op, inner, inputs, Group(quantizations, output))


def _require_one_type(inputs: Sequence[Quantization], output: Quantization) -> None:
    if any(q.integer_type is not None and q.integer_type != output.integer_type for q in inputs):
        raise Refusal("its inputs and its output differ in type")


def _clamp_bounds(graph: WorkingGraph, node: ir.Node) -> tuple[float, float]:
    """Return the bounds of a Relu or a Clip."""
    bounds = [attribute(node, "min", -np.inf), attribute(node, "max", np.inf)]
    for position in (1, 2):
        if (bound := graph.constant(node, position, "bound")) is not None:
            bounds[position - 1] = float(bound.flat[0]) if bound.size == 1 else np.nan
    if np.isnan(bounds).any():
        raise Refusal("a bound is not one number")
    return (0.0, np.inf) if node.op_type == "Relu" else (bounds[0], bounds[1])


def _node_of(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node
    return node


def _emit(op: Any, like: ir.Node, inputs: Sequence[ir.Value | None], group: Group) -> ir.Value:
    result: ir.Value = getattr(op, like.op_type)(*inputs, _domain=OURS, **like.attributes)
    _node_of(result).meta["group"] = group
    return result


def _per_tensor_source(value: ir.Value | None) -> tuple[ir.Value, Quantization]:
    source = dequantized(value)
    if not source or not source[1].is_per_tensor or not source[1].may_be_bytes:
        raise Refusal("an input is not dequantized from bytes with one scale")
    return source


def _per_tensor_output(quantize: ir.Node) -> Quantization:
    quantization = quantization_of(quantize)
    if not quantization.is_per_tensor or quantization.integer_type not in BYTES:
        raise Refusal("its output is not quantized to bytes with one scale")
    return quantization


def _refusal_before(value: ir.Value | None, reason: str) -> Refusal:
    """A DequantizeLinear that could not be read tells more than that it is missing."""
    node = value.producer() if value else None
    if node and node.op_type == "DequantizeLinear" and "refusal" in node.meta:
        refusal: Refusal = node.meta["refusal"]
        return Refusal(f"of its DequantizeLinear: {refusal.reason}", advice=refusal.advice)
    return Refusal(reason, advice=_ADVICE)


def _quantized_constant(
    graph: WorkingGraph, value: ir.Value | None, what: str
) -> QuantizedConstant | None:
    node = value.producer() if value else None
    if node and is_op(node, "", "Transpose"):
        if not (before := _quantized_constant(graph, node.inputs[0], what)):
            return None
        rank = before.values.ndim
        order = list(attribute(node, "perm", range(rank)[::-1]))
        axis = order.index(before.quantization.axis % rank)
        values = before.values.transpose(order)
        return QuantizedConstant(values, replace(before.quantization, axis=axis))
    if value and node and is_op(node, "", "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        if not (before := _quantized_constant(graph, node.inputs[0], what)):
            return None
        shape, quantization = (
            graph.constants.value(graph.name(value), what).shape,
            before.quantization,
        )
        if not quantization.is_per_tensor:
            quantization = replace(quantization, axis=_same_axis(before, shape))
        return QuantizedConstant(before.values.reshape(shape), quantization)
    source = dequantized(value)
    if not source:
        return None
    return QuantizedConstant(graph.constants.value(graph.name(source[0]), what), source[1])


def _same_axis(constant: QuantizedConstant, shape: tuple[int, ...]) -> int:
    """Return the axis along which the scales lie once the constant has another shape."""
    old = constant.values.shape
    axis = constant.quantization.axis % len(old)
    for candidate, extent in enumerate(shape):
        if (extent, math.prod(shape[:candidate])) == (old[axis], math.prod(old[:axis])):
            return candidate
    raise Refusal("its weights are reshaped across the axis of their scales")


def _bias(graph: WorkingGraph, value: ir.Value | None) -> QuantizedConstant | Array | None:
    if value is None:
        return None
    quantized = _quantized_constant(graph, value, "bias")
    return quantized or graph.constants.value(graph.name(value), "bias")
