"""Time one model on one provider."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from onnxopt.benchmark import providers
from onnxopt.benchmark.report import Latency, Provider, Timing
from onnxopt.custom_ops.devices.cuda_device import CudaDevice
from onnxopt.custom_ops.ir.plan import DOMAIN
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import InvalidInputError, OnnxOptError, UnavailableError, raise_machine_fault
from onnxopt.models.model_files import Model, ModelSource, load
from onnxopt.runtime import register
from onnxopt.validation.on_gpu import open_session

_GRAPH_SETTINGS = {"enable_cuda_graph", "trt_cuda_graph_enable"}
_PARTS = 5

Opener = Callable[[Model], ort.InferenceSession]  # of a session with our provider


def measure(run: Callable[[], object], seconds: float) -> Latency:
    """Time `run`, which must wait for its results, for about `seconds` and five times at least."""
    if not 0 <= seconds < math.inf:
        raise InvalidInputError(f"the time for each figure is {seconds}, expected 0 s or more")
    _sample(run, seconds / 5, 1)  # lets clocks rise and caches fill
    return latency_of(_sample(run, seconds, _PARTS))


def latency_of(seconds: Sequence[float]) -> Latency:
    """Summarize the times of five or more consecutive runs."""
    times = 1000 * np.array(seconds)
    medians = [np.median(part) for part in np.array_split(times, _PARTS)]
    median, p99 = np.percentile(times, [50, 99])
    return Latency(float(median), float(p99), float(np.ptp(medians)) / 2, len(times))


def _sample(run: Callable[[], object], seconds: float, at_least: int) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < at_least:
        run()
        times.append(time.perf_counter() - start)
    return times


def time_model(
    model: ModelSource | Model,
    provider: Provider,
    feeds: Mapping[str, Array],
    *,
    seconds: float = 1.0,
    open_ours: Opener = open_session,
) -> Timing:
    """Time `model` at the provider's best settings, spending about `seconds` on each figure.

    Raises UnavailableError, with the reason, where the provider cannot run it.
    """
    loaded = load(model)
    providers.require(provider)
    trials = _Trials(loaded, provider, feeds, seconds, open_ours)
    if provider == "cpu":
        return trials.on_cpu()
    if provider == "onnxopt":
        register()
    plain, *others = providers.settings_to_try(loaded, provider)
    with CudaDevice() as device:
        best = trials.on_gpu(device, plain)
        for settings in others:
            # A CUDA graph, for one, is refused where a node runs on the CPU.
            with contextlib.suppress(UnavailableError):
                best = trials.on_gpu(device, settings, best)
    return best


@contextlib.contextmanager
def as_unavailable() -> Iterator[None]:
    """Take an error of ONNX Runtime's to mean that the provider cannot run the model."""
    try:
        yield
    except OnnxOptError:
        raise
    except Exception as error:  # the runtime's exceptions share no narrower base
        raise_machine_fault(error)
        raise UnavailableError(" ".join(str(error).split())) from error


def nodes_on_cpu(session: ort.InferenceSession, provider: Provider) -> int:
    """Count them. Raises UnavailableError if a stock provider for the GPU takes no node at all."""
    placed = Counter(
        part.ep_name
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
        if not node.op_type.startswith("Memcpy")
    )
    if provider in ("cuda", "tensorrt"):
        name = providers.STOCK_PROVIDERS[provider][0]
        if not placed[name]:
            raise UnavailableError(f"{name} takes no node of this model")
    return placed[providers.CPU]


