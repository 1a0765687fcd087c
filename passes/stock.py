"""Ask the stock runtime what a part of the original graph computes."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnxruntime as ort

from onnxopt.custom_ops.tensor import Array
from onnxopt.graph_index import GraphIndex
from onnxopt.passes.refusal import Refusal


def evaluate(index: GraphIndex, feeds: Mapping[str, Array], name: str, *, fused: bool) -> Array:
    """Return the tensor `name`. With `fused`, QDQ groups run as the integer operators they mean."""
    types = {
        key: onnx.helper.make_tensor_type_proto(
            onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for key, array in feeds.items()
    }
    part = index.extract(types, [name])
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = (
        levels.ORT_ENABLE_EXTENDED if fused else levels.ORT_DISABLE_ALL
    )
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    try:
        session = ort.InferenceSession(part.SerializeToString(), options, ["CPUExecutionProvider"])
        result: Array = session.run(None, {x.name: feeds[x.name] for x in part.graph.input})[0]
    except Exception as error:  # ORT's errors share no other base
        raise Refusal(f"the stock runtime cannot compute {name!r}: {error}") from error
    return result
