"""STFT is a gather of frames and a MatMul."""

import numpy as np
import pytest

import onnxopt
from onnxopt.errors import InvalidInputError
from onnxopt.passes.translation import stft
from onnxopt.validation.bounds.float_bounds import SPLIT_TF32, sum_bound
from tests.passes.checks import build, on_gpu, reasons, run_stock, validated

F32 = np.float32


def transform(length, step=5, window="constant", parts=(1,), dtype=F32, **attributes):
    def make(b):
        x = b.input(dtype, (2, 3 * length + 1, *parts), declared=["n", "samples", *parts])
        weights = np.asarray(b.rng.uniform(0.1, 1, length), dtype)
        if window == "input":
            return b.STFT(x, step, b.input(dtype, [length], data=weights), **attributes)
        return b.STFT(x, step, weights if window else None, length, **attributes)

    return make


@pytest.mark.parametrize(("parts", "onesided"), [((), 1), ((1,), 0), ((2,), 0)])
@pytest.mark.parametrize(("length", "step"), [(1, 1), (15, 20), (64, 7)])
def test_it_is_the_fourier_transform_of_each_frame(length, step, parts, onesided):
    model, feeds = build(transform(length, step, "input", parts, onesided=onesided))
    (ours,) = onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)
    x = np.atleast_3d(feeds["x0"]).astype(float)
    frames = np.lib.stride_tricks.sliding_window_view(x, length, 1)[:, ::step] * feeds["x1"]
    true = np.fft.fft(frames[:, :, 0] + 1j * frames[:, :, 1:].sum(2))
    true = true[..., : length // 2 + 1 if onesided else length]
    np.testing.assert_allclose(ours, np.stack([true.real, true.imag], -1), atol=2e-4)


@pytest.mark.parametrize(
    "length", [3, 20, 400, *(pytest.param(n, marks=pytest.mark.slow) for n in (511, 1024, 1200))]
)
def test_half_of_its_bound_covers_the_hardest_signals(length):
    """Impulses, tones and chirps gather the errors of Bluestein's algorithm."""
    n = np.arange(length)
    angles = [0 * n, n, n * 2 / length, n * 0.77, n * n / length, n * n / length + 0.5]
    signals = F32([*np.cos(np.pi * np.array(angles)), *np.eye(length)[:: length // 3] * 0.77])
    model, feeds = build(
        lambda b: b.STFT(b.input(F32, (*signals.shape, 1), data=signals), 1, None, length)
    )
    (ours,) = onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)
    error = abs(ours - run_stock(model, feeds)[0]).max((1, 2, 3))
    assert (error <= (sum_bound(length) + SPLIT_TF32) / 2 * abs(signals).sum(1)).all()


def test_the_phase_of_a_real_bin_has_orts_sign():
    """As in Kokoro. The true imaginary part is 0, which would make the phase -pi and not pi."""
    signal = np.random.default_rng(0).normal(-0.03, 0.003, (1, 200, 1))
    hann = F32(np.hanning(21)[:-1])
    model, feeds = build(lambda b: b.STFT(b.input(F32, signal.shape, data=signal), 5, hann))
    (ours,) = onnxopt.interpret(onnxopt.optimize(model, arch=()), feeds)
    assert (run_stock(model, feeds)[0][..., 0, 1] > 0).all() and (ours[..., 0, 1] > 0).all()


@pytest.mark.parametrize(
    "make",
    [
        transform(20),
        transform(16, window=None, onesided=0),
        transform(200, 80, "input"),
        transform(12, window=None, parts=(2,), onesided=0),
        transform(20, dtype=np.float16),
    ],
)
def test_it_validates(make):
    assert on_gpu(make).kernels == ["elementwise", "float matmul"]


@pytest.mark.parametrize(
    "magnitude", [lambda b, y: b.Pow(y, 2.0), lambda b, y: b.Mul(y, y), lambda b, y: b.Abs(y)]
)
def test_the_magnitude_of_a_bin_that_is_rounding_noise_validates(magnitude):
    """Ours may be nearer to 0 than ORT's, and than either end of its interval."""
    assert len(on_gpu(lambda b: magnitude(b, transform(20)(b))).kernels) == 2


@pytest.mark.parametrize("step", [1, 4, 5, 160])
def test_it_counts_frames_as_ort_does(step):
    """Beyond 2**24 samples that is in float32."""
    model, _ = build(transform(2, step))
    fast = onnxopt.optimize(model, arch=())
    for samples in (2, 3, 161, 162, *(2**25 + 128 + n for n in range(-1, 5))):
        feeds = {"x0": np.zeros((0, samples, 1), F32)}
        assert onnxopt.interpret(fast, feeds)[0].shape == run_stock(model, feeds)[0].shape
    with pytest.raises(InvalidInputError, match="shorter than a frame"):
        onnxopt.interpret(fast, {"x0": np.zeros((1, 1, 1), F32)})


@pytest.mark.parametrize("length", [8, 20])
def test_an_infinity_spoils_its_own_frames_alone(length):
    model, feeds = build(transform(length))
    feeds["x0"][0, 1], feeds["x0"][1, -7] = np.inf, np.nan
    (ours,) = onnxopt.interpret(validated(model, feeds).optimized, feeds)
    assert (np.isfinite(ours) == np.isfinite(run_stock(model, feeds)[0])).all()


def test_a_waveform_gets_a_length_that_fills_a_frame():
    model, _ = build(transform(400, 160))
    report = onnxopt.inspect(model)
    assert report.shapes == {"x0": (1, 16000, 1)} and report.launches == 2
    assert onnxopt.validate(model, onnxopt.optimize(model, arch=())).passed


FAULTS = {
    "the inverse transform": lambda matrix: matrix * np.resize(F32([1, -1]), (len(matrix), 1)),
    "a sample left out": lambda matrix: matrix * (np.arange(matrix.shape[1]) > 0),
    "TF32": lambda matrix: ((matrix.view(np.int32) + 2**12) >> 13 << 13).view(F32),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("length", [20, 400])
def test_validate_catches_a_wrong_matrix(length, fault, monkeypatch):
    right = stft._dft_matrix
    monkeypatch.setattr(stft, "_dft_matrix", lambda *sizes: FAULTS[fault](right(*sizes)))
    model, feeds = build(transform(length, length // 2))
    report = onnxopt.validate(model, onnxopt.optimize(model, arch=()), inputs=feeds)
    assert any(kernel.mismatches for kernel in report.kernels)


def signal(b, parts=1):
    return b.input(F32, (1, 9000, 1), declared=[1, "samples", parts])


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("over 4096 samples", lambda b: b.STFT(signal(b), 5, None, 4097)),
        ("frames is not fixed", lambda b: b.STFT(signal(b), 5, b.input(F32, [4], declared=["w"]))),
        ("real or complex", lambda b: b.STFT(signal(b, "parts"), 5, None, 4)),
        ("computed at run time", lambda b: b.STFT(signal(b), b.input(np.int64, []), None, 4)),
        ("float64", transform(4, dtype=np.float64)),
    ],
)
def test_what_falls_back(reason, make):
    assert reason in reasons(make)["STFT"]
