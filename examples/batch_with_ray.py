"""Run an optimized model over a data set, on every GPU of a Ray cluster.

    pip install "ray[data]"
    python examples/batch_with_ray.py fast.onnx images/ results/

`images/` holds Parquet files, with a column of tensors for each input of the model. The results
keep the other columns, such as an id, and gain one for each output. With RAY_ADDRESS set, the job
joins that cluster, whose machines need onnxopt and must all reach both folders.
"""

import argparse

import numpy as np
import onnx
import ray

import onnxopt

Batch = dict[str, np.ndarray]


class Predictor:
    """Ray makes one for each GPU, and lets it see no other."""

    def __init__(self, model: "ray.ObjectRef[onnx.ModelProto]") -> None:
        self.session = onnxopt.session(ray.get(model))

    def __call__(self, batch: Batch) -> Batch:
        feeds = {value.name: batch[value.name] for value in self.session.get_inputs()}
        names = [value.name for value in self.session.get_outputs()]
        kept = {name: column for name, column in batch.items() if name not in feeds}
        return kept | dict(zip(names, self.session.run(names, feeds), strict=True))


def predict(model: str, source: str, target: str, batch_size: int) -> None:
    """Reading, running and writing overlap, so the data need not fit in memory."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if not gpus:
        raise SystemExit("Ray finds no GPU")
    results = ray.data.read_parquet(source).map_batches(
        Predictor,
        fn_constructor_args=(ray.put(onnx.load(model)),),
        batch_size=batch_size,
        num_gpus=1,
        num_cpus=0,  # or on a small machine they leave no core for reading, and the job stalls
        compute=ray.data.ActorPoolStrategy(size=gpus),
    )
    results.write_parquet(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for argument in ("model", "source", "target"):
        parser.add_argument(argument)
    parser.add_argument("--batch-size", type=int, default=128)
    options = parser.parse_args()
    ray.init(ignore_reinit_error=True)
    predict(**vars(options))


if __name__ == "__main__":
    main()
