"""Account for a difference in the outputs that no step's error explains.

Each step keeps to its rule on its own inputs. That leaves the cuts between the steps: ORT may
compute something else when it is given the whole graph at once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model
from onnxopt.models.tracing import Array
from onnxopt.validation.agreement import is_identical, numbers, relative_difference
from onnxopt.validation.reference import stock
from onnxopt.validation.reference.default_session import quantized_once
from onnxopt.validation.reference.graph import Original, part
from onnxopt.validation.report import LARGE_DIFFERENCE
from onnxopt.validation.stepwise import RunFailure

Outputs = Mapping[str, Array]

_FLOAT16_ULP = 2.0**-10
_SENSITIVITY_MARGIN = 4  # two runs that round at random seldom differ by more than this factor
_ROUND_NUMBER = 2.0**-8  # a multiple of this, such as an exponent or a limit, is meant exactly


def as_written(original: Original) -> Outputs:
    """Return ORT's outputs with its optimizations off. Some operators exist only once fused."""
    with contextlib.suppress(stock.StockError):
        wanted = list(numbers(original.outputs))
        settings = stock.AS_WRITTEN.plus(original.threads)
        return stock.run(part(original.index, original.feeds, wanted), original.feeds, settings)
    return {}


def nudged(original: Original) -> Outputs:
    """Return ORT's outputs once the last bit of the float inputs and weights is flipped."""
    proto = original.index.extract_for(original.feeds, list(numbers(original.outputs)))
    for tensor in proto.graph.initializer:
        if tensor.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
            values = _last_bit_flipped(onnx.numpy_helper.to_array(tensor))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    feeds = {
        n: _last_bit_flipped(x) if x.dtype.kind == "f" else x for n, x in original.feeds.items()
    }
    with contextlib.suppress(stock.StockError):
        return Original(GraphIndex(Model(proto)), feeds).outputs
    return {}


def _last_bit_flipped(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        is_rounded = np.fmod(values, _ROUND_NUMBER) != 0
    bits = values.view(f"u{values.itemsize}")
    return np.where(is_rounded & np.isfinite(values), (bits ^ 1).view(values.dtype), values)


def check_identical_steps(original: Original, ours: Outputs, stored: Sequence[str]) -> list[str]:
    """Raise unless ORT gives our outputs in one whole run. For when every step was identical.

    Return the outputs for which that run is not the reference's.
    """
    expected = numbers(original.outputs)
    unlike = [name for name, y in expected.items() if not is_identical(ours[name], y)]

    def other_runs() -> Iterator[Outputs]:
        yield original.values(original.feeds, [*expected, *stored])  # none fuses across our cuts
        yield as_written(original)
        yield Original(GraphIndex(quantized_once(original.index.model)), original.feeds).outputs

    unexplained = unlike if original.has_our_arithmetic else []
    runs = other_runs()
    while unexplained and (run := next(runs, None)) is not None:
        unexplained = [n for n in unexplained if n not in run or not is_identical(ours[n], run[n])]
    if unexplained:
        raise RunFailure(
            f"every step is identical to the reference, but the output {unexplained[0]!r} is not"
        )
    return unlike


def check_float16_cuts(original: Original, ours: Outputs, rounded: Sequence[str]) -> Iterator[str]:
    """Raise if storing some tensors as float16 spoils an output. Yield notes on small effects.

    ORT runs in pieces that end at those tensors. If it rounds them anyway, that changes nothing.
    """
    expected, known = numbers(original.outputs), dict(original.feeds)
    for name in rounded:
        known |= original.values(known, [name])
    cut = original.values(known, list(expected))
    names = ", ".join(map(repr, rounded[:3])) + (" and others" if rounded[3:] else "")
    cause = f"storing {names} as float16, where ONNX Runtime keeps float32,"
    for name, y in expected.items():
        effect = min(relative_difference(x[name], y) for x in (cut, ours))
        moves = f"moves the output {name!r} by {effect:.2%} of its largest value"
        if effect > LARGE_DIFFERENCE:
            own = relative_difference(nudged(original).get(name, y), y)
            if effect > _SENSITIVITY_MARGIN * own:
                raise RunFailure(f"{cause} {moves}; optimize the model again")
        if effect > _FLOAT16_ULP:
            yield f"Between kernels, {cause} {moves}."


def check_without_provider(original: Original, optimized: Model, default: Outputs) -> Iterator[str]:
    """Raise unless ORT alone runs the optimized file as it runs the original. Yield notes.

    `default` holds the original's outputs in a default session, if that runs.
    """

    def run(settings: stock.Settings) -> Outputs:
        try:
            return stock.run(optimized, original.feeds, settings)
        except stock.StockError as error:
            raise RunFailure(f"the stock runtime runs only the original: {error}") from error

    found = run(stock.DEFAULT) if default else {}
    if original.has_unwritten_state or (default and not _unlike(default, found)):
        return
    try:
        plain, again = (stock.run(original.index.model, original.feeds) for _ in range(2))
    except stock.StockError:  # some mixes of types have no CPU kernel
        plain = again = {}
    if _unlike(plain, again):  # the model draws random numbers
        return
    if plain and (unlike := _unlike(plain, run(stock.AS_WRITTEN))):
        raise RunFailure(f"with no provider, the output {unlike[0]!r} is not the original's")
    if default:
        share = max(relative_difference(found[name], y) for name, y in numbers(default).items())
        yield (
            "With no provider, a default session fuses the optimized file otherwise than the "
            f"original, which moves an output by {share:.1g} of its largest value. With its "
            "optimizations off it gives the same."
        )


def _unlike(expected: Outputs, found: Outputs) -> list[str]:
    return [name for name, y in numbers(expected).items() if not is_identical(found[name], y)]
