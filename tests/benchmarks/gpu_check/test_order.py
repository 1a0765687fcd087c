"""The first minutes on a GPU give the headline figure, and check the provider."""

from pathlib import Path

import pytest

from benchmarks.gpu_check import order, suite
from benchmarks.gpu_check.job import ROOT, Outcome
from benchmarks.gpu_check.network_jobs import Network, Row

NETWORKS = {"resnet50": "qoperator", "rexnet_100": "qoperator", "bert-base": "qdq"}
NETWORKS |= {"gpt2": "dynamic", "crnn": "dynamic"}
ROWS = [
    Row(Network(name, Path(), int8_format, (1, 8), False, 0, 1), batch)
    for name, int8_format in NETWORKS.items()
    for batch in (1, 8)
]
PROVIDER_TEST = "tests/custom_ops/provider/test_gpu.py::test_one"
LISTED = {suite.COLLECT: Outcome("passed", value={"tests/test_other.py::t": 0, PROVIDER_TEST: 0})}


def rounds(parts=order.PARTS):
    """The names of the jobs that each round adds."""
    seen, result = set(), []
    for jobs in order.rounds({*parts}, ROWS, LISTED, 1):
        result.append({job.name for job in jobs} - seen)
        seen |= result[-1]
    return result


@pytest.mark.parametrize("has_stock_cuda", [False, True])
def test_the_first_network_waits_for_no_other_and_for_no_torch(has_stock_cuda, monkeypatch):
    monkeypatch.setattr(order.providers, "is_installed", lambda provider: has_stock_cuda)
    kernels, first, second, *_, last = rounds()
    assert "kernel/conv" in kernels
    assert (ROOT / PROVIDER_TEST.partition("::")[0]).is_file()
    figures = ["time fused, dependent launch", "time fused, ordinary launch", "fp16 on cuda"]
    assert first == {
        "resnet50/batch 1/validate fused",
        *(f"resnet50/batch {batch}/{figure}" for batch in (1, 8) for figure in figures),
    }
    torch = [f"resnet50/batch {batch}/torch.compile fp16" for batch in (1, 8)]
    assert second == {f"test/{PROVIDER_TEST}", *(() if has_stock_cuda else torch)}
    assert len(last) == len(ROWS) and all("max-autotune" in name for name in last)


def test_no_other_network_waits_for_the_decoder_or_the_crnn():
    timed = [{name.split()[0].split("/")[0] for name in names} for names in rounds(["networks"])]
    groups = [{"resnet50"}, {"rexnet_100"}, {"bert-base"}, {"gpt2", "crnn"}]
    assert list(filter(None, timed))[:4] == groups


def test_the_parts_together_are_the_whole_and_each_has_jobs():
    by_part = [set().union(*rounds([part])) for part in order.PARTS]
    assert all(by_part)
    assert set().union(*by_part) == set().union(*rounds())
