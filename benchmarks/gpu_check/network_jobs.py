"""The jobs that export, optimize, validate and time one network."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.estimate import input_shapes
from benchmarks.gpu_check.job import Job, Stop, wait_for_turn
from onnxopt.benchmark import providers, rivals
from onnxopt.benchmark.estimation import estimate_plan
from onnxopt.benchmark.launches import profile_launches
from onnxopt.benchmark.report import Latency, Provider, Timing
from onnxopt.benchmark.timing import time_model
from onnxopt.custom_ops.devices.cuda_device import require_gpus
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.errors import UnavailableError
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model, load, save
from onnxopt.models.regions import read_regions
from onnxopt.pipeline.optimizer import TUNE_SECONDS, optimize_model
from onnxopt.runtime import session
from onnxopt.validation.inputs import make_inputs
from onnxopt.validation.reference import Original
from onnxopt.validation.report import ValidationReport
from onnxopt.validation.validator import validate

_LONGER = 1.5  # times the usual limit, which still fits into a run of the default length

FUSED, UNFUSED = "fused", "unfused"
DEPENDENT, ORDINARY = "dependent launch", "ordinary launch"
VARIANTS = [(form, launch) for form in (FUSED, UNFUSED) for launch in (DEPENDENT, ORDINARY)]

# The kind of model, and its provider. TensorRT's take minutes to build, so they come late.
FIRST_RIVAL: tuple[str, Provider] = ("fp16", "cuda")
OTHER_RIVALS: list[tuple[str, Provider]] = [
    ("symmetric int8", "tensorrt"),
    ("fp16", "tensorrt"),
    ("int8", "cpu"),
    ("int8", "cuda"),
    ("int8", "tensorrt"),
    ("float", "cuda"),
]


@dataclass(frozen=True)
class Network:
    """One of timm's networks, with the options of this run."""

    name: str
    folder: Path
    format: str
    batches: tuple[int, ...]
    tune: bool
    seconds: float  # spent on each figure
    timeout: float

    def file(self, kind: str) -> Path:
        """Return the path of the "float", "fp16", "int8", "fused" or "unfused" model."""
        int8 = self.format
        endings = {"int8": int8, FUSED: f"{int8}.fast", UNFUSED: f"{int8}.unfused"}
        return self.folder / f"{self.name.replace('/', '_')}.{endings.get(kind, kind)}.onnx"

    def exporting(self) -> Job:
        return Job(f"{self.name}/export", self._export, self.timeout)

    def optimizing(self, form: str) -> Job:
        work = functools.partial(self._optimize, form)
        timeout = self.timeout + TUNE_SECONDS * self.tune
        return Job(f"{self.name}/optimize {form}", work, timeout, (self.exporting(),))

    def _export(self) -> None:
        """Files that an earlier run left, or that were brought along, are kept."""
        if not (self.file("int8").exists() and self.file("fp16").exists()):
            from benchmarks import timm_models

            for kind, model in timm_models.build(self.name, self.format).items():
                save(model, self.file(kind))

    def _optimize(self, form: str) -> None:
        model = load(self.file("int8"))
        shapes = [_shapes(_feeds(model, batch)) for batch in self.batches]
        if self.tune:
            wait_for_turn()
        fast = optimize_model(model, shape=shapes, tune=self.tune, fuse_layers=form == FUSED)
        save(fast, self.file(form))


@dataclass(frozen=True)
class OurTiming:
    """A time, and two hashes. Every variant of one original must give the same outputs."""

    timing: Timing
    original: str  # a run that goes on elsewhere exports again, and may round otherwise
    outputs: str
    identical: bool  # the outputs are the reference's, bit for bit


