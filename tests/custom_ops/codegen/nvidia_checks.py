"""NVIDIA's own tools on every kernel. `.ci/nvidia-checks` installs them and runs this file."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest

import onnxopt
from onnxopt.custom_ops.codegen import assembler, sass_checks
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from tests.custom_ops.samples import SAMPLES
from tests.paths import ROOT

TOOLS = Path(os.environ["NVIDIA_TOOLS"])
R535_PTXAS = TOOLS / "r535/nvidia/cuda_nvcc/bin/ptxas"
STUB = TOOLS / "stub/targets/x86_64-linux/lib/stubs/libcuda.so"
OPTIONAL_SYMBOLS = {"cuGraphAddDependencies_v2"}  # dependent launch, from R545 on
REGISTERS_OF_AN_SM = 1 << 16


@pytest.fixture(scope="module")
def regions():
    found = []
    for sample in SAMPLES.values():
        model, feeds = sample()
        shape = {name: x.shape for name, x in feeds.items()}
        archs = ["sm_75", "sm_86", "sm_90", "compute_75", "compute_80"]
        found += read_regions(load(onnxopt.optimize(model, arch=archs, shape=shape)))
    assert {k.name for region in found for k in region.plan.kernels} >= SAMPLES.keys()
    return found


def launches(regions, arch):
    """Yield each launch with its binary and its code."""
    for region in regions:
        (target,) = (target for target in region.plan.targets if target.arch == arch)
        for launch in (launch for step in region.plan.steps for launch in step.launches):
            binary = target.binaries[launch.kernel]
            yield launch, binary, binary.code.read(region.blobs).tobytes()


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("arch", "gpu"), [("compute_75", "sm_75"), ("compute_80", "sm_90")])
def test_the_compiler_of_driver_r535_takes_the_portable_ptx(arch, gpu, regions, tmp_path):
    assert "V12.2." in output_of(R535_PTXAS, "--version")
    for code in {code for _, _, code in launches(regions, arch)}:
        (tmp_path / "ptx").write_bytes(code)
        output_of(R535_PTXAS, f"--gpu-name={gpu}", tmp_path / "ptx", "-o", tmp_path / "cubin")


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90"])
def test_cuobjdump_finds_in_each_cubin_what_its_launches_assume(arch, regions, tmp_path):
    for launch, binary, code in launches(regions, arch):
        (tmp_path / "cubin").write_bytes(code)
        dump = output_of(assembler._tool("cuobjdump"), "-elf", "-res-usage", tmp_path / "cubin")
        sizes = re.findall(r"Ordinal : (\w+)\s+Offset\s+: \w+\s+Size\s+: (\w+)", dump)
        passed = [4 if argument.type in ("i32", "f32") else 8 for argument in launch.arguments]
        passed += [8] * binary.null_pointers
        assert {int(n, 16): int(size, 16) for n, size in sizes} == dict(enumerate(passed))
        assert re.search(rf"sm={arch[3:]}a?, toolkit=12\d", dump)
        assert re.search(rf"EIATTR_REQNTID\n.*\n\s+Value:\s+{binary.threads:#x} 0x1 0x1", dump)
        (registers,) = re.findall(rf"Function {binary.entry}:\s+REG:(\d+)", dump)
        assert int(registers) * binary.threads <= REGISTERS_OF_AN_SM


def test_no_hopper_cubin_has_a_known_fault_even_where_its_ptx_shows_no_risk(regions):
    listings = assembler.disassemble([code for _, _, code in launches(regions, "sm_90")], "sm_90")
    assert any("GMMA" in line for sass in listings for line in sass)
    assert set(map(sass_checks.find_fault, listings)) == {None}


@pytest.mark.parametrize("sources", ["provider/*.[ch]*", "devices/*.py"])
def test_the_driver_of_cuda_12_0_has_every_function_that_we_call(sources):
    files = (ROOT / "custom_ops").glob(sources)
    called = {name for file in files for name in re.findall(r'"(cu[A-Z]\w+)"', file.read_text())}
    assert "cuInit" in called
    stub = ctypes.CDLL(str(STUB))
    assert {name for name in called if not hasattr(stub, name)} <= OPTIONAL_SYMBOLS
