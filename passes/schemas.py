"""Check a node against its operator's schema, so that later passes can trust its form."""

from __future__ import annotations

import re
from collections.abc import Mapping

import onnx

from onnxopt.errors import InvalidInputError
from onnxopt.models.graph_index import label, subgraphs
from onnxopt.passes.refusal import Code, Refusal

_INT, _INTS = onnx.AttributeProto.INT, onnx.AttributeProto.INTS
# ONNX has no schemas for com.microsoft. These are the attributes of the operators that we read.
_MICROSOFT_ATTRIBUTES = {
    **dict.fromkeys(["axis", "opset", "transA", "transB", "channels_last"], _INT),
    **dict.fromkeys(["ceil_mode", "count_include_pad"], _INT),
    **dict.fromkeys(["transBatchA", "transBatchB", "num_heads", "unidirectional"], _INT),
    **dict.fromkeys(["kernel_shape", "pads", "strides", "qkv_hidden_sizes"], _INTS),
    **dict.fromkeys(["alpha", "epsilon", "scale", "mask_filter_value"], onnx.AttributeProto.FLOAT),
    **dict.fromkeys(["kv_num_heads", "local_window_size", "rotary_embedding_dim"], _INT),
    **dict.fromkeys(["do_rotary", "interleaved", "rotary_interleaved"], _INT),
    "softcap": onnx.AttributeProto.FLOAT,
    "auto_pad": onnx.AttributeProto.STRING,
}
_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
EINSUM_EQUATION = re.compile(f"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")
_READ_BY_US = re.compile(
    "QLinear.*|QGemm|(Deq|Q)uantizeLinear|QuickGelu|FusedMatMul|RotaryEmbedding|"
    "(Q|MultiHead|GroupQuery)?Attention|(Skip|Simplified|SkipSimplified|Q?Embed)LayerNormalization"
)


def schema_violation(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Refusal | None:
    """Return how a node breaks its schema, or None if it does not or has none that we know."""
    if node.op_type == "Einsum" and node.domain in ("", "ai.onnx"):
        _check_equation(node)
    is_only_in_ort = node.domain == "com.microsoft" or not onnx.defs.has(node.op_type)
    if is_only_in_ort and _READ_BY_US.fullmatch(node.op_type):
        for each in node.attribute:
            if each.type != _MICROSOFT_ATTRIBUTES.get(each.name, each.type):
                return Refusal(f"its attribute {each.name!r} has the wrong type", Code.MALFORMED)
    if node.domain not in ("", "ai.onnx") or any(subgraphs(node)):
        return None
    opset = opsets[""]
    if node.op_type == "GroupNormalization" and opset >= 18:
        opset = max(opset, 21)  # ONNX has withdrawn the first version, which has the same form
    if node.op_type == "LayerNormalization":
        opset = max(opset, 17)  # before that ORT has its own, of the same form
    if not onnx.defs.has(node.op_type) or not (complaint := _complaint(node, opset)):
        return None
    for later in range(opsets[""] + 1, onnx.defs.onnx_opset_version() + 1):
        if not _complaint(node, later):
            return _needs_opset(node, opsets[""], later)
    return Refusal(f"it breaks its operator's schema: {complaint}", Code.MALFORMED)


def _check_equation(einsum: onnx.NodeProto) -> None:
    """ONNX's inference never returns from a stray character, so ORT cannot be asked."""
    for equation in (
        a.s.decode(errors="replace") for a in einsum.attribute if a.name == "equation"
    ):
        if not EINSUM_EQUATION.fullmatch(equation.replace(" ", "")):
            message = f"node {label(einsum)!r} (Einsum) is not valid: its equation is {equation!r}"
            raise InvalidInputError(message)


def _complaint(node: onnx.NodeProto, opset: int) -> str:
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": opset, "ai.onnx": opset}
    try:
        onnx.checker.check_node(node, context)
    except onnx.checker.ValidationError as error:
        return str(error).partition("\n")[0]
    return ""


def _needs_opset(node: onnx.NodeProto, given: int, needed: int) -> Refusal:
    advice = f"Export the model again with opset {needed} or later"  # ONNX's converter refuses it
    if node.op_type in ("QuantizeLinear", "DequantizeLinear") and needed == 13:
        advice = "Convert the model to opset 13 before you quantize it, or quantize per tensor"
    reason = f"it is written for opset {needed}, and the model's is {given}"
    return Refusal(reason, Code.MALFORMED, advice=f"{advice}.")
