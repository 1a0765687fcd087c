"""LSTM, GRU, RNN and DynamicQuantizeLSTM, for the random graphs of `SEEDS`."""

import numpy as np
import onnx

from tests.recurrent_layers import QUANTIZED, recurrent

FIRST_SEED = 3_000_000
SEEDS = range(FIRST_SEED, FIRST_SEED + 1_000_000)
MAX_STEPS = 5  # each takes the interpreter as long as a whole layer of another kind


def recurrent_layer(g, x):
    """The first pixels of an image are the time steps."""
    if x.data.ndim < 3:
        return None
    kind, width = g.pick("LSTM", "GRU", "RNN", QUANTIZED, QUANTIZED), x.shape[1]
    hidden, direction = g.pick(1, 5, 16, 33), g.pick("forward", "reverse", "bidirectional")
    directions = 2 if direction == "bidirectional" else 1
    pixels = g.Slice(g.Reshape(x.name, [0, 0, -1]), [0], [MAX_STEPS], [2])
    sequences = g.Transpose(pixels, perm=[2, 0, 1])
    steps, batch = (g.Slice(g.Shape(sequences), [axis], [axis + 1]) for axis in (0, 1))

    def state():
        values = np.float32(g.rng.normal(0, 0.5, (directions, 1, hidden)))
        shape = g.Concat([directions], batch, [hidden], axis=0)
        return g.pick(
            lambda: None, lambda: g.ConstantOfShape(shape), lambda: g.Expand(values, shape)
        )()

    def lengths():
        """From the whole sequence down to nothing."""
        numbers = g.Range(0, g.Squeeze(batch, [0]), 1)
        return g.Cast(g.Max(g.Sub(steps, g.Mul(numbers, 3)), [0]), to=onnx.TensorProto.INT32)

    is_lstm = kind.endswith("LSTM")
    options = {"clip": g.pick(None, None, 0.7), "bias": g.chance(0.8)}
    if is_lstm:
        options |= {"peepholes": g.chance(0.3), "input_forget": int(g.chance(0.2))}
    elif kind == "GRU":
        options["linear_before_reset"] = g.between(0, 1)
    wanted = g.pick(0, 0, 0, 1, 1 + is_lstm)
    y = recurrent(
        g, kind, sequences, width, hidden, direction=direction, weight_type=np.uint8,
        per_channel=g.chance(), lengths=lengths() if g.chance(0.3) else None,
        states=[state() for _ in range(1 + is_lstm)], outputs=sorted({g.pick(0, wanted), wanted}),
        **options,
    )[-1]  # fmt: skip
    if wanted:
        return g.Transpose(y, perm=[1, 2, 0])
    return g.Reshape(g.Transpose(y, perm=[2, 1, 3, 0]), [0, directions * hidden, -1])


RECURRENT_LAYERS = [recurrent_layer] * 30