class _Trials:
    """Sessions for one model, provider and input, each with other settings."""

    def __init__(
        self,
        model: Model,
        provider: Provider,
        feeds: Mapping[str, Array],
        seconds: float,
        open_ours: Opener,
    ) -> None:
        self.open_ours = open_ours
        self.model, self.provider, self.seconds = model, provider, seconds
        self.feeds = {name: np.asarray(array, order="C") for name, array in feeds.items()}
        self.results: list[Array] = []  # of the latest plain run

    def on_cpu(self) -> Timing:
        with as_unavailable():
            session, startup, cpu_nodes = self._open(())
            (first_run,) = _sample(lambda: session.run(None, self.feeds), 0, 1)
            latency = measure(lambda: session.run(None, self.feeds), self.seconds)
        return Timing("cpu", (), latency, latency, startup, 1000 * first_run, None, cpu_nodes)

    def on_gpu(
        self, device: CudaDevice, settings: tuple[str, ...], best: Timing | None = None
    ) -> Timing:
        """Return the timing with `settings`, or `best` if that is faster."""
        gc.collect()  # an earlier session must have given its memory back
        free = device.free_memory()
        with as_unavailable(), contextlib.ExitStack() as cleanup:
            session, startup, cpu_nodes = self._open(settings)

            def plain_run() -> None:
                self.results = session.run(None, self.feeds)

            def bind() -> _Binding:
                return _Binding(session, device, self.feeds, self.results, cleanup)

            # A captured graph holds its addresses, so it can only be fed through bound memory.
            binding = bind() if _GRAPH_SETTINGS.intersection(settings) else None
            with_transfers = binding.run_with_transfers if binding else plain_run
            (first_run,) = _sample(with_transfers, 0, 1)
            used = max(free - device.free_memory(), 0)
            binding = binding or bind()
            resident = measure(binding.run, self.seconds)
            if best and best.resident.median_ms <= resident.median_ms:
                return best
            if all(node.domain == DOMAIN for node in self.model.proto.graph.node):
                binding.check()
            total = measure(with_transfers, self.seconds)
        return Timing(
            self.provider, settings, resident, total, startup, 1000 * first_run, used, cpu_nodes
        )

    def _open(self, settings: Sequence[str]) -> tuple[ort.InferenceSession, float, int]:
        """Return a session, the milliseconds that it took, and its nodes on the CPU."""
        start = time.perf_counter()
        if self.provider == "onnxopt":
            session = self.open_ours(self.model)
        else:
            session = providers.open_stock(self.model, self.provider, settings, self.feeds)
        startup = 1000 * (time.perf_counter() - start)
        return session, startup, nodes_on_cpu(session, self.provider)


class _Binding:
    """A session whose inputs and outputs are in device memory."""

    def __init__(
        self,
        session: ort.InferenceSession,
        device: CudaDevice,
        feeds: Mapping[str, Array],
        results: Sequence[Array],
        cleanup: contextlib.ExitStack,
    ) -> None:
        binding = session.io_binding()

        def place(bind: Callable[..., None], name: str, array: Array) -> tuple[int, Array]:
            address = device.allocate(array.nbytes)
            cleanup.callback(device.free, address)
            bind(name, "cuda", device.gpu.index, array.dtype.type, list(array.shape), address)
            return address, array.reshape(-1).view(np.uint8)

        self._device = device
        self._inputs = [place(binding.bind_input, name, array) for name, array in feeds.items()]
        self._outputs = [
            place(binding.bind_output, output.name, array)
            for output, array in zip(session.get_outputs(), results, strict=True)
        ]
        # Every provider waits for its stream before a run returns.
        self.run = functools.partial(session.run_with_iobinding, binding)
        self._upload()

    def run_with_transfers(self) -> None:
        self._upload()
        self.run()
        self._download()

    def check(self) -> None:
        """Raise unless the runs that were timed gave the results of a plain run."""
        for found, (_, expected) in zip(self._download(), self._outputs, strict=True):
            if not np.array_equal(found, expected):
                raise OnnxOptError("a run on device memory gave other results than a plain run")

    def _upload(self) -> None:
        for address, data in self._inputs:
            self._device.write(address, data)

    def _download(self) -> list[Array]:
        return [self._device.read(address, data.size) for address, data in self._outputs]
