"""LSTM, GRU and RNN.

The tile is the sequences of a block, the blocks of a cluster, and the threads that share a unit.
None of the constants here has been timed: they follow from an H100's registers and caches.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxopt.custom_ops.ir import recurrent_ops
from onnxopt.custom_ops.ir.ops import FusedOp
from onnxopt.custom_ops.ir.recurrent_ops import JOINT_BATCH, JOINT_HIDDEN, Recurrence
from onnxopt.custom_ops.ir.sizes import Dim, Hint, ceil_div, power_of_two, product, round_up
from onnxopt.custom_ops.ir.tensor import FLOAT32, INT8, INT32, UINT8, Array, Tensor
from onnxopt.custom_ops.lowering.context import Context, at_least_one
from onnxopt.custom_ops.lowering.emission.draft import Draft, Function, Member, Tiling
from onnxopt.custom_ops.lowering.emission.plan_builder import Integer, Pointer
from onnxopt.custom_ops.lowering.kernel_record import KernelRecord
from onnxopt.custom_ops.lowering.memory.views import VECTOR_BYTES, View
from onnxopt.custom_ops.lowering.tiling.schedules import Schedule

_WARP = 32
# Without a limit, ptxas saves registers for blocks that never come, and has few loads in flight.
_MAX_REGISTERS = 255
_MAX_THREADS = 256  # the most that can have so many
_RESIDENT_VECTORS = 40  # 160 of a thread's registers hold weights, and the rest do not spill
# What one SM keeps of the weights: 160 KiB in those registers, and half of its L1 cache.
_SM_BYTES = 288 << 10
_PART_BYTES = 128 << 10  # a cluster's barrier empties the L1 cache, so each part is in registers
_MAX_CLUSTER = 8  # the most that every GPU with clusters can launch
_MAX_SPLIT = 8
_MIN_VECTORS = 8  # of a thread; with fewer, a further split saves less than its shuffle takes
_MANY_ROWS = JOINT_BATCH
_MAX_SHARED_BYTES = 62 << 10  # Turing's, less what Triton takes to reduce a range
_SPARE_BYTES = 32  # after each row of the state, which also puts the rows in different banks
# The interpreter takes about as long for the first count as for one thread, and at most the second.
_FREE_THREADS, _INTERPRETED_THREADS = 1 << 11, 1 << 15
_TILING = Tiling(row_axes=(1, 2), column_axes=(3,), column_reach=None, image_axes=(0,))


def _recurrence(op: FusedOp) -> Recurrence:
    assert isinstance(op.anchor, Recurrence)
    return op.anchor


def _vectors(values: Array, dtype: np.dtype[Any] = FLOAT32) -> Array:
    """Turn [direction, gate, unit] into a vector for each direction and unit."""
    padded = np.pad(values, ((0, 0), (0, 4 - values.shape[1]), (0, 0)))
    return padded.swapaxes(1, 2).astype(dtype)


def _as_int8(values: Array) -> Array:
    return values.astype(INT32) - 128 * (values.dtype == UINT8)


class Recurrent(KernelRecord):
    name = "recurrent"
    min_blocks = 64  # of several rows. With one row each they would take two waves

    def __init__(self, context: Context, op: FusedOp) -> None:
        super().__init__(context, op)
        self._layer = layer = _recurrence(op)
        self._directions, self._gates, self._hidden = map(int, layer.weights.shape[:3])
        self._is_quantized = layer.weight_scale is not None
        self._element_bytes = 1 if self._is_quantized else FLOAT32.itemsize
        self._steps, self._batch, _ = op.inputs[0].shape
        is_small = not isinstance(self._batch, int) or 1 < self._batch <= JOINT_BATCH
        self._has_joint_range = self._is_quantized and self._hidden >= JOINT_HIDDEN and is_small

    @classmethod
    def takes(cls, op: FusedOp) -> bool:
        return isinstance(op.anchor, Recurrence) and not op.splits

    @classmethod
    def staging(cls, op: FusedOp, x: View) -> View | None:
        assert x.strides[-1] == 1 or x.shape[-1] == 1, "a MatMul writes its columns innermost"
        return None

    @classmethod
    def operations(cls, op: FusedOp) -> Dim:
        return 2 * product(op.inputs[0].shape) * _recurrence(op).hidden

    @classmethod
    def weight_bytes(cls, op: FusedOp) -> int:
        return _recurrence(op).weights.nbytes

    @property
    def details(self) -> object:
        cell = self._layer.cell
        return cell.name, cell.linear_before_reset, self._is_quantized

    def default(self, hint: Hint) -> Schedule:
        """Only the rows follow the size, so floats are summed in one order."""
        weight_bytes = self._gates * self._hidden**2 * self._element_bytes
        if weight_bytes <= _SM_BYTES and self._hidden <= _MAX_THREADS:
            return self._schedule(1, 1)
        cluster = min(max(power_of_two(-(-weight_bytes // _PART_BYTES)), 2), _MAX_CLUSTER)
        while cluster < _MAX_CLUSTER and self._hidden * _MANY_ROWS > cluster * _MAX_THREADS:
            cluster *= 2
        one = self._schedule(cluster, _MANY_ROWS)
        many = replace(one, rows=_MANY_ROWS)
        is_large = at_least_one(self._blocks(many), hint) >= self.enough_blocks
        is_large &= self._shared_bytes(many) <= _MAX_SHARED_BYTES
        return many if self._has_joint_range or is_large else one

    def candidates(self, hint: Hint) -> Iterator[Schedule]:
        default = self.default(hint)
        for rows in (1, 2, _MANY_ROWS):
            other = replace(default, rows=rows)
            fits = rows <= default.depth and self._shared_bytes(other) <= _MAX_SHARED_BYTES
            if fits and not self._has_joint_range:
                yield other
        if self._is_quantized and self._hidden >= _MAX_CLUSTER * _WARP // 2:
            for cluster in (2, 4, _MAX_CLUSTER):
                yield replace(self._schedule(cluster, default.rows), rows=default.rows)

    def _schedule(self, cluster: int, split: int) -> Schedule:
        """Share each unit among more threads than `split`, while there are threads and work."""
        units = ceil_div(self._hidden, cluster)
        vectors = self._gates * self._hidden * self._element_bytes // VECTOR_BYTES
        assert isinstance(units, int)
        while 2 * split <= min(_MAX_SPLIT, _MAX_THREADS // units, vectors // _MIN_VECTORS):
            split *= 2
        threads = min(max(power_of_two(units * split), _WARP), _MAX_THREADS)
        return Schedule(
            self.name, 1, cluster, split, warps=threads // _WARP, max_registers=_MAX_REGISTERS
        )

    def _blocks(self, schedule: Schedule) -> Dim:
        return ceil_div(self._batch, schedule.rows) * self._directions * schedule.columns

    def _depth(self, schedule: Schedule) -> int:
        """Return the hidden size, padded to whole vectors for each thread."""
        return round_up(self._hidden, schedule.depth * VECTOR_BYTES // self._element_bytes)

    def _pitch(self, schedule: Schedule, element_bytes: int) -> int:
        return self._depth(schedule) * element_bytes + _SPARE_BYTES

    def _shared_bytes(self, schedule: Schedule) -> int:
        pitches = (self._pitch(schedule, size) for size in (FLOAT32.itemsize, self._element_bytes))
        return schedule.rows * sum(pitches)

    def draft(self, schedule: Schedule) -> Draft:
        inputs, hidden, memory, *lengths = self.op.inputs
        x, layer, depth = self.context.view(inputs), self._layer, self._depth(schedule)
        vectors = depth * self._element_bytes // (VECTOR_BYTES * schedule.depth)
        tables = self.context.once((layer, "tables"), self._tables)
        sides = tuple(side for side in self.op.side_outputs if side.starts[0] == 0)
        each_step = replace(self.op, side_outputs=sides)
        return Draft(
            {
                "inputs": Pointer.to(x),
                "initial_hidden": self._initial_state(hidden),
                "initial_memory": self._initial_state(memory),
                "lengths": self._lengths(*lengths) if lengths else None,
                "weights": self.context.once((layer, depth), lambda: self._weights(depth)),
                "tables": tables,
                "steps": Integer(self._steps, hints_alignment=False),
                "batch": self._batch,
                "layer": {
                    "time_stride": Integer(x.strides[0], "i64", hints_alignment=False),
                    "row_stride": Integer(x.strides[1], "i64", hints_alignment=False),
                    "DIRECTIONS": self._directions,
                    "FIRST_BACKWARD": layer.backward.count(False),
                    "GATES": self._gates,
                    "HIDDEN": self._hidden,
                    "DEPTH": depth,
                    "QUANTIZED": int(self._is_quantized),
                    "WEIGHT_ZERO": int("weight_zero" in tables),
                    "JOINT_BATCH": JOINT_BATCH * self._has_joint_range,
                    "KEEPS_ENDED": int(layer.keeps_ended and self._has_joint_range),
                    "THREADS": schedule.warps * _WARP,
                    "ROWS": schedule.rows,
                    "SPLIT": schedule.depth,
                    "VECTORS": vectors,  # of a thread, for each gate
                    "RESIDENT": min(vectors, _RESIDENT_VECTORS // self._gates),
                    "FLOAT_PITCH": self._pitch(schedule, FLOAT32.itemsize),
                    "OPERAND_PITCH": self._pitch(schedule, self._element_bytes),
                },
                "cell": self._cell(),
                "CLUSTER": schedule.columns,
                "GROUPS": 1,
                "OWN_SHARED_BYTES": self._shared_bytes(schedule),
            },
            {"STEP_EPILOGUE": Function(each_step, _TILING), "EPILOGUE": Function(self.op, _TILING)},
            self._blocks(schedule),
            self._batch * self._directions,
        )

    def _initial_state(self, state: Tensor) -> dict[str, Member]:
        view = self.context.view(state).expanded((self._directions, self._batch, self._hidden))
        strides = (Integer(stride, "i64", hints_alignment=False) for stride in view.strides)
        names = ("direction_stride", "row_stride", "unit_stride")
        return {"pointer": Pointer.to(view), **dict(zip(names, strides, strict=True))}

    def _lengths(self, lengths: Tensor) -> dict[str, Member]:
        view, message = self.context.view(lengths), self._layer.length_fault
        fault = self.context.once(message, lambda: self.context.builder.fault(message))
        return {"pointer": Pointer.to(view), "stride": view.strides[0], "fault": fault}

    def _weights(self, depth: int) -> Pointer:
        values = self._layer.weights
        values = _as_int8(values).astype(INT8) if self._is_quantized else values.astype(FLOAT32)
        padded = np.pad(values, (*[(0, 0)] * 3, (0, depth - self._hidden)))
        vectors = padded.reshape(*values.shape[:3], -1, VECTOR_BYTES // self._element_bytes)
        return self.context.constant(vectors.transpose(0, 3, 1, 2, 4), "i32")

    def _tables(self) -> dict[str, Member]:
        layer, cell = self._layer, self._layer.cell
        both = cell.biases
        if both is None:
            both = np.zeros((self._directions, 2, self._gates, self._hidden), FLOAT32)
        biases = both[:, 0] + both[:, 1]
        if cell.linear_before_reset:  # the reset gate scales one of the last gate's two biases
            biases = np.concatenate([biases[:, :2], both[:, :, 2]], axis=1)
        tables = {"biases": _vectors(biases)}
        if cell.peepholes is not None:
            tables["peepholes"] = _vectors(cell.peepholes)
        if layer.weight_scale is not None and layer.weight_zero is not None:
            zero_point = _as_int8(layer.weight_zero)
            sums = _as_int8(layer.weights).sum(axis=-1) - self._hidden * zero_point[:, None, None]
            tables |= {"scales": _vectors(layer.weight_scale), "sums": _vectors(sums, INT32)}
            if zero_point.any():
                tables["weight_zero"] = zero_point.astype(INT32)
        return {name: self.context.constant(values) for name, values in tables.items()}

    def _cell(self) -> dict[str, Member]:
        """`f`, `g` and `h` are ONNX's names for the activations."""
        cell = self._layer.cell
        members: dict[str, Member] = {
            "clip": cell.clip,
            "GATES": self._gates,
            "PHASES": 2 if cell.name == "GRU" and not cell.linear_before_reset else 1,
            "PEEPHOLES": int(cell.peepholes is not None),
            "INPUT_FORGET": int(cell.input_forget),
            # Where ORT adds a bias and clips in one step, a NaN becomes the upper limit.
            "CLIPS_NAN": int(cell.biases is not None and cell.name != "RNN"),
        }
        for letter, (name, alpha, beta) in zip("fgh", cell.activations, strict=False):
            members[letter.upper()] = recurrent_ops.ACTIVATIONS.index(name)
            members |= {f"{letter}_alpha": alpha, f"{letter}_beta": beta}
        return members

    @classmethod
    def for_interpreter(
        cls, known: Mapping[str, Any], rows: int, blocks: int
    ) -> tuple[dict[str, Any], int]:
        """One block takes many groups, in one pass. Few groups get more threads for each unit."""
        split, vectors = known["layer.SPLIT"], known["layer.VECTORS"]
        count = blocks // known["CLUSTER"]
        most = min(_WARP, _FREE_THREADS // (count * known["layer.HIDDEN"]))
        while vectors % 2 == 0 and 2 * split <= most:
            split, vectors = split * 2, vectors // 2
        threads = max(power_of_two(known["layer.HIDDEN"] * split), _WARP)
        groups = min(power_of_two(count), max(_INTERPRETED_THREADS // threads, 1))
        changes = {
            "layer.SPLIT": split,
            "layer.VECTORS": vectors,
            "layer.RESIDENT": vectors,
            "layer.THREADS": threads,
            "GROUPS": groups,
            "OWN_SHARED_BYTES": groups * known["OWN_SHARED_BYTES"],
        }
        return changes, -(-count // groups)
