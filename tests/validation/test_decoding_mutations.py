"""With no shape given, `validate` reaches the kernels that only a decoding step runs."""

import functools
from dataclasses import replace

import onnx
import pytest

import onnxopt
from tests.custom_ops.cached_layers import llama
from tests.validation.test_mutations import Mutant

pytestmark = pytest.mark.slow


@functools.cache
def models():
    model, _ = llama()
    return model, onnxopt.optimize(model, arch="compute_80").SerializeToString()


def without_a_block(m, launch):
    blocks, full_blocks = (
        m.size("max", m.plus(size, -1), m.size("const", 0))
        for size in (launch.blocks, launch.full_blocks)
    )
    return replace(launch, blocks=blocks, full_blocks=full_blocks)


@pytest.mark.parametrize("kernel", ["gemv", "flash_decoding", "elementwise_group", None])
def test_a_missing_block_fails(kernel):
    model, fast = models()
    m = Mutant(onnx.load_from_string(fast))
    for number, step in enumerate(m.plan.steps):
        launches = tuple(
            without_a_block(m, x) if m.plan.kernels[x.kernel].name == kernel else x
            for x in step.launches
        )
        m.change("steps", number, launches=launches)
    report = onnxopt.validate(model, m.written(), executor="simulator")
    assert ["diverge" in failure for failure in report.failures[:1]] == [True] * bool(kernel)
