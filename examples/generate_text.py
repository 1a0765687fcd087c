"""Generate text greedily with an int8 DistilGPT2, whose KV cache never leaves the GPU.

    pip install torch transformers
    python examples/generate_text.py "Once upon a time,"

The first run exports and quantizes the model, and keeps it as distilgpt2.int8.onnx. `generate`
also takes the decoders that Optimum exports for text-generation-with-past.
"""

import argparse
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import onnxopt

REPOSITORY = "distilbert/distilgpt2"
PAST, PRESENT = "past_key_values.", "present."


def generate(
    session: ort.InferenceSession, prompt: Sequence[int], count: int, device: str = "cuda"
) -> Iterator[int]:
    """Yield the likeliest next token, `count` times. Only ids and logits are copied."""
    pasts = [x for x in session.get_inputs() if x.name.startswith(PAST)]
    binding = session.io_binding()
    for past in pasts:
        _, heads, _, size = past.shape
        binding.bind_cpu_input(past.name, np.zeros((1, heads, 0, size), np.float32))
    new, cached = list(prompt), 0
    for _ in range(count):
        total = cached + len(new)
        binding.bind_cpu_input("input_ids", np.array([new]))
        binding.bind_cpu_input("attention_mask", np.ones((1, total), np.int64))
        binding.bind_cpu_input("position_ids", np.arange(cached, total)[None])
        binding.bind_output("logits", "cpu")
        for past in pasts:  # bound anew, since each step's outputs are longer than the last's
            binding.bind_output(past.name.replace(PAST, PRESENT), device)
        session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        for past, present in zip(pasts, presents, strict=True):
            binding.bind_ortvalue_input(past.name, present)
        new, cached = [int(logits.numpy()[0, -1].argmax())], total
        yield new[0]


def export(path: Path) -> None:
    """Write one decoding step with its KV cache as inputs and outputs, quantized dynamically."""
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY)

        def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
            cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.network(ids, cache, mask, position_ids=positions, logits_to_keep=1).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    step = Step().eval()
    config = step.network.config
    parts = [f"{layer}.{kind}" for layer in range(config.n_layer) for kind in ("key", "value")]
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    axes |= {PAST + part: {2: "past"} for part in parts}
    ids, mask = torch.ones(1, 3, dtype=torch.long), torch.ones(1, 10, dtype=torch.long)
    past = [torch.zeros(1, config.n_head, 7, config.n_embd // config.n_head) for _ in parts]
    floats = io.BytesIO()
    torch.onnx.export(
        step,
        (ids, mask, torch.arange(7, 10)[None], *past),
        floats,
        input_names=list(axes),
        output_names=["logits", *(PRESENT + part for part in parts)],
        dynamic_axes=axes,
        dynamo=False,
    )
    model, _ = onnxopt.quantize(onnx.load_from_string(floats.getvalue()), dynamic=True)
    onnx.save(model, path)


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--model", type=Path, default=Path("distilgpt2.int8.onnx"))
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    if not options.model.exists():
        export(options.model)
    prompt = tokenizer.encode(options.prompt or tokenizer.bos_token)
    tokens = generate(onnxopt.session(options.model), prompt, options.tokens)
    print(options.prompt + tokenizer.decode(list(tokens)))


if __name__ == "__main__":
    main()
