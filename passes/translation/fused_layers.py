"""ORT's operators that join a Gelu with its bias, or a product with its transposes and factor."""

from __future__ import annotations

from onnxopt.custom_ops.ir.expressions import as_expr
from onnxopt.custom_ops.ir.tensor import FLOATS, Tensor
from onnxopt.passes.translation.elementwise import FLOAT_FUNCTIONS
from onnxopt.passes.translation.site import Site, Translator


def _gelu_with_bias(site: Site) -> Tensor:
    x = site.input(0, FLOATS)
    value = as_expr(x)
    if site.has_input(1):
        site.require_that(x.rank > 0, "its input has no axis")
        value = value + site.vector(1, x.dtype, x.shape[-1])
    approximate = "tanh" if site.node.op_type == "FastGelu" else "none"
    return site.emit(FLOAT_FUNCTIONS["Gelu"](value, approximate), x.dtype, x.shape)


MICROSOFT_TRANSLATORS: dict[str, Translator] = {
    "BiasGelu": _gelu_with_bias,
    "FastGelu": _gelu_with_bias,
}
