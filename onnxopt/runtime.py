"""Register the provider, and open optimized models on it. Needs neither Triton nor the passes."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_inference_collection as ort_python
from onnxruntime.capi import onnxruntime_pybind11_state as ort_native

from onnxopt.custom_ops.devices.cuda_device import driver_version
from onnxopt.custom_ops.ir.plan import DOMAIN
from onnxopt.errors import InvalidInputError, OnnxOptError, UnavailableError, raise_machine_fault
from onnxopt.models import model_files
from onnxopt.models.model_files import Model, ModelSource

PROVIDER = "OnnxOptExecutionProvider"
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_INSTALL_CUDA = "install onnxopt with its extra: `pip install '.[cuda]'`"
_LIBRARY = "onnxopt/custom_ops/libonnxopt_provider.so"
_OLDEST_ORT = (1, 30)
_DRIVER_SERIES = {12: "R525", 13: "R580"}  # the first for each major version of CUDA
_MESSAGE_START = "onnxopt: "  # of every error that the provider library reports

Providers = list[tuple[str, dict[str, object]]]

_registering = threading.Lock()


def library_path() -> Path:
    """Return the provider library, for a program in any language to register with ONNX Runtime."""
    # In a clone's root the source hides the installed package, which alone has the library.
    paths = [Path(folder, _LIBRARY) for folder in (str(Path(__file__).parents[1]), *sys.path)]
    for path in paths:
        if path.is_file():
            return path.resolve()
    raise UnavailableError(
        f"the provider library {paths[0]} is missing; install onnxopt again, or in a checkout "
        "run `python setup.py build_ext --inplace`"
    )


def get_library_path() -> str:
    """Return `library_path()` as `ort.register_execution_provider_library` takes it."""
    return str(library_path())


def get_ep_name() -> str:
    """Return the name of the execution provider."""
    return PROVIDER


def get_ep_names() -> list[str]:
    """Return the names of all the execution providers in the library."""
    return [PROVIDER]


def register() -> None:
    """Make "OnnxOptExecutionProvider" known to ONNX Runtime. Further calls do nothing.

    It succeeds with no GPU too. A session that asks for the provider then raises the reason.
    """
    with _registering:
        _refuse_absent_devices()
        if devices():
            return
        if tuple(map(int, ort.__version__.split(".")[:2])) < _OLDEST_ORT:
            raise UnavailableError(
                f"ONNX Runtime {ort.__version__} is too old; upgrade to "
                f"{_OLDEST_ORT[0]}.{_OLDEST_ORT[1]} or later"
            )
        path = library_path()
        try:
            ort.register_execution_provider_library(PROVIDER, str(path))
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise UnavailableError(f"ONNX Runtime cannot load {path}: {error}") from error


@functools.cache
def _refuse_absent_devices() -> None:
    """For a device_id that it cannot find, ONNX Runtime never calls us, and moves to the CPU."""
    normalize = getattr(ort_python, "check_and_normalize_provider_args", None)
    if normalize is None:
        return

    @functools.wraps(normalize)
    def normalize_and_check(*arguments: Any, **named: Any) -> Any:
        names, options = normalized = normalize(*arguments, **named)
        device_id = options[names.index(PROVIDER)].get("device_id", "") if PROVIDER in names else ""
        if device_id.isdecimal() and int(device_id) > 0:
            require_gpu(int(device_id))
        return normalized

    ort_python.check_and_normalize_provider_args = normalize_and_check


def devices() -> list[ort.OrtEpDevice]:
    """Return the provider's devices: one for each GPU, or one whose metadata says why not."""
    return [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]


def require_gpu(device_id: int) -> None:
    """Register the provider, and raise unless it can run on this GPU."""
    register()
    found = devices()
    if reason := found[0].ep_metadata.get("unavailable"):
        raise UnavailableError(reason)
    if device_id >= len(found):
        raise UnavailableError(
            f"there is no GPU {device_id}: device_id must be below {len(found)} on this machine"
        )


@dataclass(frozen=True)
class Placement:
    """Where a session runs."""

    device_id: int = 0
    stream: int | None = None
    dependent_launch: bool = True

    def __post_init__(self) -> None:
        for name, value in (("device_id", self.device_id), ("stream", self.stream)):
            is_natural = isinstance(value, int) and not isinstance(value, bool) and value >= 0
            if not is_natural and (name, value) != ("stream", None):
                raise InvalidInputError(f"{name} is {value!r}, expected an integer from 0 on")

    def providers(self, model: Model, cuda_options: Mapping[str, object] | None) -> Providers:
        """Return a session's providers. With no `cuda_options`, fallback nodes run on the CPU."""
        shared = _device_option(self.device_id)
        if self.stream is not None:
            # To CUDAExecutionProvider 0 means no stream, so the default stream goes by its alias.
            shared["user_compute_stream"] = self.stream or 1
        providers: Providers = []
        if cuda_options is not None:
            # TF32 would round the operands of fallback nodes to 10 bits.
            providers.append((CUDA, {"use_tf32": 0, **cuda_options, **shared}))
        if count_regions(model):
            ordinary_launches = {} if self.dependent_launch else {"dependent_launch": 0}
            providers.append((PROVIDER, shared | ordinary_launches))
        return [*providers, (CPU, {})]


