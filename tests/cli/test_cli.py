"""The commands as a user types them."""

import ast
import contextlib
import importlib.metadata
import io
import json
import re
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.cli.options import shape_sets
from onnxopt.custom_ops.codegen.compiler import Compiler
from onnxopt.custom_ops.devices.cuda_device import CudaDevice, gpus
from onnxopt.models.model_files import load
from onnxopt.models.regions import read_regions
from onnxopt.support import records
from onnxopt.validation.report import ValidationReport
from onnxopt.workloads.demo import demo_model
from tests.builders import GraphBuilder
from tests.cli.commands import exit_status
from tests.mock_driver import mock_cuda

no_gpu = pytest.mark.skipif(bool(gpus()), reason="needs a machine with no GPU")
ODD_NAME = "[red]x[/] :smile: \x1b[2J\u202e"


class Done(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "in.onnx")

    def run(command):
        return Done(exit_status(*command.split()), *capsys.readouterr())

    return run


def network(seed=0, last_op=None):
    b = GraphBuilder(seed=seed)
    y = b.qlinear_conv(b.input(np.uint8, (1, 16, 1, 1), declared=["n", 16, 1, 1]), 16, 16)
    return b.model(b.node(last_op, b.dq(y), size=3) if last_op else y)


def report(name):
    return json.loads(Path(name).read_text())


def test_optimize_inspect_and_validate(run):
    done = run("optimize-model in.onnx -o out.onnx --arch sm_90 --require-full-gpu --json o.json")
    assert done.status == 0
    assert "100.0% of the arithmetic runs on the GPU, in 1 region and" in done.out
    assert report("o.json")["inspection"]["regions"][0]["archs"] == ["sm_90"]
    assert run("onnxopt optimize out.onnx -o again.onnx --arch sm_90").status == 0
    assert Path("again.onnx").read_bytes() == Path("out.onnx").read_bytes()

    done = run("onnxopt inspect out.onnx --json i.json")
    assert (done.status, report("i.json")["optimized"]) == (0, True)
    assert "qlinearconv0" in done.out

    done = run("onnxopt validate in.onnx out.onnx --shape x0=3x16x1x1 --json v.json --html v.html")
    assert (done.status, done.err) == (0, "")
    assert "PASSED" in done.out
    assert (report("v.json")["schema"], report("v.json")["version"]) == ("onnxopt.validate", 1)
    assert records.from_json(ValidationReport, report("v.json"), "").shapes == {"x0": (3, 16, 1, 1)}
    assert "qlinearconv0" in Path("v.html").read_text()

    onnx.save(network(seed=1), "other.onnx")
    done = run("onnxopt validate other.onnx out.onnx --json v.json")
    assert (done.status, report("v.json")["passed"]) == (1, False)
    assert "other weights" in done.out


def test_require_full_gpu_fails_and_writes_nothing(run):
    onnx.save(network(last_op="LRN"), "in.onnx")
    for command in ("optimize-model in.onnx -o out.onnx", "onnxopt inspect in.onnx"):
        done = run(f"{command} --require-full-gpu")
        assert done.status == 1
        assert "LRN" in done.out
        assert "--require-full-gpu: " in done.err
    assert not Path("out.onnx").exists()


@pytest.mark.filterwarnings("default::onnxopt.passes.refusal.InternalErrorWarning")
def test_a_bug_in_the_compiler_gives_one_warning_and_a_working_model(run, monkeypatch):
    monkeypatch.setattr(Compiler, "submit", lambda *arguments: 1 / 0)
    done = run("optimize-model in.onnx -o out.onnx --arch sm_90 --require-full-gpu")
    assert (done.status, Path("out.onnx").exists()) == (1, False)
    done = run("optimize-model in.onnx -o out.onnx --arch sm_90")
    assert (done.status, done.err.count("\n")) == (0, 1), done.err
    assert re.match("warning: .*internal error.*ZeroDivisionError", done.err)
    assert Path("out.onnx").read_bytes() == Path("in.onnx").read_bytes()


