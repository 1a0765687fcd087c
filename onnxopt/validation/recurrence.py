"""Check the time loop of an LSTM, a GRU or an RNN, whose step stores all of the node's outputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxopt.custom_ops.ir.plan import Step
from onnxopt.custom_ops.ir.recurrent_ops import FINAL_STATES, GATES, Recurrence
from onnxopt.models.graph_index import GraphIndex, label, tensor_type
from onnxopt.models.model_files import Model
from onnxopt.models.tracing import Array
from onnxopt.validation.agreement import distance
from onnxopt.validation.bounds import recurrent_bounds
from onnxopt.validation.bounds.alternatives import nan_note
from onnxopt.validation.bounds.intervals import Interval
from onnxopt.validation.bounds.tolerance import Comparison, compare_exactly
from onnxopt.validation.reference.graph import MAX_THREADS, QUANTIZED_LSTM, Reference
from onnxopt.validation.report import KernelResult, Rule

Operands = Sequence[Array | None]

_OUTPUTS = ("Y", "Y_h", "Y_c")
_LENGTHS = 4
_BATCH_AXES = {0: 1, _LENGTHS: 0, 5: 1, 6: 1}  # of the inputs that have one


def recurrent_node(index: GraphIndex, step: Step) -> onnx.NodeProto | None:
    """Return the node whose time loop a step runs."""
    return _node_in(index, step) if step.kind == Recurrence.kind else None


def reads_until_a_length(index: GraphIndex, step: Step) -> bool:
    """Tell whether a step is part of a recurrent node that has `sequence_lens`."""
    node = _node_in(index, step)
    return node is not None and any(node.input[_LENGTHS : _LENGTHS + 1])


def _node_in(index: GraphIndex, step: Step) -> onnx.NodeProto | None:
    recurrent = (node for node in index.nodes if node.op_type in (*GATES, QUANTIZED_LSTM))
    return next((node for node in recurrent if label(node) in step.nodes), None)


def split_states(states: Array) -> list[Array]:
    """Return Y, Y_h and Y_c, given what the step stored."""
    by_direction = states.swapaxes(1, 2)
    parts = by_direction[:-FINAL_STATES], *by_direction[-FINAL_STATES:]
    return [np.ascontiguousarray(part) for part in parts]


class RecurrenceJudge:
    """Holds each run of one such step to its rule, on these operands of its node."""

    def __init__(self, index: GraphIndex, node: onnx.NodeProto, operands: Operands) -> None:
        self._index, self._node, self._operands = index, node, operands
        self._is_quantized = node.op_type == QUANTIZED_LSTM
        self._outputs = list(_OUTPUTS[: 3 if node.op_type.endswith("LSTM") else 2])
        if self._is_quantized and not any(node.output[:1]):
            self._outputs[0] = ""  # asking for Y would change a range
        self.notes: list[str] = []
        self._expected: dict[str, Array] = {}
        if np.asarray(operands[0]).size:
            self._expected = self._quantized() if self._is_quantized else self._run(operands)
        elif "Y_c" in self._outputs:
            self.notes.append(
                f"The {node.op_type} {label(node)!r} has no time step. ONNX Runtime then leaves "
                "its cell state unwritten, and our kernel gives zeros."
            )

    def check(self, region: str, step: Step, ours: Sequence[Array]) -> list[KernelResult]:
        """Compare Y, Y_h and Y_c, also where the node omits one."""
        is_exact = self._is_quantized or not self._expected
        rule: Rule = "exact" if is_exact else "float"
        words = "no mismatch" if is_exact else recurrent_bounds.CLAUSE
        excesses = [] if is_exact else self._beyond_the_bounds(ours)
        results = []
        for position, (output, y) in enumerate(zip(self._outputs, ours, strict=False)):
            if output:
                comparison = compare_exactly(y, self._expected.get(output, np.zeros_like(y)))
                if excesses:
                    comparison = _within_bounds(comparison, excesses[position])
                name = "".join(self._node.output[position : position + 1])
                subject = region, step.kind, step.nodes, name or f"{output} of {label(self._node)}"
                results.append(KernelResult(*subject, rule, words, y.size, *comparison))
        return results

    def _beyond_the_bounds(self, ours: Sequence[Array]) -> list[Array]:
        """Return by how much each element misses its interval.

        ORT's own result must keep to the same rule, or else the rule is not about ORT's operator.
        """
        theirs = list(self._expected.values())
        excesses = []
        for results in (ours[: len(theirs)], theirs):
            bounds = recurrent_bounds.intervals(self._node, self._operands, results[0])
            excesses.append(list(map(_excess, results, bounds)))
        if any(excess.any() for excess in excesses[1]):
            return [
                np.nan_to_num(distance(a, b), nan=np.inf)
                for a, b in zip(ours, theirs, strict=False)
            ]
        return excesses[0]

    def _quantized(self) -> dict[str, Array]:
        """Run a DynamicQuantizeLSTM, in pieces of the batch that each get a thread per sequence."""
        x, operands = np.asarray(self._operands[0]), [*self._operands]
        lengths = operands[_LENGTHS]
        read = x if lengths is None else x[: max(lengths.max(), 1)]
        if np.isnan(x).any():  # our range skips it, and it is quantized as the lowest value is
            operands[0] = np.where(np.isnan(x), np.nanmin(read, initial=0), x)
            self.notes.append(nan_note(self._node))
        if x.shape[1] <= MAX_THREADS:
            return self._run(operands)
        # With these three sequences, each piece has the input range of the whole batch.
        sides = (np.fmax.reduce(side, axis=(0, 2), initial=0) for side in (read, -read))
        carriers = [*(side.argmax() for side in sides), 0 if lengths is None else lengths.argmax()]
        pieces = []
        for rows in np.array_split(range(x.shape[1]), 2 * x.shape[1] // MAX_THREADS + 1):
            chosen = [
                each.take(np.append(rows, np.array(carriers)), _BATCH_AXES[i])
                if i in _BATCH_AXES and each is not None
                else each
                for i, each in enumerate(operands)
            ]
            pieces.append({n: y[..., : len(rows), :] for n, y in self._run(chosen).items()})
        return {name: np.concatenate([p[name] for p in pieces], axis=-2) for name in pieces[0]}

    def _run(self, operands: Operands) -> dict[str, Array]:
        """Return what ORT gives for the node alone."""
        names = ["" if x is None else f"input {i}" for i, x in enumerate(operands)]
        feeds = {name: x for name, x in zip(names, operands, strict=True) if x is not None}
        node = onnx.helper.make_node(
            self._node.op_type, names, self._outputs, domain=self._node.domain
        )
        node.attribute.extend(self._node.attribute)
        inputs = [onnx.helper.make_value_info(name, tensor_type(x)) for name, x in feeds.items()]
        source, graph = self._index.model.proto, onnx.helper.make_graph([node], "node", inputs, [])
        proto = onnx.ModelProto(
            ir_version=source.ir_version, opset_import=source.opset_import, graph=graph
        )
        wanted = list(filter(None, self._outputs))
        values = Reference(GraphIndex(Model(proto)), feeds, wanted).values
        return {name: values[name] for name in wanted}


def _excess(y: Array, bounds: Interval) -> Array:
    """An interval that is not finite allows anything, and any other allows no NaN."""
    with np.errstate(all="ignore"):
        beyond = np.nan_to_num(np.maximum(bounds.low - y, y - bounds.high), nan=np.inf)
        is_finite = np.abs(bounds).max(axis=0) <= np.finfo(np.float32).max
    return np.where(is_finite, np.maximum(beyond, 0), 0)


def _within_bounds(exact: Comparison, excess: Array) -> Comparison:
    wrong = int(np.count_nonzero(excess))
    would_pass = f"{excess.max():.3g} more in one time step" if wrong else ""
    return Comparison(max(exact.different, wrong), wrong, exact.largest_difference, would_pass)
