"""int8 MatMuls of a few rows, which may quantize their own input."""

import numpy as np
import pytest

from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from tests import attention_layers, dynamic_layers
from tests.builders import GraphBuilder
from tests.custom_ops.cached_layers import projections
from tests.custom_ops.harness import assert_identical, launched, lowered, stock

U8, I8, F32 = np.uint8, np.int8, np.float32
slow = pytest.mark.slow


def assert_exact(executor, b, outputs, kernels, **options):
    model = b.model(*outputs)
    assert_identical(executor.run(model, b.feeds, form=by_rule, **options), stock(model, b.feeds))
    assert executor.kernel_names == kernels


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "weight_zero"),
    [
        (3, 200, 21, U8, 100),
        pytest.param(1, 65, 1, I8, 0, marks=slow),
        pytest.param(2, 5000, 9, U8, 128, marks=slow),
        pytest.param(1, 96, 6200, U8, 3, marks=slow),
    ],
)
def test_a_dynamic_matmul_quantizes_its_own_rows(
    executor, rows, depth, columns, dtype, weight_zero
):
    b = GraphBuilder()
    x = b.Relu(b.input(F32, (1, rows, depth)))
    y = dynamic_layers.matmul(b, x, (depth, columns), dtype, weight_zero)
    assert_exact(executor, b, [y], ("elementwise", "gemv"))


@pytest.mark.parametrize("dtype", [U8, pytest.param(I8, marks=slow)])
def test_a_static_matmul(executor, dtype):
    b = GraphBuilder()
    x, weights = b.input(dtype, (4, 130)), dynamic_layers.weights(b, dtype, (130, 10))
    y = b.QLinearMatMul(x, 0.05, dtype(7), weights, 0.001, dtype(9), 0.8, dtype(3))
    assert_exact(executor, b, [y], ("gemv",))


def test_matmuls_share_one_quantization(executor):
    """Three are one launch, and a later one reads what that stored."""
    b = GraphBuilder()
    *outputs, last = projections(b, b.Relu(b.input(F32, (1, 72))), 72, 16, 16, 16, 16)
    outputs[1] = b.Relu(outputs[1])
    assert_exact(executor, b, [*outputs, last], ("elementwise", "gemv", "gemv"))


def any_rows(rows):
    b = GraphBuilder()
    x = b.Relu(b.input(F32, (rows, 80), declared=("n", 80)))
    return b, dynamic_layers.matmul(b, x, (80, 8))


@pytest.mark.parametrize("hints", [[1], [1, 300], [3, 16, 300]])
def test_it_runs_on_one_to_four_rows_whatever_the_hints(hints):
    b, y = any_rows(1)
    plan = lowered(b.model(y), [{"x0": (n, 80)} for n in hints], form=by_rule).plan
    for rows in (0, 1, 4, 5, 300):
        kernels = [kernel.name for kernel in launched(plan, [(rows, 80)])]
        assert (kernels.count("gemv"), kernels.count("conv")) == (0 < rows <= 4, rows > 4)


def test_a_reshape_that_fixes_the_last_size_is_no_obstacle(executor):
    b = GraphBuilder()
    x = b.input(F32, (2, 80), declared=("n", "width"))
    y = dynamic_layers.matmul(b, b.Relu(x), (80, 8))
    assert_exact(executor, b, [y], ("elementwise", "gemv"))


def test_a_float_row_has_the_bits_that_it_has_in_a_large_batch(executor):
    b = GraphBuilder()
    x = b.input(F32, (40, 100), declared=("n", 100))
    model = b.model(b.MatMul(x, b.random(F32, (100, 24))), attention_layers.anchor(b))
    one_row = {**b.feeds, x: b.feeds[x][:1]}
    (alone, _), (among, _) = (executor.run(model, feeds) for feeds in (one_row, b.feeds))
    assert_identical([alone], [among[:1]])
    kernels = lowered(model, {x: (1, 100)}).plan.kernels
    assert [dict(k.constants)["BLOCK_ROWS"] for k in kernels if k.name == "float_conv"] == [16]
