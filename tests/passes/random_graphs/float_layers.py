"""Float MatMuls, norms and output ops, for the random graphs with seeds from `FIRST_SEED` on."""

import numpy as np

from tests.passes.checks import reduced_axis

FIRST_SEED = 1_000_000
F32 = np.float32


def _weights(g, shape, axis):
    """Floats, or int8 with their scales along any axis."""
    weights, scale, zero = g.filters(shape, axis)
    if g.chance(0.3):
        return g.DequantizeLinear(weights, scale, zero, axis=axis)
    return F32(g.rng.normal(0, (np.prod(shape) / shape[axis]) ** -0.5, shape))


def _float(g, x):
    """A default session would quantize the weights of a layer that reads a DequantizeLinear."""
    return g.Neg(x.name) if x.quantized else x.name


def float_convolution(g, x):
    if not 3 <= x.data.ndim <= 5:
        return None
    channels, attributes = x.shape[1], g.window(x, dilates=True)
    groups, kernel = g.pick(1, 1, channels, 2 - channels % 2), attributes["kernel_shape"]
    count = groups * (g.pick(1, 2) if groups == channels else g.pick(1, 3, 16))
    bias = g.pick(None, g.random(F32, [count]) / 4)
    if g.chance(0.3):
        weights = _weights(g, (channels, count // groups, *kernel), 0)
        return g.ConvTranspose(_float(g, x), weights, bias, group=groups, **attributes)
    weights = _weights(g, (count, channels // groups, *kernel), 0)
    return g.Conv(_float(g, x), weights, bias, group=groups, **attributes)


def float_matmul(g, x):
    count = g.pick(1, 5, 16)
    if x.data.ndim and g.chance():
        weights = F32(g.rng.normal(0, 0.3, (x.shape[-1], count)))
        if count == 5:  # some are written as an Einsum, whose result may be transposed
            axes = "abcde"[: x.data.ndim - 1]
            result = f"{axes}z" if x.shape[-1] % 2 else f"z{axes}"
            return g.Einsum(_float(g, x), weights, equation=f"{axes}y,yz->{result}")
        return g.MatMul(_float(g, x), weights)
    weights = F32(g.rng.normal(0, 0.1, (count, int(np.prod(x.shape[1:])))))
    return g.Gemm(g.Flatten(_float(g, x)), weights, g.random(F32, [count]), transB=1, alpha=0.7)


def norm(g, value):
    if value.data.ndim < 3:
        return None
    x, (_, channels, *_, width) = value.name, value.shape
    groups = g.pick(1, 2 - channels % 2, channels)

    def parameters(*shape):
        return g.random(F32, shape) / 3, g.random(F32, shape) / 3

    def decomposed():
        axes = g.pick([1], [-1])
        where = {"axes": axes} if g.opset < 18 else {}
        operands = [] if where else [axes]
        d = g.pick(x, g.Sub(x, g.ReduceMean(x, *operands, **where)))
        return g.Div(d, g.Sqrt(g.Add(g.ReduceMean(g.Pow(d, 2.0), *operands, **where), 1e-3)))

    def grouped():
        y = g.InstanceNormalization(g.Reshape(x, [0, groups, -1]), [1.0] * groups, [0.0] * groups)
        return g.Reshape(g.qdq(y, 0.03) if g.chance() else y, g.Shape(x))

    return g.pick(
        decomposed, grouped,
        lambda: g.LayerNormalization(x, *parameters(width)),
        lambda: g.InstanceNormalization(x, *parameters(channels)),
        lambda: g.GroupNormalization(x, *parameters(channels), num_groups=groups, epsilon=0.01),
    )()  # fmt: skip


def tail(g, value):
    if not (rank := value.data.ndim):
        return None
    x, axis, keepdims = value.name, reduced_axis(g.between(-rank, -1), rank), g.pick(0, 1, 1)

    def index():
        op_type, last = g.pick("ArgMax", "ArgMin"), g.between(0, 1)
        return g.Cast(
            g.node(op_type, x, axis=axis, keepdims=keepdims, select_last_index=last), to=1
        )

    def reduced():
        op_type = g.pick("ReduceMin", "ReduceL2")
        if g.opset < 18:
            return g.node(op_type, x, axes=[axis], keepdims=keepdims)
        return g.node(op_type, x, [axis], keepdims=keepdims)

    def cubic():
        scales = [1.0] * (rank - 2) + [g.pick(2.0, 0.5, 1.5, 1.0) for _ in range(2)]
        transform = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
        attributes = {
            "coordinate_transformation_mode": transform,
            "exclude_outside": g.between(0, 1),
        }
        return g.Resize(x, None, scales, mode="cubic", **attributes)

    return g.pick(index, reduced, cubic, lambda: g.LogSoftmax(x, axis=axis))()


FLOAT_LAYERS = [float_convolution] * 6 + [float_matmul] * 2 + [norm] * 7 + [tail] * 6
