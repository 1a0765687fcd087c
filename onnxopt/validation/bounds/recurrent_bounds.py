"""The intervals of a float LSTM, GRU or RNN, one time step at a time.

A bound on the whole sequence would grow until it caught nothing. So each step starts from the
hidden state that the checked result itself has for the step before. An LSTM's cell state is never
stored, so its interval is carried along, and shrinks by the forget gate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx

from onnxopt.models.tracing import Array, attribute
from onnxopt.validation.bounds.float_bounds import SPLIT_TF32, TRANSCENDENTAL, sum_bound
from onnxopt.validation.bounds.intervals import Interval

CLAUSE = "the bounds of one time step's sums and activations, from our own state before it"

_ROUNDING = 2.0**-23  # twice float32's, for either order of a product's factors
# Each rises or falls on either side of zero. Its defaults are its alpha, and then its beta.
_ACTIVATIONS: dict[bytes, tuple[Callable[..., Array], tuple[float, ...]]] = {
    b"sigmoid": (lambda x: (1 + np.tanh(x / 2)) / 2, ()),
    b"tanh": (np.tanh, ()),
    b"relu": (lambda x: np.maximum(x, 0), ()),
    b"hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    b"leakyrelu": (lambda x, alpha: np.where(x >= 0, x, alpha * x), (0.01,)),
    b"affine": (lambda x, alpha, beta: alpha * x + beta, (0.0, 0.0)),
}
_USUAL = {"LSTM": [b"sigmoid", b"tanh", b"tanh"], "GRU": [b"sigmoid", b"tanh"], "RNN": [b"tanh"]}

_Activation = Callable[[Interval], Interval]


def _rounded(
    low: Array, high: Array, relative: float = _ROUNDING, least: float = 2.0**-126
) -> Interval:
    error = np.maximum(relative * np.maximum(-low, high), least)
    return Interval(low - error, high + error)


def _plus(a: Interval, b: Interval) -> Interval:
    return _rounded(a.low + b.low, a.high + b.high)


def _times(a: Interval, b: Interval) -> Interval:
    corners = np.array([x * y for x in a for y in b])
    return _rounded(corners.min(axis=0), corners.max(axis=0))


def _one_minus(x: Interval) -> Interval:
    return _rounded(1 - x.high, 1 - x.low)


def _activations(node: onnx.NodeProto, directions: int) -> Iterator[_Activation]:
    given = [iter(attribute(node, f"activation_{name}", ())) for name in ("alpha", "beta")]

    def of(function: Callable[..., Array], defaults: Sequence[float]) -> _Activation:
        attributes = list(map(next, given, defaults))

        def activation(x: Interval) -> Interval:
            ends = np.array([function(end, *attributes) for end in (*x, np.clip(0, *x))])
            return _rounded(ends.min(axis=0), ends.max(axis=0), TRANSCENDENTAL, TRANSCENDENTAL)

        return activation

    for name in attribute(node, "activations") or _USUAL[node.op_type] * directions:
        yield of(*_ACTIVATIONS[name.lower()])


class _Cell:
    """One direction of a node. Its operands are ONNX's, without their axis of directions."""

    def __init__(
        self, node: onnx.NodeProto, activations: Sequence[_Activation], w: Array, r: Array,
        bias: Array, peepholes: Array,
    ) -> None:  # fmt: skip
        self._node, self._activations = node, activations
        gates = len(r) // r.shape[1]
        self._w, self._r = (np.split(weights.T, gates, axis=1) for weights in (w, r))
        self._input_bias, self._state_bias = bias.reshape(2, gates, -1)
        self._peepholes = [Interval.of(each) for each in peepholes.reshape(3, -1)]
        self._clip = attribute(node, "clip", np.inf)
        self._relative = sum_bound(w.shape[1] + r.shape[1] + 2) + SPLIT_TF32

    def _linear(self, x: Interval, weights: Array, bias: Array) -> Interval:
        magnitudes, middle, radius = np.abs(weights), x.middle, x.radius
        reach = (radius + self._relative * (np.abs(middle) + radius)) @ magnitudes
        reach += self._relative * np.abs(bias)
        value = middle @ weights + bias
        return Interval(value - reach, value + reach)

    def _of_input(self, x: Interval, gate: int) -> Interval:
        return self._linear(x, self._w[gate], self._input_bias[gate])

    def _of_state(self, hidden: Interval, gate: int) -> Interval:
        return self._linear(hidden, self._r[gate], self._state_bias[gate])

    def _activated(self, x: Interval, number: int) -> Interval:
        return self._activations[number](Interval(*np.clip(x, -self._clip, self._clip)))

    def run(
        self, inputs: Array, before: Array, memory: Array, running: Array
    ) -> tuple[Interval, Interval]:
        """Return the hidden state after each step, given that `before` it, and the last cell state.

        Steps are in the order of running, and count only where they are `running`.
        """
        x, hidden = Interval.of(inputs), Interval.of(before)
        sums = [_plus(self._of_input(x, n), self._of_state(hidden, n)) for n in range(len(self._w))]
        cell = Interval.of(memory)
        if self._node.op_type == "RNN":
            return self._activated(sums[0], 0), cell
        if self._node.op_type == "GRU":
            update, reset = (self._activated(each, 0) for each in sums[:2])
            if attribute(self._node, "linear_before_reset", 0):
                recurrent = _times(reset, self._of_state(hidden, 2))
            else:
                recurrent = self._of_state(_times(reset, hidden), 2)
            candidate = self._activated(_plus(self._of_input(x, 2), recurrent), 1)
            return _plus(_times(_one_minus(update), candidate), _times(update, hidden)), cell
        after = np.empty((2, *before.shape))
        for step, is_running in enumerate(running):
            gates = (Interval(each.low[step], each.high[step]) for each in sums)
            after[:, step], new = self._lstm_step(cell, *gates)
            cell = Interval(*np.where(is_running, new, cell))
        return Interval(*after), cell

    def _lstm_step(
        self, cell: Interval, admit: Interval, output: Interval, forget: Interval, new: Interval
    ) -> tuple[Interval, Interval]:
        def gate(x: Interval, peephole: int) -> Interval:
            return self._activated(_plus(x, _times(cell, self._peepholes[peephole])), 0)

        admit = gate(admit, 0)
        is_coupled = attribute(self._node, "input_forget", 0) == 1
        forget = _one_minus(admit) if is_coupled else gate(forget, 2)
        cell = _plus(_times(forget, cell), _times(admit, self._activated(new, 1)))
        return _times(gate(output, 1), self._activations[2](cell)), cell


