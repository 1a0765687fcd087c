"""Compute `1 + erf(x)`, the heart of every GELU, in half the instructions that `erf` takes.

The sum has no use for erf's relative accuracy near zero. So one polynomial serves the whole range,
and a division by a constant before it may be a multiplication. It stays within 2**-21.
"""

from __future__ import annotations

from dataclasses import replace

from onnxopt.custom_ops.ir.expressions import (
    Apply,
    Expr,
    Load,
    Scalar,
    apply,
    as_expr,
    substituted,
    where,
)
from onnxopt.custom_ops.ir.ops import FusedOp, Region
from onnxopt.passes.fusion.fuse import with_changed_stages

# Of log2(erfc(t)) / t, from t**7 down. A minimax fit of erfc, which falls for every t >= 0.
_COEFFICIENTS = (
    -4.5358556e-05, 0.00044550732, -0.0014894407, -0.0007746311,
    0.028253682, -0.14848162, -0.9184164, -1.6279086,
)  # fmt: skip


def shorten_gelus(region: Region) -> Region:
    """Return the region with each such sum restated."""
    return replace(region, ops=tuple(_shortened(op) if _has_erf(op) else op for op in region.ops))


def _has_erf(op: FusedOp) -> bool:
    terms = (term for stage in op.stages for term in stage.expression.walk())
    return any(isinstance(term, Apply) and term.instruction == "erf" for term in terms)


def _shortened(op: FusedOp) -> FusedOp:
    formulas = {stage.output: stage.expression for stage in op.stages}

    def formula(x: Expr) -> Expr:
        return formulas.get(x.tensor, x) if isinstance(x, Load) and x.indices is None else x

    def without_division(x: Expr) -> Expr:
        match formula(x):
            case Apply("div", (Load() as a, Scalar(float() as b))) if 1e-20 < abs(b) < 1e20:
                return a * (1 / b)
        return x

    def restated(term: Expr) -> Expr:
        match term:
            case Apply("add", (other, Scalar(1.0)) | (Scalar(1.0), other)):
                match formula(other):
                    case Apply("erf", (x,)):
                        return _one_plus_erf(without_division(x))
        return term

    return with_changed_stages(
        op, lambda stage: replace(stage, expression=substituted(stage.expression, restated))
    )


def _one_plus_erf(x: Expr) -> Expr:
    magnitude, polynomial = apply("abs", x), as_expr(_COEFFICIENTS[0])
    for coefficient in _COEFFICIENTS[1:]:
        polynomial = apply("fma", polynomial, magnitude, coefficient)
    tail = apply("exp2", polynomial * magnitude)
    return where(x < 0.0, tail, 2.0 - tail)
