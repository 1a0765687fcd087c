"""The three convolution kernels, against plain integers and against ONNX Runtime."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

from onnxopt.custom_ops.lowering.per_kernel.direct import direct
from onnxopt.custom_ops.lowering.tiling.gemm_tiles import Gemm
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule
from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, stock
from tests.custom_ops.kernels import references

U8, S8 = np.uint8, np.int8


@dataclass(frozen=True)
class Layer:
    channels: int
    columns: int
    kernel: tuple = (3, 3)
    size: tuple = (9, 8)
    batch: int = 2
    groups: int = 1
    strides: tuple | None = None
    dilations: tuple | None = None
    pads: tuple | None = None
    types: tuple = (U8, S8, U8)  # of the input, the weights and the output
    input_zero: int | None = None
    weight_zeros: bool = False
    saturating: bool = False
    schedule: Schedule | None = None


def build(layer, seed=0):
    """Return a model of one layer, its inputs and the plain reference's result."""
    b, rank = GraphBuilder(seed=seed), len(layer.kernel)
    x_type, w_type, y_type = layer.types
    window = {
        "strides": layer.strides or (1,) * rank,
        "dilations": layer.dilations or (1,) * rank,
        "pads": layer.pads or tuple(k // 2 for k in layer.kernel) * 2,
    }
    x = b.input(x_type, (layer.batch, layer.channels, *layer.size))
    weights = b.random(w_type, (layer.columns, layer.channels // layer.groups, *layer.kernel))
    x_zero = b.random(x_type, ()) if layer.input_zero is None else x_type(layer.input_zero)
    w_zero = np.full(layer.columns, 128 * (w_type == U8), w_type)
    if layer.weight_zeros:
        w_zero = b.random(w_type, layer.columns)
    bias = b.random(np.int32, layer.columns)
    centred = weights - w_zero.astype(np.int64).reshape(-1, *[1] * (rank + 1))
    total = references.convolve(b.feeds[x] - np.int64(x_zero), centred, layer.groups, **window)
    total += bias.reshape(-1, *[1] * rank)

    # The output's scale follows from the sums, so that saturation hides nothing unless asked to.
    x_scale, w_scale = np.float32(0.02), b.rng.uniform(0.5, 1, layer.columns).astype(np.float32)
    y_scale = np.float32(0.02 * abs(total).max() / (1000 if layer.saturating else 110))
    y_zero = y_type(np.iinfo(y_type).min + b.rng.integers(115, 140))
    multiplier = (x_scale * w_scale / y_scale).reshape(-1, *[1] * rank)
    y = b.QLinearConv(
        x, x_scale, x_zero, weights, w_scale, w_zero, y_scale, y_zero, bias,
        group=layer.groups, **window,
    )  # fmt: skip
    return b.model(y), b.feeds, references.requantize(total, multiplier, y_zero)


def tile(*numbers):
    return Schedule("conv", *numbers)


def split(count, *numbers):
    return Schedule("conv", *numbers, split_k=count)


def strip(pixels):
    return Schedule("depthwise", 128, pixels, 1)


LAYERS = {
    "conv: pointwise, 63 to 66": Layer(63, 66, (1, 1), types=(S8, S8, S8)),
    "conv: 66 channels span taps": Layer(66, 24, saturating=True, schedule=tile(128, 32, 64, 4, 4)),
    "conv: the largest tile": Layer(128, 130, input_zero=0, schedule=tile(128, 128, 128, 4, 3)),
    "conv: eight warps": Layer(32, 128, input_zero=128, schedule=tile(128, 128, 32, 8, 3)),
    "conv: a stem on pairs of pixels": Layer(3, 64, (7, 7), (14, 16), strides=(2, 2)),
    "conv: a stem on fours": Layer(3, 16, (4, 4), (8, 12), strides=(4, 4), pads=(0,) * 4),
    "conv: a stem of odd width": Layer(3, 8, size=(7, 9), strides=(2, 2), types=(S8, U8, U8)),
    "conv: weight zero points": Layer(20, 17, types=(U8, U8, S8), weight_zeros=True),
    "conv: 1-D, dilated": Layer(16, 32, (5,), (37,), dilations=(3,), pads=(7, 2)),
    "conv: 3-D": Layer(5, 6, (2, 3, 3), (4, 5, 6), strides=(1, 2, 1), types=(S8, S8, U8)),
    "conv: merged groups": Layer(32, 64, groups=4, weight_zeros=True),
    "conv: a depth multiplier": Layer(6, 12, groups=6),
    "conv: depthwise as a product": Layer(32, 32, groups=32, schedule=tile(64, 16, 32, 4, 3)),
    "conv: sixteen rows": Layer(512, 40, (1, 1), (1, 1), batch=3),
    "conv: split-K": Layer(40, 24, weight_zeros=True, schedule=split(5, 64, 16, 32, 4, 3)),
    "depthwise: one pixel": Layer(63, 63, groups=63, saturating=True),
    "depthwise: a strip": Layer(24, 24, size=(15, 5), groups=24, schedule=strip(7)),
    "depthwise: 5x5, stride 2": Layer(6, 6, (5, 5), groups=6, strides=(2, 2), schedule=strip(4)),
    "depthwise: 1-D, wide weights": Layer(
        8, 8, (2,), (30,), groups=8, dilations=(4,), types=(S8, U8, S8), weight_zeros=True
    ),
    "direct: groups that straddle words": Layer(30, 20, groups=10, schedule=direct(16, 8, 16)),
    "direct: one group": Layer(22, 9, weight_zeros=True, schedule=direct(8, 16, 16)),
    "direct: 3-D depthwise": Layer(70, 70, (3, 3, 3), (3, 4, 4), batch=1, groups=70),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_equals_plain_integers_and_onnx_runtime(name, executor):
    layer = LAYERS[name]
    model, feeds, expected = build(layer)
    ours = executor.run(model, feeds, schedule=layer.schedule)
    assert executor.kernel_names[-1] == name.partition(":")[0]
    assert_identical(ours, [expected])
    if not layer.weight_zeros:  # the stock kernel takes only one
        assert_identical(ours, stock(model, feeds))
    limits = np.iinfo(expected.dtype)
    assert (np.isin(expected, [limits.min, limits.max]).mean() > 0.05) == layer.saturating


def random_layer(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank, groups = pick(1, 2, 2, 2, 3), pick(1, 1, 1, 2, 3, 16, 33)
    width = (1, 1, 1, 2, 4, 5) if groups > 3 else (1, 3, 4, 8, 16, 31, 64, 66)
    kernel = tuple(pick(1, 1, 2, 3, 3, 5 if rank < 3 else 2) for _ in range(rank))
    dilations = tuple(pick(1, 1, 1, 2) for _ in kernel)
    layer = Layer(
        channels=groups * pick(*width),
        columns=groups * pick(*width),
        kernel=kernel,
        size=tuple((k - 1) * d + pick(1, 2, 4, 7) for k, d in zip(kernel, dilations, strict=True)),
        batch=pick(1, 2, 5),
        groups=groups,
        strides=tuple(pick(1, 1, 2, 2, 3) for _ in kernel),
        dilations=dilations,
        pads=tuple(pick(0, 0, 1, 2, 3) for _ in kernel * 2),
        types=tuple(pick(U8, S8) for _ in range(3)),
        weight_zeros=pick(False, False, True),
        saturating=pick(False, True),
    )
    is_small = math.prod(kernel) * layer.channels < 300
    return replace(layer, schedule=pick(None, None, direct(32, 8, 32)) if is_small else None)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 120))]
)
def test_a_random_layer_equals_plain_integers(seed, executor):
    layer = random_layer(seed)
    model, feeds, expected = build(layer, seed)
    assert_identical(executor.run(model, feeds, schedule=layer.schedule), [expected])


def test_one_plan_runs_every_batch_and_size(executor):
    b = GraphBuilder()
    x = b.input(U8, (1, 3, 8, 8), declared=["n", 3, "h", "w"])
    y = b.qlinear_conv(x, 3, 16, (3, 3), strides=[2, 2], auto_pad="SAME_UPPER")
    model = b.model(b.qlinear_conv(y, 16, 16, (3, 3), group=16, pads=[1] * 4))
    for shape in [(1, 3, 8, 8), (3, 3, 5, 12), (2, 3, 1, 1)]:
        feeds = {x: b.random(U8, shape)}
        assert_identical(executor.run(model, feeds, shape={x: (1, 3, 8, 8)}), stock(model, feeds))
    (empty,) = executor.run(model, {x: np.zeros((0, 3, 6, 6), U8)}, shape={x: (1, 3, 8, 8)})
    assert (empty.shape, executor.kernel_names) == ((0, 16, 3, 3), ())


def test_split_k_layers_share_their_tickets_and_stop_splitting_at_many_tiles(executor):
    b = GraphBuilder()
    x = b.input(U8, (1, 64, 1, 3), declared=["n", 64, 1, 3])
    model = b.model(b.qlinear_conv(b.qlinear_conv(x, 64, 64), 64, 80))
    # The second layer has 5 tiles for each 16 rows: 260 at the larger batch, beside 208.
    for batch in (2, 273) if executor.arch else (2,):
        feeds = {x: b.random(U8, (batch, 64, 1, 3))}
        ours = executor.run(model, feeds, shape={x: (1, 64, 1, 3)}, schedule=split(2, 16, 16, 32))
        assert_identical(ours, stock(model, feeds))


def test_a_residual_and_a_table_join_the_convolution(executor):
    b = GraphBuilder()
    x = b.qlinear_conv(b.input(U8, (2, 24, 9, 9)), 24, 72)
    total = b.QLinearAdd(b.qlinear_conv(x, 72, 72), 0.05, U8(120), x, 0.03, U8(101), 0.07, U8(91))
    model = b.model(b.q(b.HardSwish(b.dq(total, 0.07, U8(91))), 0.04, U8(9)))
    ours = executor.run(model, b.feeds, schedule=tile(64, 64, 32, 4, 3))
    assert executor.kernel_names == ("elementwise", "conv", "conv")
    assert_identical(ours, stock(model, b.feeds))


@pytest.mark.slow
def test_every_tile_that_the_autotuner_may_pick_is_right(executor):
    model, feeds, expected = build(Layer(80, 136, batch=4))
    gemms = (Gemm(rows, 144, ((80, 9),), 1, 1) for rows in (49, 40_000))
    for schedule in sorted(
        {s for gemm in gemms for s in (*gemm.candidates(), *gemm.alternatives())}
    ):
        assert_identical(executor.run(model, feeds, schedule=schedule), [expected])
