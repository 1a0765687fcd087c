"""STFT, as a gather of windowed frames and a float MatMul by the DFT matrix.

A strided convolution would need no frames in memory, but its one input channel leaves the tensor
cores nearly idle.

The matrix is ORT's, not the true one. Unless the length is a power of two, ORT's has errors of up
to about `length * 2**-21`, and models come to rely on them: the imaginary part of the first bin,
which should be 0, decides whether a vocoder takes its phase for pi or for minus pi.
"""

from __future__ import annotations

import numpy as np

from onnxopt.custom_ops.ir import anchors
from onnxopt.custom_ops.ir.expressions import Coordinate, Expr, Load, Result, clip
from onnxopt.custom_ops.ir.float_ops import FloatMatMul
from onnxopt.custom_ops.ir.tensor import FLOAT32, FLOATS, Array, Tensor
from onnxopt.passes.ort_roundings import spectra_of_impulses
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.float_sizes import float_floor
from onnxopt.passes.translation.site import Site, Translator

_LONGEST_FRAME = 4096  # the matrix grows with its square, and here takes 64 MiB if one-sided


def _dft_matrix(length: int, components: int, onesided: int) -> Array:
    """Return a row for each part of each bin, with a column for each part of each sample."""
    of_real = spectra_of_impulses(length, onesided)
    of_imaginary = of_real[..., ::-1] * np.array([-1, 1], FLOAT32)
    spectra = np.stack([of_real, of_imaginary][:components], axis=1)
    return np.ascontiguousarray(spectra.reshape(length * components, -1).T)


def _positive_number(site: Site, position: int, name: str) -> int:
    numbers = site.integers(position, name) or []
    site.require_that(len(numbers) == 1 and numbers[0] > 0, f"its {name} are not one above 0")
    return numbers[0]


def _frame_length(site: Site, window: Tensor | None) -> int:
    length = window.shape[0] if window else None
    if site.has_input(3):
        length = _positive_number(site, 3, "frame lengths")
    if not isinstance(length, int) or not length:
        raise Refusal("the length of its frames is not fixed")
    if length > _LONGEST_FRAME:
        raise Refusal("its frames have over 4096 samples")
    if window:
        site.require_equal(window.shape[0], length, "its window is not as long as its frames")
    return length


def _stft(site: Site) -> Tensor:
    x = site.input(0, FLOATS)
    window = site.input(2, [x.dtype], 1) if site.has_input(2) else None
    site.require_that(x.rank in (2, 3), "its signal does not have two or three axes")
    site.require_that(not window or window.rank == 1, "its window is not a vector")
    batch, samples, components = (*x.shape, 1)[:3]
    if not isinstance(components, int):
        raise Refusal("its shape does not say whether its signal is real or complex")
    site.require_that(components in (1, 2), "its signal is neither real nor complex")
    length, step = _frame_length(site, window), _positive_number(site, 1, "frame steps")
    site.require(samples - length, "its signal is shorter than a frame")
    count = float_floor(site, samples - length, step) + 1

    index = clip(Coordinate(1) * step + Coordinate(2), 0, samples - 1)
    value: Expr = Load(x, (0, index, 3)[: x.rank])
    if window:
        value = value * Load(window, (2,))
    frames = site.emit(value, FLOAT32, (batch, count, length, components))
    rows = site.reshape(frames, (batch, count, length * components))
    matrix = _dft_matrix(length, components, site.attribute("onesided", 1))
    layer = FloatMatMul(matrix[..., None], anchors.POINT, 1, (1,))
    spectra = site.emit(Result(), x.dtype, (batch, count, len(matrix)), layer, [rows])
    return site.reshape(spectra, (batch, count, len(matrix) // 2, 2))


TRANSLATORS: dict[str, Translator] = {"STFT": _stft}
