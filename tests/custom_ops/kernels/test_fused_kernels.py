"""Prologues, side outputs and composites give ONNX Runtime's bits, in the launches claimed."""

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.lowering.registry import KERNELS
from onnxopt.custom_ops.lowering.tiling.schedules import by_rule
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from onnxopt.pipeline import optimizer
from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, launched, lowered, most_fused, stock
from tests.custom_ops.samples import (
    QUANTIZATION,
    SAMPLES,
    U8,
    add,
    depthwise,
    hard_swish,
    squeeze_excite,
)


def expand_and_filter(channels, columns, size, *arguments, **attributes):
    def make(b):
        x = b.qlinear_conv(b.input(U8, (2, 8, *size)), 8, channels)
        y = hard_swish(b, b.qlinear_conv(b.MaxPool(x, kernel_shape=[1, 6]), channels, columns))
        return depthwise(b, y, columns, *arguments, **attributes)

    return make


def stem(kernel, size, second):
    def make(b):
        x = b.q(b.input(np.float32, (2, 3, *size)))
        y = b.qlinear_conv(x, 3, 24, (kernel,) * 2, strides=[2, 2], pads=[kernel // 2] * 4)
        return second(b, y)

    return make


def max_pool(**attributes):
    return lambda b, x: b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], **attributes)


def excited_block(**options):
    def make(b):
        y = depthwise(b, b.qlinear_conv(b.input(U8, (3, 16, 17, 19)), 16, 72), 72, 5, 2)
        return b.qlinear_conv(squeeze_excite(b, y, 72, 19, **options), 72, 27)

    return make


def shortcut(b):
    x = b.qlinear_conv(b.input(U8, (2, 16, 11, 9)), 16, 32)
    main = b.qlinear_conv(b.qlinear_conv(x, 32, 64, (3, 3), strides=[2, 2], pads=[1] * 4), 64, 72)
    return add(b, main, b.qlinear_conv(x, 32, 72, strides=[2, 2]))


def bottlenecks(b):
    x = b.qlinear_conv(b.input(U8, (2, 16, 9, 9)), 16, 32, (3, 3))
    y = add(
        b,
        b.qlinear_conv(b.qlinear_conv(x, 32, 32, (3, 3), pads=[1] * 4), 32, 144),
        b.qlinear_conv(x, 32, 144),
    )
    inner = b.qlinear_conv(b.qlinear_conv(y, 144, 24), 24, 24, (3, 3), pads=[1] * 4)
    y = add(b, b.qlinear_conv(inner, 24, 144), y)
    return b.qlinear_conv(b.qlinear_conv(y, 144, 80), 80, 16, (3, 3)), b.MaxPool(
        y, kernel_shape=[2, 2]
    )


def partial_residual(b):
    x = b.qlinear_conv(b.input(U8, (2, 16, 6, 7)), 16, 27)
    y = b.qlinear_conv(x, 27, 38, (3, 3), pads=[1] * 4)
    parts = add(b, b.Slice(y, [0], [27], [1]), x), b.Slice(y, [27], [38], [1])
    joined = b.QLinearConcat(*QUANTIZATION, parts[0], 0.07, U8(120), parts[1], 0.04, U8(99), axis=1)
    return b.qlinear_conv(joined, 38, 16)


def second_reader(b):
    y = b.qlinear_conv(b.input(U8, (2, 16, 6, 7)), 16, 40)
    return y, hard_swish(b, y), hard_swish(b, b.Slice(y, [1, 2], [5, 6], [2, 3]))


def activation_after_concat(b):
    x = b.qlinear_conv(b.input(U8, (2, 16, 6, 7)), 16, 16)
    parts = (b.qlinear_conv(x, 16, n, (3, 3), pads=[1] * 4) for n in (24, 8))
    scale = b.dq(b.random(U8, (32, 1, 1)))
    return b.q(b.Max(b.dq(b.Concat(*parts, axis=1)), scale))


def shuffle_unit(b):
    x = b.qlinear_conv(b.input(U8, (2, 16, 6, 7)), 16, 64)
    kept, changed = b.Split(x, outputs=2, axis=1, num_outputs=2)
    joined = b.Concat(kept, b.qlinear_conv(changed, 32, 32), axis=1)
    shuffled = b.Transpose(b.Reshape(joined, [2, 2, 32, 6, 7]), perm=[0, 2, 1, 3, 4])
    return b.qlinear_conv(b.Reshape(shuffled, [2, 64, 6, 7]), 64, 16)


def lone_convolution(b):
    return b.qlinear_conv(b.input(U8, (1, 20, 9, 7)), 20, 24, (3, 3), pads=[1, 0, 1, 2])


