import numpy as np
import pytest
from numpy.testing import assert_array_equal

from onnxopt.errors import InvalidInputError, UnavailableError
from onnxopt.models.model_files import Model
from onnxopt.validation.inputs import make_inputs
from tests.builders import GraphBuilder


def dynamic_model():
    b = GraphBuilder()
    x = b.input(np.float32, (1, 5, 4, 4), declared=["n", "c", "side", "side"])
    y = b.input(np.float32, (1, 1), declared=["n", 1])
    return Model(b.model(b.qlinear_conv(b.q(x, 2.0, np.uint8(55)), 5, 8), b.Neg(y)))


def test_data_is_seeded_and_spans_the_quantized_range():
    x = make_inputs(dynamic_model())["x0"]
    assert (x.dtype, x.shape) == (np.float32, (2, 5, 64, 64))
    assert -115 < x.min() < -110
    assert 400 < x.max() < 405
    assert_array_equal(x, make_inputs(dynamic_model())["x0"])
    assert (x != make_inputs(dynamic_model(), seed=1)["x0"]).any()


def test_a_given_shape_settles_the_dimensions_of_the_same_name():
    assert make_inputs(dynamic_model(), shape={"x0": (7, 5, 3, 3)})["x1"].shape == (7, 1)


def test_indices_reach_every_row_and_no_more():
    b = GraphBuilder()
    indices = b.Reshape(b.input(np.int64, [400]), [-1, 2])
    model = b.model(b.Gather(b.dq(b.random(np.uint8, (3, 11))), indices, axis=1))
    assert set(make_inputs(Model(model))["x0"]) == set(range(11))


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ({"image": (1,)}, InvalidInputError, "no input 'image'; it takes 'x0', 'x1'"),
        ({"x1": (3, 2)}, InvalidInputError, r"has shape \[3, 2\], expected \[n, 1\]"),
        ({"x1": (-3, 1)}, InvalidInputError, "has shape"),
        ({"x1": (10**15, 1)}, UnavailableError, "exceeds memory"),
    ],
)
def test_a_wrong_shape_is_refused(shape, error, message):
    with pytest.raises(error, match=message):
        make_inputs(dynamic_model(), shape=shape)


@pytest.mark.parametrize(("name", "dtype"), [("x1", np.int64), ("attention_mask", np.float32)])
def test_a_text_model_gets_token_ids_and_a_padding_mask(name, dtype):
    b = GraphBuilder()
    ids, mask, places = (
        b.input(kind, (1, 1), declared=["n", "length"]) for kind in (np.int64, dtype, np.int64)
    )
    words, positions = (b.dq(b.random(np.uint8, (rows, 4))) for rows in (300, 512))
    model = b.model(b.Add(b.Gather(words, ids), b.Gather(positions, places)), b.Neg(mask))
    for old, new in ((mask, name), (places, "position_ids")):
        next(value for value in model.graph.input if value.name == old).name = new
        for node in model.graph.node:
            node.input[:] = [new if x == old else x for x in node.input]
    feeds = make_inputs(Model(model), batch=8)
    assert 250 < feeds[ids].max() < 300
    assert_array_equal(feeds["position_ids"], np.tile(np.arange(64), (8, 1)))
    assert (feeds[name].dtype, set(feeds[name].flat)) == (dtype, {0, 1})
    assert feeds[name][0].all()
    assert feeds[name][:, :32].all()
    assert (np.diff(feeds[name]) <= 0).all()
