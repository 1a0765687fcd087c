"""The example generates a CPU session's tokens, in our kernels, with its cache on the device."""

import contextlib
import io
import sys

import numpy as np
import onnxruntime as ort
import pytest

import onnxopt
from examples import generate_text
from tests import small_decoder
from tests.mock_driver import mock_cuda
from tests.passes.checks import run_stock

COUNTERS = ("launches", "bytes_to_device", "bytes_to_host", "executables")
STATUS_BYTES = 64  # at most, for the flags of ids out of range; less than one token's keys


def on_the_cpu(model, prompt, count):
    source = model if isinstance(model, bytes) else str(model)
    session = ort.InferenceSession(source, providers=["CPUExecutionProvider"])
    return list(generate_text.generate(session, prompt, count, "cpu"))


def counted_steps(model, prompt, count):
    """Return each token with what the driver counted while it was generated."""
    session, steps = onnxopt.session(model), []
    before = list(map(mock_cuda.count, COUNTERS))
    for token in generate_text.generate(session, prompt, count):
        after = list(map(mock_cuda.count, COUNTERS))
        steps.append((token, *(b - a for a, b in zip(before, after, strict=True))))
        before = after
    return steps


def assert_only_ids_and_logits_are_copied(steps, prompt, vocabulary, least_launches):
    for total, (_, launches, to_device, to_host, _) in enumerate(steps[1:], len(prompt) + 1):
        assert launches >= least_launches
        assert to_device == 8 * (1 + total + 1)  # an id, the mask and a position
        assert 0 <= to_host - 4 * vocabulary <= STATUS_BYTES


def test_a_small_decoder():
    model, prompt = small_decoder.Decoder().finished(), [3, 41, 7]
    fast = onnxopt.optimize(model, arch="sm_90", shape={"input_ids": (1, 1)})
    steps = mock_cuda.run(counted_steps, fast, prompt, 5)
    tokens = [step[0] for step in steps]
    assert tokens == on_the_cpu(model.SerializeToString(), prompt, 5)
    assert len(set(tokens)) > 2
    assert_only_ids_and_logits_are_copied(steps, prompt, small_decoder.VOCABULARY, 8)
    assert not any(step[-1] for step in steps[1:]), "a step instantiated a CUDA graph"


def in_one_buffer(model, steps):
    """Bind each present over its past, as onnxruntime-genai does, and return each step's logits."""
    session, found, cache = onnxopt.session(model), [], []
    for feeds in steps:
        binding = session.io_binding()
        for name, x in feeds.items():
            binding.bind_cpu_input(name, x)
        for output in session.get_outputs():
            binding.bind_output(output.name, "cpu" if output.name == "logits" else "cuda")
        for part, buffer in zip(("0.key", "0.value"), cache, strict=False):
            binding.bind_ortvalue_input(generate_text.PAST + part, buffer)
            binding.bind_ortvalue_output(generate_text.PRESENT + part, buffer)
        session.run_with_iobinding(binding)
        logits, *cache = binding.get_outputs()
        found.append(logits.numpy())
    return found


@pytest.mark.slow
def test_a_present_may_be_bound_over_its_past():
    model, steps, expected = small_decoder.FusedDecoder().finished(), [], []
    keys = values = np.zeros((1, 1, 8, 16), np.float32)
    for start, end in [(0, 3), (3, 4), (4, 5)]:
        positions = np.arange(start, end)[None]
        feeds = {"input_ids": 7 * positions, "attention_mask": np.ones((1, end), np.int64)}
        feeds |= {"past_key_values.0.key": keys, "past_key_values.0.value": values}
        steps.append(feeds | {"position_ids": positions})
        logits, keys, values = run_stock(model, steps[-1])
        expected.append(logits)
    fast = onnxopt.optimize(model, arch="sm_90", shape={"input_ids": (1, 1)})
    assert onnxopt.inspect(fast).full_gpu
    for ours, theirs in zip(mock_cuda.run(in_one_buffer, fast, steps), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.1)  # a few LSBs of the last quantization


def run_main(arguments):
    sys.argv = ["example", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        generate_text.main()
    return printed.getvalue()


@pytest.mark.slow
def test_distilgpt2(tmp_path):
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    text, path = "The capital of France is", tmp_path / "int8.onnx"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(generate_text.REPOSITORY)
        generate_text.export(path)
    except OSError as error:
        pytest.skip(f"DistilGPT2 cannot be downloaded: {error}")
    prompt, machine = tokenizer.encode(text), {"large_tiles": True, "timeout": 1800}
    expected = on_the_cpu(path, prompt, 4)
    steps = mock_cuda.run(counted_steps, path, prompt, 4, **machine)
    assert [step[0] for step in steps] == expected
    assert_only_ids_and_logits_are_copied(steps, prompt, len(tokenizer), 6 * 6)
    printed = mock_cuda.run(run_main, [text, "--tokens", "1", "--model", str(path)], **machine)
    assert printed == f"{text}{tokenizer.decode(expected[:1])}\n"
