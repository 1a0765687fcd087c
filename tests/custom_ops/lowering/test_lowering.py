"""Layouts, memory and the choice of kernels. Nothing here runs a kernel."""

import itertools
import json

import numpy as np
import pytest

from onnxopt.custom_ops.ir.plan_reader import read_plan
from onnxopt.custom_ops.lowering.tiling.gemm_tiles import Gemm
from onnxopt.custom_ops.lowering.tiling.gpu_spec import H100, GpuSpec
from onnxopt.custom_ops.lowering.tiling.schedules import unfused
from onnxopt.errors import InvalidInputError
from onnxopt.pipeline.packaging import assemble
from tests.builders import GraphBuilder
from tests.custom_ops.harness import launched, lowered

U8 = np.uint8
T4 = GpuSpec(sm_count=40, shared_bytes=64 * 1024, bytes_per_us=3.2e5)


def start(channels=16, size=14):
    b = GraphBuilder()
    return b, b.input(U8, (1, channels, size, size), declared=["n", channels, size, size])


def kernel_names(b, y):
    shapes = [x.shape for x in b.feeds.values()]
    return [kernel.name for kernel in launched(lowered(b.model(y)).plan, shapes)]


# Two 1x1 layers may share a launch, which holds its input and both their results.
@pytest.mark.parametrize(("side", "buffers"), [(3, 2), (1, 3)])
def test_a_chain_of_any_length_needs_few_buffers(side, buffers):
    b, x = start()
    for _ in range(12):
        x = b.qlinear_conv(x, 16, 16, kernel=(side, side), pads=[side // 2] * 4)
    plan = lowered(b.model(x)).plan
    sizes = plan.evaluate([(5, 16, 14, 14)])
    assert [sizes[size] // (5 * 16 * 14 * 14) for size in plan.scratch] == [1] * buffers
    assert len(plan.kernels) <= 5  # layers that differ only in their numbers share code


def test_concat_and_slice_of_channels_copy_nothing():
    b, x = start()
    joined = b.Concat(b.qlinear_conv(x, 16, 32), b.qlinear_conv(x, 16, 24), axis=1)
    y = b.qlinear_conv(b.Slice(joined, [16], [56], [1]), 40, 16)
    assert kernel_names(b, y) == ["elementwise", "conv", "conv", "conv"]


def test_a_channels_last_model_pays_for_no_transpose():
    b = GraphBuilder()
    x = b.Transpose(b.q(b.input(np.float32, (1, 8, 8, 3))), perm=[0, 3, 1, 2])
    y = b.dq(b.Transpose(b.qlinear_conv(x, 3, 16), perm=[0, 2, 3, 1]))
    assert kernel_names(b, y)[:2] == ["elementwise", "conv"]
    assert len(kernel_names(b, y)) <= 3


def test_exactly_one_variant_runs_and_tiles_grow_with_the_batch():
    b, x = start(512, 7)
    plan = lowered(b.model(b.qlinear_conv(x, 512, 512, (3, 3), pads=[1] * 4))).plan
    widths = []
    for batch in (1, 2, 8, 32, 128, 1000):
        (conv,) = (k for k in launched(plan, [(batch, 512, 7, 7)]) if k.name == "conv")
        widths.append(dict(conv.constants)["BLOCK_COLUMNS"])
    assert widths == sorted(widths)
    assert widths[0] == 16 and widths[3] == 128


@pytest.mark.parametrize("gpu", [H100, T4])
def test_every_tile_fits_the_shared_memory(gpu):
    reductions = [(pair,) for pair in itertools.product((4, 32, 144, 2048), (1, 9))]
    for sizes in itertools.product((1, 49, 3136, 400_000), (16, 80, 2048), reductions, [1], (1, 2)):
        gemm = Gemm(*sizes, gpu=gpu)
        for tile in (gemm.default(), *gemm.alternatives(), *gemm.candidates()):
            assert (tile.rows + tile.columns) * tile.depth * tile.num_stages <= gpu.shared_bytes


def test_a_gpu_with_fewer_sms_is_filled_by_larger_tiles():
    b, x = start(256, 14)
    model = b.model(b.qlinear_conv(x, 256, 256, (3, 3), pads=[1] * 4))

    def tile(gpu):
        plan = lowered(model, {"x0": (10, 256, 14, 14)}, gpu=gpu).plan
        constants = dict(launched(plan, [(10, 256, 14, 14)])[-1].constants)
        return constants["BLOCK_ROWS"], constants["BLOCK_COLUMNS"]

    assert (tile(H100), tile(T4)) == ((64, 64), (128, 128))


def test_the_cautious_choices_each_leave_their_alternative_to_the_autotuner():
    def choice(batch, channels, size, side):
        b, x = start(channels, size)
        y = b.qlinear_conv(x, channels, channels, (side, side), pads=[side // 2] * 4)
        seen = []
        model = b.model(b.QLinearAdd(y, 0.1, U8(9), x, 0.1, U8(9), 0.2, U8(9)))
        shape = {"x0": (batch, channels, size, size)}
        lowered(model, shape, form=lambda task: (seen.append(task), unfused(task))[1])
        assert set(seen[-1].alternatives) < set(seen[-1].candidates)
        return seen[-1].default, seen[-1].alternatives[0]

    default, alternative = choice(1, 512, 7, 3)
    assert (default.split_k, alternative.split_k) == (4, 1)
    default, alternative = choice(128, 256, 14, 1)
    assert (default.warps, default.max_registers, alternative.max_registers) == (8, 128, 0)


def test_a_batch_whose_rows_pass_32_bits_is_refused():
    b, x = start(size=1024)
    plan = lowered(b.model(b.qlinear_conv(x, 16, 16))).plan
    plan.evaluate([(2000, 16, 1024, 1024)])
    with pytest.raises(InvalidInputError, match="split the batch"):
        plan.evaluate([(2048, 16, 1024, 1024)])


def test_a_plan_survives_storage_and_refuses_another_version():
    b, x = start()
    plan, _ = assemble(lowered(b.model(b.qlinear_conv(x, 16, 16))), {})
    assert read_plan(plan.to_bytes()) == plan
    data = json.loads(plan.to_bytes())
    for change, message in [
        ({"version": 99}, "upgrade onnxopt"),
        ({"sizes": 3}, "plan.sizes is 3"),
        *(({key: data[key][:-1]}, "damaged") for key in ("sizes", "kernels", "buffers", "inputs")),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            read_plan(json.dumps(data | change).encode())