WINDOW = ("conv_window", "conv_window")
CASES = {
    "expansion and 3x3": (expand_and_filter(24, 144, (19, 28)), WINDOW),
    "expansion and 5x5, stride 2": (expand_and_filter(40, 27, (15, 22), 5, 2), WINDOW),
    "a dilated window, padded on one side": (
        expand_and_filter(160, 40, (9, 15), dilations=[2, 1], pads=[3, 0, 0, 2]),
        WINDOW,
    ),
    "stem and max pool": (stem(7, (38, 30), max_pool(pads=[1] * 4)), ("conv_window",)),
    "stem and a pool that rounds up": (stem(3, (20, 23), max_pool(ceil_mode=1)), ("conv_window",)),
    "stem and depthwise": (stem(3, (21, 20), lambda b, x: depthwise(b, x, 24)), ("conv_window",)),
    "squeeze-excite": (excited_block(), ("conv_window", "conv_chain", "conv")),
    "shortcut": (shortcut, ("conv",) * 3),
    "bottlenecks": (
        bottlenecks,
        ("conv", "conv", "conv_chain", "conv", "conv_chain", "conv", "pool"),
    ),
    "partial residual": (partial_residual, ("conv",) * 3),
    "a second reader, and a slice of space": (second_reader, ("conv",)),
    "an activation after a Concat": (activation_after_concat, ("conv",) * 3),
    "a channel shuffle": (shuffle_unit, ("conv",) * 3),
    "NCHW bytes, depthwise": (
        lambda b: depthwise(b, b.input(U8, (2, 22, 9, 7)), 22, 3, 2, pads=[1, 0, 2, 1]),
        ("depthwise",),
    ),
    "NCHW bytes": (lone_convolution, ("conv",)),
}


def build(make):
    b = GraphBuilder()
    outputs = make(b)
    return b.model(*([outputs] if isinstance(outputs, str) else outputs)), b.feeds


@pytest.mark.parametrize("name", CASES)
def test_a_fused_form_equals_onnx_runtime(name, executor):
    make, kernels = CASES[name]
    model, feeds = build(make)
    ours, expected = executor.run(model, feeds, form=most_fused), stock(model, feeds)
    assert executor.kernel_names == kernels
    assert_identical(ours, expected)
    assert all(len(np.unique(y)) > 20 for y in expected)


@pytest.mark.parametrize("record", KERNELS, ids=lambda record: record.name)
def test_each_kernel_has_a_sample_that_reaches_it(record):
    model, feeds = SAMPLES[record.name]()
    shapes = {name: x.shape for name, x in feeds.items()}
    plan = lowered(model, shapes, form=by_rule).plan
    kernels = launched(plan, [shapes[port.name] for port in plan.inputs])
    assert record.name in [kernel.name for kernel in kernels]


def test_a_kept_tensor_that_leaves_the_region_is_read_from_a_copy():
    b = GraphBuilder()
    y = b.qlinear_conv(b.qlinear_conv(b.input(U8, (9, 16, 9, 9)), 16, 16, (2, 2)), 16, 4)
    model = b.model(y, b.qlinear_conv(y, 4, 8))
    ours = onnxopt.interpret(onnxopt.optimize(model, arch=()), b.feeds)
    assert_identical(ours, stock(model, b.feeds))


@pytest.mark.parametrize("shape", [(1, 16, 1, 1), (3, 16, 5, 130), (2, 16, 31, 2), (0, 16, 4, 4)])
def test_one_fused_plan_runs_every_batch_and_size(shape, executor):
    b = GraphBuilder()
    x = b.input(U8, shape, declared=["n", 16, "h", "w"])
    y = depthwise(b, b.qlinear_conv(x, 16, 40), 40, 3, 2)
    model = b.model(b.qlinear_conv(squeeze_excite(b, y, 40, 8), 40, 16))
    ours = executor.run(model, b.feeds, shape={x: (2, 16, 20, 20)}, form=most_fused)
    if shape[0]:
        assert executor.kernel_names == ("conv_window", "conv_chain", "conv")
        assert_identical(ours, stock(model, b.feeds))
    else:
        assert (ours[0].shape, executor.kernel_names) == ((0, 16, 2, 2), ())


def test_a_region_whose_fused_kernels_need_too_much_shared_memory_is_split(monkeypatch):
    def kernels_and_shared_bytes():
        fast = onnxopt.optimize(model, arch="sm_80")
        (region,), (stored,) = onnxopt.inspect(fast).regions, read_regions(load(fast))
        most = max(binary.shared_bytes for binary in stored.plan.targets[0].binaries)
        return [step.kernel for step in region.steps], most

    model, _ = SAMPLES["conv_window"]()
    kernels, needed = kernels_and_shared_bytes()
    assert kernels == ["conv_window"]
    monkeypatch.setattr(optimizer, "max_shared_bytes", lambda arch: needed - 1)
    kernels, most = kernels_and_shared_bytes()
    assert kernels == ["elementwise, conv, depthwise"] and most < needed
