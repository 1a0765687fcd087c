"""LSTM, GRU, RNN and DynamicQuantizeLSTM: one MatMul for all time steps, and the recurrence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.expressions import Coordinate, Load, Result, Scalar, as_expr, where
from onnxopt.custom_ops.ir.float_ops import FloatMatMul, MinMax
from onnxopt.custom_ops.ir.recurrent_ops import (
    ACTIVATIONS,
    FINAL_STATES,
    GATES,
    MAX_HIDDEN,
    Activation,
    Cell,
    Recurrence,
)
from onnxopt.custom_ops.ir.sizes import Dim, Shape
from onnxopt.custom_ops.ir.tensor import FLOAT32, FLOATS, INT8_TYPES, INT32, Array, DType, Tensor
from onnxopt.passes.refusal import Code, Refusal
from onnxopt.passes.translation.dynamic import quantized_projection
from onnxopt.passes.translation.layer_shapes import with_channels
from onnxopt.passes.translation.movement import part_of
from onnxopt.passes.translation.site import Site, Translator

# The positions of the inputs. A weight's zero point follows its scale.
_W, _R, _BIAS, _LENGTHS, _HIDDEN, _MEMORY, _PEEPHOLES, _W_SCALE, _R_SCALE = *range(1, 9), 10
_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_USUAL_ACTIVATIONS = {
    "LSTM": ["sigmoid", "tanh", "tanh"],
    "GRU": ["sigmoid", "tanh"],
    "RNN": ["tanh"],
}
# The attributes that an activation takes, with ORT's defaults: its alpha, and then its beta.
_DEFAULTS = {"hardsigmoid": (0.2, 0.5), "leakyrelu": (0.01,), "affine": (0.0, 0.0)}
_NO_CLIP = float(np.finfo(FLOAT32).max)


def _activations(site: Site, kind: str, directions: int) -> tuple[Activation, ...]:
    """Each activation takes the next alpha and the next beta, if it needs one."""
    usual = _USUAL_ACTIVATIONS[kind]
    names = site.attribute("activations") or usual * directions
    if kind == "RNN":  # ONNX's default names two, whatever the direction
        names = names[:directions]
    site.require_that(len(names) == len(usual) * directions, "it has too few or many activations")
    given = [iter(site.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")]
    activations = []
    for spelling in names:
        name = spelling.lower()
        # ORT's RNN gives out the alphas by direction, and has other defaults.
        if name not in ACTIVATIONS or (kind == "RNN" and name in _DEFAULTS):
            raise Refusal(f"onnxopt has no {kind} cell with the activation {spelling}")
        activations.append(Activation(name, *map(next, given, _DEFAULTS.get(name, ()))))
    if activations != activations[: len(usual)] * directions:
        raise Refusal("its two directions have different activations")
    return tuple(activations[: len(usual)])


def _parameter(site: Site, position: int, what: str, shape: tuple[int, ...]) -> Array | None:
    """Return a constant that has a row for each direction, as float32 in this shape."""
    values = site.constant(position, what)
    if values is None:
        return None
    fits = values.shape == (shape[0], np.prod(shape[1:])) and values.dtype in FLOATS
    site.require_that(fits, f"its {what} is {values.dtype}{list(values.shape)}")
    return values.astype(FLOAT32).reshape(shape)


def _cell(site: Site, kind: str, directions: int, hidden: int) -> Cell:
    clip = site.attribute("clip", _NO_CLIP)
    if not clip > 0:
        raise Refusal("its clip is not positive")
    return Cell(
        kind,
        _activations(site, kind, directions),
        clip,
        _parameter(site, _BIAS, "bias", (directions, 2, GATES[kind], hidden)),
        _parameter(site, _PEEPHOLES, "peephole tensor", (directions, 3, hidden)),
        input_forget=site.attribute("input_forget", 0) == 1,
        linear_before_reset=bool(site.attribute("linear_before_reset", 0)),
    )


def _weights(site: Site, position: int, shape: tuple[int, int, int], dtype: DType | None) -> Array:
    """Return W or R as [direction, gate, unit, depth]. With no `dtype` it is quantized."""
    values = site.constant(position, "weight tensor")
    if values is None or values.ndim != 3:
        raise Refusal("its weights do not have three axes", Code.MALFORMED)
    site.require_that(
        values.dtype in ([dtype] if dtype else INT8_TYPES), f"its weights are {values.dtype}"
    )
    rows = values if dtype else values.swapaxes(1, 2)
    directions, gates, hidden = shape
    fits = rows.shape[:2] == (directions, gates * hidden)
    fits &= position == _W or rows.shape[2] == hidden
    site.require_that(fits, f"its weights are {list(values.shape)}, for {hidden} hidden units")
    if not values.size:
        raise Refusal("it has no weights")
    return rows.reshape(*shape, -1)


def _quantization(site: Site, position: int, weights: Array) -> tuple[Array, Array]:
    """Return a scale for each of the weights' rows, and a zero point for each direction."""
    scale = site.constant(position, "weight scale")
    zero_point = site.constant(position + 1, "weight zero point")
    if scale is None or zero_point is None:
        raise Refusal("it lacks a scale or a zero point", Code.MALFORMED)
    directions, gates, hidden, _ = weights.shape
    if scale.shape not in ((directions,), (directions, gates * hidden)):
        raise Refusal(f"its weight scales are {list(scale.shape)}", Code.MALFORMED)
    if (zero_point.shape, zero_point.dtype) != (scale.shape, weights.dtype):
        raise Refusal("its zero points lack the shape of their scales or the type of their weights")
    if scale.ndim == 2 and (zero_point != zero_point[0, 0] * (weights.dtype.kind == "u")).any():
        message = "its zero points differ from channel to channel, or are int8 and not 0"
        raise Refusal(message, Code.MALFORMED)
    each = np.broadcast_to(scale.reshape(directions, -1), (directions, gates * hidden))
    return each.astype(FLOAT32).reshape(weights.shape[:3]), zero_point.reshape(directions, -1)[:, 0]


