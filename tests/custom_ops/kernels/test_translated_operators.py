"""Operators with no kernel of their own, as compiled code."""

import numpy as np
import pytest

import onnxopt
from tests.custom_ops.harness import assert_identical, stock
from tests.custom_ops.kernels.test_forms_on_every_target import GENERATIONS
from tests.passes.checks import assert_same_but_for_rounding, build
from tests.passes.translation.test_einsum import einsum
from tests.passes.translation.test_grid_sample import sampled
from tests.passes.translation.test_scatter import elements, scattered
from tests.passes.translation.test_stft import transform

F32 = np.float32


def with_a_run_time_scale(b):
    x = b.input(F32, (2, 5, 6), declared=["n", "s", 6])
    y, scale, zero_point = b.DynamicQuantizeLinear(x, outputs=3)
    return b.DequantizeLinear(b.Transpose(y, perm=[0, 2, 1]), scale, zero_point)


def arctangent(b):
    special = [0, 1, 1 + 2.0**-23, 1e-30, 1e30, np.inf, np.nan]
    x = np.concatenate([special, np.tan(np.linspace(0, np.pi / 2, 1000))])
    return b.Atan(b.input(F32, (2, len(x)), data=[x, -x]))


EXACT = {
    "GridSample": sampled(),
    "ScatterND of one row": scattered((1,), 1, np.float16),
    "DequantizeLinear": with_a_run_time_scale,
}
RARER = {
    "GridSample, reflected": sampled(mode="bicubic", padding_mode="reflection", align_corners=1),
    "GridSample, nearest": sampled(mode="nearest", padding_mode="border"),
    "ScatterND at constant indices": scattered((9,), 2, constant=True),
    "ScatterElements of one row": elements((5, 1, 3), 1),
    "ScatterElements, added": elements((9, 4, 2), 0, reduction="add"),
}
ROUNDED = {"STFT": transform(16), "Einsum": einsum("bhld,lrd->bhlr")}
ALL = {**EXACT, **RARER, **ROUNDED, "Atan": arctangent}


@pytest.mark.parametrize(
    "name", [*EXACT, *(pytest.param(n, marks=pytest.mark.slow) for n in RARER)]
)
def test_it_has_orts_bits(executor, name):
    model, feeds = build(ALL[name])
    assert_identical(executor.run(model, feeds), stock(model, feeds))


@pytest.mark.parametrize("name", ROUNDED)
def test_it_is_orts_but_for_rounding(executor, name):
    model, feeds = build(ALL[name])
    assert_same_but_for_rounding(executor.run(model, feeds), stock(model, feeds))


def test_an_arctangent_keeps_its_bound(executor):
    model, feeds = build(arctangent)
    (ours,) = executor.run(model, feeds)
    np.testing.assert_allclose(ours, np.arctan(feeds["x0"].astype(float)), rtol=2.0**-22, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_it_validates_for_every_target(name):
    model, feeds = build(ALL[name])
    fast = onnxopt.optimize(model, arch=GENERATIONS)
    report = onnxopt.validate(model, fast, inputs=feeds, executor="simulator")
    assert report.passed and report.kernels, report.failures
