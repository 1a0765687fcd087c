"""The kernels of float MatMuls, norms and min/max reductions, against float64."""

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.lowering.tiling.gpu_spec import H100
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule, by_rule
from onnxopt.models.model_files import Model
from onnxopt.models.regions import read_regions
from tests.builders import GraphBuilder
from tests.custom_ops.harness import assert_identical, lowered
from tests.custom_ops.kernels import references
from tests.custom_ops.samples import SAMPLES, filters

U8, F16, F32, F64 = np.uint8, np.float16, np.float32, np.float64


def beside_a_quantized_layer(b, y):
    return b.model(y, b.qlinear_conv(b.input(U8, (1, 4, 1, 1)), 4, 4))


def convolved(x, weights, groups, **window):
    grouped = weights.reshape(groups, -1, *weights.shape[1:])
    total = 0
    for tap, pixels in references.taps(x, weights.shape[2:], **window, fill=0):
        by_group = pixels.reshape(len(x), groups, -1, *pixels.shape[2:])
        total += np.einsum("ngchw,gmc->ngmhw", by_group, grouped[(..., *tap)])
    return total.reshape(len(x), -1, *total.shape[3:])


@pytest.mark.parametrize(
    ("dtype", "channels", "columns", "groups", "kernel"),
    [
        (F32, 3, 20, 1, "float_conv"),
        (F32, 64, 32, 2, "float_conv"),
        (F16, 24, 40, 1, "float_conv"),
        (F32, 20, 20, 20, "float_direct"),
        (F16, 15, 6, 3, "float_direct"),
    ],
)
def test_a_float_convolution_has_the_accuracy_of_float32(
    dtype, channels, columns, groups, kernel, executor
):
    b = GraphBuilder()
    x, weights = b.input(dtype, (2, channels, 7, 9)), filters(b, columns, channels // groups, 3, 3)
    weights, window = dtype(weights), {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 0, 1]}
    model = beside_a_quantized_layer(b, b.Conv(x, weights, group=groups, **window))
    ours = executor.run(model, b.feeds)[0]
    exact = convolved(F64(b.feeds[x]), F64(weights), groups, **window)
    magnitudes = convolved(abs(F64(b.feeds[x])), abs(F64(weights)), groups, **window)
    assert kernel in executor.kernel_names
    assert (abs(ours - exact) <= 2.0**-20 * magnitudes + np.spacing(abs(ours)) / 2).all()


def test_no_tile_changes_a_float_matmul(executor):
    b = GraphBuilder()
    model = beside_a_quantized_layer(b, b.MatMul(b.input(F32, (70, 100)), filters(b, 100, 40)))
    tiles = (
        Schedule("float_conv", rows, n, 32, rows // 16, 3) for rows, n in ((64, 16), (128, 64))
    )
    assert_identical(*(executor.run(model, b.feeds, schedule=tile) for tile in tiles))


def test_the_direct_kernel_also_runs_a_dense_layer(executor):
    b = GraphBuilder()
    x, weights = b.input(F32, (70, 37)), filters(b, 37, 70)
    model = beside_a_quantized_layer(b, b.MatMul(x, weights))
    ours = executor.run(model, b.feeds, schedule=Schedule("float_direct", 64, 64, 1))[0]
    np.testing.assert_allclose(ours, F64(b.feeds[x]) @ weights, rtol=0, atol=4e-6)


@pytest.mark.parametrize(("arch", "product"), [("compute_90", "wgmma"), ("compute_80", "mma.sync")])
def test_a_float_convolution_feeds_tensor_cores_asynchronously(arch, product, compiler):
    kernels = lowered(SAMPLES["float_conv"]()[0]).plan.kernels
    (kernel,) = (kernel for kernel in kernels if kernel.name == "float_conv")
    compiled = compiler.submit(kernel, arch).result()
    assert any(product in line and "tf32" in line for line in compiled.ptx.splitlines())
    assert "cp.async.cg" in compiled.ptx
    assert compiled.shared_bytes <= H100.shared_bytes


def test_a_file_for_a_t4_multiplies_floats_with_fma():
    model, feeds = SAMPLES["float_conv"]()
    fast = onnxopt.optimize(model, arch="sm_75")
    (region,) = read_regions(Model(fast))
    code = b"".join(binary.read_ptx(region.blobs) for binary in region.plan.targets[0].binaries)
    assert b"fma.rn.f32" in code and b"tf32" not in code
    assert onnxopt.validate(model, fast, inputs=feeds, executor="simulator").passed


def normalized(x, axes, *, centred=True):
    x = F64(x) - centred * F64(x).mean(axes, keepdims=True)
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + F32(1e-5))


