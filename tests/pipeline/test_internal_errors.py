"""A bug in any stage costs speed and gives a warning. The model still works."""

import errno

import numpy as np
import pytest

import onnxopt
from onnxopt.errors import OnnxOptError, UnavailableError
from onnxopt.models.model_files import Model
from onnxopt.passes.refusal import InternalErrorWarning
from onnxopt.pipeline import analysis, inspection, optimizer
from tests.passes.checks import assert_same_bits, build, run_stock


def two_regions(b):
    def layer(x):
        return b.q(b.MatMul(b.dq(x), b.dq(b.random(np.uint8, (8, 8)), 0.002)))

    return layer(b.q(b.Asinh(b.dq(layer(b.input(np.uint8, (3, 8)))))))


def break_(monkeypatch, module, name, error, when=lambda *arguments: True):
    right = getattr(module, name)

    def wrong(*arguments, **options):
        if when(*arguments):
            raise error
        return right(*arguments, **options)

    monkeypatch.setattr(module, name, wrong)


STAGES = [
    (analysis, "inlined", KeyError("a typo")),
    (analysis, "translate", KeyError("a typo")),
    (analysis, "partition", AssertionError("a typo")),
    (analysis, "fusion_passes", RecursionError("a typo")),
    (optimizer, "lower", KeyError("a typo")),
    (optimizer, "_compiled", OnnxOptError("Triton failed:\nTraceback\na typo")),
    (optimizer, "package", StopIteration("a typo")),
]


@pytest.mark.parametrize(("module", "name", "error"), STAGES, ids=[s[1] for s in STAGES])
def test_a_bug_in_a_stage_leaves_the_original(monkeypatch, module, name, error):
    model, _ = build(two_regions)
    break_(monkeypatch, module, name, error)
    with pytest.warns(InternalErrorWarning, match="a typo"):
        found = analysis.analyze(Model(model))
        result = optimizer.optimize_analysis(found, optimizer.Settings(arch=()))
    report = result.inspect()
    assert result.model.proto == model and not report.regions
    assert report.causes[0].code == "internal error" and "Please report" in report.advice[0]
    assert [node.op_type for node in report.stock].count("MatMul") == 2
    with pytest.raises(InternalErrorWarning):  # in every test that does not expect it
        onnxopt.optimize(model, arch=())


def test_only_the_region_with_the_bug_falls_back(monkeypatch):
    model, feeds = build(two_regions)

    def is_first(region, *_):
        return region.inputs[0].name == "x0"

    with monkeypatch.context() as broken, pytest.warns(InternalErrorWarning):
        for module in (optimizer, inspection):
            break_(broken, module, "lower", KeyError("a typo"), is_first)
        optimized, planned = onnxopt.optimize(model, arch=()), onnxopt.inspect(model)
    assert len(planned.regions) == len(onnxopt.inspect(optimized).regions) == 1
    assert "internal error in lowering (KeyError" in planned.causes[0].reason
    assert_same_bits(onnxopt.interpret(optimized, feeds), run_stock(model, feeds))
    assert_same_bits(run_stock(optimized, feeds), run_stock(model, feeds))


def test_a_bug_in_the_report_costs_only_its_figures(monkeypatch):
    break_(monkeypatch, inspection, "Causes", KeyError("a typo"))
    with pytest.warns(InternalErrorWarning):
        report = onnxopt.inspect(build(two_regions)[0])
    assert (len(report.regions), report.outlook) == (2, "unknown")
    assert "internal error in the report" in report.verdict
    assert "Asinh" in [node.op_type for node in report.stock]


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize(("module", "name"), [(analysis, "translate"), (optimizer, "_compiled")])
def test_a_machine_that_ran_out_is_no_bug(monkeypatch, module, name, error):
    break_(monkeypatch, module, name, error)
    with pytest.raises(UnavailableError):
        onnxopt.optimize(build(two_regions)[0], arch=())
