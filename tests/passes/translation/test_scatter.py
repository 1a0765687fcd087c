"""ScatterND and ScatterElements give what one thread of ORT does."""

import numpy as np
import pytest

import onnxopt
from onnxopt.errors import InvalidInputError, OnnxOptError
from onnxopt.passes.translation import scatter
from tests.passes.checks import assert_same_bits, build, like_default, on_gpu, reasons, run_stock

F32, I64 = np.float32, np.int64
SHAPE = (5, 4, 3)
REDUCTIONS = ["add", "mul", "min", "max"]


def places(rng, outer, extents):
    """Indices from both ends, with duplicates."""
    return np.stack([rng.integers(-n, max(n, 1), outer) for n in extents], -1)


def scattered(outer, axes, dtype=F32, constant=False, dynamic=False, **attributes):
    def make(b):
        def given(kind, shape, fixed=0, data=None):
            declared = [None] * (len(shape) - fixed) + [*shape[len(shape) - fixed :]]
            return b.input(kind, shape, declared=declared if dynamic else None, data=data)

        x, indices = given(dtype, SHAPE), places(b.rng, outer, SHAPE[:axes])
        indices = indices if constant else given(I64, indices.shape, 1, indices)
        return b.ScatterND(x, indices, given(dtype, (*outer, *SHAPE[axes:])), **attributes)

    return make


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(
    ("outer", "constant", "launches"),
    [((), False, 1), ((2, 2), False, 1), ((3, 1, 7), True, 1), ((3, 1, 7), False, 2)],
)
def test_the_last_update_wins(outer, constant, launches, axes):
    outcome = on_gpu(scattered(outer, axes, constant=constant))
    assert outcome.is_identical and len(outcome.kernels) == launches


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int32, I64, np.float16])
def test_every_type(dtype):
    assert on_gpu(scattered((9,), 2, dtype)).is_identical


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("axes", "dtype"), [(1, F32), (3, F32), (2, np.int32), (2, I64)])
def test_a_reduction_takes_the_updates_in_order(axes, dtype, reduction):
    assert on_gpu(scattered((2, 70), axes, dtype, reduction=reduction)).is_identical


def elements(shape, axis, dtype=F32, declared=None, **attributes):
    def make(b):
        given = b.rng.integers(-SHAPE[axis], SHAPE[axis], shape)
        x, indices = b.input(dtype, SHAPE), b.input(I64, shape, declared=declared, data=given)
        updates = b.input(dtype, shape, declared=declared)
        return b.ScatterElements(x, indices, updates, axis=axis, **attributes)

    return make


@pytest.mark.parametrize(
    ("make", "launches"),
    [
        (elements((5, 3, 3), 1), 1),
        (elements((1, 4, 3), 0, np.float16), 1),
        (elements((2, 3, 9), -1, np.uint8), 3),
        (elements((9, 4, 2), 0, reduction="add"), 3),
        (elements((5, 1, 3), 1, I64, reduction="max"), 3),
    ],
)
def test_scatter_elements(make, launches):
    outcome = on_gpu(make)
    assert outcome.is_identical and len(outcome.kernels) == launches


@pytest.mark.parametrize("reduction", ["none", "mul"])
def test_scatter_elements_of_a_dynamic_shape(reduction):
    shapes = (5, 70, 3), (1, 1, 1), (2, 0, 3)
    runs = [[None, np.random.default_rng(0).integers(-4, 4, shape), shape] for shape in shapes]
    like_default(elements((2, 2, 2), 1, declared=[None] * 3, reduction=reduction), runs)


@pytest.mark.parametrize("count", [1, 9])
def test_an_element_out_of_range_fails_the_run(count):
    model, feeds = build(elements((5, count, 3), 1))
    feeds["x1"][1, 0, 1] = 4
    with pytest.raises(OnnxOptError, match="an index is out of range"):
        onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)


def test_index_copy_as_exporters_write_it():
    """It scatters into a shape too."""

    def make(b):
        cache, new = b.input(F32, (2, 9, 4)), b.input(F32, (2, 3, 4), declared=[2, "t", 4])
        positions = b.input(I64, [3], declared=["t"], data=[5, 6, 7])
        shape = b.ScatterElements(b.Shape(cache), [1], b.Shape(positions))
        return b.ScatterElements(cache, b.Expand(b.Unsqueeze(positions, [1]), shape), new, axis=1)

    assert on_gpu(make).is_identical


