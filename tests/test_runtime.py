"""Registering the provider, and opening optimized models on it."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_array_equal

import onnxopt
from onnxopt import runtime
from onnxopt.errors import InvalidInputError, UnavailableError
from onnxopt.models import model_files
from tests import native
from tests.custom_ops.provider.handmade import (
    WIDTH,
    allocate,
    bind,
    chain,
    data,
    make_model,
    new_stream,
    no_wait,
    read,
    use_gpu,
    write,
)
from tests.mock_driver import mock_cuda


@mock_cuda.child(gpus=["sm_90", "sm_80"])
def test_registering_twice_publishes_each_gpu_once_and_makes_no_context():
    runtime.register()
    runtime.register()
    devices = [device for device in ort.get_ep_devices() if device.ep_name == runtime.PROVIDER]
    assert [device.ep_metadata["arch"] for device in devices] == ["sm_90", "sm_80"]
    assert mock_cuda.count("contexts") == 0

    options = ort.SessionOptions()
    options.add_provider_for_devices(devices[1:], {})
    session = ort.InferenceSession(chain(archs=["sm_80"]).model().SerializeToString(), options)
    assert_array_equal(session.run(None, {"x0": data(1)})[0], data(1) + 6)
    assert mock_cuda.count("launches on 1") == 3


@mock_cuda.child()
def test_naming_the_provider_gives_no_warning():
    runtime.register()
    warnings.simplefilter("error")
    ort.InferenceSession(chain().model().SerializeToString(), providers=[runtime.PROVIDER])


@mock_cuda.child(gpus=["sm_90", "sm_90"])
def test_a_session_from_a_model_in_any_form(tmp_path):
    path = tmp_path / "fast.onnx"
    onnx.save(chain().model(), path, save_as_external_data=True, size_threshold=0)
    options = ort.SessionOptions()
    for source in (chain().model(), path, str(path), model_files.load(path)):
        session = runtime.open_optimized(source, device_id=1, options=options)
        assert_array_equal(session.run(None, {"x0": data(2)})[0], data(2) + 6)
    assert mock_cuda.count("launches on 1") == 4 * 3


@mock_cuda.child(gpus=["sm_90", "sm_90"])
def test_the_first_gpu_is_the_default_and_nothing_is_logged():
    with mock_cuda.captured_log() as log:
        runtime.open_optimized(chain().model()).run(None, {"x0": data(2)})
    assert (mock_cuda.count("launches on 0"), log.getvalue()) == (3, "")


@pytest.mark.parametrize("default_stream", [False, True])
@mock_cuda.child()
def test_a_session_on_the_callers_stream(default_stream):
    use_gpu()
    stream, x, y = 0 if default_stream else new_stream(), allocate(WIDTH), allocate(WIDTH)
    session = runtime.open_optimized(chain().model(), stream=stream)
    write(x, data(1), stream)
    session.run_with_iobinding(bind(session, 1, x0=x, y0=y), no_wait())
    assert mock_cuda.count("launches") == 0
    assert_array_equal(read(y, 1, stream), data(1) + 6)


@mock_cuda.child()
def test_fallback_nodes_go_to_the_cpu_where_the_cuda_provider_cannot_load():
    nodes = [(chain(), ["x"], ["a"]), ("Add", ["a", "x"], ["y"])]
    words = r"the CPU runs 1 of the model's nodes \(Add\).*CUDAExecutionProvider.*\.\[cuda\]"
    with pytest.warns(RuntimeWarning, match=words):
        session = runtime.open_optimized(make_model(nodes, ["x"], ["y"]))
    assert session.get_providers() == [runtime.PROVIDER, "CPUExecutionProvider"]
    assert_array_equal(session.run(None, {"x": data(2)})[0], data(2) * 2 + 6)


@mock_cuda.child()
def test_errors_are_ours_and_say_what_to_do(tmp_path):
    newer, unknown = chain(), make_model([(chain(), ["x"], ["a"]), ("No", ["a"], ["y"])], "x", "y")
    newer.plan["version"] = 99
    saving, chosen = ort.SessionOptions(), ort.SessionOptions()
    saving.optimized_model_filepath = str(tmp_path / "saved.onnx")
    runtime.register()
    chosen.add_provider_for_devices(ort.get_ep_devices()[:1], {})
    good = chain().model()
    for model, keywords, error, message in [
        (make_model([("Identity", ["x"], ["y"])], "x", "y"), {}, InvalidInputError, "no region"),
        (newer.model(), {}, InvalidInputError, "^the plan has format version 99"),
        (unknown, {}, InvalidInputError, "ONNX Runtime cannot open the model"),
        (tmp_path / "absent.onnx", {}, InvalidInputError, "absent.onnx"),
        (chain(archs=["sm_80"]).model(), {}, UnavailableError, "^the model holds code for sm_80"),
        (good, {"device_id": 1}, UnavailableError, "there is no GPU 1"),
        (good, {"device_id": -1}, InvalidInputError, "device_id is -1"),
        (good, {"stream": "main"}, InvalidInputError, "stream is 'main'"),
        (good, {"options": saving}, InvalidInputError, "optimized_model_filepath"),
        (good, {"options": chosen}, InvalidInputError, "already names providers"),
    ]:
        with pytest.raises(error, match=message):
            runtime.open_optimized(model, **keywords)


@mock_cuda.child()
def test_a_region_that_ran_elsewhere_is_noticed():
    open_session = ort.InferenceSession

    def without_the_provider(source, options, providers, **keywords):
        return open_session(source, options, ["CPUExecutionProvider"], **keywords)

    ort.InferenceSession = without_the_provider
    with pytest.raises(UnavailableError, match="only 0 of the model's 1 regions"):
        runtime.open_optimized(chain().model())


@mock_cuda.child(gpus=[])
def test_no_gpu():
    with pytest.raises(UnavailableError, match="offers no GPU"):
        runtime.open_optimized(chain().model())


@mock_cuda.child()
def test_the_conventions_of_a_plugin_package():
    ort.register_execution_provider_library("any name", onnxopt.get_library_path())
    assert onnxopt.get_ep_names() == [onnxopt.get_ep_name()]
    options = ort.SessionOptions()
    devices = [d for d in ort.get_ep_devices() if d.ep_name == onnxopt.get_ep_name()]
    options.add_provider_for_devices(devices, {})
    session = ort.InferenceSession(chain().model().SerializeToString(), options)
    assert_array_equal(session.run(None, {"x0": data(1)})[0], data(1) + 6)
    onnxopt.session(chain().model())  # it finds the provider registered


@mock_cuda.child()
def test_an_original_model_on_the_provider_gets_one_warning_with_the_cure():
    runtime.register()
    model = make_model([("Add", ["x", "x"], ["y"])], "x", "y").SerializeToString()
    with mock_cuda.captured_log() as log:
        ort.InferenceSession(model, providers=[runtime.PROVIDER])
    assert len(re.findall(r"not optimized.*onnxopt\.session", log.getvalue())) == 1


@mock_cuda.child()
def test_a_device_that_the_machine_lacks_is_refused_in_any_session():
    runtime.register()
    model = chain().model().SerializeToString()
    with pytest.raises(UnavailableError, match="no GPU 1: device_id must be below 1"):
        ort.InferenceSession(model, providers=[(runtime.PROVIDER, {"device_id": 1})])


@mock_cuda.child()
def test_compiling_to_an_ep_context_model_is_refused_with_the_alternative(tmp_path):
    runtime.register()
    options = ort.SessionOptions()
    options.add_provider_for_devices(runtime.devices(), {})
    compiler = ort.ModelCompiler(options, chain().model().SerializeToString())
    with pytest.raises(Exception, match=r"onnxopt: .*no EPContext.*optimize-model"):
        compiler.compile_to_file(str(tmp_path / "compiled.onnx"))
    assert list(tmp_path.iterdir()) == []


def test_serving_needs_neither_triton_nor_torch(tmp_path):
    onnx.save(chain().model(), tmp_path / "fast.onnx")
    script = """
