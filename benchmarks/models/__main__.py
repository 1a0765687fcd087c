"""Quantize, optimize and validate pretrained models, and write the tables of docs/models.md.

    pip install torch timm transformers scikit-image nncf
    python -m benchmarks.models

It needs no GPU. Each step's result is kept in the work folder, so a second run does only what is
missing. Delete a step's JSON file to repeat it.
"""

from __future__ import annotations

import argparse
import json
import logging
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.models import page
from benchmarks.models.decoders import GENERATIVE
from benchmarks.models.pretrained import MODELS
from benchmarks.models.steps import GENERATIVE_STEPS, STEPS, Figures, Job
from onnxopt.support import atomic

_ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*MODELS, *GENERATIVE]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--work", type=Path, default=_ROOT / "build/models")
    parser.add_argument("--page", type=Path, default=_ROOT / "docs/models.md")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    def quantized(name: str, step: str, folder: Path) -> Figures:
        return STEPS[step](Job(MODELS[name], folder))

    def generative(name: str, step: str, folder: Path) -> Figures:
        return GENERATIVE_STEPS[step](GENERATIVE[name], folder)

    if results := _results(arguments, MODELS, STEPS, quantized):
        page.write_table(arguments.page, "Quantized by onnxopt", page.quantized_table(results))
    if results := _results(arguments, GENERATIVE, GENERATIVE_STEPS, generative):
        page.write_table(arguments.page, "Speech and generation", page.generative_table(results))


def _results(
    arguments: argparse.Namespace,
    models: Iterable[str],
    steps: Iterable[str],
    run: Callable[[str, str, Path], Figures],
) -> page.Results | None:
    """Run the steps that are wanted and missing. Return the figures once a table has all."""
    paths = {m: {step: arguments.work / m / f"{step}.json" for step in steps} for m in models}
    for name in filter(paths.__contains__, arguments.models):
        for step, path in paths[name].items():
            if step in ("download", *arguments.steps) and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                figures = json.dumps(run(name, step, path.parent))
                atomic.write_bytes(path, figures.encode())
                print(name, step, figures, flush=True)
    if not all(path.exists() for files in paths.values() for path in files.values()):
        return None
    print(f"Writing a table of {arguments.page}.")
    return {
        name: {step: json.loads(path.read_text()) for step, path in files.items()}
        for name, files in paths.items()
    }


if __name__ == "__main__":
    main()