def _device_option(device_id: int) -> dict[str, object]:
    """The default is left out, because ONNX Runtime logs a spurious warning for this option."""
    return {"device_id": device_id} if device_id else {}


def count_regions(model: Model) -> int:
    """Return how many nodes are ours. An original model has none."""
    return sum(node.domain == DOMAIN for node in model.proto.graph.node)


def has_fallback_nodes(model: Model) -> bool:
    """Tell whether any node is left to ONNX Runtime's own providers."""
    return count_regions(model) < len(model.proto.graph.node)


def open_optimized(
    model: ModelSource | Model,
    *,
    device_id: int = 0,
    stream: int | None = None,
    options: ort.SessionOptions | None = None,
    dependent_launch: bool = True,
) -> ort.InferenceSession:
    """Like `onnxopt.session`, but it refuses an original, so that only this file's code runs."""
    placement = Placement(device_id, stream, dependent_launch)
    loaded = model_files.load(model)
    if not count_regions(loaded):
        raise InvalidInputError(
            "the model has no region to run on the GPU; optimize it first, and if that changes "
            "nothing, `onnxopt inspect` says why"
        )
    path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    return open_session(loaded, path, placement, options)


def open_session(
    model: Model, path: str | None, placement: Placement, options: ort.SessionOptions | None
) -> ort.InferenceSession:
    """Open `model` as it is, from `path` if it has one, with every region on the GPU."""
    require_gpu(placement.device_id)
    if problem := replaced_weights(model, options):
        raise InvalidInputError(f"the {problem}; put the values in the model")
    needs_cuda = has_fallback_nodes(model)
    cuda_problem = cuda_provider_problem(placement.device_id) if needs_cuda else None
    providers = placement.providers(model, {} if needs_cuda and not cuda_problem else None)
    source, options = path or serialize(model), recording_placement(options)
    with opening():
        opened = ort.InferenceSession(source, options, providers, enable_fallback=False)
    check_placement(opened, model, cuda_problem)
    return opened


@functools.cache
def _preload_cuda_libraries() -> str:
    """Load the CUDA libraries that came as Python packages. Returns the first failure, if any."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    failure = re.search("Failed to load .*?: (.*)", printed.getvalue())
    return failure[1] if failure else ""


@functools.cache
def cuda_provider_problem(device_id: int = 0, *, needs_cudnn: bool = True) -> str | None:
    """Return why CUDAExecutionProvider does not work on this GPU and how to fix that, or None."""
    if CUDA not in ort.get_available_providers():
        return (
            f"{CUDA} is missing from this build of ONNX Runtime; "
            f"uninstall onnxruntime, and then {_INSTALL_CUDA}"
        )
    # The GPU wheel lists the provider even where the libraries that it needs are absent.
    missing_library = _preload_cuda_libraries()
    try:
        # It loads cuDNN only for the first node that needs it.
        if _runs_on_cuda("Conv(x, x)" if needs_cudnn else "Identity(x)", device_id):
            return None
        cause = missing_library or "ONNX Runtime's log says why"
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise_machine_fault(error)
        # The cause follows several lines of C++ signatures.
        found = re.search(r"\w+ failure \d+: [^;]*|cuDNN is unavailable.*", str(error))
        cause = (found[0] if found else str(error)).strip()
    return f"{CUDA} cannot start ({cause}). {_cuda_provider_advice()}"


def _tiny_model(node: str) -> bytes:
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> '
        f"probe (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y) {{y = {node}}}"
    ).SerializeToString()


def _runs_on_cuda(node: str, device_id: int) -> bool:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # the caller reports the error
    providers = [(CUDA, _device_option(device_id))]
    opened = ort.InferenceSession(_tiny_model(node), options, providers, enable_fallback=False)
    opened.run(None, {"x": np.ones([1] * 4, np.float32)})
    return CUDA in opened.get_providers()


def _cuda_provider_advice() -> str:
    driver, needed = driver_version(), int(ort.cuda_version.partition(".")[0])
    if driver is None:
        return "It needs an NVIDIA driver"
    if (supported := int(driver.partition(".")[0])) < needed:
        series = f" to {_DRIVER_SERIES[needed]} or later" if needed in _DRIVER_SERIES else ""
        return (
            f"The driver runs CUDA {driver}, and this ONNX Runtime was built for CUDA {needed}; "
            f"upgrade the driver{series}, or install an onnxruntime-gpu built for CUDA {supported}"
        )
    return f"It needs cuDNN and the libraries of CUDA {needed}; for those, {_INSTALL_CUDA}"


def serialize(model: Model) -> bytes:
    """Return the bytes from which ONNX Runtime opens a model that has no file."""
    if not model_files.fits_one_file(model):
        raise InvalidInputError("the model is over 2 GB; save it, and give the session its path")
    return model.to_bytes()


def recording_placement(options: ort.SessionOptions | None) -> ort.SessionOptions:
    """Check `options`, and add the entry that `check_placement` needs."""
    options = options or ort.SessionOptions()
    if options.has_providers():
        raise InvalidInputError("options already names providers, and `session` chooses them")
    if options.optimized_model_filepath:
        raise InvalidInputError("ONNX Runtime cannot write optimized_model_filepath with regions")
    key = "session.record_ep_graph_assignment_info"
    if config_entry(options, key) != "1":
        options.add_session_config_entry(key, "1")
    return options


def replaced_weights(model: Model, options: ort.SessionOptions | None) -> str | None:
    """Describe the problem if `options` replace an initializer that a region has compiled in."""
    if options is None:
        return None
    # SessionOptions can be neither read nor copied. But they refuse a second value for a name, and
    # a session that is never initialized holds a copy.
    profiles, options.enable_profiling = options.enable_profiling, False
    try:
        with opening():
            holder = ort_native.InferenceSession(options, _tiny_model("Identity(x)"), False, False)
    finally:
        options.enable_profiling = profiles
    graph, value = model.proto.graph, ort.OrtValue.ortvalue_from_numpy(np.zeros(1))
    read = {name for node in graph.node if node.domain == DOMAIN for name in node.input}
    constants = {tensor.name for tensor in graph.initializer} - {x.name for x in graph.input}
    for name in sorted(read & constants):
        try:
            holder.session_options.add_initializer(name, value)
            holder.session_options.add_external_initializers([name], [value])
        except (RuntimeError, ort_native.InvalidArgument):
            return f"SessionOptions replace {name!r}, which is compiled into the kernels"
    return None


def config_entry(options: ort.SessionOptions, key: str) -> str | None:
    """Return an entry of the session's configuration, or None."""
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