@dataclass(frozen=True)
class Row:
    """One network at one batch size."""

    network: Network
    batch: int

    @property
    def smallest(self) -> Row:
        """The row whose validation is quick. It runs every kernel of the file all the same."""
        return Row(self.network, min(self.network.batches))

    def validating(self, form: str) -> Job:
        work = functools.partial(self._validate, form)
        job = self._job(f"validate {form}", work, self.network.optimizing(form))
        return job if self == self.smallest else replace(job, timeout=_LONGER * job.timeout)

    def timing(self, form: str, launch: str) -> Job:
        """It runs whatever the validation finds. The tables then leave its figure out."""
        work = functools.partial(self._time, form, launch)
        return self._job(f"time {form}, {launch}", work, self.network.optimizing(form))

    def profiling(self) -> Job:
        return self._job("profile", self._profile, self.network.optimizing(FUSED))

    def estimating(self) -> Job:
        return self._job("estimate", self._estimate, self.network.optimizing(FUSED))

    def rival(self, kind: str, provider: Provider) -> Job:
        work = functools.partial(self._time_rival, kind, provider)
        timeout = self.network.timeout * (_LONGER if provider == "tensorrt" else 1)
        name = self._name(f"{kind} on {provider}")
        return Job(name, work, timeout, (self.network.exporting(),))

    def torch_compile(self) -> Job:
        return Job(self._name("torch.compile fp16"), self._time_torch, self.network.timeout)

    def _name(self, title: str) -> str:
        return f"{self.network.name}/batch {self.batch}/{title}"

    def _job(self, title: str, work: Callable[[], object], need: Job) -> Job:
        return Job(self._name(title), work, self.network.timeout, (need,))

    def _load(self, kind: str) -> tuple[Model, dict[str, Array]]:
        return load(self.network.file(kind)), _feeds(load(self.network.file("int8")), self.batch)

    def _validate(self, form: str) -> ValidationReport:
        fast, feeds = self._load(form)
        report = validate(self.network.file("int8"), fast, shape=_shapes(feeds), executor="gpu")
        if not report.passed:
            raise Stop("failed", report.failures[0], report)
        return report

    def _time(self, form: str, launch: str) -> OurTiming:
        fast, feeds = self._load(form)
        original = GraphIndex(load(self.network.file("int8")))
        expected = b"".join(x.tobytes() for x in Original(original, feeds).outputs.values())
        open_session = functools.partial(session, dependent_launch=launch == DEPENDENT)
        wait_for_turn()
        seconds = self.network.seconds
        timing = time_model(fast, "onnxopt", feeds, seconds=seconds, open_ours=open_session)
        outputs = b"".join(array.tobytes() for array in open_session(fast).run(None, feeds))
        file = self.network.file("int8").read_bytes()
        return OurTiming(timing, _hash(file), _hash(outputs), outputs == expected)

    def _profile(self) -> dict[str, object]:
        (fast, feeds), original = self._load(FUSED), load(self.network.file("int8"))
        wait_for_turn()
        launches, ceilings = profile_launches(original, fast, feeds)
        return {"launches": launches, "ceilings": ceilings}

    def _estimate(self) -> list[dict[str, float]]:
        if require_gpus()[0].arch != "sm_90":
            raise Stop("skipped", "the estimate is that of an H100")
        return [
            {"estimate": launch.plain.microseconds, "cautious": launch.cautious.microseconds}
            for region in read_regions(load(self.network.file(FUSED)))
            for launch in estimate_plan(
                region.plan, region.blobs, input_shapes(region.plan, self.batch)
            )
        ]

    def _time_rival(self, kind: str, provider: Provider) -> Timing:
        if provider != "cpu" and providers.is_installed(provider):
            # It loads CUDA's libraries, also for an ONNX Runtime that lies in another folder.
            with contextlib.suppress(ImportError):
                importlib.import_module("torch")
        try:
            providers.require(provider)
            model, feeds = self._rival_model(kind)
            wait_for_turn()
            return time_model(model, provider, feeds, seconds=self.network.seconds)
        except UnavailableError as error:
            raise Stop("skipped", str(error)) from error

    def _rival_model(self, kind: str) -> tuple[Model, dict[str, Array]]:
        if kind in ("float", "symmetric int8") and not self.network.file("float").exists():
            raise UnavailableError(f"there is no {self.network.file('float').name}")
        if kind != "symmetric int8":
            return self._load(kind)
        model, feeds = self._load("float")
        return rivals.tensorrt_copy(model, _feeds(model, 1)), feeds

    def _time_torch(self) -> Latency:
        from benchmarks.gpu_check import torch_rival

        return torch_rival.time_network(self.network.name, self.batch, self.network.seconds)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _feeds(model: Model, batch: int) -> dict[str, Array]:
    return make_inputs(model, batch=batch, extent=224)


def _shapes(feeds: dict[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feeds.items()}
