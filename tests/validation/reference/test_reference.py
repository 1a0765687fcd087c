"""The reference is exact on every CPU, and the tolerance follows from its graph."""

import itertools

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_array_equal

from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model
from onnxopt.validation.bounds.tolerance import Tolerance
from onnxopt.validation.reference import stock
from onnxopt.validation.reference.graph import Reference
from tests.builders import GraphBuilder
from tests.passes.checks import on_gpu

INT8_TYPES = (np.uint8, np.int8)


def reference(b, output):
    index = GraphIndex(Model(b.model(output)))
    found = Reference(index, b.feeds, [output], for_a_kernel=True)
    tolerance = Tolerance(found, output, stored_as_float16=found.had_float16)
    return tolerance.expected, tolerance


def requantized(sums, multiplier, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(sums.astype(np.float32) * multiplier) + zero, limits.min, limits.max)


@pytest.mark.parametrize(
    ("x_type", "w_type", "y_type"), list(itertools.product(INT8_TYPES, repeat=3))
)
@pytest.mark.parametrize("op_type", ["QLinearConv", "QLinearMatMul"])
def test_every_mix_of_types_gives_the_plain_integer_result(op_type, x_type, w_type, y_type):
    b = GraphBuilder()
    spatial = (1, 1) if op_type == "QLinearConv" else ()
    x, w = b.input(x_type, (16, 64, *spatial)), b.random(w_type, (64, 64))
    weights = w.T.reshape(64, 64, 1, 1) if spatial else w
    y = b.node(op_type, x, 0.5, x_type(3), weights, 0.25, w_type(5), 512.0, y_type(9))
    found, tolerance = reference(b, y)
    sums = (b.feeds[x].reshape(16, 64).astype(int) - 3) @ (w.astype(int) - 5)
    assert found.dtype == y_type
    assert_array_equal(found.reshape(16, 64), requantized(sums, 2.0**-12, y_type(9)))
    assert tolerance.rule == "exact"


def test_omitted_zero_points_and_run_time_weights_are_shifted_too():
    b = GraphBuilder()
    x, w = b.input(np.uint8, (8, 64)), b.input(np.int8, (64, 8))
    index = GraphIndex(Model(b.model(y := b.MatMulInteger(x, w))))
    found = Reference(index, b.feeds, [y]).values[y]
    assert_array_equal(found, b.feeds[x].astype(int) @ b.feeds[w].astype(int))


def test_int8_with_no_zero_point_keeps_its_negative_values():
    b = GraphBuilder()
    x = b.input(np.int8, (4, 8))
    found, _ = reference(b, b.Neg(b.Transpose(b.dq(x, 0.5, None))))
    assert_array_equal(found, b.feeds[x].T * np.float32(-0.5))


def test_the_probe_tells_whether_plain_sessions_are_wrong():
    b = GraphBuilder()
    y = b.qlinear_conv(b.input(np.uint8, (1, 64, 8, 8)), 64, 64)
    session = ort.InferenceSession(b.model(y).SerializeToString(), None, ["CPUExecutionProvider"])
    plain = session.run(None, b.feeds)[0]
    assert stock.cpu_saturates() == (plain != reference(b, y)[0]).any()


def image(b, dtype=np.uint8):
    return b.input(dtype, (2, 8, 6, 6))


def signed_conv(b):
    x = b.dq(image(b, np.int8), 0.05, np.int8(-3))
    return b.q(b.Conv(x, b.weights((8, 8, 3, 3))), 0.05, np.int8(1))


def float_bias_conv(b):
    return b.q(b.Conv(b.dq(image(b)), b.weights((8, 8, 3, 3)), b.random(np.float32, [8])))


def gemm_with_bias(factor):
    def make(b):
        bias = b.dq(np.int32([9000, -9000] * 4), np.float32(0.05 * 0.002 * factor), None)
        return b.q(b.Gemm(b.dq(b.input(np.uint8, (9, 8))), b.weights((8, 8), 0.002), bias))

    return make


def mean_then_lookup_table(b):
    rounded = b.q(b.ReduceMean(b.dq(image(b)), [3]))
    return b.QLinearAdd(
        rounded, 0.15, np.uint8(120), np.uint8(0), 1.0, np.uint8(0), 0.05, np.uint8(120)
    )


