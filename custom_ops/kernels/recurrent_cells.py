"""One time step of a hidden unit, in the order of ORT's arithmetic.

A quantized LSTM rounds its hidden state at every step, so one ULP would soon be one LSB. Sigmoid
and Tanh are therefore ORT's own rational functions, bit for bit. They take about as many
instructions as an exponential and a division would.

A `cell` is the named tuple that `per_kernel.recurrent` describes.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels import assembly
from onnxopt.custom_ops.kernels.intrinsics import divide
from onnxopt.custom_ops.kernels.recurrent_threads import load_floats

# The coefficients of MlasComputeLogistic and MlasComputeTanh, in x * x, from the highest power on.
_SIGMOID_NUMERATOR = tl.constexpr((
    4.37031012579801e-11, 1.15627324459942e-07, 6.08574864600143e-05, 8.51377133304701e-03,
    2.48287947061529e-01,
))  # fmt: skip
_SIGMOID_DENOMINATOR = tl.constexpr((
    6.10247389755681e-13, 5.76102136993427e-09, 6.29106785017040e-06, 1.70198817374094e-03,
    1.16817656904453e-01, 9.93151921023180e-01,
))  # fmt: skip
_TANH_NUMERATOR = tl.constexpr((
    -2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08,
    1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03,
))  # fmt: skip
_TANH_DENOMINATOR = tl.constexpr((
    1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03,
))  # fmt: skip
_SIGMOID_LIMIT, _TANH_LIMIT = tl.constexpr(18.0), tl.constexpr(9.0)


@triton.jit
def _clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def _polynomial(x, COEFFICIENTS: tl.constexpr, COUNT: tl.constexpr):
    total = tl.full(x.shape, COEFFICIENTS[0], tl.float32)
    for index in tl.static_range(1, COUNT):
        total = tl.fma(total, x, tl.full(x.shape, COEFFICIENTS[index], tl.float32))
    return total


@triton.jit
def _quotient(a, b):
    """The fast path of `div.rn`, which rounds correctly unless something underflows.

    With no branch to the slow path, the gates of a cell can overlap.
    """
    reciprocal = tl.inline_asm_elementwise(assembly.RECIPROCAL, "=f,f", [b], tl.float32, True, 1)
    minus_b, one = b * -1.0, tl.full(b.shape, 1, tl.float32)
    reciprocal = tl.fma(reciprocal, tl.fma(minus_b, reciprocal, one), reciprocal)
    estimate = a * reciprocal
    return tl.fma(reciprocal, tl.fma(minus_b, estimate, a), estimate)


@triton.jit
def _sigmoid(x):
    x = _clamp(x, -_SIGMOID_LIMIT, _SIGMOID_LIMIT)
    numerator = _polynomial(x * x, _SIGMOID_NUMERATOR, 5) * x
    # A quotient that underflows is lost in the sum.
    y = _quotient(numerator, _polynomial(x * x, _SIGMOID_DENOMINATOR, 6)) + 0.5
    return tl.maximum(y, 0.0, tl.PropagateNan.ALL)


@triton.jit
def _tanh(x):
    x = _clamp(x, -_TANH_LIMIT, _TANH_LIMIT)
    numerator = _polynomial(x * x, _TANH_NUMERATOR, 7) * x
    return divide(numerator, _polynomial(x * x, _TANH_DENOMINATOR, 4))


@triton.jit
def _activate(x, alpha, beta, KIND: tl.constexpr):
    """KIND is a position in `recurrent_ops.ACTIVATIONS`."""
    if KIND == 0:
        y = _sigmoid(x)
    elif KIND == 1:
        y = _tanh(x)
    elif KIND == 2:
        y = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif KIND == 3:
        y = tl.minimum(tl.maximum(x * alpha + beta, 0.0), 1.0)
    elif KIND == 4:
        y = tl.where(x >= 0, x, x * alpha)
    else:
        y = x * alpha + beta
    return y


@triton.jit
def _clipped(x, bias, cell):
    if cell.CLIPS_NAN:
        y = tl.maximum(tl.minimum(x + bias, cell.clip), -cell.clip)
    else:
        y = _clamp(x + bias, -cell.clip, cell.clip)
    return y


@triton.jit
def _gate(x, bias, cell):
    return _activate(_clipped(x, bias, cell), cell.f_alpha, cell.f_beta, cell.F)


@triton.jit
def _candidate(x, bias, cell):
    return _activate(_clipped(x, bias, cell), cell.g_alpha, cell.g_beta, cell.G)


@triton.jit
def _lstm(inputs, sums, memory, biases, peepholes, cell):
    admit, output, forget = inputs[0] + sums[0], inputs[1] + sums[1], inputs[2] + sums[2]
    if cell.PEEPHOLES:
        admit, forget = admit + memory * peepholes[0], forget + memory * peepholes[2]
    admit = _gate(admit, biases[0], cell)
    forget = 1.0 - admit if cell.INPUT_FORGET else _gate(forget, biases[2], cell)
    memory = memory * forget + admit * _candidate(inputs[3] + sums[3], biases[3], cell)
    if cell.PEEPHOLES:
        output += memory * peepholes[1]
    output = _gate(output, biases[1], cell)
    return _activate(memory, cell.h_alpha, cell.h_beta, cell.H) * output, memory


@triton.jit
def load_parameters(tables, place, cell):
    """Return a unit's biases and peepholes."""
    biases = load_floats(tables.biases + place)
    return biases, load_floats(tables.peepholes + place) if cell.PEEPHOLES else biases


@triton.jit
def advance(inputs, sums, hidden, memory, parameters, cell, PHASE: tl.constexpr):
    """Return the new hidden state and memory, and what the next MatMul multiplies.

    `inputs` and `sums` are the gates' shares of the input and of the state. The memory is an
    LSTM's cell state. A GRU that resets before its MatMul keeps its update gate there, from its
    first phase to its second.
    """
    biases, peepholes = parameters
    if cell.GATES == 4:
        hidden, memory = _lstm(inputs, sums, memory, biases, peepholes, cell)
    elif cell.GATES == 1:
        hidden = _gate(inputs[0] + sums[0], biases[0], cell)
    else:
        if PHASE == 0:
            memory = _gate(inputs[0] + sums[0], biases[0], cell)
            reset = _gate(inputs[1] + sums[1], biases[1], cell)
        if cell.PHASES - 1 == PHASE:
            recurrent = sums[0] if PHASE else reset * (sums[2] + biases[3])
            candidate = _candidate(inputs[2] + recurrent, biases[2], cell)
            hidden = (1.0 - memory) * candidate + memory * hidden
    return hidden, memory, hidden if cell.PHASES - 1 == PHASE else hidden * reset
