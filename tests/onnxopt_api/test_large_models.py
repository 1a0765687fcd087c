"""A model over 2 GB, through the real commands."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.builders import GraphBuilder

LAYERS, WIDTH = 9, 16384
WEIGHT_BYTES = LAYERS * WIDTH * WIDTH


def write_model(folder):
    b = GraphBuilder()
    y, zero = b.q(b.input(np.float32, (1, WIDTH), declared=("batch", WIDTH))), np.uint8(120)
    for layer in range(LAYERS):
        y = b.QLinearMatMul(y, 0.05, zero, f"w{layer}", 1 / (74 * 128), np.int8(0), 0.05, zero)
    model = b.model(b.dq(y))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    with (folder / "in.data").open("wb") as file:
        for layer in range(LAYERS):
            tensor = model.graph.initializer.add(name=f"w{layer}", dims=[WIDTH, WIDTH])
            tensor.data_type, tensor.data_location = tensor.INT8, tensor.EXTERNAL
            tensor.external_data.add(key="location", value="in.data")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            file.write(b.rng.bytes(WIDTH * WIDTH))
    (folder / "in.onnx").write_bytes(model.SerializeToString())


def peak_bytes(folder, *arguments):
    """Run `onnxopt`, and return the most memory that it held, mapped files included."""
    script = """
import atexit, pathlib, onnxopt.cli
atexit.register(lambda: pathlib.Path("status").write_text(open("/proc/self/status").read()))
onnxopt.cli.main()
"""
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=folder, check=True)
    return 1024 * int(Path(folder, "status").read_text().split("VmHWM:")[1].split()[0])


@pytest.mark.slow
def test_optimizing_takes_less_than_three_times_the_weights(tmp_path):
    assert WEIGHT_BYTES > 2**31
    write_model(tmp_path)
    try:
        flags = ["--arch", "sm_90", "--require-full-gpu"]
        first = peak_bytes(tmp_path, "optimize", "in.onnx", "-o", "out.onnx", *flags)
        (side,) = tmp_path.glob("out.onnx.*.data")
        assert side.stat().st_size > 2 * WEIGHT_BYTES
        second = peak_bytes(tmp_path, "inspect", "out.onnx", "--json", "report.json")
        (region,) = json.loads((tmp_path / "report.json").read_text())["regions"]
        assert region["intact"]
        assert max(first, second) < 3 * WEIGHT_BYTES
    finally:
        for file in tmp_path.glob("*.data"):
            file.unlink()