def _initial_state(site: Site, position: int, dtype: DType, shape: Shape) -> Tensor:
    if not site.has_input(position):
        return Tensor.of(np.zeros((), FLOAT32))
    state = site.input(position, [dtype], 3)
    message = "an initial state is not [directions, batch, hidden size]"
    site.require_that(state.rank == 3, message)
    for extent, wanted in zip(state.shape, shape, strict=True):
        site.require_equal(extent, wanted, message)
    return state


def _lengths(site: Site, batch: Dim) -> list[Tensor]:
    if not site.has_input(_LENGTHS):
        return []
    lengths = site.input(_LENGTHS, [INT32], 1)
    message = "its sequence_lens do not have one length for each sequence"
    site.require_that(lengths.rank == 1, message)
    site.require_equal(lengths.shape[0], batch, message)
    return [lengths]


def _until_the_longest_ends(site: Site, x: Tensor, lengths: Tensor) -> Tensor:
    """Zero the later time steps. ORT's range leaves them out, but not a shorter one's padding."""
    longest = site.emit(Result(), INT32, (1,), MinMax((0,)), [lengths], exact=True)
    is_read = Coordinate(0) < Load(longest, (Scalar(0),))
    # With indices, the load keeps `x` in memory, where `validate` needs it.
    return site.emit(where(is_read, Load(x, (0, 1, 2)), 0.0), FLOAT32, x.shape, exact=True)


def _outputs(site: Site, states: Tensor, dtype: DType, is_exact: bool) -> Iterator[Tensor | None]:
    """Yield Y, Y_h and Y_c, as views of the recurrence's output.

    An exact kernel can have side outputs with no name. So it copies what is likely to leave the
    region, which would otherwise take a launch.
    """
    steps = states.shape[0] - FINAL_STATES
    parts = [(0, steps), (steps, 1), (steps + 1, 1)]
    for value, (start, count) in zip(site.node.outputs, parts, strict=False):
        if not (value.uses() or value.is_graph_output()):
            yield None
            continue
        y = part_of(site, states, 0, start, count)
        if is_exact and (value.index() or value.is_graph_output()):
            y = site.emit(as_expr(y), FLOAT32, y.shape, exact=True)
        y = site.transpose(y, [0, 2, 1, 3])
        y = site.reshape(y, y.shape[1:]) if value.index() else y
        yield y if dtype == FLOAT32 else site.emit(as_expr(y), dtype, y.shape, exact=True)


def _recurrent(site: Site) -> list[Tensor | None]:
    kind = site.node.op_type.removeprefix("DynamicQuantize")
    is_quantized = kind != site.node.op_type
    if site.attribute("layout", 0):
        raise Refusal("its layout is batch-first, which ONNX Runtime does not run on the CPU")
    backward = _BACKWARD.get(site.attribute("direction", "forward"), ())
    hidden = site.attribute("hidden_size", 0)
    site.require_that(bool(backward) and hidden > 0, "it lacks a valid direction or hidden_size")
    if hidden > MAX_HIDDEN:
        raise Refusal(f"its state of over {MAX_HIDDEN} units does not fit in shared memory")
    x = site.input(0, [FLOAT32] if is_quantized else FLOATS, 3)
    site.require_that(x.rank == 3, "its input does not have three axes")
    if x.data is not None:
        raise Refusal("its input is a constant")
    (steps, batch, _), directions, dtype = x.shape, len(backward), x.dtype
    shape, weight_type = (directions, GATES[kind], hidden), None if is_quantized else dtype
    w, r = (_weights(site, position, shape, weight_type) for position in (_W, _R))
    x, filters = with_channels(site, x, 2, w.shape[-1]), w.reshape(-1, w.shape[-1], 1)
    lengths = _lengths(site, batch)

    fault = f"{site.label}: a sequence length is negative, or longer than the input"
    layer = Recurrence(_cell(site, kind, directions, hidden), backward, r, length_fault=fault)
    if is_quantized:
        scale, zero_point = _quantization(site, _W_SCALE, w)
        x = _until_the_longest_ends(site, x, *lengths) if lengths else x
        zero_points = zero_point.repeat(len(filters) // directions)
        projected = quantized_projection(site, x, filters, scale.reshape(-1), zero_points)
        scale, zero_point = _quantization(site, _R_SCALE, r)
        # With no Y, ORT keeps each state in Y_h, where nothing zeroes one that has ended.
        keeps_ended = not site.values.graph.name(site.node.outputs[0])
        layer = replace(layer, weight_scale=scale, weight_zero=zero_point, keeps_ended=keeps_ended)
    else:
        projection = FloatMatMul(filters, anchors.POINT, 1, (1,))
        projected = site.emit(Result(), FLOAT32, (steps, batch, len(filters)), projection, [x])

    state_shape = (directions, batch, hidden)
    initial = [
        _initial_state(site, position, dtype, state_shape) for position in (_HIDDEN, _MEMORY)
    ]
    inputs = [projected, *initial, *lengths]
    all_states = (steps + FINAL_STATES, batch, directions, hidden)
    states = site.emit(Result(), FLOAT32, all_states, layer, inputs, exact=is_quantized)
    return list(_outputs(site, states, dtype, is_quantized))


TRANSLATORS: dict[str, Translator] = dict.fromkeys(GATES, _recurrent)
MICROSOFT_TRANSLATORS: dict[str, Translator] = {"DynamicQuantizeLSTM": _recurrent}
