"""Random quantized graphs. Each layer is run as it is added, which calibrates its quantization."""

from dataclasses import dataclass

import numpy as np
import onnx

from onnxopt.models.graph_index import tensor_type
from tests.builders import GraphBuilder
from tests.passes.checks import run_stock

LARGEST = 6000  # elements
LAYERS = []


class MisfitError(Exception):
    """The stock runtime refuses a layer."""


def layer(weight):
    def register(function):
        LAYERS.extend([function] * weight)
        return function

    return register


@dataclass
class Value:
    """A float tensor. `quantized` has the bytes, the scale and the zero point that it came from."""

    name: str
    data: np.ndarray
    quantized: tuple = ()

    @property
    def shape(self):
        return self.data.shape


class RandomGraph(GraphBuilder):
    def __init__(self, seed):
        super().__init__(seed=seed)
        self.opset = self.pick(13, 14, 18, 19, 21)
        self.byte = self.pick(np.uint8, np.int8)
        self.known = {}
        size = [self.between(3, 10) for _ in range(self.pick(1, 2, 2, 2, 2, 2, 3))]
        shape = [self.between(1, 2), self.pick(1, 3, 4, 8, 17), *size]
        spatial = list(range(2, len(shape)))
        self.open_axes = self.pick([], [0], [0], spatial, *[[0, *spatial]] * 4)
        declared = [f"size{i}" if i in self.open_axes else n for i, n in enumerate(shape)]
        x = self.input(np.float32, shape, declared=declared)
        self.known.update(self.feeds)
        self.landmarks = []  # spatial sizes at which a layer may take another branch
        self.has_odd_bias = False  # one whose scale is not that of the products
        self.values = []
        self.values.append(self.rounded(Value(x, self.feeds[x])))
        for _ in range(self.between(3, 12)):
            self.grow()
        extra = [v.quantized[0] if v.quantized and self.chance() else v.name for v in self.values]
        read = {name for node in self.nodes for name in node.input}
        leaves = [v.name for v in self.values if v.name not in read or v is self.values[-1]]
        self.outputs = list(dict.fromkeys(leaves + [name for name in extra if self.chance(0.08)]))

    def finished(self):
        needed = set(self.outputs)
        for node in reversed(list(self.nodes)):  # an unused reader would stop the stock fusion
            if needed.intersection(node.output):
                needed.update(node.input)
            else:
                self.nodes.remove(node)
        model = self.model()
        for name in self.outputs:
            kind = onnx.helper.np_dtype_to_tensor_dtype(self.run(name).dtype)
            model.graph.output.append(onnx.helper.make_tensor_value_info(name, kind, None))
        return model

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def shapes(self):
        """Return input shapes: the built one, then empty, tiny, odd and special ones."""
        (built,) = (x.shape for x in self.feeds.values())
        rank = len(built) - 2
        odd = [2 * self.between(1, 6) + 1 for _ in range(rank)]
        tiny = [self.pick(1, 1, 2, 3) for _ in range(rank)]
        flat = list(built[2:])
        flat[self.between(0, rank - 1)] = 0
        special = [size for size in self.landmarks if len(size) == rank][:2]
        wanted = [(0, built[2:]), (1, flat), (1, tiny), (3, odd), *((1, size) for size in special)]
        shapes = [built]
        for batch, size in wanted:
            shape = (batch, built[1], *size)
            shapes.append(
                tuple(shape[i] if i in self.open_axes else n for i, n in enumerate(built))
            )
        return list(dict.fromkeys(shapes))

    def run(self, name):
        """Return a tensor, for which only the nodes since the known ones run."""
        if name not in self.known:
            nodes, needed = [], {name}
            for node in reversed(self.nodes):
                if needed.intersection(node.output) - self.known.keys():
                    nodes.insert(0, node)
                    needed.update(node.input)
            made = {output for node in nodes for output in node.output}
            stored = {tensor.name for tensor in self.initializers}
            feeds = {x: self.known[x] for x in needed - made - stored if x in self.known}
            graph = onnx.helper.make_graph(
                nodes,
                "layer",
                [onnx.helper.make_value_info(x, tensor_type(data)) for x, data in feeds.items()],
                [onnx.ValueInfoProto(name=name)],
                [tensor for tensor in self.initializers if tensor.name in needed],
            )
            versions = {"": self.opset, "com.microsoft": 1}
            opsets = [onnx.helper.make_opsetid(*entry) for entry in versions.items()]
            model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
            try:
                (self.known[name],) = run_stock(model, feeds, optimize=False)
            except Exception as error:  # ORT's errors share no other base
                raise MisfitError from error
        return self.known[name]

    def grow(self):
        """Add a layer, unless it does not fit its input or the stock runtime refuses it."""
        count, known = len(self.nodes), dict(self.known)
        x = self.values[-1] if self.chance(0.75) else self.pick(*self.values)
        try:
            result = self.pick(*LAYERS)(self, x)
            y = Value(result, self.run(result)) if isinstance(result, str) else result
            if y and 0 < y.data.size <= LARGEST and (abs(y.data) < 1e6).all():
                self.values.append(y if y.quantized or self.chance(0.25) else self.rounded(y, x))
                return
        except MisfitError:
            pass
        del self.nodes[count:]
        self.known = known

    def calibrated(self, data):
        low, high = min(float(data.min()), 0), max(float(data.max()), 1e-3)
        scale = (high - low) / 255 * self.pick(1, 1, 0.8, 1.3)
        zero = min(round(-low / scale) + self.pick(0, 0, 0, 7), 255)
        return np.float32(scale), self.byte(zero + np.iinfo(self.byte).min)

    def rounded(self, y, like=None):
        # ORT fuses a Softmax with a scale for each channel, and then reads only the first.
        if y.data.ndim > 1 and self.chance(0.04) and not y.name.startswith("softmax"):
            scales = self.calibrated(y.data)[0] * self.rng.uniform(1, 2, y.shape[1]).astype("f")
            zeros = self.random(self.byte, y.shape[1:2])
            floats = self.dq(self.q(y.name, scales, zeros), scales, zeros)
            return Value(floats, self.run(floats))
        if self.chance(0.04):
            self.byte = self.pick(np.uint8, np.int8)
        reuses = like and like.quantized and self.chance(0.3)
        parameters = like.quantized[1:] if reuses else self.calibrated(y.data)
        if self.chance(0.08):  # one for each reader
            self.values.append(self.quantized(y, *parameters))
        return self.quantized(y, *parameters)

    def quantized(self, y, scale, zero):
        name, limits = self.q(y.name, scale, zero), np.iinfo(zero.dtype)
        steps = (np.rint(y.data / scale) + zero).clip(limits.min, limits.max)
        self.known[name] = np.asarray(steps, zero.dtype)
        return self.from_bytes(name, scale, zero)

    def from_bytes(self, name, scale, zero):
        floats = self.DequantizeLinear(name, scale, None if not zero and self.chance() else zero)
        self.known[floats] = np.asarray((self.run(name).astype(np.float32) - zero) * scale)
        return Value(floats, self.known[floats], (name, scale, zero))

    def integer_operator(self, op_type, *operands, like, **attributes):
        output = self.calibrated(like)
        return self.from_bytes(self.node(op_type, *operands, *output, **attributes), *output)

    def partner(self, x, fits):
        return self.pick(*[v for v in self.values if fits(v.shape)] or [x])

    def window(self, x, *, dilates):
        rank = x.data.ndim - 2
        kernel = [self.between(1, 3) for _ in range(rank)]
        attributes = {
            "kernel_shape": kernel,
            "strides": [self.pick(1, 1, 1, 2, 2, 3, 4) for _ in kernel],
        }
        if self.chance(0.25):
            return {**attributes, "auto_pad": self.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        if dilates and self.chance(0.25):
            attributes["dilations"] = [self.between(1, 2) for _ in kernel]
        return {**attributes, "pads": [self.between(0, k - 1) for k in kernel * 2]}

    def filters(self, shape, axis):
        """Return weights with their scale and zero point, for each tensor or channel."""
        dtype, count = self.pick(np.int8, np.int8, self.byte), self.pick((), (shape[axis],))
        scale = self.rng.uniform(0.5, 1.5, count) / 74 / (np.prod(shape) / shape[axis]) ** 0.5
        zero = np.full(count, (dtype == np.uint8) * 128 + self.pick(0, 0, 5), dtype)
        weights = self.random(dtype, shape)
        if dtype == np.int8:
            weights //= 2  # so that no pair of products saturates on a CPU without VNNI
        return weights, np.asarray(scale, np.float32), zero

    def bias(self, x, weight_scale, count):
        if not x.quantized or self.chance(0.3):
            return self.pick(None, self.random(np.float32, [count]) / 4)
        factor = self.pick(1, 1, 1, 1, 3)
        self.has_odd_bias |= factor != 1
        scale = x.quantized[1] * weight_scale * np.float32(factor)
        return self.DequantizeLinear(self.random(np.int32, [count]), scale, axis=0)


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
        return g.from_bytes(y, *output)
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
        lambda: g.Mul(x, g.qdq(g.HardSigmoid(x), np.float32(1 / 255), g.byte(0))),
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
        data = g.random(g.byte, [g.pick(n, 1) for n in x.shape[g.between(1, 3) :]])
        g.known[name := g.constant(data)] = data
        other = g.from_bytes(name, np.float32(0.01), g.byte(3))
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
            return g.from_bytes(g.MaxPool(x.quantized[0], **attributes), *x.quantized[1:])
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
        return g.from_bytes(g.QLinearConcat(*output, *operands, axis=axis), *output)
    return g.Concat(*(part.name for part in parts), axis=axis)


@layer(6)
def movement(g, value):
    on_bytes = value.quantized and g.chance(0.4)
    x, rank = value.quantized[0] if on_bytes else value.name, value.data.ndim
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
        fill = g.pick(None, value.quantized[2] if on_bytes else g.pick(0.0, -1.5))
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
    return g.from_bytes(y, *value.quantized[1:]) if on_bytes else y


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
    return g.pick(lambda: g.Sin(x.name), lambda: g.CumSum(x.name, -1), lambda: g.Hardmax(x.name))()
