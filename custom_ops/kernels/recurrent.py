"""The time loop of an LSTM, a GRU or an RNN, in one launch.

A *group* is one direction of ROWS sequences. It never waits for another, so any number of blocks
may be resident. SPLIT neighbouring threads share a hidden unit: each multiplies every SPLIT-th
vector of the state by all the gates' weights, and thread `i` then runs the cell of row `i % ROWS`.
The state that they multiply lies in shared memory.

A time step is short, so loading weights would take most of it. They stay in registers as far as
those reach, and the rest comes from the caches. A layer that is too large for one SM is shared out
over a cluster, where the target has those. Where the threads are still too few for the units, they
make several passes, and keep their units' states in the places of the final ones.
"""

# Triton takes no annotation on a tuple that grows.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.intrinsics import ROUNDER, divide, flag, to_byte, widen_range
from onnxopt.custom_ops.kernels.recurrent_cells import advance, load_parameters
from onnxopt.custom_ops.kernels.recurrent_threads import (
    as_float,
    barrier,
    dot,
    load_floats,
    load_shared_vector,
    load_vector,
    publish,
    shuffle,
    store_shared_byte,
    sum_lanes,
)
from onnxopt.custom_ops.kernels.shared_memory import fill_vectors, load_word, own_shared
from onnxopt.custom_ops.kernels.tiling import await_inputs, store_values

_ONES = tl.constexpr(0x01010101)


