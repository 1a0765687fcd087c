"""The tables show no figure that the results do not bear out."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.gpu_check import network_jobs
from benchmarks.gpu_check.job import Outcome
from benchmarks.gpu_check.network_jobs import DEPENDENT, FUSED, ORDINARY, UNFUSED, Network, Row
from benchmarks.gpu_check.tables import Tables
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule
from onnxopt.custom_ops.tuning.alternatives import Comparison
from onnxopt.support import records
from tests.builders import GraphBuilder

ROW = Row(Network("net", Path(), "qdq", (1,), False, 0, 1), 1)


def timing(milliseconds):
    return {"resident": {"median_ms": milliseconds}, "device_bytes": 5e6}


def tables(*changes):
    values = [
        (ROW.validating(FUSED), {"passed": True}),
        (ROW.validating(UNFUSED), {"passed": True}),
        (ROW.timing(FUSED, DEPENDENT), {"timing": timing(0.25), "original": "o", "outputs": "a"}),
        (ROW.timing(UNFUSED, ORDINARY), {"timing": timing(0.5), "original": "o", "outputs": "a"}),
        (ROW.baseline("fp16", "cuda"), timing(1.0)),
        (ROW.torch_compile(), {"median_ms": 0.2}),
    ]
    outcomes = {job.name: Outcome("passed", value=value) for job, value in values}
    return Tables([ROW], outcomes | {job.name: outcome for job, outcome in changes})


def test_each_kernel_has_a_line_whatever_became_of_it():
    step = {"rule": "float", "elements": 1500, "different": 7}
    outcomes = {
        "kernel/softmax": Outcome("passed", value={"kernels": [step]}),
        "kernel/conv": Outcome("failed", "not done after 1 s"),
    }
    text = Tables([], outcomes).kernels()
    assert "| conv | failed |  | 0 | 0 |\n| softmax | passed | float | 1,500 | 7 |" in text


def test_baselines_and_variants_stand_beside_our_time():
    assert "| net | 1 | passed | 0.250 | 5 | 0.200 (0.80x) | 1.000 (4.00x) |" in tables().networks()
    assert "| fused, dependent launch | unfused, ordinary launch |" in tables().variants()
    assert "| net | 1 | 0.250 | 0.500 |" in tables().variants()


def test_a_model_that_fails_validation_has_no_time():
    text = tables((ROW.validating(FUSED), Outcome("failed", "a | b\nc"))).summary()
    assert "0.250" not in text
    assert "| net | 1 | failed | 0.200 | 1.000 |" in text
    assert r"| a \| b c |" in text


def test_a_large_batch_is_marked_until_it_is_validated_and_has_no_time_if_that_fails():
    large = Row(ROW.network, 128)

    def text(smallest="passed", validation=None):
        timed = {"timing": timing(2.5), "original": "o", "outputs": "a"}
        outcomes = {
            ROW.validating(FUSED).name: Outcome(smallest, value={"passed": True}),
            large.timing(FUSED, DEPENDENT).name: Outcome("passed", value=timed),
        }
        if validation:
            outcomes[large.validating(FUSED).name] = Outcome(validation, value={"passed": True})
        return Tables([large], outcomes).networks()

    assert "| pending | 2.500 |" in text()
    assert "| passed | 2.500 |" in text(validation="passed")
    assert "2.500" not in text(validation="failed") + text(smallest="failed")


def test_variants_that_give_different_outputs_fail():
    other = Outcome("passed", value={"timing": timing(0.3), "original": "o", "outputs": "b"})
    found = tables((ROW.timing(FUSED, ORDINARY), other))
    assert found.disagreements() == [ROW]
    assert "0.250" not in found.summary()
    assert "the variants give different outputs" in found.summary()
    other.value["original"] = "exported again"
    assert found.disagreements() == []


def targets(row, baselines):
    """The lines of the table, for a time of 2 ms. `baselines` has the outcomes of other jobs."""
    ours = {"timing": timing(2), "original": "o", "outputs": "a"}
    outcomes = {
        row.smallest.validating(FUSED): Outcome("passed", value={"passed": True}),
        row.timing(FUSED, DEPENDENT): Outcome("passed", value=ours),
        **baselines,
    }
    table = Tables([row], {job.name: outcome for job, outcome in outcomes.items()}).targets()
    return [line for line in table.splitlines() if line.startswith(f"| {row.network.name}")]


def against_target(int8_format, baselines):
    row = Row(Network("bert-base", Path(), int8_format, (1,), False, 0, 1), 1)
    jobs = {row.baseline(*name.split(" on ")): time for name, time in baselines.items()}
    (line,) = targets(row, {job: Outcome("passed", value=timing(t)) for job, t in jobs.items()})
    return line


def test_without_stock_cuda_a_transformer_is_judged_against_the_faster_torch_compile():
    row = Row(Network("bert-base", Path(), "qdq", (1,), False, 0, 1), 1)
    outcomes = {
        row.baseline("fp16", "cuda"): Outcome("skipped", "no CUDAExecutionProvider"),
        row.torch_compile(): Outcome("passed", value={"median_ms": 4}),
    }
    assert targets(row, outcomes) == [
        "| bert-base qdq | 1 | torch.compile fp16 (no stock CUDA here) | 2.00x | 1.5x | yes |"
    ]
    outcomes[row.torch_compile(max_autotune=True)] = Outcome("passed", value={"median_ms": 2.5})
    (line,) = targets(row, outcomes)
    assert line.endswith("max-autotune (no stock CUDA here) | 1.25x | 1.5x | no |")


@pytest.mark.parametrize("name", ["gpt2", "crnn"])
def test_a_sequential_network_has_a_target_over_its_own_file_and_one_over_fp16(name):
    row = Row(Network(name, Path(), "dynamic"), 1)
    times = {("int8", "cpu"): 12, ("int8", "cuda"): 11, ("fp16", "cuda"): 1.9}
    outcomes = {row.baseline(*key): Outcome("passed", value=timing(t)) for key, t in times.items()}
    assert targets(row, outcomes) == [
        f"| {name} dynamic | 1 | int8 on cuda | 5.50x | 5x | yes |",
        f"| {name} dynamic | 1 | fp16 on cuda | 0.95x | 1x | no |",
    ]


def test_a_cnn_has_a_target_over_each_baseline():
    row = Row(Network("resnet50", Path(), "qoperator", (1, 128), False, 0, 1), 128)
    outcomes = {
        row.baseline("fp16", "cuda"): Outcome("passed", value=timing(11)),
        row.torch_compile(): Outcome("passed", value={"median_ms": 5}),
    }
    assert targets(row, outcomes) == [
        "| resnet50 | 128 | fp16 on cuda | 5.50x | 6x | no |",
        "| resnet50 | 128 | torch.compile fp16 | 2.50x | 2.5x | yes |",
    ]


@pytest.mark.parametrize(
    ("int8_format", "baselines", "cells"),
    [
        ("qdq", {"fp16 on cuda": 3, "int8 on cpu": 1}, "fp16 on cuda | 1.50x | 1.5x | yes"),
        ("qdq", {"fp16 on cuda": 2.9}, "fp16 on cuda | 1.45x | 1.5x | no"),
        ("qdq", {}, "1.5x | unknown: no time for fp16 on cuda"),
        ("dynamic", {"int8 on cpu": 90, "int8 on cuda": 18}, "int8 on cuda | 9.00x | 10x | no"),
        ("dynamic", {"int8 on cpu": 30, "int8 on cuda": 40}, "int8 on cpu | 15.00x | 10x | yes"),
        ("dynamic", {"int8 on cpu": 30}, "15.00x | 10x | unknown: no time for int8 on cuda"),
    ],
)
def test_a_transformer_meets_its_target_only_against_its_fastest_baseline(
    int8_format, baselines, cells
):
    assert against_target(int8_format, baselines).endswith(f"| {cells} |")


def test_each_launch_gets_its_own_estimate():
    launches = [
        {"position": n, "kernel": "conv", "tile": [], "nodes": [], "microseconds": time}
        for n, time in ((1, 8.0), (0, 2.0))
    ]
    estimates = [{"estimate": 3.0}, {"estimate": 8.0}]
    found = tables(
        (ROW.profiling(), Outcome("passed", value={"launches": launches})),
        (ROW.estimating(), Outcome("passed", value=estimates)),
    )
    assert "| 8.0 | 8.0 |\n| 0 | conv |  |  | 2.0 | 3.0 |" in found.launches()
    assert "| net | 1 | 2 | 10.0 | 11.0 | 25% |" in found.profiles()


def test_each_alternative_stands_beside_its_default(tmp_path, monkeypatch):
    """The tuner's tests time real layers on the mock driver."""

    def timed(region, hint):
        assert region.ops and set(hint.values()) == {3}
        default, other = (Schedule("conv", rows, 32, 32) for rows in (64, 16))
        return [Comparison("a layer", default, other, 2.0, 3.0)]

    monkeypatch.setattr(network_jobs, "time_alternatives", timed)
    monkeypatch.setattr(network_jobs, "wait_for_turn", lambda: None)
    row, b = Row(replace(ROW.network, folder=tmp_path), 3), GraphBuilder()
    x = b.input(np.uint8, (1, 16, 1, 1), declared=["n", 16, 1, 1])
    onnx.save(b.model(b.qlinear_conv(x, 16, 16)), row.network.file("int8"))
    job = row.timing_alternatives()
    outcomes = {job.name: Outcome("passed", value=records.to_json(job.work()))}
    cells = Tables([row], outcomes).alternatives().splitlines()[-1].split(" | ")
    assert (cells[2], cells[4], cells[6]) == ("a layer", "2.0", "3.0 |")
    assert "rows=64" in cells[3] and "rows=16" in cells[5]
