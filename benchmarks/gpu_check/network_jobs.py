"""The jobs that export, optimize, validate and time one network."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import catalog
from benchmarks.estimation import estimate_plan
from benchmarks.gpu_check import generation
from benchmarks.gpu_check.job import Job, Stop, wait_for_turn
from onnxopt.benchmark import baselines, providers
from onnxopt.benchmark.launches import profile_launches, region_inputs
from onnxopt.benchmark.report import Latency, Provider, Timing
from onnxopt.benchmark.timing import Opener, time_model
from onnxopt.custom_ops.devices.cuda_device import require_gpus
from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.custom_ops.tuning.alternatives import Comparison, time_alternatives
from onnxopt.errors import UnavailableError
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model, load, save
from onnxopt.models.regions import read_regions
from onnxopt.pipeline.analysis import analyze
from onnxopt.pipeline.optimizer import TUNE_SECONDS, optimize_model
from onnxopt.pipeline.shape_hints import symbol_values
from onnxopt.runtime import open_optimized
from onnxopt.samples.declared import declared_type, required_inputs
from onnxopt.samples.generated import make_inputs
from onnxopt.validation.report import ValidationReport
from onnxopt.validation.validator import validate

_LONGER = 1.5  # times the usual limit, which still fits into a run of the default length

FUSED, UNFUSED = "fused", "unfused"
DEPENDENT, ORDINARY = "dependent launch", "ordinary launch"
LAUNCHES = (DEPENDENT, ORDINARY)
TORCH_COMPILE, MAX_AUTOTUNE = "torch.compile fp16", "torch.compile fp16, max-autotune"
VARIANTS = [(form, launch) for form in (FUSED, UNFUSED) for launch in LAUNCHES]

# The kind of model, and its provider. TensorRT's take minutes to build, so they come late.
FIRST_BASELINE: tuple[str, Provider] = ("fp16", "cuda")
SAME_FILE_BASELINES: list[tuple[str, Provider]] = [("int8", "cpu"), ("int8", "cuda")]
OTHER_BASELINES: list[tuple[str, Provider]] = [
    ("symmetric int8", "tensorrt"),
    ("fp16", "tensorrt"),
    *SAME_FILE_BASELINES,
    ("int8", "tensorrt"),
    ("float", "cuda"),
]


@dataclass(frozen=True)
class Network:
    """One of timm's networks or of the catalog's, with the options of this run."""

    name: str
    folder: Path
    format: str
    batches: tuple[int, ...] = (1,)
    tune: bool = False
    seconds: float = 0  # spent on each figure, but for a decoder's, which has a number of steps
    timeout: float = 0

    @property
    def family(self) -> catalog.Family:
        return catalog.family(self.name)

    @property
    def title(self) -> str:
        """What jobs and tables call it. One run may have an encoder in two formats."""
        return self.name if self.family is catalog.CNN else f"{self.name} {self.format}"

    @property
    def forms(self) -> tuple[str, ...]:
        """Those that must give the same bits. Float sums have another order once they are split."""
        return (FUSED, UNFUSED) if self.family is catalog.CNN else (FUSED,)

    @property
    def target_baselines(self) -> list[tuple[str, Provider]]:
        """The stock baselines that its targets name."""
        is_dynamic = self.family is not catalog.CNN and self.format == "dynamic"
        return [FIRST_BASELINE, *(SAME_FILE_BASELINES if is_dynamic else ())]

    def feeds(self, model: Model, batch: int) -> dict[str, Array]:
        if decoder := catalog.DECODERS.get(self.name):
            return generation.step_feeds(model, batch, decoder.cached)
        return make_inputs(model, batch=batch, extent=self.family.extent)

    def file(self, kind: str) -> Path:
        """Return the path of the "float", "fp16", "int8", "fused" or "unfused" model."""
        int8 = self.format
        endings = {"int8": int8, FUSED: f"{int8}.fast", UNFUSED: f"{int8}.unfused"}
        return self.folder / f"{self.name.replace('/', '_')}.{endings.get(kind, kind)}.onnx"

    def exporting(self) -> Job:
        return Job(f"{self.title}/export", self.export, self.timeout)

    def optimizing(self, form: str) -> Job:
        work = functools.partial(self._optimize, form)
        timeout = self.timeout + TUNE_SECONDS * self.tune
        return Job(f"{self.title}/optimize {form}", work, timeout, (self.exporting(),))

    def export(self) -> None:
        """Files that an earlier run left, or that were brought along, are kept."""
        if not (self.file("int8").exists() and self.file("fp16").exists()):
            from benchmarks import exporting

            for kind, model in exporting.build(self.name, self.format).items():
                if not self.file(kind).exists():
                    save(model, self.file(kind))

    def _optimize(self, form: str) -> None:
        model = load(self.file("int8"))
        shapes = [_shapes(self.feeds(model, batch)) for batch in self.batches]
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

    def timing_alternatives(self) -> Job:
        return self._job("alternatives", self._time_alternatives, self.network.exporting())

    def estimating(self) -> Job:
        return self._job("estimate", self._estimate, self.network.optimizing(FUSED))

    def baseline(self, kind: str, provider: Provider) -> Job:
        work = functools.partial(self._time_baseline, kind, provider)
        timeout = self.network.timeout * (_LONGER if provider == "tensorrt" else 1)
        name = self._name(f"{kind} on {provider}", of_any_format=kind != "int8")
        return Job(name, work, timeout, (self.network.exporting(),))

    def torch_compile(self, *, max_autotune: bool = False) -> Job:
        name = self._name(MAX_AUTOTUNE if max_autotune else TORCH_COMPILE, of_any_format=True)
        work = functools.partial(self._time_torch, max_autotune)
        return Job(name, work, self.network.timeout * (_LONGER if max_autotune else 1))

    def _name(self, title: str, *, of_any_format: bool = False) -> str:
        """Jobs of one name run once."""
        network = self.network.name if of_any_format else self.network.title
        return f"{network}/batch {self.batch}/{title}"

    def _job(self, title: str, work: Callable[[], object], need: Job) -> Job:
        return Job(self._name(title), work, self.network.timeout, (need,))

    def _load(self, kind: str) -> tuple[Model, dict[str, Array]]:
        model = load(self.network.file(kind))
        if self.network.family is catalog.DECODER:  # whose fp16 form has an fp16 cache, and no mask
            return model, self.network.feeds(model, self.batch)
        feeds = self.network.feeds(load(self.network.file("int8")), self.batch)
        # The transformer optimizer turns int64 inputs into int32.
        types = {value.name: declared_type(value) for value in required_inputs(model)}
        return model, {name: array.astype(types[name]) for name, array in feeds.items()}

    def _validate(self, form: str) -> ValidationReport:
        fast, feeds = self._load(form)
        report = validate(self.network.file("int8"), fast, shape=_shapes(feeds), executor="gpu")
        if not report.passed:
            raise Stop("failed", report.failures[0], report)
        return report

    def _time(self, form: str, launch: str) -> OurTiming:
        fast, feeds = self._load(form)
        open_session = functools.partial(open_optimized, dependent_launch=launch == DEPENDENT)
        wait_for_turn()
        timing = self._measure(fast, "onnxopt", feeds, open_session)
        outputs = b"".join(array.tobytes() for array in open_session(fast).run(None, feeds))
        file = self.network.file("int8").read_bytes()
        return OurTiming(timing, _hash(file), _hash(outputs))

    def _measure(
        self,
        model: Model,
        provider: Provider,
        feeds: dict[str, Array],
        open_ours: Opener = open_optimized,
    ) -> Timing:
        if decoder := catalog.DECODERS.get(self.network.name):
            return generation.time_steps(model, provider, self.batch, decoder, open_ours)
        return time_model(model, provider, feeds, seconds=self.network.seconds, open_ours=open_ours)

    def _profile(self) -> dict[str, object]:
        (fast, feeds), original = self._load(FUSED), load(self.network.file("int8"))
        wait_for_turn()
        launches, ceilings = profile_launches(original, fast, feeds)
        return {"launches": launches, "ceilings": ceilings}

    def _time_alternatives(self) -> list[Comparison]:
        model, feeds = self._load("int8")
        analysis = analyze(model)
        (hint,) = symbol_values(analysis, _shapes(feeds))
        wait_for_turn()
        with warnings.catch_warnings(record=True) as caught:
            found = [
                each for region in analysis.regions for each in time_alternatives(region, hint)
            ]
        # The autotuner only drops such a schedule, but here it is a fault that must be seen.
        if wrong := [str(w.message) for w in caught if "gives wrong results" in str(w.message)]:
            raise Stop("failed", wrong[0], found)
        return found

    def _estimate(self) -> list[dict[str, float]]:
        if require_gpus()[0].arch != "sm_90":
            raise Stop("skipped", "the estimate is that of an H100")
        (fast, feeds), original = self._load(FUSED), GraphIndex(load(self.network.file("int8")))
        launches = []
        for region in read_regions(fast):
            shapes = [list(x.shape) for x in region_inputs(original, feeds, region)]
            launches += estimate_plan(region.plan, region.blobs, shapes)
        return [
            {"estimate": launch.plain.microseconds, "cautious": launch.cautious.microseconds}
            for launch in launches
        ]

    def _time_baseline(self, kind: str, provider: Provider) -> Timing:
        if provider == "tensorrt" and self.network.family is catalog.DECODER:
            raise Stop("skipped", "TensorRT would build an engine for each step's new shape")
        load_cuda_libraries(provider)
        try:
            providers.require(provider)
            # TensorRT cannot read ONNX Runtime's fused operators, and picks fp16 by itself.
            is_fused = kind == "fp16" and self.network.family is catalog.ENCODER
            is_unreadable = is_fused and provider == "tensorrt"
            model, feeds = self._baseline_model("float" if is_unreadable else kind)
            wait_for_turn()
            return self._measure(model, provider, feeds)
        except UnavailableError as error:
            raise Stop("skipped", str(error)) from error

    def _baseline_model(self, kind: str) -> tuple[Model, dict[str, Array]]:
        if kind in ("float", "symmetric int8") and not self.network.file("float").exists():
            raise UnavailableError(f"there is no {self.network.file('float').name}")
        if kind != "symmetric int8":
            return self._load(kind)
        model, feeds = self._load("float")
        return baselines.tensorrt_copy(model, self.network.feeds(model, 1)), feeds

    def _time_torch(self, max_autotune: bool) -> Latency:
        from benchmarks.gpu_check import torch_baseline

        return torch_baseline.time_network(
            self.network.name, self.batch, self.network.seconds, max_autotune=max_autotune
        )


def load_cuda_libraries(provider: Provider) -> None:
    """Importing torch loads them, also for an ONNX Runtime that lies in another folder."""
    if provider != "cpu" and providers.is_installed(provider):
        with contextlib.suppress(ImportError):
            importlib.import_module("torch")


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _shapes(feeds: dict[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feeds.items()}
