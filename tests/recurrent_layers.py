"""Recurrent nodes with seeded weights, for a `GraphBuilder`."""

import numpy as np

GATES = {"LSTM": 4, "DynamicQuantizeLSTM": 4, "GRU": 3, "RNN": 1}
QUANTIZED = "DynamicQuantizeLSTM"


def recurrent(
    b, kind, x, width, hidden, *, lengths=None, states=(), bias=True, peepholes=False, outputs=None,
    dtype=np.float32, weight_type=np.int8, per_channel=False, gain=1.0, **attributes,
):  # fmt: skip
    """Add a node, and return the names of its `outputs`, which are positions. It omits the rest."""
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows, count = GATES[kind] * hidden, 3 if kind.endswith("LSTM") else 2

    def floats(spread, *shape):
        return b.rng.normal(0, spread, (directions, *shape)).astype(dtype)

    def parameters(depth, spread):
        shape = (directions, rows) if per_channel else (directions,)
        scale = b.rng.uniform(0.5, 1.5, shape).astype(np.float32) * np.float32(spread / 74)
        zero_point = b.rng.integers(-20, 20, shape) * (not per_channel) + 125 * (
            weight_type == np.uint8
        )
        weights = b.random(weight_type, (directions, depth, rows))
        return weights, scale, zero_point.astype(weight_type)

    spreads = (width, 0.5 / max(width, 1) ** 0.5), (hidden, gain / hidden**0.5)
    if kind == QUANTIZED:
        (w, *of_w), (r, *of_r) = (parameters(*each) for each in spreads)
    else:
        (w, r), of_w, of_r = (floats(spread, rows, depth) for depth, spread in spreads), [], []
    states = [*states, None, None][:2]
    optional = [floats(0.5, 2 * rows) if bias else None, lengths, *states]
    optional.append(floats(0.3, 3 * hidden) if peepholes else None)
    domain = "com.microsoft" if kind == QUANTIZED else ""
    names = b.node(
        kind, x, w, r, *optional, *of_w, *of_r, outputs=count, domain=domain, hidden_size=hidden,
        **attributes,
    )  # fmt: skip
    wanted = range(count) if outputs is None else outputs
    b.nodes[-1].output[:] = [name if i in wanted else "" for i, name in enumerate(names)]
    return [names[position] for position in wanted]


def make_quantized(b):
    """Add a small int8 layer and return its output. With none, float layers would fall back."""
    return b.MatMulInteger(b.input(np.uint8, (1, 4)), b.random(np.uint8, (4, 4)))


def layer(
    kind, steps=5, batch=2, width=9, hidden=12, *, lengths=None, states=False, dynamic=False,
    **options,
):  # fmt: skip
    """Return the `make` of a model of one such node, whose inputs are the model's."""

    def make(b):
        dtype = options.get("dtype", np.float32)
        directions = 2 if options.get("direction") == "bidirectional" else 1
        t, n = ("t", "n") if dynamic else (steps, batch)
        x = b.input(dtype, (steps, batch, width), declared=(t, n, width))
        given = lengths and b.input(np.int32, [batch], declared=[n], data=lengths)
        shape, declared = (directions, batch, hidden), (directions, n, hidden)
        count = (2 if kind.endswith("LSTM") else 1) if states else 0
        initial = [
            b.input(dtype, shape, declared=declared, data=b.rng.normal(0, 0.5, shape))
            for _ in range(count)
        ]
        outputs = recurrent(b, kind, x, width, hidden, lengths=given, states=initial, **options)
        return outputs if kind == QUANTIZED else [*outputs, make_quantized(b)]

    return make
