"""Attention for a few queries, whose keys several blocks share out."""

import numpy as np
import pytest

from onnxopt.custom_ops.codegen.compiler import compile_kernels
from onnxopt.custom_ops.devices.gpu_specs import spec_for
from onnxopt.custom_ops.lowering.region import tasks
from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from onnxopt.models.model_files import load
from onnxopt.pipeline.analysis import analyze
from onnxopt.pipeline.shape_hints import symbol_values
from tests import attention_layers as layers
from tests.attention_layers import F32, I8, U8
from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, launched, lowered, stock

slow = pytest.mark.slow


def run(executor, b, y, **options):
    model = b.model(y, layers.anchor(b))
    found = executor.run(model, b.feeds, **options)
    assert "flash_decoding" in executor.kernel_names
    return found[0], stock(model, b.feeds)[0]


def grouped(b, queries, keys, group, size=32, batch=1, dtype=F32):
    """Two heads of keys, each for a `group` of heads of queries."""

    def given(heads, length, name):
        shape = (batch, 2, heads, length, size)
        declared = ("batch", 2, heads, name, size)
        return b.input(dtype, shape, declared=declared, data=b.rng.normal(0, 1, shape))

    q, k, v = given(group, queries, "queries"), given(1, keys, "keys"), given(1, keys, "keys")
    scores = b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 1, 2, 4, 3])), dtype(size**-0.5))
    return b.MatMul(b.Softmax(scores), v)


@pytest.mark.parametrize(
    ("queries", "keys", "group", "size"),
    [
        pytest.param(1, 70, 3, 32, id="one block"),
        pytest.param(7, 650, 3, 32, id="two tiles of rows, and two rounds of merging"),
        pytest.param(1, 1100, 1, 64, id="more tiles than blocks", marks=slow),
        pytest.param(2, 100, 2, 160, id="wide heads", marks=slow),
    ],
)
def test_floats(executor, queries, keys, group, size):
    b = GraphBuilder()
    found, expected = run(executor, b, grouped(b, queries, keys, group, size))
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6)


@slow
def test_float16_is_rounded_once(executor):
    b = GraphBuilder()
    found, expected = run(executor, b, grouped(b, 1, 300, 2, dtype=np.float16))
    np.testing.assert_allclose(found, expected, rtol=2.0**-9, atol=2.0**-10)


def test_no_keys_give_zeros(executor):
    b = GraphBuilder()
    y = grouped(b, 1, 0, 3)
    found, _ = run(executor, b, y, shape={"x1": (1, 2, 1, 70, 32), "x0": (1, 2, 3, 1, 32)})
    assert found.shape == (1, 2, 3, 1, 32) and not found.any()


def test_the_batch_changes_no_bit(executor):
    b = GraphBuilder()
    model = b.model(grouped(b, 1, 300, 3, batch=3), layers.anchor(b))
    first = {name: x[:1] for name, x in b.feeds.items()}
    (alone, _), (among, _) = (executor.run(model, feeds) for feeds in (first, b.feeds))
    assert_identical([alone], [among[:1]])


@pytest.mark.parametrize("is_guarded", [True, pytest.param(False, marks=slow)])
def test_masked_blocks_and_rows(executor, is_guarded):
    b = GraphBuilder()
    q, k, v = layers.operands(b, 1, 400, is_open=True)
    real = b.Not(layers.padding(b, [400, 300], 400, is_open=True))  # none, and the last 100
    weights = (lambda x: layers.guarded(b, x)) if is_guarded else (lambda x: x)
    y = layers.of_floats(b, q, k, v, lambda x: b.Where(real, x, -np.inf), weights)
    found, expected = run(executor, b, y)
    assert (expected[0] == 0).all() if is_guarded else np.isnan(expected[0]).all()
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6)


def test_weights_that_a_mask_makes_zero_take_one_pass(executor):
    """The rows: some keys kept; none; none, beside a NaN; and some, whose scores are all -inf."""
    b = GraphBuilder()
    q, k, v = layers.operands(b, 1, 400, batch=4)
    real = layers.padding(b, [150, 0, 0, 400], 400)
    bias = F32([0, -np.inf, np.nan, -np.inf]).reshape(4, 1, 1, 1)
    y = layers.of_floats(
        b, q, k, v, lambda x: b.Add(x, bias), lambda x: b.Where(b.Not(real), 0.0, x)
    )
    found, expected = run(executor, b, y)
    assert expected[0].all() and not expected[1:3].any() and np.isnan(expected[3]).all()
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6)
    plan = lowered(b.model(y, layers.anchor(b)), {n: x.shape for n, x in b.feeds.items()}).plan
    assert any("SELECTION" in kernel.programs for kernel in plan.kernels)


@pytest.mark.parametrize("zero", [U8(120), pytest.param(I8(0), marks=slow)])
def test_int8_of_a_static_length_is_exact(executor, zero):
    b = GraphBuilder()
    q, k, v = layers.operands(b, 3, 400, dtype=zero.dtype, batch=1)
    found, expected = run(executor, b, layers.of_bytes(b, q, k, v, zero=zero))
    assert len(np.unique(expected)) > 20
    assert_identical([found], [expected])


@slow
def test_int8_of_a_dynamic_length(executor):
    b = GraphBuilder()
    y = layers.of_bytes(b, *layers.operands(b, 2, 300, dtype=U8, is_open=True))
    found, expected = run(executor, b, y)
    assert (found != expected).mean() < 0.02 and abs(found.astype(int) - expected).max() <= 1


def test_the_queries_choose_the_kernel_and_a_group_reads_its_keys_once():
    b = GraphBuilder()
    model = b.model(grouped(b, 1, 70, 4, 64), layers.anchor(b))
    hint = {name: x.shape for name, x in b.feeds.items()}
    plan = lowered(model, hint).plan

    def attention_at(queries, keys):
        given = {"x0": (5, 2, 4, queries, 64), "x3": (1, 4, 2, 2)}
        shapes = [given.get(port.name, (5, 2, 1, keys, 64)) for port in plan.inputs]
        (step,) = (step for step in plan.steps if step.kind == "attention")
        blocks = sum(plan.evaluate(shapes)[launch.blocks] for launch in step.launches)
        return launched(plan, shapes)[0].name, blocks

    assert attention_at(1, 128) == ("flash_decoding", 10)
    assert attention_at(4, 512) == ("flash_decoding", 10 * 8)
    assert attention_at(8, 10_000) == ("flash_decoding", 20 * 16)
    assert attention_at(9, 512) == ("attention", 40)
    analysis = analyze(load(model))
    task = tasks(analysis.regions[0], symbol_values(analysis, hint))[0]
    assert {schedule.kernel for schedule in task.candidates} == {"flash_decoding"}


@slow
@pytest.mark.parametrize("size", [32, 64, 128, 256])
@pytest.mark.parametrize("dtype", [F32, np.float16])
def test_every_tile_fits_the_smallest_shared_memory(dtype, size):
    b = GraphBuilder()
    model = b.model(grouped(b, 1, 300, 4, size, dtype=dtype), layers.anchor(b))
    plan = lowered(model, {name: x.shape for name, x in b.feeds.items()}, form=by_rule).plan
    (kernel,) = (k for k in plan.kernels if k.name == "flash_decoding")
    for arch in ("75", "80", "90"):
        (compiled,) = compile_kernels([(kernel, f"compute_{arch}")])
        assert compiled.shared_bytes <= spec_for([f"sm_{arch}"], []).shared_bytes
