"""The anchor op of LSTM, GRU and RNN: all that must run one time step after another."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onnxopt.custom_ops.ir.anchors import Anchor
from onnxopt.custom_ops.ir.tensor import Array

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
FINAL_STATES = 2  # the hidden state, and an LSTM's cell state
# Kernels know an activation by its position here.
ACTIVATIONS = ("sigmoid", "tanh", "relu", "hardsigmoid", "leakyrelu", "affine")
# Of hidden units. Every block holds the whole state, and Turing has 64 KiB of shared memory.
MAX_HIDDEN = 3072

# ORT quantizes a batch's hidden states in one piece for each of its threads. We follow a session
# with a thread for each sequence. Even that keeps a small batch of a wide layer in one piece.
JOINT_BATCH, JOINT_HIDDEN = 4, 257  # the largest batch, and the least hidden size


class Activation(NamedTuple):
    """One of `ACTIVATIONS`, and its attributes."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True, eq=False)
class Cell:
    """The arithmetic of one time step, as ONNX defines it. Gates are in ONNX's order."""

    name: str  # a key of `GATES`
    activations: tuple[Activation, ...]
    clip: float
    biases: Array | None  # direction, the input's or the state's, gate, unit
    peepholes: Array | None = None  # direction, gate, unit
    input_forget: bool = False
    linear_before_reset: bool = False


@dataclass(frozen=True, eq=False)
class Recurrence(Anchor):
    """Runs a cell over every sequence, in each direction. Only slices of its output are read.

    The inputs are `x @ W` as [time, batch, direction * gate * unit], the two initial states, and
    the sequences' lengths if it has them. The output is [time, batch, direction, unit], and holds
    the `FINAL_STATES` after its last time step.

    With integer weights, the hidden state is quantized dynamically at each time step.
    """

    kind = "recurrence"
    cell: Cell
    backward: tuple[bool, ...]  # for each direction
    weights: Array  # direction, gate, unit, and the unit that it reads
    weight_scale: Array | None = None  # direction, gate, unit
    weight_zero: Array | None = None  # for each direction
    keeps_ended: bool = False  # a sequence that has ended still counts in a joint range
    length_fault: str = ""  # fails a run in which a length is out of range

    def __str__(self) -> str:
        return f"{self.cell.name} recurrence"

    @property
    def hidden(self) -> int:
        """The number of hidden units."""
        return int(self.weights.shape[-1])
