"""Ranges, scales, zero points, uint8 values and accumulators are bit-identical to ORT's."""

import re

import numpy as np
import pytest

from onnxopt.custom_ops.lowering.per_kernel.direct import direct
from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from tests import dynamic_layers as layers
from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, launched, lowered, most_fused, stock

U8, I8, F32 = np.uint8, np.int8, np.float32
PADDED = {"pads": [1, 1, 1, 1]}


def check(executor, b, *outputs, **options):
    model = b.model(*outputs)
    assert_identical(executor.run(model, b.feeds, **options), stock(model, b.feeds))
    return executor.kernel_names


def quantizer():
    b = GraphBuilder()
    x = b.input(F32, (1, 1), declared=["rows", "columns"])
    return b.model(*layers.quantized(b, x))


def run_quantizer(executor, x):
    return executor.run(quantizer(), {"x0": x}, shape={"x0": [8, 64]})


SPECIAL = {
    "constant": [3, 3],
    "zeros": [0, -0.0],
    "negative": [-3, -1e-3, -2],
    "ties": np.arange(-127.5, 128),
    "tied zero point": [-0.5, 254.5, 1.5],
    "infinite": [1, np.inf, -2, 0],
    "minus infinite": [1, -np.inf, -2, 0],
    "both infinite": [np.inf, -np.inf, 1],
    "overflowing": [3e38, -3e38, 1],
    "subnormal": [1e-40, -3e-40],
    "vanishing scale": [1e-45, 0, -1e-45],
}


def test_special_tensors_are_quantized_as_on_onnx_runtime(executor):
    tensors = [F32([row]) for row in SPECIAL.values()]
    tensors += [np.zeros(shape, F32) for shape in [(0, 3), (3, 0), (0, 0)]]
    tensors.append(GraphBuilder().random(F32, (70, 131)))
    for x in tensors:
        assert_identical(run_quantizer(executor, x), stock(quantizer(), {"x0": x}))


def test_nan_stays_out_of_the_range_and_becomes_the_lowest_byte(executor):
    x = np.full((70, 64), np.nan, F32)  # some blocks have nothing else
    x[40, 5:8] = -2, 1, 0
    y, scale, zero_point = run_quantizer(executor, x)
    assert (scale, zero_point) == (F32(3) / F32(255), 170)
    assert (y[40, 5:8].tolist(), np.count_nonzero(y)) == ([0, 255, 170], 2)