GRAPHS = {
    "exact": [
        signed_conv,
        gemm_with_bias(1),
        lambda b: b.q(b.Conv(b.dq(image(b)), b.weights((8, 8, 3, 3)))),
        lambda b: b.q(b.Add(b.dq(image(b)), b.dq(image(b), 0.03))),
        lambda b: b.q(image(b, np.float32)),
        lambda b: b.q(b.Relu(b.dq(image(b))), 0.02),
        lambda b: b.dq(b.Transpose(image(b))),
        lambda b: b.q(b.Resize(b.dq(image(b)), None, [1.0, 1.0, 2.0, 2.0])),
    ],
    "one step": [
        float_bias_conv,
        gemm_with_bias(2),
        lambda b: b.q(b.ReduceMean(b.dq(image(b)), [3])),
        lambda b: b.q(b.HardSigmoid(b.dq(image(b))), 1 / 200, np.uint8(9)),
    ],
}


@pytest.mark.parametrize(("rule", "make"), [(r, make) for r in GRAPHS for make in GRAPHS[r]])
def test_the_rule_follows_from_the_graph(rule, make):
    b = GraphBuilder()
    expected, tolerance = reference(b, make(b))
    assert tolerance.rule == rule
    assert tolerance.compare(expected).different == 0

    def mismatches(steps):
        ours = (expected + np.where(expected < 100, steps, -steps)).astype(expected.dtype)
        return tolerance.compare(ours).mismatches

    assert mismatches(1) > expected.size / 2  # only what lies near a tie may move
    assert mismatches(2) == expected.size
    if rule == "exact":
        assert mismatches(1) == expected.size


def test_one_lsb_is_allowed_only_across_a_tie():
    b = GraphBuilder()
    x = b.input(np.float32, [4], data=[2.5, 3.4999998, 4.45, 7])
    expected, tolerance = reference(b, b.q(b.Mul(x, 0.5), 0.5, np.uint8(0)))
    assert (expected.tolist(), tolerance.rule) == ([2, 3, 4, 7], "one step")
    assert tolerance.compare(np.uint8([3, 4, 4, 7]))[:2] == (2, 0)
    for ours in ([1, 3, 4, 7], [2, 3, 5, 7], [2, 3, 4, 6], [4, 3, 4, 7]):
        assert tolerance.compare(np.uint8(ours)).mismatches == 1
    assert "4 moved, by +1 on average" in tolerance.compare(expected + 1).would_pass


def test_a_bias_may_join_the_integer_sum_and_no_more():
    def conv(bias):
        b = GraphBuilder()
        x = b.dq(b.input(np.uint8, (8, 8, 6, 3)), 0.05)
        x = b.Concat(x, x, axis=3)  # the scale lies behind it
        return reference(b, b.q(b.Conv(x, b.weights((8, 8, 1, 1), 0.002), [bias] * 8), 0.007))

    _, tolerance = conv(0.01004)  # 100.4 units of the sum
    joined, biased = (tolerance.compare(conv(bias)[0]) for bias in (0.01, 0.0105))
    assert (joined.different > 0, joined.mismatches) == (True, 0)
    assert (biased.largest_difference, biased.mismatches > 0) == (1, True)


def test_a_bias_keeps_its_own_scale_though_the_runtime_would_drop_it():
    results = [reference(b := GraphBuilder(), gemm_with_bias(f)(b))[0].astype(int) for f in (1, 2)]
    assert np.median(abs(results[1] - results[0])) == 18  # 9000 * 0.002


def test_after_a_rounding_only_the_neighbouring_results_pass():
    b = GraphBuilder()
    expected, tolerance = reference(b, mean_then_lookup_table(b))  # 1 LSB in makes 3 out
    assert str(tolerance) == "1 LSB across a nearby tie at a quantization within the kernel"
    sums = b.feeds["x0"].sum(axis=3, keepdims=True, dtype=int)
    place = np.flatnonzero((sums % 6 == 3) & (expected > 20) & (expected < 230))[0]  # at a tie
    verdicts = {}
    for steps in (-6, -3, -1, 1, 2, 3, 6):
        ours = expected.copy()
        ours.flat[place] = int(ours.flat[place]) + steps
        verdicts[steps] = tolerance.compare(ours)
    assert [steps for steps, verdict in verdicts.items() if not verdict.mismatches] in ([-3], [3])
    assert verdicts[6].would_pass.startswith("6 LSB")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_arithmetic_gets_one_ulp(dtype):
    b = GraphBuilder()
    x = b.input(dtype, [5], data=[1.3, -7, 0, np.inf, np.nan])
    expected, tolerance = reference(b, b.Div(x, b.input(dtype, [5], data=[3, 3, 0, 2, 2])))
    once = np.where(np.isfinite(expected), np.nextafter(expected, dtype(0)), expected)
    assert tolerance.rule == "float"
    assert tolerance.compare(once)[:2] == (2, 0)
    twice = np.where(np.isfinite(expected), np.nextafter(once, dtype(0)), expected)
    assert tolerance.compare(twice).mismatches == 2
    assert "2 ULP" in tolerance.compare(twice).would_pass
    assert tolerance.compare(np.nan_to_num(expected)).mismatches == 3
    assert tolerance.compare(expected[:4]).would_pass.startswith("none: the result is")


