"""Ask the stock runtime what a part of the original graph computes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnxruntime as ort

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.models.graph_index import GraphIndex
from onnxopt.passes.refusal import Refusal


def evaluate(index: GraphIndex, feeds: Mapping[str, Array], name: str, *, fused: bool) -> Array:
    """Return the tensor `name`. With `fused`, QDQ groups run as the integer operators they mean."""
    part = index.extract_for(feeds, [name])
    needed = {x.name: feeds[x.name] for x in part.graph.input}
    try:
        (result,) = session(part.SerializeToString(), fused=fused).run(None, needed)
    except Exception as error:  # ORT's errors share no other base
        raise Refusal(f"the stock runtime cannot compute {name!r}: {error}") from error
    if not isinstance(result, np.ndarray):
        raise Refusal(f"{name!r} is not a tensor")
    return result


def session(model: bytes, *, fused: bool) -> ort.InferenceSession:
    """Return a quiet session on one core."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = (
        levels.ORT_ENABLE_EXTENDED if fused else levels.ORT_DISABLE_ALL
    )
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
