"""A recurrent layer through ONNX Runtime and the provider, in clusters where the GPU has them."""

import numpy as np
import pytest

import onnxopt
from tests.custom_ops.harness import assert_identical, stock
from tests.mock_driver import mock_cuda
from tests.passes.checks import build
from tests.recurrent_layers import QUANTIZED, layer


def wide_lstm():
    return build(layer(QUANTIZED, 2, hidden=260, lengths=[2, 1], states=True, dynamic=True))


def stream(model, fast, feeds):
    session = onnxopt.session(fast)
    for _ in range(2):
        ours = session.run(None, feeds)
        assert_identical(ours, stock(model, feeds))
        feeds = feeds | {"x2": ours[1], "x3": ours[2]}
    with pytest.raises(Exception, match="a sequence length is negative, or longer"):
        session.run(None, feeds | {"x1": np.int32([3, 1])})


@pytest.mark.slow
def test_streaming_on_the_mock_driver():
    model, feeds = wide_lstm()
    fast = onnxopt.optimize(model, arch="sm_90", shape={n: x.shape for n, x in feeds.items()})
    assert onnxopt.validate(model, fast, inputs=[feeds], executor="simulator").passed
    mock_cuda.run(stream, model, fast, feeds)


@pytest.mark.gpu
def test_streaming_on_a_gpu():
    model, feeds = wide_lstm()
    fast = onnxopt.optimize(model)
    assert onnxopt.inspect(fast).full_gpu
    stream(model, fast, feeds)
