"""GridSample has ORT's bits in every mode, wherever its grid points."""

import numpy as np
import pytest

import onnxopt
from onnxopt.errors import InvalidInputError
from onnxopt.passes.translation import grid_sample
from tests.passes.checks import assert_same_bits, build, like_default, on_gpu, reasons, run_stock

F32 = np.float32
PADDINGS = ["zeros", "border", "reflection"]
FAR = [np.nan, np.inf, 1e30, 2.0**62, 2.0**61, 2.0**60, 1e15, 3e9, 5e6 + 0.5, 12345.678]


def coordinates(rng, shape):
    """Inside and around the image, on pixels and between them, and far away."""
    kinds = [rng.normal(0, 1.5, shape), rng.integers(-40, 41, shape) / 8, rng.choice(FAR, shape)]
    return F32(
        np.choose(rng.choice(3, shape, p=[0.6, 0.3, 0.1]), kinds) * rng.choice([-1, 1], shape)
    )


def sampled(rank=2, dtype=F32, **attributes):
    def make(b):
        size, points = (4, 5, 3)[:rank], (2, 6, 7, 2)[: rank + 1]
        x = b.input(dtype, (2, 3, *size), declared=["n", 3, *[None] * rank])
        with np.errstate(over="ignore"):
            grid = coordinates(b.rng, (*points, rank)).astype(dtype)
        declared = [*[None] * (rank + 1), rank]
        return b.GridSample(
            x, b.input(dtype, grid.shape, declared=declared, data=grid), **attributes
        )

    return make


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("rank", "mode"), [(2, "nearest"), (2, "linear"), (2, "cubic"), (3, "nearest"), (3, "linear")]
)
def test_it_has_orts_bits(rank, mode, padding, align_corners):
    make = sampled(rank, mode=mode, padding_mode=padding, align_corners=align_corners)
    model, feeds = build(make, opset=20)
    shapes, rng = {name: x.shape for name, x in feeds.items()}, np.random.default_rng(0)
    fast = onnxopt.optimize(model, arch=(), shape=shapes)
    assert onnxopt.inspect(fast).full_gpu
    for size in ((4, 7, 2), (1, 2, 1)):
        grid = coordinates(rng, (2, *(30, 20, 2)[:rank], rank))
        feeds = {"x0": F32(rng.normal(size=(2, 3, *size[:rank]))), "x1": grid}
        feeds["x0"][0, 0].flat[0] = np.inf
        assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))


@pytest.mark.parametrize("dtype", [F32, np.float16])
@pytest.mark.parametrize(("opset", "mode"), [(16, None), (16, "bicubic"), (22, "linear")])
def test_it_validates(opset, mode, dtype):
    assert on_gpu(sampled(dtype=dtype, mode=mode), opset=opset).is_identical


def test_empty_tensors():
    like_default(sampled(), [[(0, 3, 4, 5), (0, 6, 7, 2)], [(2, 3, 4, 5), (2, 0, 7, 2)]])


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 3, 4, 5), "differ in their batch"), ((2, 3, 0, 5), "empty tensor")]
)
def test_an_image_that_does_not_fit_fails_the_run(shape, message):
    model, feeds = build(sampled())
    with pytest.raises(InvalidInputError, match=message):
        onnxopt.interpret(onnxopt.optimize(model, arch=()), {**feeds, "x0": np.ones(shape, F32)})


def between_layers(b):
    x = b.input(np.uint8, (2, 8, 9, 9), declared=["n", 8, "h", "w"])
    flow = b.Transpose(b.Tanh(b.dq(b.qlinear_conv(x, 8, 2))), perm=[0, 2, 3, 1])
    return b.qlinear_conv(b.q(b.GridSample(b.dq(b.qlinear_conv(x, 8, 8)), flow)), 8, 4)


def test_between_quantized_layers_it_is_one_launch():
    assert on_gpu(between_layers).kernels.count("elementwise") == 1


@pytest.mark.parametrize("make", [sampled(), between_layers])
def test_validate_catches_corners_that_are_aligned_by_mistake(make, monkeypatch):
    axis = grid_sample._Axis
    monkeypatch.setattr(grid_sample, "_Axis", lambda n, _, reflects: axis(n, True, reflects))
    model, feeds = build(make)
    report = onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=feeds)
    assert [kernel.kind for kernel in report.kernels if kernel.mismatches] == ["elementwise"]


def test_what_falls_back():
    assert reasons(sampled(dtype=np.float64)) == {"GridSample": "its input is float64"}


@pytest.mark.parametrize(("rank", "mode"), [(2, "bilinear"), (3, "cubic")])
def test_a_mode_that_ort_lacks_is_an_error(rank, mode):
    with pytest.raises(InvalidInputError, match="its mode is not"):
        onnxopt.optimize(build(sampled(rank, mode=mode), opset=20)[0], arch=())


def with_one_grid_for_all(mode):
    def make(b):
        x = b.input(F32, (2, 3, 4, 5, 6), declared=["n", 3, 4, 5, 6])
        shape = b.Concat(b.Shape(x, end=1), [1] * 4, axis=0)
        grid = F32(b.rng.uniform(-1, 1, (1, 2, 2, 2, 3)))
        return b.GridSample(x, b.Expand(grid, shape), mode=mode)

    return make


def test_a_volume_before_opset_20_runs_as_in_ort():
    assert on_gpu(with_one_grid_for_all("bilinear"), opset=18).is_identical


def test_the_error_names_the_node_and_not_what_computes_its_input():
    with pytest.raises(InvalidInputError, match=r"\(GridSample\) is not valid"):
        onnxopt.optimize(build(with_one_grid_for_all("cubic"), opset=20)[0], arch=())
