"""What differs only in its arguments is compiled once."""

import numpy as np
import pytest

from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, launched, lowered, stock

F32, I8, U8 = np.float32, np.int8, np.uint8


def linear(b, x, width):
    return b.Cast(b.MatMulInteger(x, b.random(I8, (64, width)), U8(3), I8(0)), to=1)


@pytest.mark.parametrize("batches", [(3, 3), (1, 3), (3, 1)])
def test_layers_share_a_kernel_whether_or_not_they_broadcast_their_residual(executor, batches):
    b = GraphBuilder()
    x, other = (
        b.input(F32, (size, 5, 64), declared=[name, 5, 64])
        for size, name in zip(batches, "nm", strict=True)
    )
    wide = b.QuantizeLinear(b.Add(x, other), 0.05, U8(128))
    first = b.Add(linear(b, wide, 64), x)
    model = b.model(first, b.Add(linear(b, wide, 64), first))
    assert_identical(executor.run(model, b.feeds), stock(model, b.feeds))
    kernels = launched(lowered(model).plan, [x.shape for x in b.feeds.values()])
    broadcasting, plain = (kernel for kernel in kernels if kernel.name == "conv")
    assert broadcasting == plain


@pytest.mark.parametrize(
    ("tails", "epilogues"),
    [("Mul Mul Mul", 1), ("Mul Mul Sub", 2), ("Sub Mul Mul", 2), ("Mul Sub Mul", 3)],
)
def test_neighbouring_matmuls_share_an_epilogue_that_is_alike(executor, tails, epilogues):
    b = GraphBuilder()
    x = b.input(U8, (2, 9, 64))
    outputs = [getattr(b, tail)(linear(b, x, 60), b.random(F32, [60])) for tail in tails.split()]
    model = b.model(*outputs)
    assert_identical(executor.run(model, b.feeds, form=by_rule), stock(model, b.feeds))
    kernels = lowered(model, form=by_rule).plan.kernels
    assert [len(k.programs) for k in kernels if k.name == "conv"] == [epilogues]


def test_float_matmuls_share_an_epilogue(executor):
    b = GraphBuilder()

    def integers(*shape):  # so that every sum is exact
        return b.rng.integers(-8, 8, shape).astype(F32)

    x = b.input(F32, (2, 9, 64), data=integers(2, 9, 64))
    outputs = [b.Mul(b.MatMul(x, integers(64, 60)), integers(60)) for _ in range(3)]
    model = b.model(*outputs, linear(b, b.input(U8, (2, 64)), 16))
    assert_identical(executor.run(model, b.feeds, form=by_rule), stock(model, b.feeds))
    kernels = lowered(model, form=by_rule).plan.kernels
    assert [len(k.programs) for k in kernels if k.name == "float_conv"] == [1]


def test_dynamic_sizes_that_are_both_aligned_share_a_kernel():
    b = GraphBuilder()
    inputs = [b.input(F32, (8, width), declared=["n", width]) for width in (384, 1536)]
    plan = lowered(b.model(*map(b.Neg, inputs))).plan
    assert len(plan.steps) == 2 and len(plan.kernels) == 1
