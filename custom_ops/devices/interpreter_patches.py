"""Make Triton's interpreter compute what the GPU does, check its accesses, and run faster."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton import _utils
from triton.runtime import interpreter

from onnxopt.custom_ops.devices import interpreter_shortcuts
from onnxopt.custom_ops.devices.device import MARKER
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.custom_ops.kernels import assembly

Handle = interpreter.TensorHandle


class StrayAccessError(BaseException):
    """A load or store outside the kernel's buffers. Triton would wrap an `Exception`."""


def install(is_reachable: Callable[[Array, int], bool]) -> None:
    """Patch the interpreter for the rest of this process's life."""
    builder = interpreter.InterpreterBuilder
    builder.binary_op = _typing_comparisons(builder.binary_op)
    builder.create_fma = _fma
    builder.create_dot = _dot
    builder.create_inline_asm = _inline_asm
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    for name, mask_position in (("create_masked_load", 0), ("create_masked_store", 1)):
        setattr(builder, name, _checked(getattr(builder, name), mask_position, is_reachable))
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)

    # Triton patches its language again at every call of a function, which takes most of the time.
    for function_of_module in (_dot, tl.zeros.fn):  # it patches the modules that these can see
        interpreter._patch_lang(function_of_module)
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)
    interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype)
    tl.constexpr.__rmod__ = lambda self, other: other % self.value  # a shape's size is one
    # Triton 3.6 converts a one-element array to an int, which NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    # The large tiles reach Triton's limit, and `widen_range` joins two of them.
    _utils.TRITON_MAX_TENSOR_NUMEL *= 2
    interpreter_shortcuts.install()


def run(function: Any, blocks: int, values: dict[str, Any]) -> None:
    """Run a kernel on a 1-D grid."""
    interpreter.interpreter_builder.set_grid_dim(blocks, 1, 1)
    for block in range(blocks):
        interpreter.interpreter_builder.set_grid_idx(block, 0, 0)
        function(**values)