CONVOLUTIONS = {
    "dense": ("conv", 19, (21, 19, 3, 3), I8, 0, PADDED),
    "stem": ("conv", 3, (16, 3, 3, 3), U8, 119, {**PADDED, "strides": [2, 2]}),
    "pointwise": ("conv", 24, (10, 24, 1, 1), U8, 7, {}),
    "grouped": ("conv", 32, (32, 16, 3, 3), I8, -3, {**PADDED, "group": 2}),
    "depthwise": ("depthwise", 10, (10, 1, 3, 3), U8, 140, {**PADDED, "group": 10}),
    "direct": ("direct", 6, (9, 2, 3, 3), I8, 0, {"pads": [2, 0, 1, 1], "group": 3}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_layer_is_exact_in_two_launches_and_finds_the_next_range(case, executor):
    kernel, channels, shape, dtype, weight_zero, attributes = CONVOLUTIONS[case]
    b = GraphBuilder()
    x = b.input(F32, (2, channels, 7, 6))
    y = layers.conv(b, x, shape, dtype, weight_zero, **attributes)
    schedule = direct(64, 16, 16) if kernel == "direct" else None
    kernels = check(executor, b, *layers.quantized(b, y), schedule=schedule)
    assert kernels == ("elementwise", "elementwise", kernel, "elementwise")


def test_spare_rows_and_channels_stay_out_of_a_range(executor):
    """They hold 1, which is far above every real element."""
    b = GraphBuilder()
    x = b.input(U8, (1, 5, 3, 3), data=b.random(U8, (1, 5, 3, 3)) | 1)
    sums = b.ConvInteger(x, b.random(U8, (5, 5, 1, 1)) | 1)
    y = b.Reciprocal(b.Add(b.Cast(sums, to=1), 1.0))
    check(executor, b, *layers.quantized(b, y), form=by_rule)


def test_the_parts_of_a_concat_and_of_a_split_have_their_ranges_found_in_passing(executor):
    b = GraphBuilder()
    y = layers.conv(b, b.input(F32, (2, 4, 5, 5)), (12, 4, 1, 1))
    first, second = b.Split(
        b.Mul(y, np.arange(12, 0, -1, dtype=F32)[:, None, None]), [5, 7], axis=1, outputs=2
    )
    pooled = b.MaxPool(second, kernel_shape=[3, 3], **PADDED)
    lower_half = b.Slice(first, [2], [5], [2])
    joined = b.Transpose(b.Concat(second, b.Neg(pooled), axis=1), perm=[0, 2, 3, 1])
    outputs = [name for x in (second, lower_half, joined) for name in layers.quantized(b, x)]
    check(executor, b, *outputs)
    steps = lowered(b.model(*outputs)).plan.steps
    assert [len(step.launches) for step in steps if step.kind == "range"] == [1, 0, 0, 0]


def test_a_range_that_no_kernel_can_find_gets_a_launch(executor):
    b = GraphBuilder()
    y = b.Abs(b.input(F32, (3, 10)))
    assert len(check(executor, b, *layers.quantized(b, b.Slice(y, [8], [0], [1], [-3])))) == 3


@pytest.mark.parametrize(("dtype", "groups"), [(U8, 1), (I8, 8)])
def test_a_zero_point_may_be_an_input(dtype, groups, executor):
    b = GraphBuilder()
    x, zero = b.input(dtype, (1, 8, 4, 5)), b.input(dtype, [1], data=[77])
    w = b.random(I8, (8, 8 // groups, 3, 3))
    check(executor, b, b.ConvInteger(x, w, zero, I8(5), group=groups, **PADDED), form=most_fused)


def test_the_fused_matrix_matmul_takes_two_launches_after_its_range(executor):
    b = GraphBuilder()
    x, scales = b.input(F32, (2, 5, 40)), b.rng.uniform(0.01, 0.02, 9).astype(F32)
    operands = b.random(U8, (40, 9)), scales, b.random(U8, [9]), b.random(F32, [9])
    y = b.DynamicQuantizeMatMul(x, *operands, **layers.MICROSOFT)
    kernels = check(executor, b, b.Cast(y, to=1))
    assert kernels == ("elementwise", "elementwise", "conv")


@pytest.mark.parametrize(("arch", "product"), [("compute_90", "wgmma"), ("compute_80", "mma.sync")])
def test_a_run_time_zero_point_keeps_loads_asynchronous(arch, product, compiler):
    b = GraphBuilder()
    y = b.input(F32, (1, 128, 28, 28), declared=["n", 128, 28, 28])
    for _ in range(2):
        y = b.Relu(layers.conv(b, y, (128, 128, 3, 3), **PADDED))
    *_, conv, quantize, _ = launched(lowered(b.model(y)).plan, [(128, 128, 28, 28)])
    ptx = compiler.submit(conv, arch).result().ptx
    loop = re.search(r"(\$L__BB\w+):(.*)bra\s+\1;", ptx, re.DOTALL)[2]
    assert product in loop
    assert "ld.global" not in loop
    assert len(re.findall(r"\b(?:atom|red)\.global", ptx)) == 1  # for both ends and both halves
    stores = re.findall(r"st\.global\S+", compiler.submit(quantize, arch).result().ptx)
    assert [store for store in stores if ".v" not in store] == ["st.global.b32"]  # the scale