@contextlib.contextmanager
def opening() -> Iterator[None]:
    """Turn ONNX Runtime's errors in opening a session into ours."""
    try:
        with warnings.catch_warnings():
            # The list that ONNX Runtime checks names against may lack registered providers.
            warnings.filterwarnings("ignore", f"Specified provider '{PROVIDER}'")
            yield
    except OnnxOptError:
        raise
    except Exception as error:
        _, from_provider, message = str(error).partition(_MESSAGE_START)
        if not from_provider:
            raise_machine_fault(error)
            raise InvalidInputError(f"ONNX Runtime cannot open the model: {error}") from error
        if isinstance(error, ort_native.InvalidArgument):
            raise InvalidInputError(message.strip()) from error
        raise UnavailableError(message.strip()) from error


def check_placement(opened: ort.InferenceSession, model: Model, cuda_problem: str | None) -> None:
    """Raise if a region is not on the GPU, and warn of other nodes that are not."""
    placed = [
        (part.ep_name, node)
        for part in opened.get_provider_graph_assignment_info()
        for node in part.get_nodes()
    ]
    # A region that the provider did not get has been inlined, and would run on the CPU.
    ours = sum(provider == PROVIDER and node.domain == DOMAIN for provider, node in placed)
    if ours < count_regions(model):
        raise UnavailableError(
            f"ONNX Runtime gave the provider only {ours} of the model's {count_regions(model)} "
            "regions, and would run the others on the CPU; its log says why"
        )
    on_cpu = Counter(node.op_type for provider, node in placed if provider == CPU)
    if on_cpu := on_cpu - _shape_arithmetic(model.proto.graph):
        cause = cuda_problem or f"{CUDA} has no kernel for them; see `onnxopt inspect`"
        warnings.warn(
            f"the CPU runs {on_cpu.total()} of the model's nodes ({', '.join(sorted(on_cpu))}), "
            f"with copies to and from the GPU, because {cause}",
            RuntimeWarning,
            stacklevel=4,
        )


def _shape_arithmetic(graph: onnx.GraphProto) -> Counter[str]:
    """Count the operators that compute on shapes, which ONNX Runtime keeps on the CPU by choice."""
    constants = {"", *(tensor.name for tensor in graph.initializer)}
    shapes: set[str] = set()
    operators: Counter[str] = Counter()
    for node in graph.node:
        variables = set(node.input) - constants
        if node.op_type in ("Shape", "Size") or (variables and variables <= shapes):
            shapes.update(node.output)
            operators[node.op_type] += 1
        elif not variables:
            constants.update(node.output)
    return operators
