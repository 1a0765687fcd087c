"""The attention kernel, on each of its paths."""

import contextlib

import numpy as np
import pytest

from onnxopt.custom_ops.codegen.compiler import compile_kernels
from onnxopt.custom_ops.devices.simulator import Simulator
from onnxopt.custom_ops.lowering.tiling.gpu_spec import H100
from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from tests import attention_layers as layers
from tests.attention_layers import F32, I8, U8
from tests.builders import GraphBuilder
from tests.custom_ops.harness import Executor, assert_identical, lowered, stock


def run(executor, b, *outputs, **options):
    model = b.model(*outputs)
    found = executor.run(model, b.feeds, **options)
    assert "attention" in executor.kernel_names and "softmax" not in executor.kernel_names
    return found[0], stock(model, b.feeds)[0]


@pytest.mark.parametrize(
    ("queries", "keys", "size", "zero"),
    [
        pytest.param(70, 97, 24, U8(120), id="kept tiles"),
        pytest.param(9, 300, 16, I8(0), id="three passes"),
        pytest.param(19, 33, 160, U8(3), id="wide heads", marks=pytest.mark.slow),
    ],
)
def test_int8_of_a_static_length_is_exact(executor, queries, keys, size, zero):
    b = GraphBuilder()
    q, k, v = layers.operands(b, queries, keys, size, dtype=zero.dtype, batch=1)
    found, expected = run(executor, b, layers.of_bytes(b, q, k, v, zero=zero, size=size))
    assert len(np.unique(expected)) > 20
    assert_identical([found], [expected])


@pytest.mark.parametrize("divisor", [8.0, 32**0.5, -3.0])
def test_scores_are_divided_exactly_and_with_no_division(executor, divisor):
    """The scores are the bias. Each lies at a tie of its quantization, or next to one."""
    b = GraphBuilder()
    q, k, v = layers.operands(b, 19, 97, dtype=U8)
    ties = F32((b.rng.integers(-40, 40, (2, 19, 97)) + 0.5) / 16 * divisor)
    bias = (ties.view(np.int32) + b.rng.integers(-1, 2, ties.shape, np.int32)).view(F32)
    bias[0, 0, :3] = np.inf, -np.inf, 0

    def scores(x):
        return b.qdq(b.Div(b.Add(b.Mul(x, 0.0), bias), divisor), 1 / 16)

    y = layers.of_bytes(b, q, k, v, scores)
    found, expected = run(executor, b, y)
    assert_identical([found], [expected])
    (kernel,) = (k for k in lowered(b.model(y)).plan.kernels if k.name == "attention")
    assert "div" not in [name for name, *_ in dict(kernel.functions)["SCORES"]]


def test_int8_of_a_dynamic_length_goes_back_over_its_tiles(executor):
    b = GraphBuilder()
    q, k, v = layers.operands(b, 9, 70, dtype=U8, is_open=True)
    bias = b.qdq(b.Where(layers.padding(b, [70, 40], 70, is_open=True), 0.0, -6.0))
    y = layers.of_bytes(b, q, k, v, lambda x: b.qdq(b.Add(x, bias)))
    short = {name: [2, 20, *x.shape[2:]] for name, x in b.feeds.items()}  # for tiles of 32 keys
    found, expected = run(executor, b, y, shape=short)
    assert (found != expected).mean() < 0.01
    assert abs(found.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("size", "value_size"), [(20, 40), pytest.param(256, 256, marks=pytest.mark.slow)]
)
def test_floats_stream_past_masked_tiles_and_rows(executor, size, value_size):
    b = GraphBuilder()
    q, k, v = layers.operands(b, 9, 70, size, value_size, is_open=True)
    real = b.Not(layers.padding(b, [70, 40], 70, is_open=True))  # none, and the last 30
    y = layers.of_floats(
        b, q, k, v, lambda x: b.Where(real, x, -np.inf), lambda x: layers.guarded(b, x), size**-0.5
    )
    found, expected = run(executor, b, y, layers.anchor(b))
    assert not expected[0].any() and expected[1].all()
    np.testing.assert_allclose(found, expected, rtol=0, atol=3e-6)


def test_float16_is_rounded_once(executor):
    b = GraphBuilder()
    y = layers.of_floats(b, *layers.operands(b, 9, 70, dtype=np.float16))
    found, expected = run(executor, b, y, layers.anchor(b))
    np.testing.assert_allclose(found, expected, rtol=2.0**-9, atol=2.0**-10)


@pytest.mark.parametrize("dtype", [U8, pytest.param(F32, marks=pytest.mark.slow)])
def test_on_turing(compiler, dtype):
    b = GraphBuilder()
    layer = layers.of_bytes if dtype is U8 else layers.of_floats
    y = layer(b, *layers.operands(b, 9, 40, 24, dtype=dtype, batch=1))
    with contextlib.closing(Simulator("compute_75")) as device:
        found, expected = run(Executor(device, "compute_75", compiler), b, y, layers.anchor(b))
    np.testing.assert_allclose(found, expected, rtol=0, atol=3e-6)


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 80, 128, 256])
@pytest.mark.parametrize("keys", [197, None])
@pytest.mark.parametrize(
    "kind", ["floats", "scaled floats", "biased floats", "halves", "bytes", "quantizing"]
)
def test_every_tile_fits_the_smallest_shared_memory(kind, keys, size):
    b = GraphBuilder()
    dtype = {"bytes": U8, "halves": np.float16}.get(kind, F32)
    q, k, v = layers.operands(b, 256, keys or 256, size, dtype=dtype, is_open=not keys, batch=64)
    if kind == "scaled floats":
        q, k, v = (b.Mul(x, 0.5) for x in (q, k, v))
    if kind == "quantizing":
        q, k, v = map(b.q, (q, k, v))
    bias = b.input(F32, (256, keys or 256), declared=not keys and ["queries", "keys"])
    layer = layers.of_bytes if kind in ("bytes", "quantizing") else layers.of_floats
    y = layer(b, q, k, v, lambda x: b.Add(x, bias) if kind == "biased floats" else x)
    plan = lowered(b.model(y, layers.anchor(b)), form=by_rule).plan
    kernels = [kernel for kernel in plan.kernels if kernel.name == "attention"]
    compiled = compile_kernels(
        [(k, arch) for k in kernels for arch in ("compute_80", "compute_90")]
    )
    assert compiled and max(each.shared_bytes for each in compiled) <= H100.shared_bytes
