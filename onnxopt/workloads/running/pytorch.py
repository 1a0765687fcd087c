"""PyTorch, where it is installed, as an oracle for its own operators and as a baseline."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxopt.benchmark.report import Latency
from onnxopt.benchmark.timing import measure
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import UnavailableError
from onnxopt.workloads.building import geometry
from onnxopt.workloads.building.aten_elementwise import ATEN_ELEMENTWISE
from onnxopt.workloads.building.aten_embedding import ATEN_EMBEDDING, INT8_TABLE_SCALE
from onnxopt.workloads.building.aten_int8 import ATEN_INT8
from onnxopt.workloads.building.data import generate
from onnxopt.workloads.building.graph import Graph
from onnxopt.workloads.building.operators import OPERATORS
from onnxopt.workloads.case import Call

# PyTorch's formulas for these differ from ONNX's, which shows where terms near 1 cancel.
_CANCELLING = ("aten.hardswish", "aten.hardsigmoid", "aten.sigmoid", "aten.silu", "aten.tanh")
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


@functools.cache
def is_installed() -> bool:
    """Tell whether PyTorch loads, which a clash of CUDA libraries can prevent."""
    try:
        importlib.import_module("torch")
    except (ImportError, OSError):
        return False
    return True


def is_oracle(calls: Sequence[Call]) -> bool:
    """Tell whether PyTorch computes just what the case does. In a chain it rounds more often."""
    return len(calls) == 1 and calls[0].op in ATEN_ELEMENTWISE | ATEN_EMBEDDING


def is_baseline(calls: Sequence[Call]) -> bool:
    """Tell whether PyTorch has the case's operators, in float16 where they are int8."""
    first, *rest = calls
    if first.op == "QLinearConv":
        rank = len(first.inputs["x"].shape) - 2
        pads = geometry.per_axis("pads", _sizes(first, "pads"), 2 * rank)
        if first.attrs["auto_pad"] != "NOTSET" or pads[:rank] != pads[rank:]:
            return False
    elif not first.op.startswith("aten."):
        return False
    return all(call.op in ATEN_ELEMENTWISE for call in rest)


def count_mismatches(call: Call, graph: Graph, feeds: Mapping[str, Array], ours: Array) -> int:
    """Return the number of elements of `ours` that are more than a rounding from PyTorch's."""
    arguments = _arguments(call, graph, 0, feeds, "cpu")
    expected = _function(call)(arguments).numpy()
    if (expected.dtype, expected.shape) != (ours.dtype, ours.shape):
        return max(int(expected.size), 1)
    with np.errstate(all="ignore"):
        slack = np.spacing(np.minimum(np.abs(expected), np.finfo(expected.dtype).max / 2))
        slack = slack.astype(np.float32) * (4 if call.op in _CANCELLING else 1)
        if call.op in _CANCELLING:
            slack += 16 * _FLOAT32_EPSILON
        if call.op == "aten.embedding_bag":  # the two add in different orders
            magnitudes = _function(call)(arguments | {"weight": arguments["weight"].abs()})
            slack += _FLOAT32_EPSILON * call.inputs["indices"].size * magnitudes.float().numpy()
        close = np.abs(np.subtract(ours, expected, dtype=np.float32)) <= slack
    agreed = close | (ours == expected) | (np.isnan(ours) & np.isnan(expected))
    if call.op.endswith("_backward"):  # at NaN, PyTorch's vector and scalar loops disagree
        agreed |= arguments["self"].isnan().numpy()
    return int(np.size(agreed) - np.count_nonzero(agreed))


def time(
    calls: Sequence[Call], graph: Graph, feeds: Mapping[str, Array], seconds: float
) -> Latency:
    """Time a case in eager mode on the GPU. Raises UnavailableError where PyTorch cannot run it."""
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        raise UnavailableError("this build of it cannot use the GPU")
    torch.backends.cudnn.benchmark = True
    try:
        with torch.inference_mode():
            run = prepare(calls, graph, feeds, "cuda")
            wait = torch.cuda.current_stream().synchronize
            return measure(lambda: (run(), wait()), seconds)
    except RuntimeError as error:
        raise UnavailableError(str(error).partition("\n")[0]) from error
    finally:
        torch.cuda.empty_cache()


def prepare(
    calls: Sequence[Call], graph: Graph, feeds: Mapping[str, Array], device: str
) -> Callable[[], Any]:
    """Put a case's tensors on `device`, and return a function that runs it there."""
    links = [
        (
            _function(call),
            _arguments(call, graph, index, feeds, device),
            OPERATORS[call.op].left_open(call)[0].name if index else "",
        )
        for index, call in enumerate(calls)
    ]

    def run() -> Any:
        result = None
        for function, arguments, chained in links:
            result = function(arguments | {chained: result} if chained else arguments)
        return result

    return run


def _arguments(
    call: Call, graph: Graph, link: int, feeds: Mapping[str, Array], device: str
) -> dict[str, Any]:
    torch = importlib.import_module("torch")
    arguments: dict[str, Any] = dict(call.attrs)
    for parameter, described in call.inputs.items():
        name = graph.link_sources[link][parameter]
        data = feeds[name] if name in feeds else generate(name, graph.constants[name])
        tensor = torch.tensor(data, device=device)
        if call.op in ATEN_EMBEDDING and described.dtype == "int8":
            tensor = tensor.float() * INT8_TABLE_SCALE
        elif call.op in ATEN_INT8 or call.op == "QLinearConv":
            tensor = (tensor / (256**2 if described.dtype == "int32" else 256)).half()
            layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
            if layout is not None and not described.strides:  # cuDNN's faster layout
                tensor = tensor.contiguous(memory_format=layout)
        if described.strides:
            tensor = tensor.as_strided(described.shape, described.strides)
        arguments[parameter] = tensor
    if call.op == "aten.embedding_bag":
        dtype = arguments["indices"].dtype
        arguments["offsets"] = torch.tensor(arguments["offsets"], dtype=dtype, device=device)
    return arguments


def _function(call: Call) -> Callable[[Mapping[str, Any]], Any]:
    torch = importlib.import_module("torch")
    aten = torch.ops.aten
    if call.op == "QLinearConv":
        rank = len(call.inputs["x"].shape) - 2
        window = [list(_sizes(call, name)[:rank]) for name in ("strides", "pads", "dilations")]
        return lambda a: aten.convolution(
            a["x"], a["w"], a.get("B"), *window, False, [0], a["group"]
        )
    if call.op == "aten.embedding_bag":
        return lambda a: torch.nn.functional.embedding_bag(
            *(a[name] for name in ("indices", "weight", "offsets")),
            mode="sum",
            include_last_offset=a["include_last_offset"],
        )
    name = call.op.removeprefix("aten.")
    # Through `torch.ops` a call costs microseconds more, which would be counted against PyTorch.
    function = getattr(torch, name, None) or getattr(aten, name)
    names = [parameter.name for parameter in OPERATORS[call.op].parameters]
    if "alpha" in names:
        return lambda a: function(a["self"], a["other"], alpha=a["alpha"])
    return lambda a: function(*map(a.get, names))


def _sizes(call: Call, name: str) -> tuple[int, ...]:
    sizes = call.attrs[name]
    assert isinstance(sizes, tuple)
    return tuple(map(int, sizes))
