"""What a server sees: the time to its first result, and text that arrives in ever new shapes."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from benchmarks import traffic
from benchmarks.catalog import ENCODERS
from benchmarks.gpu_check.first_result import seconds_to_first_result
from benchmarks.gpu_check.job import Job, Stop, wait_for_turn
from benchmarks.gpu_check.network_jobs import FUSED, Network, load_cuda_libraries
from onnxopt.benchmark import providers
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import UnavailableError
from onnxopt.models.model_files import Model, load
from onnxopt.runtime import open_optimized
from onnxopt.samples.declared import required_inputs
from onnxopt.samples.generated import make_inputs
from onnxopt.support.isolation import IsolatedProcess

OURS, STOCK, EAGER = CONTENDERS = ("onnxopt", "fp16 on cuda", "PyTorch fp16, eager")
PATTERN = "batches of 1 to 32"
_RUNS_FOR_EACH_SECOND = 2000  # of `--seconds`
_FEWEST_RUNS = 2


def starting(network: Network) -> Job:
    """Time `onnxopt.session` on the original file: with empty caches, and again with full ones."""
    work = functools.partial(_time_starts, network)
    return Job(f"{network.title}/start", work, network.timeout, (network.exporting(),))


def takes_text(network: Network) -> bool:
    """Tell whether `serving_traffic` applies."""
    return network.name in ENCODERS and ENCODERS[network.name].kind == "bert"


def serving_traffic(network: Network, contender: str) -> Job:
    """Time each run of the same mixed traffic, from NumPy arrays to NumPy arrays."""
    name = f"{network.title if contender == OURS else network.name}/traffic/{contender}"
    need = network.optimizing(FUSED) if contender == OURS else network.exporting()
    return Job(name, functools.partial(_time_traffic, network, contender), network.timeout, (need,))


def _time_starts(network: Network) -> dict[str, float]:
    path = network.file("int8")
    feeds, seconds = network.feeds(load(path), 1), {}
    wait_for_turn()
    with tempfile.TemporaryDirectory() as caches:
        for start in ("cold", "warm"):
            with IsolatedProcess({"XDG_CACHE_HOME": caches, "TRITON_CACHE_DIR": caches}) as process:
                seconds[start] = process.call(seconds_to_first_result, str(path), feeds)
    return seconds


def _time_traffic(network: Network, contender: str) -> dict[str, float]:
    model = load(network.file({OURS: FUSED, STOCK: "fp16", EAGER: "int8"}[contender]))
    runs = max(int(_RUNS_FOR_EACH_SECOND * network.seconds), _FEWEST_RUNS)
    requests = [_request(model, shape) for shape in traffic.shapes(PATTERN, runs)]
    run = _runner(network, contender, model)
    wait_for_turn()
    run(_request(model, (1, 1)))  # loads the code, at a shape that the traffic does not have
    median, p99 = np.percentile(_milliseconds(run, requests), [50, 99])
    return {"median_ms": float(median), "p99_ms": float(p99)}


def _request(model: Model, shape: tuple[int, int]) -> dict[str, Array]:
    return make_inputs(model, shape={value.name: shape for value in required_inputs(model)})


def _runner(
    network: Network, contender: str, model: Model
) -> Callable[[Mapping[str, Array]], object]:
    if contender == EAGER:
        from benchmarks.gpu_check import torch_baseline

        return torch_baseline.eager(network.name)
    if contender == OURS:
        return functools.partial(open_optimized(model).run, None)
    load_cuda_libraries("cuda")
    try:
        providers.require("cuda")
    except UnavailableError as error:
        raise Stop("skipped", str(error)) from error
    return functools.partial(providers.open_stock(model, "cuda", (), {}).run, None)


def _milliseconds(
    run: Callable[[Mapping[str, Array]], object], requests: Sequence[Mapping[str, Array]]
) -> list[float]:
    times = []
    for feeds in requests:
        start = time.perf_counter()
        run(feeds)
        times.append(1000 * (time.perf_counter() - start))
    return times