def _remembering(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Triton builds its table of types anew for every tensor."""
    known: dict[str, Any] = {}

    def converted(dtype: Any) -> Any:
        name = dtype.scalar.name
        if name not in known:
            known[name] = convert(dtype)
        return known[name]

    return converted


def _typing_comparisons(binary_op: Callable[..., Any]) -> Callable[..., Any]:
    """Triton gives a comparison its operands' type, which a broadcast then converts it to."""

    def typed(builder: Any, a: Any, b: Any, function: Any) -> Any:
        result = binary_op(builder, a, b, function)
        return Handle(result.data, tl.int1) if result.data.dtype == bool else result

    return typed


def _checked(
    access: Callable[..., Any], mask_position: int, is_reachable: Callable[[Array, int], bool]
) -> Callable[..., Any]:
    def checked_access(builder: Any, pointers: Any, *rest: Any, **options: Any) -> Any:
        mask = rest[mask_position].data
        addresses = pointers.data if mask.all() else pointers.data[mask.astype(bool)]
        width = pointers.get_element_ty().primitive_bitwidth // 8
        if addresses.size and not is_reachable(addresses, width):
            raise StrayAccessError("a load or store is outside the kernel's buffers")
        return access(builder, pointers, *rest, **options)

    return checked_access


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Round once. The float64 sum is rounded to odd, so narrowing it cannot round twice."""
    product, addend = a.data.astype(np.float64) * b.data, c.data.astype(np.float64)
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    inexact = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    odd = np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total)
    return Handle(odd.astype(np.float32), tl.float32)


def _dot(builder: Any, a: Any, b: Any, total: Any, *precision: Any) -> Any:
    """Multiply tiles with BLAS: int8 in a float type that holds every accumulator exactly."""
    if total.data.dtype.kind == "f":
        left, right = a.data, b.data
        if left.dtype == np.float32 and precision[0].name == "TF32":  # Triton's default
            left, right = ((x.view(np.int32) >> 13 << 13).view(np.float32) for x in (left, right))
        sums = left.astype(np.float64) @ right.astype(np.float64)
        return Handle(sums.astype(np.float32) + total.data, tl.float32)
    exact = np.float32 if a.data.shape[-1] <= 1024 else np.float64
    product = a.data.astype(exact) @ b.data.astype(exact)
    return Handle(product.astype(np.int32) + total.data, tl.int32)


def _bytes_of(words: Any) -> Array:
    return np.ascontiguousarray(words.data)[..., None].view(np.int8)


def _dp4a(builder: Any, a: Any, b: Any, total: Any) -> Array:
    products = _bytes_of(a).astype(np.int32) * _bytes_of(b)
    return np.asarray(sum((products[..., byte] for byte in range(4)), total.data))


def _prmt(builder: Any, a: Any, b: Any, selector: Any) -> Array:
    digits = [int(selector.data.flat[0]) >> shift & 15 for shift in (0, 4, 8, 12)]
    picked = np.concatenate([_bytes_of(a), _bytes_of(b)], axis=-1)[..., digits]
    return np.ascontiguousarray(picked).view(np.int32)[..., 0]


def _load(address: Any, element: Any) -> Array:
    pointers = Handle(address.data.view(np.uint64), tl.pointer_type(element))
    pointers = tl.tensor(pointers, tl.block_type(pointers.dtype, list(address.data.shape)))
    return np.asarray(tl.load(pointers).handle.data)


def _load_vector(builder: Any, address: Any) -> list[Array]:
    if (address.data % 16).any():
        raise StrayAccessError("a load of a vector is misaligned")
    words = _load(Handle(address.data[..., None] + np.arange(0, 16, 4), tl.int64), tl.int32)
    return [np.ascontiguousarray(words[..., index]) for index in range(4)]


def _dot_int8(builder: Any, *words: Any) -> Array:
    *vectors, total = (word.data for word in words)
    a, b = (np.stack(vector, axis=-1).view(np.int8) for vector in (vectors[:4], vectors[4:]))
    return np.asarray(np.einsum("...k,...k", a, b, dtype=np.int32) + total)


def _dot_float(builder: Any, *words: Any) -> Array:
    *terms, total = (word.data.view(np.float32) for word in words)
    for a, b in zip(terms[:4], terms[4:], strict=True):
        total = (np.multiply(a, b, dtype=np.float64) + total).astype(np.float32)
    return np.asarray(total.view(np.int32))


def _shuffle(builder: Any, x: Any, bit: Any) -> Array:
    return np.asarray(x.data[np.arange(len(x.data)) ^ bit.data])


def _power_of_two(builder: Any, x: Any) -> Array:
    return np.where(x.data < -126, np.float32(0), np.exp2(x.data))


def _to_byte(builder: Any, x: Any) -> Array:
    return np.asarray(np.rint(np.minimum(np.fmax(x.data, 0), 255)), np.int32)


class _SharedMemory:
    """What a kernel keeps in shared memory. Each block starts with markers, from address 0."""

    words = np.empty(0, np.int32)

    @classmethod
    def reserve(cls, builder: Any, length: Any) -> Array:
        cls.words = np.full(int(length.data.item()), MARKER, np.uint8).view(np.int32)
        return np.zeros(length.data.shape, np.int32)

    @classmethod
    def load(cls, builder: Any, addresses: Any) -> Array:
        return np.asarray(cls.words[cls._places(addresses.data, 1)])

    @classmethod
    def load_vector(cls, builder: Any, addresses: Any) -> list[Array]:
        places = cls._places(addresses.data, 4)
        return [cls.words[places + index] for index in range(4)]

    @classmethod
    def store_byte(cls, builder: Any, addresses: Any, values: Any) -> Array:
        places = cls._places(addresses.data // 4 * 4, 1)
        cls.words.view(np.int8)[addresses.data] = values.data
        return np.zeros(places.shape, np.int32)

    @classmethod
    def store(cls, builder: Any, addresses: Any, *words: Any) -> Array:
        places = cls._places(addresses.data, len(words))
        for index, word in enumerate(words):
            cls.words[places + index] = word.data
        return np.zeros(places.shape, np.int32)

    @classmethod
    def _places(cls, addresses: Array, count: int) -> Array:
        places = addresses // 4
        if (addresses % (4 * count)).any() or places.min() < 0 or places.max() >= cls.words.size:
            raise StrayAccessError("an access to shared memory is misaligned or outside it")
        return places


_ASSEMBLY: dict[str, Callable[..., Array | list[Array]]] = {
    assembly.DP4A.value: _dp4a,
    assembly.PRMT.value: _prmt,
    assembly.LOAD_BYTE.value: lambda builder, address: _load(address, tl.int8).astype(np.int32),
    assembly.LOAD_FLOAT.value: lambda builder, address: _load(address, tl.float32),
    assembly.LOAD_VECTOR.value: _load_vector,
    assembly.DOT_INT8.value: _dot_int8,
    assembly.DOT_FLOAT.value: _dot_float,
    assembly.SHUFFLE.value: _shuffle,
    assembly.RECIPROCAL.value: lambda builder, x: 1 / x.data,
    assembly.POWER_OF_TWO.value: _power_of_two,
    assembly.OWN_SHARED.value: _SharedMemory.reserve,
    assembly.LOAD_SHARED.value: _SharedMemory.load,
    assembly.LOAD_SHARED_4.value: _SharedMemory.load_vector,
    assembly.STORE_SHARED_BYTE.value: _SharedMemory.store_byte,
    assembly.STORE_SHARED.value: _SharedMemory.store,
    assembly.STORE_SHARED_2.value: _SharedMemory.store,
    assembly.STORE_SHARED_4.value: _SharedMemory.store,
    assembly.UNPACK_ONTO_ROUNDER.value: lambda builder, x: x.data.astype(np.int32) + 0x4B400000,
    assembly.TO_BYTE.value: _to_byte,
    assembly.PACK_UNSIGNED.value: lambda builder, x: _to_byte(builder, x).astype(np.int8),
    assembly.PACK_SIGNED.value: lambda builder, x: (_to_byte(builder, x) - 128).astype(np.int8),
}


def _inline_asm(builder: Any, text: str, constraints: str, operands: Any, *rest: Any) -> Any:
    data = _ASSEMBLY[text](builder, *operands)
    results = [
        Handle(x, getattr(tl, x.dtype.name)) for x in (data if isinstance(data, list) else [data])
    ]
    return types.SimpleNamespace(get_result=results.__getitem__)
