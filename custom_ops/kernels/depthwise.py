"""Depthwise convolution with dp4a.

A thread owns one word (four channels) of a column of STRIP output pixels, and neighbouring threads
own neighbouring words, so every channel count is coalesced and fills its warps. The thread loads
each input row once and transposes it, from a word for each pixel to a word for each channel. One
dp4a then covers up to four taps.
"""

# Triton takes no annotation on a tuple that grows.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels.intrinsics import dp4a, pick_bytes
from onnxopt.custom_ops.kernels.tiling import split_index, store


@triton.jit
def _transpose(a, b, c, d, COUNT: tl.constexpr):
    """Transpose the first COUNT of four words. Spare bytes hold anything: their weights are 0."""
    if COUNT == 1:
        channels = a, a >> 8, a >> 16, a >> 24
    else:
        low, high = pick_bytes(a, b, 0x5140), pick_bytes(a, b, 0x7362)
        if COUNT == 2:
            channels = low, low >> 16, high, high >> 16
        elif COUNT == 3:
            channels = (
                pick_bytes(low, c, 0x4410),
                pick_bytes(low, c, 0x5532),
                pick_bytes(high, c, 0x6610),
                pick_bytes(high, c, 0x7732),
            )
        else:
            other_low, other_high = pick_bytes(c, d, 0x5140), pick_bytes(c, d, 0x7362)
            channels = (
                pick_bytes(low, other_low, 0x5410),
                pick_bytes(low, other_low, 0x7632),
                pick_bytes(high, other_high, 0x5410),
                pick_bytes(high, other_high, 0x7632),
            )
    return channels


@triton.jit
def _load_four(pointers):
    """Load four int32 with one instruction."""
    four = tl.load(pointers[:, None] + tl.arange(0, 4)[None, :])
    even, odd = tl.split(tl.reshape(four, (pointers.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _load_row(pointers, inside, left, width, pitch, zero, TAPS: tl.constexpr, STEP: tl.constexpr):
    """Return, for each four taps of one input row, a word for each of the four channels."""
    words = ()
    for tap in tl.static_range(TAPS):
        present = inside & ((left + tap * STEP).to(tl.uint32) < tl.cast(width, tl.uint32))
        words += (tl.load(pointers + tap * STEP * pitch, mask=present, other=zero),)
    words += (zero, zero, zero)
    chunks = ()
    for tap in tl.static_range(0, TAPS, 4):
        chunks += (
            _transpose(words[tap], words[tap + 1], words[tap + 2], words[tap + 3], TAPS - tap),
        )
    return chunks


@triton.jit
def depthwise(
    x,  # words
    weights,  # words: [PLANES, kernel height, chunks of four taps, channels]
    bias,  # with the input zero point's share folded in
    input_zero,  # words
    row_count,  # of threads
    input_size,
    output_size,
    strides,  # in words
    pads,
    arguments,
    EPILOGUE: tl.constexpr,
    WORDS: tl.constexpr,
    PLANES: tl.constexpr,  # weights too wide for int8 are a sum of planes that fit
    KERNEL: tl.constexpr,
    STRIDES: tl.constexpr,
    DILATIONS: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    CHUNKS: tl.constexpr = (KERNEL[1] + 3) // 4
    thread = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = thread < row_count
    thread = tl.minimum(thread, row_count - 1)
    strips = (output_size[0] + STRIP - 1) // STRIP
    pixel, word = split_index(thread, WORDS)
    band, column = split_index(pixel, output_size[1])
    image, strip = split_index(band, strips)
    first_line = strip * STRIP

    top = first_line * STRIDES[0] - pads[0]
    left = column * STRIDES[1] - pads[1]
    x += image.to(tl.int64) * strides[0] + (top * strides[1] + left * strides[2] + word)
    zero = tl.load(input_zero + word)
    lines = ()
    for line in tl.static_range((STRIP - 1) * STRIDES[0] + (KERNEL[0] - 1) * DILATIONS[0] + 1):
        inside = (top + line).to(tl.uint32) < tl.cast(input_size[0], tl.uint32)
        start = x + line * strides[1]
        lines += (
            _load_row(
                start, inside, left, input_size[1], strides[2], zero, KERNEL[1], DILATIONS[1]
            ),
        )
    filters = ()
    for index in tl.static_range(PLANES * KERNEL[0] * CHUNKS):
        filters += (_load_four(weights + (index * WORDS + word) * 4),)
    biases = _load_four(bias + word * 4)

    columns = word[:, None] * 4 + tl.arange(0, 4)[None, :]
    first_row = (image * output_size[0] + first_line) * output_size[1] + column
    results = ()
    for line in tl.static_range(STRIP):
        a, b, c, d = biases
        for index in tl.static_range(PLANES * KERNEL[0] * CHUNKS):
            pixels = lines[line * STRIDES[0] + index // CHUNKS % KERNEL[0] * DILATIONS[0]]
            a = dp4a(pixels[index % CHUNKS][0], filters[index][0], a)
            b = dp4a(pixels[index % CHUNKS][1], filters[index][1], b)
            c = dp4a(pixels[index % CHUNKS][2], filters[index][2], c)
            d = dp4a(pixels[index % CHUNKS][3], filters[index][3], d)
        total = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (BLOCK_ROWS, 4))
        rows = first_row + line * output_size[1]
        present = live & (first_line + line < output_size[0])
        results += (EPILOGUE(total, rows[:, None], columns, present[:, None], arguments),)
    for line in tl.static_range(STRIP):
        store(results[line])