def test_overridable_weights_are_used_only_once_frozen(run):
    model = network()
    weights = model.graph.initializer[2]
    model.graph.input.append(onnx.helper.make_tensor_value_info(weights.name, 3, weights.dims))
    onnx.save(model, "in.onnx")
    done = run("optimize-model in.onnx -o out.onnx")
    assert "--freeze-initializers" in done.out
    assert Path("out.onnx").read_bytes() == Path("in.onnx").read_bytes()
    run("optimize-model in.onnx -o out.onnx --arch sm_90 --freeze-initializers")
    assert "PASSED: 1 step" in run("onnxopt validate in.onnx out.onnx").out


def many_causes():
    b = GraphBuilder()
    x = b.input(np.uint8, (1, 16, 4, 4), declared=["n", 16, 4, 4])
    for op_type in ["Asinh", "Cosh", "Tan", "Atanh", "Sinh"] * 4:
        x = b.qlinear_conv(b.q(b.node(op_type, b.dq(x))), 16, 16)
    return b.model(x)


def test_inspect_fits_one_screen_and_lists_all_on_request(run):
    onnx.save(model := many_causes(), "in.onnx")
    short = run("onnxopt inspect in.onnx --shape x0=7x16x4x4 --json i.json --html i.html").out
    lines = short.splitlines()
    assert lines[0] == report("i.json")["verdict"]
    assert sum(len(line) // 80 + 1 for line in lines) <= 24
    assert "39 tensors cross between regions and the stock runtime: 69.9 kB" in short
    assert "And 2 smaller causes" in short
    assert lines[0] in Path("i.html").read_text()
    everything = run("onnxopt inspect in.onnx --all").out
    assert [node.name for node in model.graph.node if node.name not in everything] == []


def test_optimize_prints_what_inspect_does(run):
    onnx.save(network(last_op="LRN"), "in.onnx")
    optimizing = run("optimize-model in.onnx -o out.onnx --arch sm_90 --shape x0=9x16x1x1").out
    *summary, wrote = optimizing.splitlines()
    assert wrote.startswith("Wrote out.onnx for sm_90")
    assert run("onnxopt inspect in.onnx --shape x0=9x16x1x1").out.startswith("\n".join(summary))


def test_a_dump_holds_each_pass_and_kernel(run):
    assert run("optimize-model in.onnx -o out.onnx --arch sm_90 --dump d").status == 0
    texts = {file.name: file.read_text() for file in sorted(Path("d").iterdir())}
    passes = [name for name in texts if name[0].isdigit()]
    assert [int(name[:2]) for name in passes] == list(range(len(passes)))
    assert (passes[0], passes[-1][3:]) == ("00-original.txt", "Region0.lower.txt")
    assert "QLinearConv" in texts[passes[0]]
    (region,) = read_regions(load("out.onnx"))
    for number, kernel in enumerate(region.plan.kernels):
        stem = f"Region0.kernel{number}.{kernel.name}"
        ast.parse(texts[f"{stem}.py"])
        assert ".target sm_90" in texts[f"{stem}.sm_90.ptx"]
    run("optimize-model in.onnx -o plain.onnx --arch sm_90")
    assert Path("plain.onnx").read_bytes() == Path("out.onnx").read_bytes()

    done = run("optimize-model in.onnx -o other.onnx --dump in.onnx")
    assert (done.status, "cannot dump into in.onnx" in done.err) == (2, True)
    assert not Path("other.onnx").exists()


def test_an_output_folder_is_made_and_takes_the_inputs_name(run):
    for output in ("new/inner/", "new"):
        assert run(f"optimize-model in.onnx -o {output} --arch sm_90").status == 0
        assert onnxopt.inspect(Path(output, "in.onnx")).optimized


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_a_report_on_standard_output_has_it_to_itself(run, name):
    done = run(f"onnxopt inspect in.onnx --json {name}")
    assert json.loads(done.out)["verdict"] in done.err
    assert [file.name for file in Path().iterdir()] == ["in.onnx"]
    assert "Optimizing" in run("onnxopt inspect in.onnx --json ./-").out
    assert report("-")["schema"] == "onnxopt.inspect"


def test_shapes_form_sets():
    assert shape_sets(["a=1x3", "b=c=", "a=8x3"]) == [
        {"a": (1, 3), "b=c": ()},
        {"a": (8, 3), "b=c": ()},
    ]


def test_names_from_a_model_stay_text(run):
    model = network(last_op="LRN")
    for node in model.graph.node:
        node.name = f"{node.op_type} {ODD_NAME}"
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = ODD_NAME
    onnx.save(model, "in.onnx")
    out = run("onnxopt inspect in.onnx").out
    assert out.count(r"[red]x[/] :smile: \x1b[2J\u202e") >= 2
    assert out.replace("\n", "").isprintable()


@no_gpu
def test_what_needs_a_gpu_exits_3(run):
    done = run("onnxopt bench in.onnx in.onnx")
    assert done.status == 3
    assert "driver" in done.err
    assert run("onnxopt doctor --json d.json").status == 3
    statuses = {finding["subject"]: finding["status"] for finding in report("d.json")["findings"]}
    assert [statuses[name] for name in ("GPU", "Provider", "Triton")] == ["problem", "ok", "ok"]


def test_doctor_notices_both_wheels(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "3.6.0")
    finding = next(f for f in onnxopt.doctor().findings if f.subject == "ONNX Runtime")
    assert finding.status == "warning"
    assert "overwrite each other" in finding.detail


def tune_and_bench():
    """Return what the commands print. Launches are not timed, which would interpret each often."""
    tune = "optimize-model in.onnx -o out.onnx --tune --tune-seconds 0 --tuning-file t.jsonl"
    bench = "onnxopt bench in.onnx out.onnx --seconds 0 --profile --json b.json --html b.html"
    with (
        mock.patch.object(CudaDevice, "time", return_value=[2.5]),
        mock.patch.object(CudaDevice, "copy_bandwidth", return_value=1e12),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        assert [exit_status(*command.split()) for command in (tune, bench)] == [0, 0]
    return out.getvalue(), err.getvalue()


def test_tuning_and_bench_with_a_gpu(run):
    out, err = mock_cuda.run(tune_and_bench, large_tiles=True)
    assert re.match(r"warning: .* the time ran out", err)
    assert Path("t.jsonl").exists()
    assert report("b.json")["verdict"] in out
    assert "original on cuda did not run" in out
    total = 2.5 * len(report("b.json")["profile"])
    assert re.search(rf"total .* launch(es)? +{total:.1f} ", out)
    assert "onnxopt" in Path("b.html").read_text()


def test_the_demo_network_is_one_region_with_lively_results():
    model = demo_model()
    onnx.checker.check_model(model, full_check=True)
    inspection = onnxopt.inspect(model)
    assert (inspection.full_gpu, len(inspection.regions)) == (True, 1)
    validation = onnxopt.validate(model, onnxopt.optimize(model, arch=()))
    assert (validation.failures, validation.default_differs) == ((), False)
    weights = [t for t in model.graph.initializer if t.data_type == onnx.TensorProto.INT8]
    largest = max(np.abs(onnx.numpy_helper.to_array(tensor)).max() for tensor in weights)
    assert 2 * 255 * int(largest) < 2**15  # so it saturates on no CPU
    assert (validation.outputs[0].constant, validation.outputs[0].saturated_share) == (False, 0)


@pytest.mark.slow
def test_demo(run):
    done = run("onnxopt demo --arch sm_90 --keep new/kept --json demo.json")
    assert (done.status, report("demo.json")["validation"]["passed"]) == (0, True)
    assert (report("demo.json")["bench"] is not None) == bool(gpus())
    assert onnxopt.inspect("new/kept/demo.fast.onnx").optimized
