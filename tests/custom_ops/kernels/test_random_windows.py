"""A convolution and the window after it, at random shapes and with any tile that may be picked."""

import numpy as np
import pytest

from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, most_fused, stock


def random_block(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    b, dtype = GraphBuilder(seed=int(rng.integers(1000))), pick(np.uint8, np.int8)

    def conv(x, channels, columns, kernel, **attributes):
        shape = (columns, channels // attributes.get("group", 1), *kernel)
        scale = (rng.uniform(0.5, 1, columns) / 100 / np.prod(shape[1:]) ** 0.5).astype(np.float32)
        weights = b.random(np.int8, shape), scale, np.zeros(columns, np.int8)
        bias = b.random(np.int32, [columns])
        return b.QLinearConv(x, 0.05, zero, *weights, 0.05, zero, bias, **attributes)

    zero = dtype(np.iinfo(dtype).min + pick(0, 100, 128))
    channels, columns = pick(1, 3, 8, 16, 24), pick(2, 16, 27, 40, 72)
    x = b.input(dtype, (pick(1, 3), channels, pick(9, 12, 23), pick(9, 14, 37)))
    first = pick((1, 1), (1, 1), (3, 3) if channels <= 16 else (2, 2), (2, 3))
    pads = [int(rng.integers(k)) for k in first * 2]
    y = conv(x, channels, columns, first, pads=pads, strides=[pick(1, 1, 2)] * 2)

    kernel = pick(1, 2, 3, 3, 4), pick(2, 3, 3, 4)
    window = {
        "strides": [pick(1, 2), pick(1, 2)],
        "pads": [int(rng.integers(k)) for k in kernel * 2],
    }
    if pick(True, False, False):
        y = b.MaxPool(y, kernel_shape=kernel, **window)
    else:
        dilations = [pick(1, 2) if k == 2 else 1 for k in kernel]
        y = conv(y, columns, columns, kernel, group=columns, dilations=dilations, **window)
    mean = b.QLinearGlobalAveragePool(y, 0.05, zero, 0.04, zero)
    return b.model(*pick([y], [y, mean])), b.feeds


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 100))]
)
def test_a_random_block_equals_onnx_runtime(seed, executor):
    rng = np.random.default_rng(seed)
    model, feeds = random_block(rng)

    def any_window_tile(task):
        tiles = [each for each in task.candidates if each.kernel == "conv_window"]
        return (tiles[rng.integers(len(tiles))],) if tiles else most_fused(task)

    # Tiles for a large batch hold several chunks of channels.
    hinted = {name: (int(rng.choice([1, 200])), *x.shape[1:]) for name, x in feeds.items()}
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    ours = executor.run(model, feeds, shape=hinted, form=any_window_tile)
    assert "conv_window" in executor.kernel_names
    assert_identical(ours, stock(model, feeds))
