"""How far an STFT may lie from ORT's.

Unless the frame's length is a power of two, ORT uses Bluestein's algorithm with float32 angles,
whose error exceeds ours. So the bound is on the distance from the true result, as a norm's is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxopt.models.tracing import Array

CLAUSE = "ORT's own error in an STFT"


def slack(operands: Sequence[Array | None], y: Array, relative: Callable[[int], float]) -> Array:
    """Return the bound on each element of `y`. A sum of `n` terms may be off by `relative(n)`."""
    signal, step, window, length = (*operands, None, None)[:4]
    x = np.atleast_3d(np.asarray(signal, np.float64))
    window = np.ones(np.asarray(length).item()) if window is None else window
    starts = np.arange(y.shape[1])[:, None] * np.asarray(step).item()
    frames = x[:, starts + np.arange(len(window))] * window[:, None]
    spectra = np.fft.fft(frames @ np.array([1, 1j])[: x.shape[2]])[..., : y.shape[2]]
    true = np.stack([spectra.real, spectra.imag], -1)
    magnitudes = np.abs(frames).sum((2, 3), keepdims=True)
    return np.asarray(relative(len(window) * x.shape[2]) * magnitudes + np.abs(true - y))
