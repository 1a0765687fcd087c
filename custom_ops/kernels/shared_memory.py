"""A kernel's own shared memory, by 32-bit addresses. Barriers are the kernel's to place.

Triton passes a tile between threads only to change its layout, and a window needs neighbours.
"""

import triton
import triton.language as tl

from onnxopt.custom_ops.kernels import assembly
from onnxopt.custom_ops.kernels.intrinsics import as_words, split_four


@triton.jit
def own_shared(OWN_SHARED_BYTES: tl.constexpr):
    """Return the address of the bytes that the compiler reserves for that constant."""
    length = tl.full((), OWN_SHARED_BYTES, tl.int32)
    return tl.inline_asm_elementwise(assembly.OWN_SHARED, "=r,r", [length], tl.int32, True, 1)


@triton.jit
def load_word(addresses):
    """Return the int32 at each address."""
    return tl.inline_asm_elementwise(assembly.LOAD_SHARED, "=r,r", [addresses], tl.int32, False, 1)


@triton.jit
def store_word(addresses, words):
    """Write an int32 at each address."""
    operands = [addresses, words]
    tl.inline_asm_elementwise(assembly.STORE_SHARED, "=r,r,r", operands, tl.int32, False, 1)


@triton.jit
def fill_vectors(addresses, word):
    """Write `word` four times at each address."""
    _store_four(addresses, word, word, word, word)


@triton.jit
def _store_four(addresses, a, b, c, d):
    operands = [addresses, a, b, c, d]
    tl.inline_asm_elementwise(assembly.STORE_SHARED_4, "=r,r,r,r,r,r", operands, tl.int32, False, 1)


@triton.jit
def store_rows(addresses, tile):
    """Write each row of int8, 16, 32 or 64 of them, at its address: a quarter with each store."""
    ROWS: tl.constexpr = tile.shape[0]
    WORDS: tl.constexpr = tile.shape[1] // 16
    addresses += tl.arange(0, 4)[None, :] * (4 * WORDS)
    if WORDS == 1:
        store_word(addresses, as_words(tl.reshape(tile, (ROWS, 4, 4))))
    elif WORDS == 2:
        a, b = tl.split(as_words(tl.reshape(tile, (ROWS, 4, 2, 4))))
        operands = [addresses, a, b]
        tl.inline_asm_elementwise(assembly.STORE_SHARED_2, "=r,r,r,r", operands, tl.int32, False, 1)
    else:
        a, b, c, d = split_four(as_words(tl.reshape(tile, (ROWS, 4, 4, 4))))
        _store_four(addresses, a, b, c, d)
