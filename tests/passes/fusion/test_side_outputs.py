"""A side output may be a slice along any axis, however a kernel's indices merge the axes."""

import pytest

from tests.attention_layers import F32, anchor
from tests.builders import GraphBuilder
from tests.passes.checks import validated

SHAPE = (3, 4, 5, 6)
ANCHORS = {
    "instance norm": lambda b, x: b.InstanceNormalization(x, F32([1, 2, 3, 4]), F32([0, 1, 0, 1])),
    "layer norm": lambda b, x: b.LayerNormalization(x, b.random(F32, SHAPE[1:]), axis=1),
    "softmax": lambda b, x: b.Softmax(x, axis=1),
    "sum": lambda b, x: b.ReduceSum(b.input(F32, (2, *SHAPE)), [0]),
    "running sum": lambda b, x: b.CumSum(x, 0),
    "pool": lambda b, x: b.MaxPool(x, kernel_shape=[1, 1]),
    "product": lambda b, x: b.MatMul(x, b.input(F32, (3, 4, 6, 6))),
    "elementwise": lambda b, x: b.Sigmoid(x),
}


@pytest.mark.parametrize("name", ANCHORS)
def test_slices_along_each_axis(name):
    b = GraphBuilder()
    y = ANCHORS[name](b, b.input(F32, SHAPE))
    sides = []
    for axis in range(4):
        shape = [2 if each == axis else size for each, size in enumerate(SHAPE)]
        part = b.Slice(y, [1], [3], [axis - 4])
        sides.append(b.Add(part, b.random(F32, shape)))
    outcome = validated(b.model(y, *sides, anchor(b)), b.feeds)
    assert not outcome.stock and len(outcome.kernels) == 2
