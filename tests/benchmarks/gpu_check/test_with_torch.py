"""The parts of `gpu-check` that need torch and timm, as far as a CPU can run them."""

from unittest import mock

import numpy as np
import onnx
import pytest

import onnxopt
from benchmarks.catalog import ENCODERS
from benchmarks.gpu_check import serving_jobs
from benchmarks.gpu_check.network_jobs import Network, Row
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import load
from onnxopt.samples.declared import declared_type
from onnxopt.validation.reference import stock
from onnxopt.validation.reference.graph import Original
from tests.passes.checks import build

pytestmark = pytest.mark.slow


def test_every_form_of_an_exported_network_gives_about_its_logits(tmp_path):
    pytest.importorskip("timm")
    network = Network("test_resnet", tmp_path, "qoperator", (1,), False, 0, 60)
    network.exporting().work()
    assert onnxopt.inspect(network.file("int8")).full_gpu
    row = Row(network, 2)
    expected = stock.run(*row._baseline_model("float"))["logits"]
    for kind in ("fp16", "symmetric int8"):
        found = stock.run(*row._baseline_model(kind))["logits"]
        assert 0 < np.linalg.norm(found - expected) < 0.3 * np.linalg.norm(expected)
    weights = onnx.load(network.file("fp16")).graph.initializer
    assert {t.data_type for t in weights if len(t.dims) == 4} == {onnx.TensorProto.FLOAT16}


def test_a_network_is_also_exported_with_dynamic_quantization(tmp_path):
    pytest.importorskip("timm")
    network = Network("test_resnet", tmp_path, "dynamic", (1,), False, 0, 60)
    network.exporting().work()
    assert "ConvInteger" in {node.op_type for node in onnx.load(network.file("int8")).graph.node}
    assert onnxopt.inspect(network.file("int8")).full_gpu


@pytest.mark.parametrize("int8_format", ["qdq", "dynamic"])
@pytest.mark.parametrize("name", ["bert-test", "vit-test"])
def test_a_transformer_and_its_baselines_give_about_the_same_logits(name, int8_format, tmp_path):
    torch = pytest.importorskip("torch")
    from benchmarks import exporting

    network = Network(name, tmp_path, int8_format, (1,), False, 0, 60)
    network.exporting().work()
    assert onnxopt.inspect(network.file("int8")).full_gpu
    fused = [node.op_type for node in onnx.load(network.file("fp16")).graph.node]
    assert (fused.count("Attention"), fused.count("Softmax")) == (2, 0)

    row = Row(network, 2)
    expected = exporting.network(name)(*map(torch.from_numpy, row._load("float")[1].values()))
    for kind, error in (("float", 1e-5), ("fp16", 0.01), ("int8", 0.3)):
        model, feeds = row._baseline_model(kind)
        found = Original(GraphIndex(model), feeds).outputs["logits"]  # which never saturates
        assert np.linalg.norm(found - expected.numpy()) < error * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["gpt2-test", "crnn-test"])
def test_a_sequential_network_and_its_baselines_give_about_the_same_logits(name, tmp_path):
    torch = pytest.importorskip("torch")
    from benchmarks import exporting

    network = Network(name, tmp_path, "dynamic")
    network.export()
    assert onnxopt.inspect(network.file("int8")).full_gpu
    int8, fp16 = (
        [node.op_type for node in onnx.load(network.file(kind)).graph.node]
        for kind in ("int8", "fp16")
    )
    if name == "gpt2-test":
        assert (int8.count("MatMulInteger"), fp16.count("MultiHeadAttention")) == (9, 2)
    else:
        assert (int8.count("DynamicQuantizeLSTM"), fp16.count("LSTM")) == (2, 2)

    data = exporting.samples(name, 2)
    expected = exporting.network(name)(*data.values())
    expected = expected if isinstance(expected, tuple) else (expected,)
    for kind, error in (("float", 1e-5), ("fp16", 0.01), ("int8", 0.3)):
        model = load(network.file(kind))
        feeds = {
            x.name: data[x.name].numpy().astype(declared_type(x)) for x in model.proto.graph.input
        }
        found = Original(GraphIndex(model), feeds).outputs  # which never saturates
        for output, y in zip(model.proto.graph.output, expected, strict=True):
            assert torch.dist(torch.tensor(found[output.name]), y) < error * y.norm()


