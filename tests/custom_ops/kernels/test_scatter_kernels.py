"""ScatterND's kernels, over several tiles and with many updates for one place."""

import numpy as np
import pytest

from onnxopt.errors import OnnxOptError
from tests.custom_ops.harness import assert_identical
from tests.passes.checks import build

F32 = np.float32
REDUCTIONS = {
    "none": lambda old, new: new,
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def scattered(reduction, dtype, rest):
    def make(b):
        x = b.input(dtype, (9, 7, *rest), declared=["a", "b", *rest])
        places = np.stack([b.rng.integers(-9, 9, 300), b.rng.integers(0, 6, 300)], -1)
        places[100:180:2] = 3, -1
        indices = b.input(np.int64, places.shape, declared=["n", 2], data=places)
        updates = b.input(dtype, (300, *rest), declared=["n", *rest])
        return b.ScatterND(x, indices, updates, reduction=reduction)

    return build(make)


@pytest.mark.parametrize(
    ("reduction", "dtype", "rest"),
    [
        ("none", F32, (5,)),
        ("add", F32, (5,)),
        pytest.param("none", np.uint8, (), marks=pytest.mark.slow),
        pytest.param("mul", np.int32, (3, 50), marks=pytest.mark.slow),
        pytest.param("min", F32, (), marks=pytest.mark.slow),
        pytest.param("max", np.int64, (2,), marks=pytest.mark.slow),
    ],
)
def test_the_updates_apply_in_order(executor, reduction, dtype, rest):
    model, feeds = scattered(reduction, dtype, rest)
    expected = feeds["x0"].copy()
    for (row, column), update in zip(feeds["x1"], feeds["x2"], strict=True):
        expected[row, column] = REDUCTIONS[reduction](expected[row, column], update)
    assert_identical(executor.run(model, feeds), [expected])
    second = "elementwise" if reduction == "none" else "scatter_reduce"
    assert executor.kernel_names == ("scatter_index", second)

    feeds["x1"][290, 1] = 7
    with pytest.raises(OnnxOptError, match="an index is out of range"):
        executor.run(model, feeds)
