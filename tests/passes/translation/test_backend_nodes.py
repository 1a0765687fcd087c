"""ONNX's own tests of the operators that we claim, through our kernels."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import onnxopt
from onnxopt.passes.normalizing.decompose_to_qdq import DECOMPOSITIONS
from onnxopt.passes.translation import float_layers, recurrent
from onnxopt.passes.translation.translator import OPSETS, TRANSLATORS
from tests.builders import GraphBuilder
from tests.passes.checks import run_stock

# Range and ConstantOfShape run only on sizes, which their tests do not give them.
CLAIMED = sorted(
    filter(onnx.defs.has, {*TRANSLATORS[""], *DECOMPOSITIONS} - {"Range", "ConstantOfShape"})
)
# How many inputs are data. The others are parameters, which become constants.
DATA_INPUTS = {
    **dict.fromkeys(["Concat", "Einsum", "Max", "Min", "Sum", "Where"], None),
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "PRelu", "Gather", "And", "Or", "Xor"], 2),
    **dict.fromkeys(["Mod", "GatherElements", "GatherND", "GridSample"], 2),
    **dict.fromkeys(["ScatterElements", "ScatterND"], 3),
    "Attention": 3,
    "TensorScatter": 3,
    **dict.fromkeys(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"], 2),
}

# Every reason for which one of these tests may fall back to ORT.
LIMITS = [
    r"(is|handles|to) (float[468]|bfloat16|u?int[24]\b|u?int16|uint32|uint64|object)",
    r"its input is (u?int8|int32|int64|bool)",
    "quantized in blocks", "type or the rank of its input", "optional outputs", "training mode",
    "inference-time", "dilated pool", "crops in the mode", "an empty axis",
    "'(tf_crop_and_resize|half_pixel_symmetric)' has no kernel", "antialiases",
    "batch-first", "aspect ratio", "a remainder of floats", "one of its operands is not a matrix",
    "mask is shorter than its keys",
    "its reduction is not add", "it reduces a type other than",
]  # fmt: skip
# Here ONNX Runtime differs from the test, in some releases of ONNX, and we follow the runtime.
STOCK_DIFFERS = [
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
]


@functools.cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return [test for test in load_model_tests(kind="node") if "expanded" not in test.name]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def add_a_quantized_product(model, feeds):
    """A model that has none passes through."""
    b = GraphBuilder()
    y = b.qlinear_conv(b.input(np.uint8, (1, 4, 1, 1)), 4, 4)
    model.graph.MergeFrom(b.model(y).graph)
    feeds.update(b.feeds)


def load(test):
    """Return a test's model with its parameters made constant, its inputs and its outputs."""
    model = onnx.ModelProto()
    model.CopyFrom(test.model)
    model.opset_import[0].version = max(model.opset_import[0].version, OPSETS[0])
    inputs, outputs = ([as_array(value) for value in part] for part in test.data_sets[0])
    if model.graph.node[0].op_type == "Einsum":  # its tests are all in float64
        inputs, outputs = ([np.asarray(x, np.float32) for x in part] for part in (inputs, outputs))
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    feeds = dict(zip([value.name for value in model.graph.input], inputs, strict=True))
    count = DATA_INPUTS.get(model.graph.node[0].op_type, 1) or len(feeds)
    for name in list(feeds)[count:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
    del model.graph.input[count:]
    if model.graph.node[0].op_type in (
        *float_layers.TRANSLATORS,
        *recurrent.TRANSLATORS,
        "Attention",
        "Einsum",
    ):
        add_a_quantized_product(model, feeds)
    if model.graph.node[0].op_type == "LayerNormalization":  # the statistics are for training
        del model.graph.output[1:], outputs[1:]
    return model, feeds, outputs


def rounded_once(model, feeds):
    """The test's own float16 result is rounded after each step of attention."""
    stored = {tensor.name: as_array(tensor) for tensor in model.graph.initializer}
    wide = {
        name: x.astype(np.float32) if x.dtype == np.float16 else x
        for name, x in {**stored, **feeds}.items()
    }
    opsets = {"": model.opset_import[0].version}
    return [ReferenceEvaluator(model.graph.node[0], opsets).run(None, wide)[0].astype(np.float16)]


@pytest.mark.parametrize("op_type", CLAIMED)
def test_operator(op_type):
    ran = 0
    for test in node_tests():
        if [node.op_type for node in test.model.graph.node] != [op_type]:
            continue
        model, feeds, expected = load(test)
        if op_type == "Gemm" and next(iter(feeds.values())).ndim != 2:
            continue  # the newest ONNX allows that, and no release of ONNX Runtime does
        fast = onnxopt.optimize(model, arch=())
        if stock := onnxopt.inspect(fast).stock:
            assert re.search("|".join(LIMITS), stock[0].reason), test.name
            continue
        if test.name in STOCK_DIFFERS:
            expected = run_stock(model, feeds)
        if op_type == "Attention" and expected[0].dtype == np.float16:
            expected = rounded_once(model, feeds)
        # A bin of 0 is a sum of large terms, which leaves ORT too 800 times the test's atol off.
        atol = 2**-22 * abs(expected[0]).max() if op_type == "STFT" else test.atol
        found = onnxopt.interpret(fast, {name: np.asarray(x) for name, x in feeds.items()})
        for ours, theirs in zip(found[: len(expected)], expected, strict=True):
            assert_allclose(ours, theirs, test.rtol, atol, strict=True, err_msg=test.name)
        ran += 1
    assert ran