def test_a_baseline_whose_attention_does_not_fuse_is_an_error(tmp_path):
    pytest.importorskip("torch")
    from benchmarks import exporting

    onnx.save(build(lambda b: b.Softmax(b.input(np.float32, [2, 4])))[0], tmp_path / "m.onnx")
    with pytest.raises(onnxopt.OnnxOptError, match="fused 0 of 2 attentions"):
        exporting.fused_fp16(tmp_path / "m.onnx", ENCODERS["vit-test"])


def test_torch_compiles_before_its_turn_and_runs_only_after(monkeypatch):
    torch = pytest.importorskip("torch")
    from torch._inductor.graph import GraphLowering
    from torch._inductor.output_code import CompiledFxGraph

    from benchmarks.gpu_check import torch_baseline

    events = []

    def note(owner, method, event):
        original = getattr(owner, method)

        def noted(*arguments, **keywords):
            events.append(event)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, method, noted)

    note(GraphLowering, "compile_to_module", "compile")
    note(CompiledFxGraph, "__call__", "run")
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)).eval()
    x = torch.randn(1, 3, 2, 2)
    with torch.no_grad(), torch._inductor.config.patch(fx_graph_cache=False):
        expected = layers(x)
        run = torch_baseline.compiled(layers, lambda: events.append("turn"))
        torch.testing.assert_close([run(x), run(x)], [expected] * 2, atol=0.02, rtol=0.02)
    assert events == ["compile", "turn", "run", "run"]


@pytest.fixture
def torch_on_the_cpu(monkeypatch):
    """Keep tensors where they are, and mock streams and graphs. Returns the mock of a graph."""
    torch = pytest.importorskip("torch")
    from torch._inductor import config

    for owner in (torch.Tensor, torch.nn.Module):
        monkeypatch.setattr(owner, "cuda", lambda self: self)
    for name in ("CUDAGraph", "Stream", "current_stream", "graph", "stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    torch.compiler.reset()
    with config.patch(freezing=False, max_autotune=False, coordinate_descent_tuning=False):
        yield torch.cuda.CUDAGraph.return_value  # and the baseline's settings end with the test


@pytest.mark.parametrize(
    ("name", "max_autotune", "layer"),
    [("gpt2-test", False, "linear"), ("crnn-test", False, "conv2d"), ("bert-test", True, "linear")],
)
def test_torch_compiles_the_layers_and_is_timed_in_its_turn(
    name, max_autotune, layer, torch_on_the_cpu, monkeypatch
):
    import torch

    from benchmarks.gpu_check import torch_baseline

    turn, compile_graph = mock.Mock(), mock.Mock(wraps=torch._inductor.compile)
    monkeypatch.setattr(torch_baseline, "wait_for_turn", turn)
    monkeypatch.setattr(torch._inductor, "compile", compile_graph)
    latency = Row(Network(name, None, "dynamic"), 2).torch_compile(max_autotune=max_autotune).work()
    assert turn.called and torch_on_the_cpu.replay.call_count > latency.runs
    assert any(layer in call.args[0].code for call in compile_graph.call_args_list)
    assert torch._inductor.config.max_autotune == max_autotune


def test_eager_torch_takes_the_requests_of_mixed_traffic(torch_on_the_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(serving_jobs, "wait_for_turn", lambda: None)
    network = Network("bert-test", tmp_path, "dynamic", seconds=0.02)
    network.export()
    latency = serving_jobs.serving_traffic(network, serving_jobs.EAGER).work()
    assert 0 < latency["median_ms"] <= latency["p99_ms"]
