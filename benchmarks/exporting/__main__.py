"""Write the files of networks that gpu-check times. It needs torch, and no GPU.

python -m benchmarks.exporting gpt2 crnn --models FOLDER
"""

import argparse
from pathlib import Path

from benchmarks import catalog
from benchmarks.gpu_check.journal import make_folder
from benchmarks.gpu_check.network_jobs import Network

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("networks", nargs="+", metavar="NAME")
    parser.add_argument("--models", type=Path, default=Path(), metavar="FOLDER")
    options = parser.parse_args()
    make_folder(options.models)
    for name in options.networks:
        for int8_format in catalog.family(name).formats:
            network = Network(name, options.models, int8_format)
            network.export()
            print(network.file("int8"))
