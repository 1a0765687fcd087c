"""Which nodes form regions."""

import numpy as np
import pytest

import onnxopt
from tests.passes.checks import build, on_gpu, validated


def conv(b, x=None):
    return b.qlinear_conv(x or b.input(np.uint8, (1, 4, 5, 5)), 4, 4)


def detour(b, x):
    return b.q(b.Asinh(b.dq(x)))


def test_a_residual_around_a_fallback_node_makes_no_cycle():
    def make(b):
        x = conv(b)
        return b.q(b.Add(b.dq(conv(b, detour(b, x))), b.dq(x)))

    outcome = validated(*build(make))
    first, second = outcome.report.regions
    assert set(first.outputs) < set(second.inputs)
    assert outcome.is_identical


def test_slices_cross_to_a_later_region_in_one_piece():
    def make(b):
        x = conv(b)
        style = b.Mul(b.dq(conv(b, x)), b.dq(x))
        scale, shift = b.Split(style, axis=1, num_outputs=2, outputs=2)
        later = b.dq(b.qlinear_conv(detour(b, x), 4, 2))
        return b.Add(b.Mul(later, b.Add(scale, 1.0)), shift)

    first, second = validated(*build(make)).report.regions
    assert len(first.outputs) == 2
    assert not [step for step in second.steps if step.kind == "slice" and step.launches]


def test_int8_tensors_cross_to_ort_and_back():
    outcome = validated(*build(lambda b: conv(b, detour(b, conv(b)))))
    assert outcome.stock == ["DequantizeLinear", "Asinh", "QuantizeLinear"]
    assert "8-bit tensors are cheaper to copy" in outcome.report.stock[0].reason


def test_a_lone_activation_between_fallback_nodes_is_not_worth_its_copies():
    outcome = validated(*build(lambda b: b.Asinh(b.Relu(b.Asinh(b.dq(conv(b)))))))
    assert outcome.stock == ["DequantizeLinear", "Asinh", "Relu", "Asinh"]
    assert "less time on the GPU than its copies" in outcome.report.stock[2].reason


def test_a_lone_activation_that_is_the_whole_graph_is_a_region():
    assert on_gpu(lambda b: b.Relu(b.input(np.float32, [9]))).kernels == ["elementwise"]


def test_parallel_branches_share_their_regions():
    def make(b):
        x = conv(b)
        return b.Concat(*(conv(b, detour(b, conv(b, x))) for _ in range(3)), axis=1)

    outcome = validated(*build(make))
    assert len(outcome.report.regions) == 2
    assert outcome.is_identical


def test_one_dequantization_serves_both_sides():
    def make(b):
        x = b.dq(conv(b))
        return b.Asinh(x), b.q(b.Conv(x, b.weights((4, 4, 1, 1))))

    outcome = validated(*build(make))
    assert outcome.stock == ["DequantizeLinear", "Asinh"]
    assert outcome.kernels == ["conv+conv"]


def test_a_refused_node_between_q_and_dq_leaves_the_convolutions_around_it():
    def make(b):
        shape = b.input(np.int64, [4], data=[1, 4, 25, 1])
        return conv(b, b.q(b.Reshape(b.dq(conv(b)), shape)))

    outcome = validated(*build(make))
    assert "Reshape" in outcome.stock
    assert outcome.kernels == ["conv", "conv"]


def blocks_that_quantize_for_each_reader(b, x, residual_scale=0.05):
    for _ in range(2):
        y = b.Conv(b.qdq(x), b.weights((16, 16, 1, 1)), b.random(np.float32, [16]))
        x = b.Relu(b.Add(y, b.qdq(x, residual_scale)))
    return b.q(x)


def stem(b):
    return b.Conv(b.dq(b.input(np.int8, (2, 16, 5, 5)), 0.05, None), b.weights((16, 16, 1, 1)))