def intervals(
    node: onnx.NodeProto, operands: Sequence[Array | None], y: Array
) -> tuple[Interval, Interval, Interval]:
    """Return where Y, Y_h and Y_c must lie, if Y is `y`. An end is NaN where nothing is known."""
    steps, directions, batch, units = y.shape
    given = {i: np.asarray(x, np.float64) for i, x in enumerate(operands) if x is not None}
    x, w, r = given[0], given[1], given[2]
    bias = given.get(3, np.zeros((directions, 2 * r.shape[1])))
    lengths = given.get(4, np.full(batch, steps)).astype(np.int64)
    initial, memory = (given.get(i, np.zeros((directions, batch, units))) for i in (5, 6))
    peepholes = given.get(7, np.zeros((directions, 3 * units)))

    step, sequence = np.arange(steps)[:, None], np.arange(batch)
    running, has_run = (step < lengths)[..., None], (lengths > 0)[:, None]
    activations = _activations(node, directions)
    ys, hiddens, cells = np.zeros((2, *y.shape)), *np.zeros((2, 2, directions, batch, units))
    for d in range(directions):
        is_backward = d == 1 or attribute(node, "direction") == b"reverse"
        times = np.where(is_backward & (step < lengths), lengths - 1 - step, step)
        states = np.concatenate([initial[d][None], y[times, d, sequence]])
        own = [next(activations) for _ in _USUAL[node.op_type]]
        cell = _Cell(node, own, w[d], r[d], bias[d], peepholes[d])
        with np.errstate(all="ignore"):
            after, last = cell.run(x[times, sequence], states[:-1], memory[d], running)
        ys[:, times, d, sequence] = np.where(running, after, 0)
        hiddens[:, d] = np.where(has_run, states[lengths, sequence], 0)
        cells[:, d] = np.where(has_run, last, 0)
    return Interval(*ys), Interval(*hiddens), Interval(*cells)
