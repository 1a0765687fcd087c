"""The layers of random graphs. Each takes the graph `g` and a value, and may decline with None."""

from dataclasses import dataclass

import numpy as np

from tests.passes.checks import reduced_axis

LAYERS = []


def layer(weight):
    def register(function):
        LAYERS.extend([function] * weight)
        return function

    return register


@dataclass
class Value:
    """A float tensor. `quantized` has its integers, scale and zero point, if it has them."""

    name: str
    data: np.ndarray
    quantized: tuple = ()

    @property
    def shape(self):
        return self.data.shape


@layer(9)
def convolution(g, x):
    if not 3 <= x.data.ndim <= 5:
        return None
    channels = x.shape[1]
    groups = g.pick(1, 1, 1, channels, 2 - channels % 2)
    count = groups * (g.pick(1, 1, 2) if groups == channels else g.pick(1, 3, 8, 18))
    attributes = {**g.window(x, dilates=True), "group": groups}
    w = g.filters((count, channels // groups, *attributes["kernel_shape"]), 0)
    if x.quantized and g.chance(0.3):
        output = g.calibrated(np.array([-2, 2]) * x.data.std())
        y = g.QLinearConv(*x.quantized, *w, *output, g.random(np.int32, [count]), **attributes)
        return g.dequantized(y, *output)
    y = g.Conv(x.name, g.DequantizeLinear(*w, axis=0), g.bias(x, w[1], count), **attributes)
    return g.pick(y, y, g.Relu(y))


@layer(1)
def transposed_convolution(g, x):
    if not 3 <= x.data.ndim <= 5:
        return None
    groups, attributes = g.pick(1, 1, x.shape[1]), g.window(x, dilates=True)
    w = g.filters((x.shape[1], g.between(1, 3), *attributes["kernel_shape"]), 1)
    attributes["output_padding"] = [g.between(0, s - 1) for s in attributes["strides"]]
    return g.ConvTranspose(x.name, g.DequantizeLinear(*w, axis=1), group=groups, **attributes)


@layer(2)
def matrix_product(g, x):
    count = g.pick(1, 5, 16)
    if x.data.ndim and g.chance():
        w = g.filters((x.shape[-1], count), 1)
        if x.quantized and g.chance(0.3):
            return g.integer_operator("QLinearMatMul", *x.quantized, *w, like=x.data)
        y, bias = g.MatMul(x.name, g.DequantizeLinear(*w, axis=1)), g.bias(x, w[1], count)
        return y if bias is None else g.Add(y, bias)
    w = g.filters((count, int(np.prod(x.shape[1:]))), 0)
    weights = g.DequantizeLinear(*w, axis=0)
    return g.Gemm(g.Flatten(x.name), weights, g.bias(x, w[1], count), transB=1)


@layer(5)
def activation(g, value):
    x, three, six = value.name, g.pick(3.0, 3.0, 2.5), g.pick(6.0, 6.0, 5.0)
    if value.quantized and g.chance(0.15):
        op_type = g.pick("QLinearSigmoid", "QLinearLeakyRelu")
        return g.integer_operator(op_type, *value.quantized, like=np.array([-0.1, 1]))
    return g.pick(
        lambda: g.node(g.pick("Relu", "Sigmoid", "Tanh", "HardSwish", "Abs", "Softplus"), x),
        lambda: g.node(g.pick("LeakyRelu", "HardSigmoid", "Elu"), x, alpha=0.17),
        lambda: g.Clip(x, g.pick(0.0, -1.0, None), g.pick(six, 0.5, None)),
        lambda: g.Div(g.Mul(x, g.Clip(g.Add(three, x), 0.0, 6.0)), six),
        lambda: g.Mul(g.Sigmoid(x), x),
        lambda: g.Mul(x, g.qdq(g.HardSigmoid(x), np.float32(1 / 255), g.int8_type(0))),
        lambda: g.PRelu(
            x, g.random(np.float32, [n if i == 1 else 1 for i, n in enumerate(value.shape)])
        ),
        lambda: g.Div(x, three),
    )()


@layer(4)
def binary(g, x):
    def broadcasts(shape):
        pairs = zip(shape[::-1], x.shape[::-1], strict=False)
        return all(a == b or 1 in (a, b) for a, b in pairs)

    other = g.partner(x, broadcasts)
    if g.chance(0.25):
        data = g.random(g.int8_type, [g.pick(n, 1) for n in x.shape[g.between(1, 3) :]])
        g.known[name := g.constant(data)] = data
        other = g.dequantized(name, np.float32(0.01), g.int8_type(3))
    a, b = g.pick((x, other), (other, x))
    op_type = g.pick("Add", "Add", "Add", "Mul", "Mul", "Sub", "Max")
    if a.quantized and b.quantized and op_type in ("Add", "Mul") and g.chance(0.3):
        like = a.data + b.data if op_type == "Add" else a.data * b.data
        return g.integer_operator(f"QLinear{op_type}", *a.quantized, *b.quantized, like=like)
    return g.node(op_type, a.name, b.name)


@layer(3)
def pool(g, x):
    if not 3 <= x.data.ndim <= 5:
        return None
    if g.chance(0.4):
        attributes = {**g.window(x, dilates=True), "ceil_mode": g.between(0, 1)}
        if x.quantized and g.chance(0.3):
            return g.dequantized(g.MaxPool(x.quantized[0], **attributes), *x.quantized[1:])
        return g.MaxPool(x.name, **attributes)
    op_type, attributes = "GlobalAveragePool", {}
    if g.chance(0.7):
        op_type, attributes = "AveragePool", g.window(x, dilates=g.opset >= 19)
        attributes.update(ceil_mode=g.between(0, 1), count_include_pad=g.between(0, 1))
        if g.chance(0.15):
            attributes = {"kernel_shape": x.shape[2:]}
        g.landmarks.append(attributes["kernel_shape"])
    if x.quantized and "dilations" not in attributes and g.chance(0.3):
        return g.integer_operator(f"QLinear{op_type}", *x.quantized, like=x.data, **attributes)
    return g.node(op_type, x.name, **attributes)


@layer(2)
def reduction(g, x):
    axes = [axis for axis in range(-x.data.ndim + 1, 0) if g.chance()] or [-1]
    op_type, keepdims = g.pick("ReduceMean", "ReduceSum", "ReduceMax"), g.pick(0, 1, 1)
    if g.chance(0.3):
        return g.Softmax(x.name, axis=axes[0])
    axes = [reduced_axis(axis, x.data.ndim or 1) for axis in axes]
    if g.opset < 18 and op_type != "ReduceSum":
        return g.node(op_type, x.name, axes=axes, keepdims=keepdims)
    return g.node(op_type, x.name, axes, keepdims=keepdims)


@layer(2)
def concatenation(g, x):
    axis = g.pick(1, 1, -1)
    if x.data.ndim < 2:
        return None

    def rest(shape):
        return len(shape) > 1 and (len(shape), *np.delete(shape, axis))

    parts = [x, *(g.partner(x, lambda s: rest(s) == rest(x.shape)) for _ in range(g.between(1, 2)))]
    if all(part.quantized for part in parts) and g.chance(0.3):
        operands = [operand for part in parts for operand in part.quantized]
        output = g.calibrated(x.data)
        return g.dequantized(g.QLinearConcat(*output, *operands, axis=axis), *output)
    return g.Concat(*(part.name for part in parts), axis=axis)


@layer(6)
def movement(g, value):
    on_integers = value.quantized and g.chance(0.4)
    x, rank = value.quantized[0] if on_integers else value.name, value.data.ndim
    if rank < 2:
        return g.Unsqueeze(value.name, [0])
    axis = g.between(1, rank - 1)
    extent = value.shape[axis]
    start, end = g.between(-extent, extent), g.pick(-1, 0, 2, 99, -99)

    def resize():
        mode = g.pick("nearest", "linear")
        transform = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
        rounding = g.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        first = g.pick(2, 2, 1)
        axes = range(first, first + rank - 2)
        scales = [g.pick(2.0, 2.0, 0.5, 1.5, 1.25, 1.0) if a in axes else 1.0 for a in range(rank)]
        sizes = [g.between(1, 9) if a in axes else n for a, n in enumerate(value.shape)]
        g.landmarks.append(sizes[first : first + rank - 2])
        return g.Resize(
            x, None, *g.pick([scales], [None, sizes]),
            mode=mode, coordinate_transformation_mode=transform, nearest_mode=rounding,
        )  # fmt: skip

    def pad():
        pads = [g.between(0, 2) * (a % rank > 1 or g.chance(0.1)) for a in range(2 * rank)]
        fill = g.pick(None, value.quantized[2] if on_integers else g.pick(0.0, -1.5))
        return g.Pad(x, pads, fill, mode=g.pick("constant", "constant", "edge", "reflect"))

    def by_shape():
        sizes = g.Shape(x)
        batch = g.Unsqueeze(g.Gather(sizes, 0), [0])
        return g.Reshape(x, g.Concat(batch, g.Slice(sizes, [-1], [rank]), [-1], axis=0))

    def shuffle():
        split = g.Reshape(x, [0, g.pick(2, 3), -1, *value.shape[2:]])
        return g.Reshape(g.Transpose(split, perm=[0, 2, 1, *range(3, rank + 1)]), g.Shape(x))

    y = g.pick(
        resize, resize, pad, pad, by_shape, shuffle,
        lambda: g.Transpose(x, perm=[0, *g.rng.permutation(range(1, rank)).tolist()]),
        lambda: g.Slice(x, *([n] for n in (start, end, axis, g.pick(1, 2, -1)))),
        lambda: g.pick(*g.Split(x, [extent // 2, extent - extent // 2], axis=axis, outputs=2)),
        lambda: g.Gather(x, g.rng.integers(-extent, extent, g.pick((), (3,))), axis=axis),
        lambda: g.Flatten(x, axis=axis),
        lambda: g.Unsqueeze(x, [axis]),
        lambda: g.Squeeze(x, [axis]),
        lambda: g.Tile(x, [1 + (a == axis) for a in range(rank)]),
        lambda: g.DepthToSpace(x, blocksize=2, mode=g.pick("DCR", "CRD")),
        lambda: g.SpaceToDepth(x, blocksize=2),
        lambda: g.Identity(x),
    )()  # fmt: skip
    return g.dequantized(y, *value.quantized[1:]) if on_integers else y


@layer(3)
def channels_last(g, x):
    """A layer between two transposes, as in a model from TensorFlow."""
    if x.data.ndim != 4:
        return None
    y = g.Pad(x.name, [0, 1, 0, 0, 0, 1, 2, 0]) if g.chance(0.3) else x.name
    y = g.Transpose(y, perm=[0, 3, 1, 2])
    y = g.pick(convolution, pool)(g, Value(y, g.run(y)))
    y = g.Transpose(y, perm=[0, 2, 3, 1])
    y = g.pick(y, g.Add(y, g.random(np.float32, g.run(y).shape[-1:])))
    return g.pick(activation, binary, lambda g, y: y.name)(g, Value(y, g.run(y)))


@layer(2)
def stranger(g, x):
    """An operator that has no kernel."""
    return g.node(g.pick("Asinh", "Asinh", "Hardmax"), x.name)