def test_a_tensor_that_each_reader_quantizes_alike_is_quantized_once():
    outcome = on_gpu(lambda b: blocks_that_quantize_for_each_reader(b, stem(b)))
    assert outcome.kernels == ["conv"] * 3
    labels = [label for step in outcome.report.regions[0].steps for label in step.nodes]
    assert len(labels) == len(set(labels))


def test_quantizations_that_differ_are_kept_apart():
    outcome = on_gpu(lambda b: blocks_that_quantize_for_each_reader(b, stem(b), 0.051))
    operators = [name for step in outcome.report.regions[0].steps for name in step.operators]
    assert [kernel.output for kernel in outcome.validation.kernels if "relu" in kernel.output]
    assert operators.count("QuantizeLinear") == 5


def test_repeated_quantizations_of_a_fallback_nodes_output_all_stay_with_it():
    outcome = validated(*build(lambda b: blocks_that_quantize_for_each_reader(b, b.Asinh(stem(b)))))
    assert outcome.stock == ["Asinh", "QuantizeLinear", "QuantizeLinear"]


def test_intermediates_inputs_and_constants_may_be_outputs():
    def make(b):
        x = b.input(np.uint8, (1, 4, 5, 5))
        floats = b.Conv(b.dq(first := conv(b, x)), b.weights((4, 4, 1, 1)))
        y = b.q(b.Relu(floats))
        return y, x, floats, first, b.Identity(y), b.Neg([1.0, 2.0]), b.dq(first)

    outcome = validated(*build(make))
    assert outcome.report.full_gpu
    assert len(outcome.validation.outputs) == 7


def test_a_fallback_node_that_omits_its_first_output():
    def make(b):
        x = b.Reshape(b.dq(conv(b)), [20, 1, 5])
        weights = [b.random(np.float32, (1, 12, n)) / 9 for n in (5, 4)]
        _, state = b.GRU(x, *weights, hidden_size=4, activations=["Sigmoid", "Elu"], outputs=2)
        b.nodes[-1].output[0] = ""
        return conv(b, b.q(b.Reshape(state, [1, 4, 1, 1]), 0.01))

    outcome = validated(*build(make))
    assert "GRU" in outcome.stock
    assert outcome.kernels.count("conv") == 2


def test_a_model_that_imports_only_microsofts_operators():
    zero = np.uint8(9)
    model, feeds = build(lambda b: b.QLinearSigmoid(b.input(np.uint8, [9]), 0.1, zero, 0.01, zero))
    del model.opset_import[0]
    assert validated(model, feeds).report.full_gpu


def test_a_fallback_node_that_fails_is_our_error():
    model, feeds = build(lambda b: b.Reshape(conv(b), b.input(np.int64, [1], data=[7])))
    with pytest.raises(onnxopt.OnnxOptError, match=r"node.* failed"):
        onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)


def test_a_cast_of_an_input_joins_the_kernel_that_broadcasts_it():
    def make(b):
        x = b.Div(b.input(np.float32, (8, 3, 4)), b.Cast(b.input(np.float16, (3, 1)), to=1))
        return b.Div(x, b.Cast(b.input(np.float64, []), to=1))

    assert on_gpu(make).kernels == ["elementwise"]


def test_a_very_long_chain_is_cut_into_kernels_of_bounded_size():
    def make(b):
        x = b.input(np.float32, [9])
        for _ in range(100):
            x = b.Add(x, 0.25)
        return x

    assert len(on_gpu(make).kernels) == 3


def test_an_epilogue_reaches_its_convolution_past_reshapes_and_transposes():
    def make(b):
        y = b.Conv(b.dq(b.input(np.uint8, (2, 4, 1, 9))), b.weights((6, 4, 1, 3)))
        y = b.Add(b.Transpose(b.Squeeze(y, [2]), perm=[0, 2, 1]), b.random(np.float32, [6]))
        y = b.q(b.HardSwish(b.Add(y, b.dq(b.input(np.uint8, (7, 6))))))
        return b.Sigmoid(b.Reshape(b.dq(y), [2, 14, 3]))

    assert on_gpu(make).kernels == ["conv"]