@pytest.mark.parametrize("reduction", ["min", "max"])
@pytest.mark.parametrize(("kind", "sizes"), [(scattered, ((12,), 1)), (elements, ((9, 4, 3), 0))])
def test_an_update_replaces_a_nan_and_a_nan_replaces_a_value(kind, sizes, reduction):
    model, feeds = build(kind(*sizes, reduction=reduction))
    feeds["x0"].flat[::2] = feeds["x2"].flat[::5] = np.nan
    fast = onnxopt.optimize(model, arch=())
    assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_dynamic_shapes_and_empty_tensors(reduction):
    model, _ = build(scattered((2, 3), 2, dynamic=True, reduction=reduction))
    fast, rng = onnxopt.optimize(model, arch=()), np.random.default_rng(0)
    assert onnxopt.inspect(fast).full_gpu
    cases = [((1, 1), (1, 1, 1)), ((3, 90), (7, 9, 37)), ((0, 2), SHAPE), ((2, 0), (0, 4, 3))]
    for outer, shape in [*cases, ((2, 3), (5, 4, 0))]:
        feeds = {
            "x0": F32(rng.normal(size=shape)),
            "x1": places(rng, outer, shape[:2]),
            "x2": F32(rng.normal(size=(*outer, shape[2]))),
        }
        assert_same_bits(onnxopt.interpret(fast, feeds), run_stock(model, feeds))
    with pytest.raises(InvalidInputError, match="do not have the shape"):
        onnxopt.interpret(fast, {**feeds, "x2": np.zeros((2, 3, 1), F32)})


def test_no_updates_at_a_static_shape():
    model, feeds = build(scattered((0,), 1))
    assert_same_bits(onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds), [feeds["x0"]])


@pytest.mark.parametrize("index", [4, -5, 2**32, -(2**63)])
@pytest.mark.parametrize(("count", "reduction"), [(2, "none"), (9, "none"), (9, "add")])
def test_an_index_out_of_range_fails_the_run(count, reduction, index):
    model, feeds = build(scattered((count,), 2, reduction=reduction))
    feeds["x1"][1, 1] = index
    with pytest.raises(Exception, match="invalid ind"):
        run_stock(model, feeds)
    with pytest.raises(OnnxOptError, match="an index is out of range"):
        onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)


def test_a_constant_index_out_of_range_is_an_error():
    model, _ = build(lambda b: b.ScatterND(b.input(F32, [3]), [[3]], [1.0]))
    with pytest.raises(InvalidInputError, match="an index is out of range"):
        onnxopt.optimize(model, arch=())


def test_a_slice_assignment_as_exporters_write_it():
    """`x[:, 1::2] = relu(x[:, 1::2])`, with indices that follow from the shape."""

    def make(b):
        x = b.input(F32, (3, 7, 2), declared=["n", "s", 2])
        n, s = (b.Gather(b.Shape(x), axis) for axis in (0, 1))
        rows, columns = b.Reshape(b.Range(0, n, 1), [-1, 1]), b.Range(1, s, 2)
        shape = b.Shape(b.Add(rows, columns))
        parts = [b.Unsqueeze(b.Expand(part, shape), [-1]) for part in (rows, columns)]
        updates = b.Relu(b.Slice(x, [1], [2**62], [1], [2]))
        return b.Neg(b.ScatterND(x, b.Concat(*parts, axis=-1), updates))

    assert on_gpu(make).is_identical


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_validate_catches_updates_in_the_wrong_place(reduction, monkeypatch):
    right = scatter.ScatterIndex
    monkeypatch.setattr(scatter, "ScatterIndex", lambda sizes, *rest: right(sizes[::-1], *rest))
    model, feeds = build(scattered((9,), 2, reduction=reduction))
    feeds["x1"] %= 4
    report = onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=feeds)
    assert any(kernel.mismatches for kernel in report.kernels)


def test_validate_allows_no_ulp_where_nothing_is_computed():
    (kernel,) = on_gpu(scattered((2,), 1)).validation.kernels
    assert kernel.rule == "exact"


def test_what_falls_back():
    found = reasons(scattered((2,), 1, np.float16, reduction="add"))
    assert found == {"ScatterND": "it reduces a type other than float32, int32 and int64"}
    assert reasons(scattered((2,), 1, np.float64)) == {"ScatterND": "its input is float64"}


def test_the_end_of_an_inverse_stft_stays_in_the_region():
    """It divides by the window wherever NonZero finds that, cut to the signal, to be above 0."""

    def make(b):
        x = b.Pad(b.input(F32, (9,), declared=["samples"]), [2, 2])
        window = b.Slice(F32([0, 0.5, 0.7, 0]), [0], b.Shape(x))
        indices = b.Transpose(b.NonZero(b.Greater(window, 1e-38)))
        parts = (b.Reshape(b.Gather(y, indices), [-1]) for y in (x, window))
        return b.ScatterND(b.Neg(x), indices, b.Div(*parts))

    assert on_gpu(make).is_identical
