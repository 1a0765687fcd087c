"""Hold many random graphs to a default session.

    python -m tests.passes.random_graphs.sweep FIRST END [LOG]

It checks the seeds from FIRST up to END, goes on after a failure, and appends a line of JSON for
each graph to LOG. Seeds that LOG already holds are counted and not run again. It exits 1
after a failure, or if too few runs are identical.

Each million of seeds from the second on adds a family of layers: float, attention, recurrent,
indexing and decoder.
"""

import json
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import typer

from onnxopt.passes.refusal import InternalErrorWarning
from tests.passes.random_graphs.differential import check, has_enough_identical_runs


def run_one(seed):
    tally, failure = Counter(), ""
    try:
        check(seed, tally)
    except Exception as error:
        tally["failures"] += 1
        failure = "".join(traceback.format_exception_only(error))
    return {"seed": seed, "tally": +tally, "failure": failure}


def main(first: int, end: int, log: Path = typer.Argument(Path("sweep.jsonl"))):  # noqa: B008
    """Hold the random graphs with the seeds from FIRST up to END to a default session."""
    warnings.simplefilter("error", InternalErrorWarning)
    earlier = log.read_text().splitlines() if log.exists() else []
    records = {record["seed"]: record for record in map(json.loads, earlier)}
    total = Counter(failures=0)
    with log.open("a") as file:
        for seed in range(first, end):
            if not (record := records.get(seed)):
                record = run_one(seed)
                print(json.dumps(record), file=file, flush=True)
            total.update(record["tally"])
            if record["failure"]:
                print(f"seed {seed}: {record['failure']}", file=sys.stderr)
    for name, count in sorted(total.items()):
        print(f"{count:7}  {name}")
    if not (has_enough := has_enough_identical_runs(total, end - 1)):
        print("Too few runs are identical.", file=sys.stderr)
    raise typer.Exit(0 if has_enough and not total["failures"] else 1)


if __name__ == "__main__":
    typer.run(main)
