"""A decoder is timed as generation runs it: with a growing KV cache that stays on the GPU."""

import json

import numpy as np
import onnx
import pytest

import onnxopt
from benchmarks.catalog import DECODERS
from benchmarks.gpu_check import generation
from onnxopt.models.model_files import load
from onnxopt.runtime import open_optimized
from tests.benchmarks.gpu_check.test_on_mock_driver import check
from tests.builders import GraphBuilder
from tests.mock_driver import mock_cuda

SIZE = DECODERS["gpt2-test"]
STEPS = 3 + SIZE.cached


def decoder():
    """Stand in for the export, which needs torch: one head, whose keys are its values."""
    b = GraphBuilder()
    ids = b.input(np.int64, (1, 1), declared=["batch", "new"])
    past = b.input(np.float32, (1, 1, 1, SIZE.width), declared=["batch", 1, "past", SIZE.width])
    x = b.Unsqueeze(b.Gather(b.random(np.float32, (SIZE.words, SIZE.width)) / 9, ids), [1])
    present = b.Concat(past, x, axis=2)
    weights = b.Softmax(b.MatMul(x, b.Transpose(present, perm=[0, 1, 3, 2])))
    mixed = b.q(b.Squeeze(b.MatMul(weights, present), [1]))
    model = b.model(b.MatMul(b.dq(mixed), b.weights((SIZE.width, SIZE.words))), present)
    model.graph.input[0].name = model.graph.node[0].input[1] = "input_ids"
    return model


def optimized():
    return load(onnxopt.optimize(decoder(), arch="sm_90"))


@mock_cuda.child()
def test_each_step_has_a_longer_cache_and_copies_only_tokens_and_logits():
    shapes, copied, graphs = [], [], []

    def open_observed(model):
        session = open_optimized(model)
        run = session.run_with_iobinding

        def observed(binding):
            run(binding)
            shapes.append(binding.get_outputs()[1].shape())
            copied.append([mock_cuda.count(f"bytes_to_{side}") for side in ("device", "host")])
            graphs.append(mock_cuda.count("cuGraphInstantiateWithFlags"))

        session.run_with_iobinding = observed
        return session

    timing = generation.time_steps(optimized(), "onnxopt", 2, SIZE, open_observed)
    assert shapes == [[2, 1, 2 + step, SIZE.width] for step in range(STEPS)]
    assert shapes[3 + SIZE.cached // 2][2] == SIZE.cached + 1
    ids, logits = 2 * 8, 2 * 4 * SIZE.words
    assert np.all(np.diff(copied, axis=0) < [ids + 64, logits + 64])
    assert graphs == graphs[:1] * STEPS  # the first run of a session may make one
    assert timing.resident.runs == SIZE.cached
    assert timing.resident.median_ms < timing.with_transfers.median_ms


@mock_cuda.child()
def test_a_cache_that_is_bound_wrongly_gives_no_time():
    to_bytes = generation._bytes
    generation._bytes = lambda x: to_bytes(x[::-1].copy() if x.ndim == 4 else x)  # swaps sequences
    with pytest.raises(onnxopt.OnnxOptError, match="other logits than plain runs"):
        generation.time_steps(optimized(), "onnxopt", 2, SIZE, open_optimized)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_exported"), [("gpt2-test", False), ("gpt2-test", True), ("crnn-test", True)]
)
def test_a_sequential_network_is_validated_and_timed_beside_its_targets(
    name, is_exported, tmp_path
):
    if is_exported:
        pytest.importorskip("torch")
    else:
        for kind in ("dynamic", "fp16"):
            onnx.save(decoder(), tmp_path / f"{name}.{kind}.onnx")
    options = ["--models", tmp_path, "--out", tmp_path, "--batch", 1, "--seconds", 0]
    status, output = mock_cuda.run(check, name, "--only=networks", *options, timeout=900)
    assert status == 0, output
    jobs = json.loads((tmp_path / "results.json").read_text())["jobs"]
    assert jobs[f"{name} dynamic/batch 1/validate fused"]["value"]["kernels"]
    assert f"| {name} dynamic | 1 | int8 on cpu |" in output and "| 5x |" in output
    assert "| 1x | unknown: no time for torch.compile fp16 (no stock CUDA here) |" in output
