"""Random quantized graphs. Each layer is run as it is added, which calibrates its quantization."""

import numpy as np
import onnx

from onnxopt.models.graph_index import tensor_type
from tests.builders import GraphBuilder
from tests.passes.checks import run_stock
from tests.passes.random_graphs import (
    attention_layers,
    decoder_layers,
    float_layers,
    indexing_layers,
    recurrent_layers,
)
from tests.passes.random_graphs.layers import LAYERS, Value

LARGEST = 6000  # elements


class MisfitError(Exception):
    """ORT refuses a layer."""


class RandomGraph(GraphBuilder):
    def __init__(self, seed):
        super().__init__(seed=seed)
        self.layers = list(LAYERS)
        if seed >= float_layers.FIRST_SEED:
            self.layers += float_layers.FLOAT_LAYERS
        if seed >= attention_layers.FIRST_SEED:
            self.layers += attention_layers.ATTENTION_LAYERS
        self.opset = self.pick(13, 14, 18, 19, 21)
        if seed in indexing_layers.SEEDS:
            self.layers = [*LAYERS, *float_layers.FLOAT_LAYERS, *indexing_layers.INDEXING_LAYERS]
            self.opset = max(self.opset, 18)
        if seed in recurrent_layers.SEEDS:
            self.layers = [*LAYERS, *recurrent_layers.RECURRENT_LAYERS]
        self.int8_type = self.pick(np.uint8, np.int8)
        if seed in decoder_layers.SEEDS:
            self.layers = [*LAYERS, *float_layers.FLOAT_LAYERS, *decoder_layers.DECODER_LAYERS]
            self.opset = decoder_layers.OPSET
            self.int8_type = np.uint8  # at that opset ORT's optimizer breaks most int8 graphs
        self.known = {}
        size = [self.between(3, 10) for _ in range(self.pick(1, 2, 2, 2, 2, 2, 3))]
        shape = [self.between(1, 2), self.pick(1, 3, 4, 8, 17), *size]
        spatial = list(range(2, len(shape)))
        self.dynamic_axes = self.pick([], [0], [0], spatial, *[[0, *spatial]] * 4)
        declared = [f"size{i}" if i in self.dynamic_axes else n for i, n in enumerate(shape)]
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
                tuple(shape[i] if i in self.dynamic_axes else n for i, n in enumerate(built))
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
        """Add a layer, unless it does not fit its input or ORT refuses it."""
        count, known = len(self.nodes), dict(self.known)
        x = self.values[-1] if self.chance(0.75) else self.pick(*self.values)
        try:
            result = self.pick(*self.layers)(self, x)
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
        return np.float32(scale), self.int8_type(zero + np.iinfo(self.int8_type).min)

    def rounded(self, y, like=None):
        # ORT fuses a Softmax with a scale for each channel, and then reads only the first.
        if y.data.ndim > 1 and self.chance(0.04) and not y.name.startswith("softmax"):
            scales = self.calibrated(y.data)[0] * self.rng.uniform(1, 2, y.shape[1]).astype("f")
            zeros = self.random(self.int8_type, y.shape[1:2])
            floats = self.dq(self.q(y.name, scales, zeros), scales, zeros)
            return Value(floats, self.run(floats))
        if self.chance(0.04):
            self.int8_type = self.pick(np.uint8, np.int8)
        reuses = like and like.quantized and self.chance(0.3)
        parameters = like.quantized[1:] if reuses else self.calibrated(y.data)
        if self.chance(0.08):  # one for each reader
            self.values.append(self.quantized(y, *parameters))
        return self.quantized(y, *parameters)

    def quantized(self, y, scale, zero):
        name, limits = self.q(y.name, scale, zero), np.iinfo(zero.dtype)
        with np.errstate(over="ignore"):  # a mask of the lowest float saturates
            steps = (np.rint(y.data / scale) + zero).clip(limits.min, limits.max)
        self.known[name] = np.asarray(steps, zero.dtype)
        return self.dequantized(name, scale, zero)

    def dequantized(self, name, scale, zero):
        floats = self.DequantizeLinear(name, scale, None if not zero and self.chance() else zero)
        self.known[floats] = np.asarray((self.run(name).astype(np.float32) - zero) * scale)
        return Value(floats, self.known[floats], (name, scale, zero))

    def integer_operator(self, op_type, *operands, like, **attributes):
        output = self.calibrated(like)
        return self.dequantized(self.node(op_type, *operands, *output, **attributes), *output)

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
        dtype, count = self.pick(np.int8, np.int8, self.int8_type), self.pick((), (shape[axis],))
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
