"""Time torch.compile at its best: fp16, frozen, channels last, in one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._inductor.config

from benchmarks import exporting
from benchmarks.catalog import DECODERS
from benchmarks.gpu_check.job import wait_for_turn
from onnxopt.benchmark.report import Latency
from onnxopt.benchmark.timing import measure
from onnxopt.custom_ops.ir.tensor import Array


def compiled(model: Any, before_first_run: Callable[[], None]) -> Any:
    """Return `model` from float32 or token ids to float32. Call it under `torch.no_grad`.

    Compiling takes a minute and hardly uses the GPU. Only the first run has cuDNN pick its
    algorithms and Inductor its tiles, and `before_first_run` is called between the two. That
    happens once for each graph: an LSTM is left to cuDNN, and splits the model.
    """
    torch.backends.cudnn.benchmark = True
    torch._inductor.config.freezing = True  # the tracer reads it too, so it is no mere option
    model = model.half().to(memory_format=torch.channels_last)

    def narrowed(x: Any) -> Any:
        is_image = x.dtype == torch.float32
        return x.half().contiguous(memory_format=torch.channels_last) if is_image else x

    def forward(*inputs: Any) -> Any:
        outputs = model(*map(narrowed, inputs))
        return (outputs[0].float(), *outputs[1:]) if isinstance(outputs, tuple) else outputs.float()

    def backend(graph: Any, examples: list[Any]) -> Any:
        function = torch._inductor.compile(graph, examples)
        before_first_run()
        return function

    return torch.compile(forward, backend=backend, dynamic=False)


def eager(name: str) -> Callable[[Mapping[str, Array]], object]:
    """Return the fp16 model from NumPy to NumPy. Uncompiled, it takes any shape with no pause."""
    model = exporting.network(name).half().cuda()
    return lambda feeds: model(*(torch.from_numpy(x).cuda() for x in feeds.values())).cpu().numpy()


def time_network(name: str, batch: int, seconds: float, *, max_autotune: bool) -> Latency:
    """Compile beside other jobs, unless compiling times kernels too, and do the rest alone.

    A decoder repeats its middle step, as a static KV cache would let it replay one graph.
    """
    model = exporting.network(name)
    if max_autotune:
        torch._inductor.config.max_autotune = True
        torch._inductor.config.coordinate_descent_tuning = True
        wait_for_turn()
    run = compiled(model.cuda(), (lambda: None) if max_autotune else wait_for_turn)
    inputs = [x.cuda() for x in exporting.samples(name, batch).values()]
    if name in DECODERS:
        inputs = [x.half() if x.is_floating_point() else x for x in inputs]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(3):
                run(*inputs)
        with torch.cuda.graph(graph, stream=stream):
            run(*inputs)

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return measure(replay, seconds)