import sys
for name in ("triton", "torch", "onnxscript", "onnx_ir", "typer", "rich"):
    sys.modules[name] = None  # importing it now fails
import numpy, onnxopt
print(onnxopt.session("fast.onnx").run(None, {"x0": numpy.ones((1, 16), "uint8")})[0].max())
"""
    environment = mock_cuda.Machine().environment()
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert output == b"7\n"


def test_the_c_example_needs_no_python(tmp_path):
    (library,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    build = [native.CXX, "-x", "c", native.ROOT / "examples/run_model.c", "-x", "none", library]
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{native.ort_include()}", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run([*build, *flags, "-o", tmp_path / "run_model"], check=True)
    onnx.save(chain().model(), tmp_path / "fast.onnx")
    (tmp_path / "x").write_bytes(data(3).tobytes())

    def run(machine):
        command = ["./run_model", runtime.library_path(), "fast.onnx", "x", "y", "3", str(WIDTH)]
        environment = machine.environment()
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    done = run(mock_cuda.Machine())
    assert done.returncode == 0 and "violation" not in done.stderr, done.stderr
    assert (tmp_path / "y").read_bytes() == (data(3) + 6).tobytes()
    refused = run(mock_cuda.Machine(gpus=["sm_80"]))
    assert refused.returncode == 1
    assert "--arch sm_80" in refused.stderr