@pytest.mark.parametrize(("op_type", "sign"), [("ReduceMax", 1), ("ReduceMin", -1)])
def test_a_nan_may_be_kept_or_skipped_and_nothing_else_moves(op_type, sign):
    b = GraphBuilder()
    rows = sign * np.float32([[1, np.nan, 3], [4, 6, 5], [-np.inf] * 3])
    _, tolerance = reference(b, b.node(op_type, b.input(np.float32, (3, 3), data=rows), [1]))

    def mismatches(*results):
        return tolerance.compare(sign * np.float32(results)[:, None]).mismatches

    assert mismatches(3, 6, -np.inf) == mismatches(np.nan, 6, np.finfo(np.float32).min) == 0
    assert mismatches(1, np.nan, 0) == 3


def test_a_product_with_dequantized_weights_has_the_bound_of_a_sum():
    b = GraphBuilder()
    x, weights = b.input(np.float32, (2, 16, 64)), b.random(np.int8, (64, 32))
    _, tolerance = reference(b, b.MatMul(x, b.dq(weights, 2.0**-7, np.int8(0))))
    exact = b.feeds[x].astype(np.float64) @ weights * 2.0**-7
    assert tolerance.compare(exact.astype(np.float32)).mismatches == 0
    assert tolerance.compare((exact * (1 + 1e-4)).astype(np.float32)).mismatches > 0


def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


MATRIX = np.random.default_rng(1).normal(0, 0.1, (256, 32)).astype(np.float32)
FLOAT_CHAINS = {
    "silu": (lambda b, x: b.Mul(x, b.Sigmoid(x)), lambda x: x / (1 + np.exp(-x))),
    "scaled tanh": (lambda b, x: b.Mul(b.Tanh(x), 100.0), lambda x: 100 * np.tanh(x)),
    "exp": (lambda b, x: b.Exp(x), np.exp),
    "mean": (lambda b, x: b.ReduceMean(x, [1]), lambda x: x.mean(1, keepdims=True)),
    "product": (lambda b, x: b.Relu(b.MatMul(x, MATRIX)), lambda x: np.maximum(x @ MATRIX, 0)),
    "softmax": (lambda b, x: b.Softmax(x), softmax),
}


@pytest.mark.parametrize("name", FLOAT_CHAINS)
def test_float_bounds_admit_the_true_result_and_little_more(name):
    make, true = FLOAT_CHAINS[name]
    b = GraphBuilder()
    x = b.input(np.float32, (64, 256))
    _, tolerance = reference(b, make(b, x))
    exact = true(b.feeds[x].astype(np.float64))
    comparison = tolerance.compare(exact.astype(np.float32))
    assert comparison.different > 0
    assert comparison.mismatches == 0
    assert tolerance.compare((exact * (1 + 1e-4)).astype(np.float32)).mismatches > 0


def test_an_error_moves_both_factors_of_a_hardswish_alike():
    """Its slope is zero at -1.5, so the error of the sum before it is no excuse there."""
    b = GraphBuilder()
    x = b.input(np.float32, (1, 4), data=[[100, -100, -1, -0.5]])
    expected, tolerance = reference(b, b.HardSwish(b.ReduceSum(x, [1])))
    assert tolerance.compare(expected + np.spacing(expected)).mismatches == 0
    assert tolerance.compare(expected + 8 * np.spacing(expected)).mismatches == 1


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_a_step_fuses_as_it_does_in_the_whole_graph(is_cancelled):
    """The Clip saturates only after rounding. The integer pool counts taps beyond the padding."""

    def make(b):
        window = {"kernel_shape": [3, 2], "pads": [2, 1, 1, 0], "strides": [2, 1]}
        x = b.Transpose(b.qdq(b.input(np.float32, (2, 9, 6, 8)), 0.05), perm=[0, 3, 1, 2])
        x = b.AveragePool(x, ceil_mode=1, count_include_pad=1, **window)
        x = b.Clip(b.Transpose(x, perm=[0, 2, 3, 1]), None, np.float32(0.5))
        x = b.qdq(x, 0.012578, np.uint8(215))
        x = b.Transpose(x, perm=[0, 3, 1, 2]) if is_cancelled else x
        channels = 8 if is_cancelled else 6
        return b.q(b.Conv(x, b.dq(b.random(np.uint8, (8, channels, 1, 1)), 0.002)))

    assert not on_gpu(make).validation.default_differs
