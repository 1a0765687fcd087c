"""Blocks of a cluster store into each other's shared memory, between cluster barriers."""

import pytest

from onnxopt.custom_ops.devices.simulator import SimulationError
from tests.custom_ops.devices.simulator.assembler import module, run

ARRIVE, WAIT = "barrier.cluster.arrive.aligned;", "barrier.cluster.wait.aligned;"
BARRIER = ARRIVE + WAIT
SETUP = "shl.b32 a, %thread, 2; and.b32 b, %block, 1; xor.b32 b, b, 1;"
SEND = "mapa.shared::cluster.u32 c, a, b; st.shared::cluster.b32 [c], %number;"
RECEIVE = "ld.shared.b32 d, [a]; st.global.b32 [%mine], d;"


def in_pairs(body, blocks=4):
    return run(module(SETUP + body).replace(b"1)", b"1) .reqnctapercluster 2", 1), blocks=blocks)


def test_each_block_gets_the_numbers_of_its_partner():
    _, y = in_pairs(BARRIER + SEND + BARRIER + RECEIVE)
    assert y.tolist() == [number ^ 32 for number in range(128)]


def test_a_cluster_waits_for_a_block_that_takes_a_longer_way():
    detour = f"setp.eq.u32 p, b, 0; @p bra $late; {SEND} $meet: {BARRIER}{RECEIVE} ret;"
    late = f"$late: bar.sync 0; {SEND} bra $meet;"
    _, y = in_pairs(BARRIER + detour + late)
    assert y.tolist() == [number ^ 32 for number in range(128)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (SEND + BARRIER, "no cluster barrier orders"),  # the partner may not have started
        (BARRIER + SEND + "bar.sync 0;" + RECEIVE, "no cluster barrier orders"),
        (BARRIER + RECEIVE + "bar.sync 0;" + SEND + BARRIER, "no cluster barrier orders"),
        (BARRIER + SEND, "may have ended"),
        (BARRIER + "mov.u32 b, 2;" + SEND, "outside the cluster's shared memory"),
        (ARRIVE + SEND + WAIT, "no split cluster barrier"),
    ],
    ids=["early", "read too soon", "overwritten", "late", "no such block", "split"],
)
def test_what_a_gpu_would_leave_to_chance(body, message):
    with pytest.raises(SimulationError, match=message):
        in_pairs(body)


def test_a_grid_is_whole_clusters():
    with pytest.raises(SimulationError, match="3 blocks in clusters of 2"):
        in_pairs(BARRIER, blocks=3)
