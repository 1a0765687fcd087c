"""The forms that only large or deep layers get, in each generation's PTX."""

import numpy as np
import pytest

import onnxopt
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from tests import attention_layers, dynamic_layers
from tests.custom_ops.samples import U8, add, filters
from tests.passes.checks import build
from tests.passes.fusion.test_growing_concats import dense_block, requantized

GENERATIONS = ["sm_75", "sm_80", "sm_90", "sm_120"]


def image(b, channels, size, dtype=U8):
    return b.input(dtype, (1, channels, size, size), declared=["n", channels, size, size])


def deep(b):
    return b.qlinear_conv(image(b, 512, 3), 512, 40, (3, 3), pads=[1] * 4)


def residual(b):
    x = b.qlinear_conv(image(b, 16, 9), 16, 128)
    return add(b, b.qlinear_conv(x, 128, 128, (3, 3), pads=[1] * 4), x)


def attention(b):
    operands = attention_layers.operands(b, 128, 128, 64, count=1, batch=1)
    for value in b.inputs:
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    return attention_layers.of_floats(b, *operands), attention_layers.anchor(b)


def dynamic(b):
    y = b.Relu(dynamic_layers.conv(b, image(b, 16, 9, np.float32), (128, 16, 3, 3)))
    y = dynamic_layers.conv(b, y, (128, 1, 3, 3), group=128, pads=[1] * 4)
    return dynamic_layers.conv(b, y, (16, 128, 1, 1))


def embeddings(b):
    words = b.input(np.int64, (2, 7), data=np.arange(14) - 5)
    y = b.LayerNormalization(b.Gather(filters(b, 12, 40), words), filters(b, 40))
    return y, attention_layers.anchor(b)


def has(instruction):
    return lambda kernel: any(x[0] == instruction for p in kernel.programs.values() for x in p)


FORMS = {  # a model, the batch to choose kernels for, and what shows the form
    "split-K": (deep, 1, lambda kernel: dict(kernel.constants).get("SPLITS", 1) > 1),
    "two resident GEMM blocks": (residual, 512, lambda kernel: kernel.max_registers),
    "two resident attention blocks": (attention, 512, lambda kernel: kernel.max_registers),
    "a spread range": (dynamic, 512, has("store_with_range")),
    "nested Concats": (lambda b: dense_block(b, requantized, 2), 2, has("lookup")),
    "a norm that gathers": (embeddings, 2, lambda k: k.name == "norm" and has("flag")(k)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_right_on_every_generation(name):
    make, batch, shows = FORMS[name]
    model, feeds = build(make)
    dynamic_inputs = (x for x in model.graph.input if x.type.tensor_type.shape.dim[0].dim_param)
    shape = {x.name: (batch, *feeds[x.name].shape[1:]) for x in dynamic_inputs}
    fast = onnxopt.optimize(model, arch=GENERATIONS, shape=shape or None)
    assert any(shows(k) for region in read_regions(load(fast)) for k in region.plan.kernels)
    report = onnxopt.validate(model, fast, inputs=[feeds], executor="simulator")
    assert (report.failures, report.targets_not_run) == ((), ())
    assert not any(kernel.different for kernel in report.kernels if kernel.rule == "exact")