@triton.jit
def _load_weights(weights, index, layer, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """Return the `index`-th of this thread's vectors, for COUNT gates."""
    vectors = ()
    for gate in tl.static_range(FIRST, FIRST + COUNT):
        place = (index * layer.SPLIT * layer.GATES + gate) * layer.HIDDEN
        vectors += (load_vector(weights + place * 4),)
    return vectors


@triton.jit
def _accumulate(sums, vectors, state, layer, ROWS: tl.constexpr):
    """Add one vector of each row's state times each of `vectors`."""
    if layer.WEIGHT_ZERO:  # its share follows from the sum of the state
        ones = tl.full(state.shape, _ONES, tl.int32)
        vectors += ((ones, ones, ones, ones),)
    operands, totals = (), ()
    for row in tl.static_range(ROWS):
        operands += (load_shared_vector(state + row * layer.OPERAND_PITCH),)
    for index in tl.static_range(len(sums)):
        totals += (dot(vectors[index // ROWS], operands[index % ROWS], sums[index]),)
    return totals


@triton.jit
def _multiply(
    state, weights, resident, lane, layer, FIRST: tl.constexpr, COUNT: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """Return this thread's row of the state times its unit's weights, for COUNT gates."""
    STRIDE: tl.constexpr = 16 * layer.SPLIT
    state += lane % layer.SPLIT * 16
    sums = ()
    for _ in tl.static_range((COUNT + layer.WEIGHT_ZERO) * ROWS):
        sums += (tl.zeros(lane.shape, tl.int32 if layer.QUANTIZED else tl.float32),)
    for index in tl.static_range(len(resident)):
        vectors = resident[index][FIRST : FIRST + COUNT]
        sums = _accumulate(sums, vectors, state + index * STRIDE, layer, ROWS)
    UNROLL: tl.constexpr = 2 if len(resident) > 0 else 4  # for as many loads as registers can take
    for later in tl.range(len(resident), layer.VECTORS, loop_unroll_factor=UNROLL):
        loaded = _load_weights(weights, later, layer, FIRST, COUNT)
        sums = _accumulate(sums, loaded, state + later * STRIDE, layer, ROWS)
    return sum_lanes(sums, lane, COUNT + layer.WEIGHT_ZERO, layer.SPLIT)


@triton.jit
def _phase(state, weights, resident, lane, batch, layer, cell, PHASE: tl.constexpr):
    """Multiply for the gates of one phase. The second has only a GRU's last gate."""
    FIRST: tl.constexpr = 2 * PHASE
    COUNT: tl.constexpr = layer.GATES if cell.PHASES == 1 else 2 - PHASE
    if layer.JOINT_BATCH == 0:  # noqa: SIM114, since this test is made while compiling
        sums = _multiply(state, weights, resident, lane, layer, FIRST, COUNT, layer.ROWS)
    elif batch > 1:
        sums = _multiply(state, weights, resident, lane, layer, FIRST, COUNT, layer.ROWS)
    else:  # a joint range needs all its rows at any size, but one sequence need not pay for them
        sums = _multiply(state, weights, resident, lane, layer, FIRST, COUNT, 1)
    return sums


@triton.jit
def _find_range(floats, lane, batch, layer):
    """Return `-min(x, 0)` and `max(x, 0)` for this thread's row. Each warp finds them itself."""
    LANES: tl.constexpr = 32 // layer.ROWS
    LAST: tl.constexpr = (layer.HIDDEN - 1) // 4
    below, above = tl.zeros(lane.shape, tl.float32), tl.zeros(lane.shape, tl.float32)
    for start in range(0, LAST + 1, LANES):
        words = load_shared_vector(floats + tl.minimum(start + lane % 32 // layer.ROWS, LAST) * 16)
        for index in tl.static_range(4):
            below = tl.maximum(below, as_float(words[index]) * -1.0)
            above = tl.maximum(above, as_float(words[index]))
    for stage in tl.static_range(5):
        counts = (batch <= layer.JOINT_BATCH) | (2**stage >= layer.ROWS)
        below = tl.where(counts, tl.maximum(below, shuffle(below, 2**stage)), below)
        above = tl.where(counts, tl.maximum(above, shuffle(above, 2**stage)), above)
    return below, above


@triton.jit
def _quantize(floats, quantized, lane, batch, layer):
    """Quantize the state as DynamicQuantizeLinear does. Return its scale and int8 zero point."""
    below, above = _find_range(floats, lane, batch, layer)
    width = above + below
    scale = tl.where(width > 0, divide(width, tl.full(lane.shape, 255, tl.float32)), 1.0)
    zero_point = to_byte(tl.minimum(divide(below, scale), 255.0))
    for start in range(0, layer.HIDDEN, layer.THREADS // layer.ROWS):
        unit = start + lane // layer.ROWS
        value = as_float(load_word(floats + tl.minimum(unit, layer.HIDDEN - 1) * 4))
        whole = (divide(value, scale) + ROUNDER) - (ROUNDER - zero_point.to(tl.float32))
        place = tl.where(unit < layer.HIDDEN, unit, layer.DEPTH)
        store_shared_byte(quantized + place, to_byte(whole) - 128)
    return scale, zero_point - 128


@triton.jit
def _dequantize(sums, scale, zero_point, tables, place, layer):
    scales, weight_sums = load_floats(tables.scales + place), load_vector(tables.sums + place)
    floats = ()
    for gate in tl.static_range(layer.GATES):
        total = sums[gate] - zero_point * weight_sums[gate]
        if layer.WEIGHT_ZERO:
            total -= tl.load(tables.weight_zero + place // (4 * layer.HIDDEN)) * sums[layer.GATES]
        floats += (total.to(tl.float32) * (scale * scales[gate]),)
    return floats


@triton.jit
def _time(step, length, is_backward):
    """The steps after a sequence's end write the zeros that follow it."""
    return tl.where(is_backward & (step < length), length - 1 - step, step)


@triton.jit
def _load_inputs(inputs, step, length, is_backward, unit, layer):
    inputs += _time(step, length, is_backward).to(tl.int64) * layer.time_stride
    values = ()
    for gate in tl.static_range(layer.GATES):
        column = gate * layer.HIDDEN + tl.minimum(unit, layer.HIDDEN - 1)
        values += (tl.load(inputs + column, mask=step < length, other=0.0),)
    return values


@triton.jit
def _load_initial(state, direction, row, unit, live):
    place = direction * state.direction_stride + row * state.row_stride + unit * state.unit_stride
    return tl.load(state.pointer + place, mask=live, other=0.0).to(tl.float32)


@triton.jit
def _keep(hidden, memory, rows, unit, live, steps, arguments, EPILOGUE: tl.constexpr):
    """Store a unit's states between passes. The epilogue only tells where: these are not final."""
    for index in tl.static_range(2):
        place = EPILOGUE(tl.zeros_like(hidden), rows, unit, live, arguments, steps + index)
        tl.store(place[0], memory if index else hidden, mask=place[2])


@triton.jit
def _kept(rows, unit, live, steps, arguments, EPILOGUE: tl.constexpr):
    states = ()
    for index in tl.static_range(2):
        place = EPILOGUE(
            tl.zeros(unit.shape, tl.float32), rows, unit, live, arguments, steps + index
        )
        states += (tl.load(place[0], mask=place[2], other=0.0),)
    return states


@triton.jit
def _store(result, lowest, highest):
    """Store what the epilogue returned, and widen this thread's part of its dynamic range."""
    store_values(result)
    if len(result) > 3:
        lowest, highest = tl.minimum(lowest, result[4]), tl.maximum(highest, result[4])
    return lowest, highest


@triton.jit
def recurrent(
    inputs,  # their projection: time, batch, and then direction, gate and unit
    initial_hidden,
    initial_memory,
    lengths,  # None where every sequence is whole
    weights,  # direction, vector, gate, unit, and the vector's words
    tables,  # each with a vector for every direction and unit
    steps,
    batch,
    layer,
    cell,
    arguments,
    STEP_EPILOGUE: tl.constexpr,  # lacks the side outputs of the final states
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,  # the targets that have dependent launch also have clusters
    CLUSTER: tl.constexpr,
    GROUPS: tl.constexpr,  # of a block: 1, but for the interpreter
    OWN_SHARED_BYTES: tl.constexpr,
):
    PARTS: tl.constexpr = CLUSTER if DEPENDENT else 1
    UNITS: tl.constexpr = layer.THREADS // layer.SPLIT  # of a block, in one pass
    PASS: tl.constexpr = PARTS * UNITS
    ONE_PASS: tl.constexpr = layer.HIDDEN <= PASS
    FLOAT_BYTES: tl.constexpr = layer.ROWS * layer.FLOAT_PITCH
    GROUP_BYTES: tl.constexpr = OWN_SHARED_BYTES // GROUPS

    first_group = tl.program_id(0) // PARTS * GROUPS
    if PARTS < CLUSTER:  # noqa: SIM102
        if first_group // layer.DIRECTIONS * layer.ROWS >= batch:
            return
    thread = tl.arange(0, GROUPS * layer.THREADS)
    group, lane = first_group + thread // layer.THREADS, thread % layer.THREADS
    direction = group % layer.DIRECTIONS
    row = group // layer.DIRECTIONS * layer.ROWS + lane % layer.ROWS
    first_unit = tl.program_id(0) % PARTS * UNITS + lane // layer.SPLIT
    rows, is_backward = row * layer.DIRECTIONS + direction, direction >= layer.FIRST_BACKWARD
    is_real = row < batch
    is_owner = is_real & (lane % layer.SPLIT < layer.ROWS)  # the others repeat its work

    first_vector = direction * (layer.VECTORS * layer.SPLIT) + lane % layer.SPLIT
    weights += first_vector * (layer.GATES * layer.HIDDEN * 4)
    resident = ()
    if ONE_PASS:
        own = weights + tl.minimum(first_unit, layer.HIDDEN - 1) * 4
        for index in tl.static_range(layer.RESIDENT):
            resident += (_load_weights(own, index, layer, 0, layer.GATES),)

    # Two copies of the state: as floats and quantized, or else as floats that take turns.
    # Each row has a spare place at its end, for the stores of threads that own no unit.
    source = own_shared(OWN_SHARED_BYTES) + thread // layer.THREADS * GROUP_BYTES
    for start in range(0, GROUP_BYTES, 16 * layer.THREADS):
        fill_vectors(source + tl.minimum(start + lane * 16, GROUP_BYTES - 16), tl.zeros_like(lane))
    target, own_row = source + FLOAT_BYTES, lane % layer.ROWS * layer.FLOAT_PITCH
    barrier(PARTS)

    await_inputs(DEPENDENT)
    length = tl.where(is_real, steps, 0)
    if lengths is not None:
        length = tl.load(lengths.pointer + row * lengths.stride, mask=is_real, other=0)
        flag(lengths.fault, (length < 0) | (length > steps))
        length = tl.minimum(length, steps)
    inputs += row.to(tl.int64) * layer.row_stride + direction * (layer.GATES * layer.HIDDEN)

    hidden, memory = tl.zeros(lane.shape, tl.float32), tl.zeros(lane.shape, tl.float32)
    for start in range(0, layer.HIDDEN, PASS):
        unit = first_unit + start
        live = is_real & (unit < layer.HIDDEN)
        hidden = _load_initial(initial_hidden, direction, row, unit, live)
        memory = _load_initial(initial_memory, direction, row, unit, live)
        publish(source + own_row + tl.where(is_owner & live, unit, layer.DEPTH) * 4, hidden, PARTS)
        if not ONE_PASS:
            _keep(hidden, memory, rows, unit, is_owner, steps, arguments, STEP_EPILOGUE)
    upcoming = _load_inputs(inputs, 0, length, is_backward, first_unit, layer)
    lowest, highest = tl.zeros(lane.shape, tl.float32), tl.zeros(lane.shape, tl.float32)
    barrier(PARTS)

    for step in range(steps):
        is_running, projected = step < length, upcoming
        if ONE_PASS:  # a step ahead, since the load takes about as long as a step
            upcoming = _load_inputs(inputs, step + 1, length, is_backward, first_unit, layer)
        for phase in tl.static_range(cell.PHASES):
            operand, results = source, target
            if layer.QUANTIZED:
                quantized = target + lane % layer.ROWS * layer.OPERAND_PITCH
                scale, zero_point = _quantize(source + own_row, quantized, lane, batch, layer)
                barrier(PARTS)
                operand, results = target, source
            for start in range(0, layer.HIDDEN, PASS):
                unit = first_unit + start
                if not ONE_PASS:
                    projected = _load_inputs(inputs, step, length, is_backward, unit, layer)
                    hidden, memory = _kept(rows, unit, is_owner, steps, arguments, STEP_EPILOGUE)
                nearest = tl.minimum(unit, layer.HIDDEN - 1)
                place = (direction * layer.HIDDEN + nearest) * 4
                parameters = load_parameters(tables, place, cell)
                sums = _phase(
                    operand, weights + nearest * 4, resident, lane, batch, layer, cell, phase
                )
                if layer.QUANTIZED:
                    sums = _dequantize(sums, scale, zero_point, tables, place, layer)
                new = advance(projected, sums, hidden, memory, parameters, cell, phase)
                hidden = tl.where(is_running, new[0], hidden)
                memory = tl.where(is_running, new[1], memory)

                ended = tl.where(length > 0, hidden, 0.0) if layer.KEEPS_ENDED else 0.0
                slot = tl.where(is_owner & (unit < layer.HIDDEN), unit, layer.DEPTH)
                publish(results + own_row + slot * 4, tl.where(is_running, new[2], ended), PARTS)
                if not ONE_PASS:
                    _keep(hidden, memory, rows, unit, is_owner, steps, arguments, STEP_EPILOGUE)
                if phase == cell.PHASES - 1:
                    y, time = tl.where(is_running, hidden, 0.0), _time(step, length, is_backward)
                    stored = STEP_EPILOGUE(y, rows, unit, is_owner, arguments, time)
                    lowest, highest = _store(stored, lowest, highest)
            barrier(PARTS)
            if not layer.QUANTIZED:
                source, target = target, source

    for start in range(0, layer.HIDDEN, PASS):
        unit = first_unit + start
        if not ONE_PASS:
            hidden, memory = _kept(rows, unit, is_owner, steps, arguments, STEP_EPILOGUE)
        for index in tl.static_range(2):
            final = tl.where(length > 0, memory if index else hidden, 0.0)
            result = EPILOGUE(final, rows, unit, is_owner, arguments, steps + index)
            lowest, highest = _store(result, lowest, highest)
    nothing = STEP_EPILOGUE(tl.zeros_like(hidden), rows, first_unit, is_owner, arguments, steps)
    if len(nothing) > 3:
        widen_range(nothing[3], lowest, highest)
