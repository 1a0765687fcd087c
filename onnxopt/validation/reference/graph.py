"""The reference: ORT's CPU kernels, arranged to be right on every CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnxopt.models import ort_process
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model, fits_one_file
from onnxopt.models.tracing import Array, element_type
from onnxopt.validation.reference import float32, group_norms, stock
from onnxopt.validation.reference.layouts import Layouts, name_nodes, watched_tensors
from onnxopt.validation.reference.misreadings import integer_matmul_operands, misreads_a_bias
from onnxopt.validation.reference.unsigned import unsigned, with_zero_points

# It quantizes a hidden state in one piece for each thread. We follow a thread for each sequence.
QUANTIZED_LSTM = "DynamicQuantizeLSTM"
MAX_THREADS = 256  # of a session; a process may not get many more

# Every QDQ group fuses, and no rewrite changes a result or hides one float operator in another.
_FUSION = (
    stock.NO_LAYOUTS.plus(stock.FUSE_INT8)
    .plus(stock.KEEP_DOUBLE_QDQ)
    .plus(stock.FLOAT_ACTIVATIONS)
    .plus(stock.KEEP_FLOAT_WEIGHTS)
    .plus(stock.KEEP_FLOAT_OPERATORS)
)


def part(index: GraphIndex, given: Mapping[str, Array], wanted: Sequence[str]) -> Model:
    """Return the piece of a graph that computes `wanted`, in a form that cannot saturate."""
    return _exact_on_any_cpu(index.extract_for(given, list(dict.fromkeys(wanted))))


def _exact_on_any_cpu(piece: onnx.ModelProto) -> Model:
    name_nodes(piece)
    return unsigned(with_zero_points(Model(piece)))


def _with_dynamic_shapes(model: Model) -> Model:
    """ONNX infers some sizes wrongly, and ORT then refuses a graph that it could run."""
    for value in model.proto.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return model


def fused(model: Model) -> Model:
    """Return `model` with each QDQ group as the integer operator that ORT makes of it."""
    result = stock.optimized(model, _FUSION)
    if misreads_a_bias(GraphIndex(model), GraphIndex(result)):
        raise stock.StockError("its fusion ignores the scale of a bias")
    return unsigned(result)


class Reference:
    """What ORT gives for some tensors of a graph, and the graph that it ran.

    With `for_a_kernel`, float16 is computed in float32, a group norm is an instance norm, and every
    intermediate is kept. Those of
    `given` that are named in `constants` become initializers, so that ORT can fold them.
    """

    def __init__(
        self,
        index: GraphIndex,
        given: Mapping[str, Array],
        wanted: Sequence[str],
        *,
        for_a_kernel: bool = False,
        constants: Container[str] = (),
        layouts: Layouts | None = None,
    ) -> None:
        piece = index.extract_for(given, list(dict.fromkeys(wanted)))
        _make_constant(piece.graph, {name: x for name, x in given.items() if name in constants})
        self.had_float16 = for_a_kernel and _involves_float16(index, piece.graph)
        is_empty = not all(np.size(given[value.name]) for value in piece.graph.input)
        has_group_norm = for_a_kernel and not is_empty and group_norms.restate(piece)
        self.is_restated = self.had_float16 or has_group_norm  # so it is not ORT's own arithmetic
        if self.had_float16:
            float32.widen(piece.graph, index)
            given = {
                name: x.astype(np.float32) if x.dtype == np.float16 else x
                for name, x in given.items()
            }

        def evaluate(model: Model) -> None:
            if for_a_kernel:
                stock.add_outputs(model, (x for n in model.proto.graph.node for x in n.output))
            else:
                stock.add_outputs(model, watched_tensors(model))
            if is_empty:
                stock.add_outputs(model, integer_matmul_operands(model))
            lstms = [n for n in model.proto.graph.node if n.op_type in ("LSTM", QUANTIZED_LSTM)]
            quantized = [node.input[0] for node in lstms if node.op_type == QUANTIZED_LSTM]
            with_cell_state = [node.input[0] for node in lstms if is_empty and any(node.output[2:])]
            stock.add_outputs(model, [*quantized, *with_cell_state])
            self.model = model
            self.values = {**given, **stock.run(model, given)}
            self.has_unwritten_state = any(not len(self.values[x]) for x in with_cell_state)
            self.lstm_batch = max((self.values[x].shape[1] for x in quantized), default=0)
            if self.lstm_batch > 1:
                settings = replace(stock.AS_WRITTEN, threads=min(self.lstm_batch, MAX_THREADS))
                self.values |= stock.run(model, given, settings)

        written = _exact_on_any_cpu(piece)
        layouts = layouts or Layouts(index.model, given)
        if for_a_kernel:  # fallback nodes do run apart from the rest
            layouts.drop_clips(written)
        self.is_fused = True
        try:
            evaluate(fused(written))
            operands = integer_matmul_operands(self.model) if is_empty else ()
            if any(self.values[name].shape[-1] == 0 for name in operands):
                raise stock.StockError("it leaves an integer MatMul of no terms unwritten")
        except stock.StockError:
            # ORT fuses some groups that its integer kernels then refuse or misread. They have no
            # integer equivalent, so they mean what is written.
            self.is_fused = False
            evaluate(_with_dynamic_shapes(written))
        if moved := layouts.apply(self.model, self.values):
            evaluate(moved)
        if not for_a_kernel:  # ORT may give an inner tensor's name to another
            self.values = {name: self.values[name] for name in (*given, *wanted)}


def _make_constant(graph: onnx.GraphProto, values: Mapping[str, Array]) -> None:
    for value in [value for value in graph.input if value.name in values]:
        graph.initializer.append(onnx.numpy_helper.from_array(values[value.name], value.name))
        graph.input.remove(value)


def _involves_float16(whole: GraphIndex, piece: onnx.GraphProto) -> bool:
    """A kernel may hold a float16 input of the piece as float32."""
    types = (element_type(whole, value.name) for value in piece.input)
    return float32.has_float16(piece) or onnx.TensorProto.FLOAT16 in types


def _refuse_what_would_abort(index: GraphIndex, feeds: Mapping[str, Array]) -> None:
    """ORT ends its process on some empty inputs of an LSTM or a GRU, so another tries them."""
    is_recurrent = any(node.op_type in ("LSTM", "GRU", QUANTIZED_LSTM) for node in index.nodes)
    if is_recurrent and not all(map(np.size, feeds.values())) and fits_one_file(index.model):
        try:
            with contextlib.closing(ort_process):
                ort_process.run(index.model.to_bytes(), feeds)
        except ort_process.OrtFailure as error:
            raise stock.StockError(str(error)) from error


class Original:
    """The original model on one batch."""

    def __init__(self, index: GraphIndex, feeds: Mapping[str, Array]) -> None:
        _refuse_what_would_abort(index, feeds)
        self.index, self.feeds = index, feeds
        self._layouts = Layouts(index.model, feeds)
        names = [value.name for value in index.model.proto.graph.output]
        whole = Reference(index, feeds, names, layouts=self._layouts)
        self.outputs = {name: whole.values[name] for name in names}
        # Whether one run of ORT can have our arithmetic: one group may keep it from fusing any.
        self.has_our_arithmetic = whole.is_fused and whole.lstm_batch <= MAX_THREADS
        # After no time step, ORT's LSTM gives whatever was in memory as its cell state.
        self.has_unwritten_state = whole.has_unwritten_state
        self.threads = stock.Settings(threads=min(whole.lstm_batch, MAX_THREADS))

    def values(self, given: Mapping[str, Array], wanted: Sequence[str]) -> dict[str, Array]:
        """Return the tensors `wanted`, as they follow from `given`."""
        found = dict(given)
        if missing := [name for name in wanted if name not in given]:  # their node may make others
            found = Reference(self.index, given, missing, layouts=self._layouts).values
        return {name: found[name] for name in wanted}

    def kernel_reference(
        self, given: Mapping[str, Array], constants: Container[str], wanted: str
    ) -> Reference:
        """Return the reference for a tensor that a kernel computes from `given`."""
        return Reference(
            self.index,
            given,
            [wanted],
            for_a_kernel=True,
            constants=constants,
            layouts=self._layouts,
        )


def with_values(
    index: GraphIndex, known: Mapping[str, Array], names: Sequence[str]
) -> Mapping[str, Array]:
    """Return `known`, and the reference's value for each of `names` that it lacks."""
    missing = [name for name in names if name not in known]
    return Reference(index, known, missing).values if missing else known
