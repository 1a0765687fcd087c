"""What `recurrent` does thread by thread. Each tensor has one axis, which is the threads.

A *vector* is a tuple of four words, which are four float32 or sixteen int8.
"""

# Triton takes no annotation on a tuple that grows.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels import assembly

_VECTOR = tl.constexpr((tl.int32,) * 4)


@triton.jit
def as_float(word):
    """Read a word's bits as a float32."""
    return word.to(tl.float32, bitcast=True)


@triton.jit
def load_vector(pointers):
    """Load from a constant. It is marked impure, or every load would move out of its loop."""
    addresses = pointers.to(tl.int64, bitcast=True)
    TEXT: tl.constexpr = assembly.LOAD_VECTOR
    return tl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,l", [addresses], _VECTOR, False, 1)


@triton.jit
def load_floats(pointers):
    """Like `load_vector`, for float32."""
    a, b, c, d = load_vector(pointers)
    return as_float(a), as_float(b), as_float(c), as_float(d)


@triton.jit
def load_shared_vector(addresses):
    """Load from the kernel's own shared memory."""
    TEXT: tl.constexpr = assembly.LOAD_SHARED_4
    return tl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,r", [addresses], _VECTOR, False, 1)


@triton.jit
def store_shared_byte(addresses, values):
    """Store the low bits of each int32."""
    TEXT: tl.constexpr = assembly.STORE_SHARED_BYTE
    tl.inline_asm_elementwise(TEXT, "=r,r,r", [addresses, values], tl.int32, False, 1)


@triton.jit
def publish(addresses, values, PARTS: tl.constexpr):
    """Store float32 in the shared memory of each of a cluster's blocks."""
    words = values.to(tl.int32, bitcast=True)
    if PARTS == 1:
        operands = [addresses, words]
        tl.inline_asm_elementwise(assembly.STORE_SHARED, "=r,r,r", operands, tl.int32, False, 1)
    else:
        TEXT: tl.constexpr = assembly.STORE_CLUSTER
        for part in tl.static_range(PARTS):
            operands = [addresses, words, tl.full(words.shape, part, tl.int32)]
            tl.inline_asm_elementwise(TEXT, "=r,r,r,r", operands, tl.int32, False, 1)


@triton.jit
def barrier(PARTS: tl.constexpr):
    """Wait for every thread of the cluster."""
    if PARTS == 1:
        tl.debug_barrier()
    else:
        tl.inline_asm_elementwise(assembly.CLUSTER_BARRIER, "=r", [], tl.int32, False, 1)


@triton.jit
def shuffle(x, BIT: tl.constexpr):
    """Return the value of the lane whose number differs in one bit."""
    operands = [x.to(tl.int32, bitcast=True), tl.full(x.shape, BIT, tl.int32)]
    words = tl.inline_asm_elementwise(assembly.SHUFFLE, "=r,r,r", operands, tl.int32, False, 1)
    return words.to(x.dtype, bitcast=True)


@triton.jit
def dot(a, b, total):
    """Add the dot product of two vectors to an int32 or a float32, which tells what they hold."""
    TEXT: tl.constexpr = assembly.DOT_INT8 if total.dtype == tl.int32 else assembly.DOT_FLOAT
    operands = [a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3], total.to(tl.int32, bitcast=True)]
    words = tl.inline_asm_elementwise(TEXT, "=r,r,r,r,r,r,r,r,r,r", operands, tl.int32, True, 1)
    return words.to(total.dtype, bitcast=True)


@triton.jit
def sum_lanes(sums, lane, COUNT: tl.constexpr, LANES: tl.constexpr):
    """Add up the partial sums of each LANES neighbours, of which there are COUNT for each row.

    Rows are innermost. A lane keeps only row `lane % rows`, so each exchange halves the work.
    The order of the additions is the same for any number of rows.
    """
    for stage in tl.static_range(5):
        if 2**stage < LANES:
            is_odd, totals = lane & 2**stage != 0, ()
            if len(sums) > COUNT:
                for pair in tl.static_range(len(sums) // 2):
                    even, odd = sums[2 * pair], sums[2 * pair + 1]
                    given = shuffle(tl.where(is_odd, even, odd), 2**stage)
                    totals += (tl.where(is_odd, odd, even) + given,)
            else:
                for index in tl.static_range(COUNT):
                    totals += (sums[index] + shuffle(sums[index], 2**stage),)
            sums = totals
    return sums
