"""The work of the passes grows linearly with the graph. Calls are counted, since time is noisy."""

import cProfile
import pstats

import numpy as np
import pytest

import onnxopt
from tests.passes.checks import build


def repeated(layer):
    def make(b, count):
        x = b.input(np.uint8, (1, 4, 2, 2))
        for _ in range(count):
            x = layer(b, x)
        return x

    return make


def wide(b, count):
    """No Concat is wider than 100: onnx_ir takes quadratic time in the inputs of one node."""
    x = b.input(np.uint8, (1, 4, 2, 2))
    parts = [b.Sigmoid(b.dq(x)) for _ in range(count)]
    groups = [b.Concat(*parts[start : start + 100], axis=1) for start in range(0, count, 100)]
    return b.q(b.Concat(*groups, axis=1))


def float_moves(b, count):
    return b.q(repeated(lambda b, x: b.Transpose(x if x != "x0" else b.dq(x)))(b, count), 0.07)


GRAPHS = {
    "residuals": repeated(lambda b, x: b.q(b.Add(b.dq(b.qlinear_conv(x, 4, 4)), b.dq(x)))),
    "regions": repeated(lambda b, x: b.q(b.Asinh(b.dq(b.qlinear_conv(x, 4, 4))))),
    "fallback nodes": repeated(lambda b, x: b.q(b.Relu(b.Asinh(b.dq(x))))),
    "shapes": repeated(lambda b, x: b.Reshape(x, b.Add(b.Shape(x), 0))),
    "views": repeated(lambda b, x: b.q(b.Neg(b.Transpose(b.dq(x))))),
    "wide": wide,
    "float moves": float_moves,
}


def calls(make, count):
    model, _ = build(lambda b: make(b, count))
    profile = cProfile.Profile()
    profile.runcall(lambda: onnxopt.inspect(onnxopt.optimize(model, arch=())))
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("size", [15, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", GRAPHS)
def test_four_times_the_nodes_take_four_times_the_work(name, size):
    calls(GRAPHS[name], 1)  # imports
    assert calls(GRAPHS[name], 4 * size) < 4.4 * calls(GRAPHS[name], size)
