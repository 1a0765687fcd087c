"""What the compiler makes for each target, and when its cache answers."""

import functools
import os
import pickle
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.codegen import compiler, compiler_cache
from onnxopt.custom_ops.codegen.compiler import compile_kernels
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from tests.builders import GraphBuilder
from tests.mock_driver.images import read_image


@functools.cache
def kernel():
    """An elementwise one, with inline PTX and a maximum that keeps NaN."""
    b = GraphBuilder()
    x, y = (b.dq(b.input(np.uint8, (4, 64))) for _ in range(2))
    model = b.model(b.q(b.Max(b.Div(x, y), x)))
    (region,) = read_regions(load(onnxopt.optimize(model, arch=())))
    return region.plan.kernels[0]


@pytest.mark.parametrize("arch", ["sm_75", "compute_75", "sm_90", "compute_80", "sm_120"])
def test_code_loads_on_the_oldest_driver_of_cuda_12(arch):
    (compiled,) = compile_kernels([(kernel(), arch)])
    image = read_image(compiled.code, compiled.entry)
    assert (image.driver_version, image.capability) == (12000, int(arch.partition("_")[2]))
    assert not re.search(r"//|\t|  |^\s", compiled.ptx, re.MULTILINE)


def test_a_second_run_starts_no_compiler_unless_the_entry_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    jobs = [(kernel(), "sm_80")]
    first = compile_kernels(jobs)
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "Worker")
        assert compile_kernels(jobs) == first
    entries = sorted(tmp_path.glob("onnxopt/*"))
    assert len(entries) == 2  # the PTX and the cubin
    whole = [entry.read_bytes() for entry in entries]
    one_bit_flipped = [data[:-500] + bytes([data[-500] ^ 1]) + data[-499:] for data in whole]
    for damaged in (one_bit_flipped, [data[:100] for data in whole], whole[::-1]):
        for entry, data in zip(entries, damaged, strict=True):
            entry.write_bytes(data)
        assert compile_kernels(jobs) == first
        assert [entry.read_bytes() for entry in entries] == whole


def test_a_cache_that_cannot_be_written_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file"))
    (compiled,) = compile_kernels([(kernel(), "compute_80")])
    assert ".entry elementwise" in compiled.ptx


def test_an_entry_follows_the_source_that_it_depends_on_and_no_other(tmp_path, monkeypatch):
    def entry_after_editing(name):
        """Import a copy of the cache's module, from a copy of the source."""
        copy = tmp_path / name.replace("/", "_")
        for folder in ("codegen", "kernels", "ir"):
            shutil.copytree(Path(compiler.__file__).parents[1] / folder, copy / folder)
        with (copy / f"{name}.py").open("a") as file:
            file.write("# edited\n")
        return runpy.run_path(copy / "codegen/compiler_cache.py")["ptx_entry"](kernel(), "sm_90")

    today = compiler_cache.ptx_entry(kernel(), "sm_90")
    assert entry_after_editing("kernels/softmax") == today
    for name in ("kernels/elementwise", "kernels/assembly", "codegen/instructions"):
        assert entry_after_editing(name) != today
    assert compiler_cache.ptx_entry(kernel(), "sm_80") != today
    assert compiler_cache.ptx_entry(replace(kernel(), warps=32), "sm_90") != today
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/another/ptxas")
    assert compiler_cache.ptx_entry(kernel(), "sm_90") != today


COMPARISON = """
import pickle, sys, triton
from onnxopt.custom_ops.codegen import compiler_worker as ours

kernel = pickle.load(sys.stdin.buffer)
# These two are meant to change the code: no prefetching, and no SLP vectorizer.
ours.passes.ttgpuir.add_prefetch = lambda manager: None
optimize, switch = ours.llvm.optimize_module, "disable_slp_vectorizer"
ours.llvm.optimize_module = lambda *a, **k: optimize(*a, **k | {switch: True} if switch in k else k)
options = ours._options(kernel, "sm_90") | {"sanitize_overflow": True, "ptx_version": 80}
whole = triton.compile(ours._source(kernel, "sm_90"), ours.GPUTarget("cuda", 90, 32), options)
found = ours.Service().compile(kernel, "compute_90")
assert "wgmma" in found.ptx
theirs = ours._without_comments_and_blanks(whole.asm["ptx"])
assert found.ptx == ours.ptx_rewrites.with_proxy_fences(theirs)
"""


def test_our_short_cuts_give_the_code_that_triton_compile_does():
    b = GraphBuilder()
    model = b.model(b.qlinear_conv(b.input(np.uint8, (8, 64, 28, 28)), 64, 64, (3, 3)))
    (region,) = read_regions(load(onnxopt.optimize(model, arch=())))
    product = next(kernel for kernel in region.plan.kernels if kernel.name == "conv")
    environment = {**os.environ, **compiler._ENVIRONMENT, "TRITON_ALWAYS_COMPILE": "1"}
    command = [sys.executable, "-c", COMPARISON]
    subprocess.run(command, input=pickle.dumps(product), env=environment, check=True)
