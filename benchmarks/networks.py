"""Time whole networks: onnxopt beside the stock runtime in int8 and fp16, and torch.compile.

    python benchmarks/networks.py
    python benchmarks/networks.py bert-base vit-base
    python benchmarks/networks.py rexnet_100 --batch 8 --batch 32 --json out.json

By default ResNet-50 and MobileNetV2 at batches of 1 and 128, and at 1 and 32 BERT-base with 128
tokens and ViT-B/16, each quantized statically and dynamically.

Needs a GPU, torch and timm, and no network. A time is shown only for a model that passes
validation. These are the parts of `scripts/gpu-check` that make the table of networks.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).absolute().parents[1])
    from benchmarks.gpu_check.command import time_networks

    time_networks(__doc__)
