"""The estimate of a time loop counts what each step waits for, and what it loads again."""

import pytest

from benchmarks.estimation import recurrence
from onnxopt.custom_ops.devices.simulator import Simulator, scheduler
from onnxopt.custom_ops.devices.simulator.threads import Grid
from tests.custom_ops.devices.simulator.assembler import module

EXCHANGE = "st.shared.b32 [smem], a; bar.sync 0; ld.shared.b32 a, [smem];"


def followed(step, steps):
    loop = f"mov.u32 c, 0; $step: {step} add.s32 c, c, 1; setp.lt.s32 p, c, {steps}; @p bra $step;"
    device, block = Simulator(), recurrence.TimeLoop()
    grid = Grid(1, 32, 16, [device.allocate(128), device.allocate(128)])
    device.run_blocks(
        scheduler.load(module(loop + "st.global.b32 [%mine], a;")), grid, [0], [block]
    )
    return block


def cycles_of_a_step(step):
    return (followed(step, 20).cycles - followed(step, 10).cycles) / 10


def test_only_dependent_instructions_lengthen_a_step():
    assert cycles_of_a_step(EXCHANGE) == 20 + 30 + 30
    assert cycles_of_a_step(EXCHANGE + "div.rn.f32 a, a, a;") == 80 + 60
    assert cycles_of_a_step(EXCHANGE + "div.rn.f32 b, a, a;") == 80


@pytest.mark.parametrize(("cache_bytes", "streamed"), [(128, 0), (127, 9 * 128)])
def test_weights_that_outgrow_the_l1_cache_are_loaded_at_every_step(
    monkeypatch, cache_bytes, streamed
):
    monkeypatch.setattr(recurrence, "_L1_BYTES", cache_bytes)
    assert followed("ld.global.b32 a, [%mine];" + EXCHANGE, 10).streamed_bytes == streamed
