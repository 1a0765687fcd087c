"""Which targets a file gets, what its kernels are chosen for, and each generation's code."""

import re

import pytest

import onnxopt
from onnxopt.custom_ops.codegen import assembler, targets
from onnxopt.custom_ops.devices.cuda_device import Gpu
from onnxopt.custom_ops.devices.gpu_specs import max_shared_bytes, spec_for
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from tests.custom_ops.samples import SAMPLES

DEFAULT = ["sm_80", "sm_86", "sm_90", "compute_80"]


@pytest.mark.parametrize(
    ("asked", "present", "chosen"),
    [
        (None, [], DEFAULT),
        (None, ["sm_70"], DEFAULT),
        (None, ["sm_120", "sm_89", "sm_89"], ["sm_89", "sm_120", "compute_80"]),
        (None, ["sm_75"], ["sm_75", "compute_75"]),
        (None, ["sm_75", "sm_86"], ["sm_75", "sm_86", "compute_80"]),
        ("sm_90", ["sm_80"], ["sm_90"]),
        (["compute_80", "sm_90", "sm_75"], [], ["sm_75", "sm_90", "compute_80"]),
        ((), ["sm_80"], []),
    ],
)
def test_a_file_gets_the_targets_asked_for_or_else_portable_code_too(asked, present, chosen):
    assert targets.choose(asked, present) == chosen


def test_an_unknown_target_is_refused_and_an_unknown_gpu_gets_portable_code():
    with pytest.raises(onnxopt.InvalidInputError, match=r"'compute_90'; expected .* compute_80"):
        targets.choose("compute_90", [])
    assert [targets.for_gpu(arch) for arch in ("sm_89", "sm_110")] == ["sm_89", "compute_80"]


@pytest.mark.parametrize(
    ("archs", "present", "sm_count", "shared_kib"),
    [
        (["sm_90"], [], 132, 227),
        (DEFAULT, [], 132, 99),
        (["sm_75"], [], 40, 64),
        (["sm_75", "sm_89"], [], 58, 64),
        (["sm_80", "sm_90"], [("sm_89", 128)], 128, 99),
        (["sm_90"], [("sm_89", 128), ("sm_90", 114)], 114, 227),
        (["sm_86"], [("sm_90", 114)], 72, 99),
    ],
)
def test_kernels_are_chosen_for_the_gpu_at_hand_and_fit_all(archs, present, sm_count, shared_kib):
    spec = spec_for(archs, [Gpu(0, "", arch, 0, count) for arch, count in present])
    assert (spec.sm_count, spec.shared_bytes) == (sm_count, shared_kib * 1024)


def test_every_target_has_a_known_limit():
    assert min(map(max_shared_bytes, (*targets.ARCHS, *targets.PORTABLE_ARCHS))) == 64 * 1024


def test_each_target_of_one_file_gets_its_own_tensor_core_instructions():
    model, feeds = SAMPLES["conv"]()
    expected = {
        "sm_75": ("mma.sync.aligned.m8n8k16", False),
        "sm_80": ("mma.sync.aligned.m16n8k32", False),
        "sm_86": ("mma.sync.aligned.m16n8k32", False),
        "sm_90": ("wgmma.mma_async.sync.aligned.m64", True),
        "sm_100": ("mma.sync.aligned.m16n8k32", True),
        "sm_121": ("mma.sync.aligned.m16n8k32", True),
    }
    shape = {name: x.shape for name, x in feeds.items()}
    fast = onnxopt.optimize(model, arch=list(expected), shape=shape)
    (region,) = read_regions(load(fast))
    conv = [kernel.name for kernel in region.plan.kernels].index("conv")
    binaries = {target.arch: target.binaries[conv] for target in region.plan.targets}
    for arch, (mma, has_dependent_launch) in expected.items():
        found = re.findall(
            r"^(?:wgmma\.)?mma\S+", binaries[arch].read_ptx(region.blobs).decode(), re.M
        )
        assert found and all(opcode.startswith(mma) for opcode in found)
        assert binaries[arch].waits == has_dependent_launch
    assert binaries["sm_80"].ptx == binaries["sm_86"].ptx
    for arch, has_slow_conversions in (("sm_80", True), ("sm_86", False)):
        (sass,) = assembler.disassemble([binaries[arch].code.read(region.blobs).tobytes()], arch)
        assert any(" F2I." in line for line in sass) == has_slow_conversions
    report = onnxopt.validate(model, fast, inputs=feeds, executor="simulator")
    assert (report.failures, report.targets_not_run) == ((), ())
    assert not any(kernel.different for kernel in report.kernels)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_every_kernel_assembles_and_is_right_for_every_target(name):
    model, feeds = SAMPLES[name]()
    shape = {key: x.shape for key, x in feeds.items()}
    fast = onnxopt.optimize(model, arch=targets.ARCHS, shape=shape)
    report = onnxopt.validate(model, fast, inputs=[feeds], executor="simulator")
    assert (report.failures, report.targets_not_run) == ((), ())
    assert name in {k.name for region in read_regions(load(fast)) for k in region.plan.kernels}
