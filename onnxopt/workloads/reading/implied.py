"""Arguments that a case may leave out, because its declared outputs tell them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.workloads.building.graph import onnx_type
from onnxopt.workloads.building.signature import OUTPUT_DTYPE
from onnxopt.workloads.case import Attribute, Call, TensorSpec


def implied_attributes(call: Call, outputs: Sequence[TensorSpec]) -> dict[str, Attribute]:
    """Return what `call` lacks in order to give these outputs."""
    given = {name for name, tensor in call.inputs.items() if tensor.size} | call.attrs.keys()
    x, y = next(iter(call.inputs.values()), None), outputs[0]
    match call.op:
        case "Cast" if "to" not in given:
            return {"to": onnx_type(y.dtype).value}
        case "QuantizeLinear" if y.dtype != "uint8" and "y_zero_point" not in call.inputs:
            return {"output_dtype": call.attrs.get("output_dtype") or onnx_type(y.dtype).value}
        case "DequantizeLinear" if "x_scale" in call.inputs and "output_dtype" not in given:
            if call.inputs["x_scale"].dtype != y.dtype:
                return {"output_dtype": onnx_type(y.dtype).value}
        case "ConstantOfShape":
            return {"value": call.attrs.get("value", 0), OUTPUT_DTYPE: y.dtype}
        case "Reshape" if "shape" not in call.inputs.keys() | given:
            return {"shape": y.shape, "allowzero": 1}
        case "Expand" if "shape" not in call.inputs.keys() | given:
            return {"shape": y.shape}
        case "Split" if not given & {"split", "num_outputs"}:
            sizes = [_sizes_along(output, call.attrs.get("axis", 0)) for output in outputs]
            return {"split": sum(sizes, ())}
        case "Resize" if x and not given & {"scales", "sizes"} and len(x.shape) == len(y.shape):
            # The axes that keep their size are not named, so they can still be cut down.
            changed = tuple(axis for axis, size in enumerate(x.shape) if size != y.shape[axis])
            axes = call.attrs.get("axes") or changed or tuple(range(len(y.shape)))
            return {"axes": axes, "sizes": _sizes_along(y, axes)}
    return {}


def _sizes_along(tensor: TensorSpec, axes: Attribute) -> tuple[int, ...]:
    """Leave out an axis that the tensor lacks, which building the node will report."""
    rank = len(tensor.shape)
    listed = axes if isinstance(axes, tuple) else (axes,)
    return tuple(tensor.shape[a] for a in listed if isinstance(a, int) and -rank <= a < rank)