@pytest.mark.parametrize("shape", [(9, 100), (2, 8200)], ids=["one tile", "two tiles"])
def test_a_layer_norm_with_its_add_survives_a_large_mean(shape, executor):
    b = GraphBuilder()
    x, other = b.input(F32, shape, data=b.rng.normal(1e6, 1, shape)), b.input(F32, shape)
    scale, bias = b.random(F32, shape[1:]), b.random(F32, shape[1:])
    model = b.model(b.LayerNormalization(b.Add(x, other), scale, bias))
    (ours,) = executor.run(model, b.feeds, form=by_rule)
    expected = normalized(b.feeds[x] + b.feeds[other], 1) * scale + bias
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5)
    assert executor.kernel_names == ("norm",)


@pytest.mark.parametrize(("channels", "groups", "width"), [(20, 20, 70), (12, 4, 5)])
def test_a_group_norm_of_a_channels_last_image(channels, groups, width, executor):
    b = GraphBuilder(opset=21)
    x = b.input(F32, shape := (2, 9, width, channels), data=b.rng.normal(-1e4, 2, shape))
    scale, bias = b.random(F32, [channels]), b.random(F32, [channels])
    y = b.GroupNormalization(b.Transpose(x, perm=[0, 3, 1, 2]), scale, bias, num_groups=groups)
    (ours,) = executor.run(b.model(b.Transpose(y, perm=[0, 2, 3, 1])), b.feeds)
    expected = normalized(b.feeds[x].reshape(2, -1, groups, channels // groups), (1, 3))
    np.testing.assert_allclose(ours, expected.reshape(shape) * scale + bias, rtol=0, atol=1e-5)
    assert executor.kernel_names == ("norm",)


def test_an_rms_norm_of_float16(executor):
    b = GraphBuilder(opset=23)
    x, scale = b.input(F16, (3, 5, 64)), b.random(F16, [64])
    (ours,) = executor.run(b.model(b.RMSNormalization(x, scale)), b.feeds)
    expected = normalized(b.feeds[x], 2, centred=False) * scale
    np.testing.assert_allclose(ours, expected, rtol=2.0**-10.9, atol=2.0**-24)


@pytest.mark.parametrize(("dtype", "shape"), [(U8, (3, 21, 40)), (F32, (2, 2100, 1))])
def test_min_max_and_their_indices(dtype, shape, executor):
    b = GraphBuilder()
    data = dtype(b.rng.integers(120, 136, shape))  # with many ties
    x = b.input(dtype, shape, data=data)
    outputs = b.ArgMax(x, axis=1), b.ArgMin(x, axis=1, select_last_index=1), b.ReduceMin(x, [1])
    last = shape[1] - 1 - data[:, ::-1].argmin(1, keepdims=True)
    expected = data.argmax(1, keepdims=True), last, data.min(1, keepdims=True)
    assert_identical(executor.run(b.model(*outputs), b.feeds), expected)
    assert executor.kernel_names == ("extreme",) * 3


def test_log_softmax_and_the_length_of_a_vector(executor):
    b = GraphBuilder()
    x = b.input(F32, (5, 1100))
    logarithms, lengths = executor.run(b.model(b.LogSoftmax(x), b.ReduceL2(x, [1])), b.feeds)
    data = F64(b.feeds[x])
    np.testing.assert_allclose(logarithms, data - np.log(np.exp(data).sum(1))[:, None], atol=4e-6)
    np.testing.assert_allclose(lengths[:, 0], np.linalg.norm(data, axis=1), rtol=1e-6)
