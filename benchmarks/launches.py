"""Flag models that take over twice as many launches as they have layers. It compiles nothing.

    python -m benchmarks.launches MODEL.onnx...

A layer is a convolution or a matrix multiplication. Launches beyond that bound are a sign of a
pattern that no pass fuses. It exits 1 if a model is flagged.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence

import onnxopt
from onnxopt.cli.output import say
from onnxopt.models.model_files import load
from onnxopt.models.regions import restore

_LAYER = re.compile("Conv|Gemm|MatMul|Attention|Einsum|LSTM|GRU")  # with their quantized forms
_MOST_LAUNCHES_PER_LAYER = 2


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", metavar="MODEL.onnx")
    status = 0
    for path in parser.parse_args(arguments).models:
        nodes = restore(load(path)).proto.graph.node
        layers = sum(bool(_LAYER.search(node.op_type)) for node in nodes)
        launches = onnxopt.inspect(path).launches
        is_flagged = launches > _MOST_LAUNCHES_PER_LAYER * layers
        say(f"{path}: {launches} launches for {layers} layers{', too many' * is_flagged}")
        status |= is_flagged
    return status


if __name__ == "__main__":
    sys.exit(main())
