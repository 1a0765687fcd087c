"""Choose the batches on which a model is validated, and run the original on each."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from onnxopt.custom_ops.ir.plan import Plan
from onnxopt.errors import InvalidInputError
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.tracing import Array
from onnxopt.samples.batches import Samples
from onnxopt.samples.generated import Shapes, has_dynamic_image, make_inputs
from onnxopt.samples.kv_cache import find_kv_cache
from onnxopt.validation.agreement import is_mostly_finite
from onnxopt.validation.reference.graph import Original, with_values
from onnxopt.validation.reference.stock import StockError

InputShapes = dict[str, tuple[int, ...]]

# The batch and the other dynamic dimensions of seeded data, tried until ORT runs the model.
_FIRST_SIZES = ((2, 64), (1, 64), (1, 224), (1, 256), (64, 64), (2, 16))
_WAVEFORM = (1, 4000)  # a speech model's first window may be longer than any of those
# Primes just above the tiles' 128 and 64, so that each leaves a partial tile after whole ones.
_ODD_LENGTH, _ODD_IMAGE_SIDE = 131, 67
_SMALL_ODD_EXTENT = 19
_SEVERAL_TOKENS = 5  # that are new, after those in a KV cache
_ODD_BATCHES = (131, 37, 3)  # the largest whose tensors keep within _ODD_BATCH_BYTES
_ODD_BATCH_BYTES = 1 << 18
_LARGEST_STRIDE = 32  # a U-Net takes only multiples of this

# Of a batch's largest tensor. Its intervals and the reference's intermediates take up to 100 times
# as much.
_BATCH_BYTES = 1 << 21
_SEEDED_BYTES = 1 << 25  # a seeded shape with a larger tensor is a last resort
_OPERATIONS_PER_SCORE = 128  # in attention's two MatMuls, for a head of 32


@dataclass(frozen=True)
class Runs:
    """The shapes of each batch, and the original on it, which runs when it is asked for."""

    shapes: Sequence[InputShapes]
    originals: Iterator[Original]
    notes: Sequence[str] = ()


def seeded_runs(index: GraphIndex, plans: Sequence[Plan], shape: Shapes | None, seed: int) -> Runs:
    """Return a batch of plain data and, with no `shape`, one of odd sizes and edge cases.

    For a decoder those have one new token and several, and a third batch has an empty KV cache.
    """
    attempts = _Attempts(index)

    def data(sizes: tuple[int, int]) -> dict[str, Array]:
        return make_inputs(index.model, shape=shape, seed=seed, batch=sizes[0], extent=sizes[1])

    def is_small(sizes: tuple[int, int]) -> bool:
        return largest_tensor_bytes(index, plans, data(sizes)) <= _SEEDED_BYTES

    last = [(1, 1)] if has_dynamic_image(index.model) else [(1, 1), _WAVEFORM]
    for batch, extent in itertools.chain(filter(is_small, _FIRST_SIZES), _FIRST_SIZES, last):
        feeds = data((batch, extent))
        if first := attempts.run(feeds):
            break
    else:
        raise attempts.error(" If the data is at fault, give --shape or --inputs.")
    originals, notes = [first], []
    if not shape:
        is_decoder = find_kv_cache(index) is not None
        counts = (_SEVERAL_TOKENS, 1) if is_decoder else (1,)
        found = (_edge_cases(first, plans, seed, batch, extent, new) for new in counts)
        if second := next(filter(None, found), None):
            originals.append(second)
        else:
            notes.append("The original takes no data with edge cases, so only plain data ran.")
        if is_decoder and (third := _empty_cache(attempts, index, seed, batch)):
            originals.append(third)
        elif is_decoder:
            notes.append("The original takes no empty KV cache, so none was tried.")
    return Runs([shapes_of(x.feeds) for x in originals], iter(originals), notes)


def given_runs(index: GraphIndex, plans: Sequence[Plan], data: Samples) -> Runs:
    """Return the caller's data in batches, or uncut if its first axis turns out to be no batch."""
    singles = data.batches(1)

    @functools.cache
    def batch_size(shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> int:
        if dict(shapes) not in singles.shapes:  # the batch is empty
            return 1
        sample = singles[singles.shapes.index(dict(shapes))]
        return _BATCH_BYTES // largest_tensor_bytes(index, plans, sample)

    attempts = _Attempts(index)
    for batches in (data.batches(lambda shapes: batch_size(tuple(shapes.items()))), data.whole()):
        shapes = batches.shapes
        # A short last batch may be refused too. Reading it would rewind a compressed file.
        if (first := attempts.run(batches[0])) and (
            shapes[-1] == shapes[0] or attempts.run(batches[-1])
        ):
            return Runs(shapes, _each_original(index, [first], batches[1:]))
    raise attempts.error(data.advice)


def largest_tensor_bytes(
    index: GraphIndex, plans: Sequence[Plan], feeds: Mapping[str, Array]
) -> int:
    """Return the size of the largest tensor that checking these plans on `feeds` holds."""
    found = [1, *(x.nbytes for x in feeds.values())]
    try:
        values = with_values(index, feeds, [port.name for plan in plans for port in plan.inputs])
        sizes = [plan.evaluate([values[port.name].shape for port in plan.inputs]) for plan in plans]
    except InvalidInputError:  # the run itself will say why
        return max(found)
    for plan, size in zip(plans, sizes, strict=True):
        for step in plan.steps:
            for place in (step.placement, *(side.placement for side in step.side_outputs)):
                itemsize = onnx.helper.tensor_dtype_to_np_dtype(place.dtype).itemsize
                found.append(itemsize * math.prod(size[dim] for dim in place.shape))
            if step.kind == "attention":  # the reference holds its scores, in float32
                found.append(4 * size[step.operations] // _OPERATIONS_PER_SCORE)
    return max(found)


def shapes_of(feeds: Mapping[str, Array]) -> InputShapes:
    """Return the shape of each input."""
    return {name: array.shape for name, array in feeds.items()}


def _edge_cases(
    first: Original, plans: Sequence[Plan], seed: int, batch: int, extent: int, new_tokens: int
) -> Original | None:
    """Return the oddest shape that the model takes, with edge cases unless they spoil it."""
    index = first.index
    data = functools.partial(make_inputs, index.model, seed=seed + 1, new_tokens=new_tokens)
    odd = max(_ODD_IMAGE_SIDE if has_dynamic_image(index.model) else _ODD_LENGTH, extent + 3)

    def largest(count: int, size: int) -> int:
        return largest_tensor_bytes(index, plans, data(batch=count, extent=size))

    def sizes() -> Iterator[tuple[int, int]]:
        least = _ODD_BATCHES[-1]
        for size in (odd, _SMALL_ODD_EXTENT, extent + _LARGEST_STRIDE, extent):
            if (found := largest(least, size)) <= _SEEDED_BYTES:
                count = next(
                    (n for n in _ODD_BATCHES if found * n <= _ODD_BATCH_BYTES * least), least
                )
                yield count if count > batch else batch + 3, size
        if largest(batch, odd) <= _SEEDED_BYTES:
            yield batch, odd
        if new_tokens > 1:  # ORT's GroupQueryAttention takes those after a cache only one by one
            yield 1, odd
        yield batch, extent

    with_edges, plain = _Attempts(index), _Attempts(index, [shapes_of(first.feeds)])
    for count, size in sizes():
        found = with_edges.run(data(batch=count, extent=size, edge_cases=True))
        if found and (is_mostly_finite(found.outputs) or not is_mostly_finite(first.outputs)):
            return found
        if found := plain.run(data(batch=count, extent=size)):
            return found
    return None


def _empty_cache(attempts: _Attempts, index: GraphIndex, seed: int, batch: int) -> Original | None:
    """Return a decoder's first step: a prompt, or one token if it takes no more."""
    for tokens in (_SMALL_ODD_EXTENT, 1):
        feeds = make_inputs(
            index.model, seed=seed + 2, batch=batch, extent=tokens, new_tokens=tokens
        )
        if found := attempts.run(feeds):
            return found
    return None


class _Attempts:
    """Runs the original on each shape once, and remembers why it was refused."""

    def __init__(self, index: GraphIndex, tried: Iterable[InputShapes] = ()) -> None:
        self._index, self._tried = index, list(tried)
        self._errors: list[InvalidInputError] = []

    def run(self, feeds: Mapping[str, Array]) -> Original | None:
        if shapes_of(feeds) in self._tried:
            return None
        self._tried.append(shapes_of(feeds))
        try:
            return _run_original(self._index, feeds)
        except StockError as error:
            self._errors.append(error)
            return None

    def error(self, advice: str) -> InvalidInputError:
        return InvalidInputError(f"{self._errors[0]}{advice}")


def _each_original(
    index: GraphIndex, ready: list[Original], others: Iterable[Mapping[str, Array]]
) -> Iterator[Original]:
    yield ready.pop()  # which leaves no reference to it
    for feeds in others:
        yield _run_original(index, feeds)


def _run_original(index: GraphIndex, feeds: Mapping[str, Array]) -> Original:
    try:
        return Original(index, feeds)
    except StockError as error:
        shapes = {name: list(array.shape) for name, array in feeds.items()}
        raise StockError(
            f"the stock runtime cannot run the original on inputs {shapes}: {error}"
        ) from error
