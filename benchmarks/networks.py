"""Time whole networks: onnxopt beside the stock runtime in int8 and fp16, and torch.compile.

    python benchmarks/networks.py
    python benchmarks/networks.py rexnet_100 --batch 8 --batch 32 --torch-compile --json out.json

Needs a GPU, torch and timm, and no network. A time is shown only for a model that passes
validation. These are the parts of `scripts/gpu-check` that make the table of networks.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).absolute().parents[1])
    from benchmarks.gpu_check.command import time_networks

    time_networks(__doc__)
