"""Time a decoder's steps in greedy generation. The KV cache grows, so no shape comes twice.

The decoder has Optimum's inputs. Its outputs are the logits, and then its cache in the order of the
inputs.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from benchmarks.catalog import Decoder
from onnxopt.benchmark import providers
from onnxopt.benchmark.report import Provider, Timing
from onnxopt.benchmark.timing import Opener, as_unavailable, latency_of, nodes_on_cpu
from onnxopt.custom_ops.devices.cuda_device import CudaDevice
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import OnnxOptError
from onnxopt.models.model_files import Model
from onnxopt.models.regions import restore
from onnxopt.samples.generated import make_inputs

_WARM_UP_STEPS = 3
_CACHE_RANK, _TOKEN_AXIS = 4, 2  # batch, heads, tokens, head size

Feeds = dict[str, Array]


def step_feeds(model: Model, batch: int, cached: int) -> Feeds:
    """Return the inputs for one new token, after a seeded cache of `cached`."""
    return make_inputs(restore(model), batch=batch, extent=cached + 1, new_tokens=1)


def _token_feeds(tokens: Array, cached: int) -> Feeds:
    return {
        "input_ids": tokens.reshape(-1, 1),
        "attention_mask": np.ones((len(tokens), cached + 1), np.int64),
        "position_ids": np.full((len(tokens), 1), cached),
    }


class _Generation:
    """Steps on NumPy arrays. Each feeds the likeliest tokens of the one before."""

    def __init__(self, session: ort.InferenceSession, feeds: Mapping[str, Array]) -> None:
        self._session = session
        self._past = {name: x for name, x in feeds.items() if x.ndim == _CACHE_RANK}
        self._tokens = {name: x for name, x in feeds.items() if name not in self._past}
        self._cached = next(iter(self._past.values())).shape[_TOKEN_AXIS]
        self.run_seconds: list[float] = []  # of the session's runs alone
        self.step_seconds: list[float] = []

    def step(self) -> Array:
        """Add one token to each sequence, and return its logits."""
        start = time.perf_counter()
        logits = self._run()
        self._cached += 1
        following = _token_feeds(logits[:, -1].argmax(-1), self._cached)
        self._tokens = {name: following[name] for name in self._tokens}
        self.step_seconds.append(time.perf_counter() - start)
        return logits

    def _run(self) -> Array:
        start = time.perf_counter()
        logits, *present = self._session.run(None, self._tokens | self._past)
        self.run_seconds.append(time.perf_counter() - start)
        self._past = dict(zip(self._past, present, strict=True))
        return np.asarray(logits)


@dataclass(frozen=True)
class _Cache:
    """One of the cache's tensors. Its two buffers take turns as the past and the present."""

    past: str
    present: str
    first: Array
    addresses: tuple[int, int]

    def shape(self, cached: int) -> list[int]:
        batch, heads, _, depth = self.first.shape
        return [batch, heads, cached, depth]


class _BoundGeneration(_Generation):
    """The same, with a cache that never leaves the GPU. Only tokens and logits are copied."""

    def __init__(
        self,
        session: ort.InferenceSession,
        feeds: Mapping[str, Array],
        size: Decoder,
        device: CudaDevice,
        cleanup: contextlib.ExitStack,
    ) -> None:
        super().__init__(session, feeds)

        def allocate(length: int) -> int:
            address = device.allocate(length)
            cleanup.callback(device.free, address)
            return address

        logits, *presents = session.get_outputs()
        batch, longest = len(feeds["input_ids"]), self._cached + _WARM_UP_STEPS + size.cached
        self._device, self._binding = device, session.io_binding()
        self._token_addresses = {name: allocate(8 * batch * longest) for name in self._tokens}
        self._caches = []
        for (past, first), present in zip(self._past.items(), presents, strict=True):
            length = first.nbytes // self._cached * longest
            cache = _Cache(past, present.name, first, (allocate(length), allocate(length)))
            device.write(cache.addresses[self._cached % 2], _bytes(first))
            self._caches.append(cache)
        self._logits_shape = [batch, 1, size.words]
        self._logits_bytes = 4 * math.prod(self._logits_shape)
        self._logits = allocate(self._logits_bytes)
        self._place = ("cuda", device.gpu.index)
        self._binding.bind_output(
            logits.name, *self._place, np.float32, self._logits_shape, self._logits
        )

    def _run(self) -> Array:
        binding, place, cached = self._binding, self._place, self._cached
        for name, x in self._tokens.items():
            self._device.write(self._token_addresses[name], _bytes(x))
            binding.bind_input(name, *place, np.int64, list(x.shape), self._token_addresses[name])
        for cache in self._caches:
            dtype, addresses = cache.first.dtype.type, cache.addresses
            past, present = addresses[cached % 2], addresses[(cached + 1) % 2]
            binding.bind_input(cache.past, *place, dtype, cache.shape(cached), past)
            binding.bind_output(cache.present, *place, dtype, cache.shape(cached + 1), present)
        start = time.perf_counter()
        self._session.run_with_iobinding(binding)  # every provider waits for its stream
        self.run_seconds.append(time.perf_counter() - start)
        logits = self._device.read(self._logits, self._logits_bytes)
        return logits.view(np.float32).reshape(self._logits_shape)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def time_steps(
    model: Model, provider: Provider, batch: int, size: Decoder, open_ours: Opener
) -> Timing:
    """Time the steps in which the cache grows from half of `size.cached` to one and a half times.

    The time in place is that of a run. That with transfers is the whole step's: binding, copying
    the tokens and the logits, and choosing the next tokens. Raises UnavailableError where the
    provider cannot run the model.
    """
    feeds = step_feeds(model, batch, size.cached // 2 - _WARM_UP_STEPS)
    with as_unavailable(), CudaDevice() as device, contextlib.ExitStack() as cleanup:
        free, start = device.free_memory(), time.perf_counter()
        is_ours = provider == "onnxopt"
        session = open_ours(model) if is_ours else providers.open_stock(model, provider, (), {})
        startup = time.perf_counter() - start
        cpu_nodes = nodes_on_cpu(session, provider)
        generation = plain = _Generation(session, feeds)
        if provider != "cpu":
            generation = _BoundGeneration(session, feeds, size, device, cleanup)
        first_logits = [generation.step() for _ in range(_WARM_UP_STEPS)]
        for _ in range(size.cached):
            generation.step()
        used = None if provider == "cpu" else max(free - device.free_memory(), 0)
        if is_ours and not all(np.array_equal(x, plain.step()) for x in first_logits):
            raise OnnxOptError("steps on device memory gave other logits than plain runs")
    runs, whole = (
        latency_of(seconds[_WARM_UP_STEPS:])
        for seconds in (generation.run_seconds, generation.step_seconds)
    )
    first_step = generation.step_seconds[0]
    return Timing(provider, (), runs, whole, 1000 * startup, 1000 * first_step, used, cpu_nodes)
