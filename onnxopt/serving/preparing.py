"""From an original model to the optimized one for a GPU, by way of the cache."""

from __future__ import annotations

import contextlib
import logging
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxopt.custom_ops.devices.cuda_device import Gpu
from onnxopt.errors import InvalidInputError, OnnxOptError, UnavailableError
from onnxopt.models import model_files
from onnxopt.models.model_files import Model
from onnxopt.serving import cache
from onnxopt.serving.cache import Entry, Record
from onnxopt.serving.log import log

if TYPE_CHECKING:
    from onnxopt.pipeline.report import InspectReport

# QuantizeLinear, QLinearConv, QGemm, MatMulInteger, DynamicQuantizeLSTM and their like.
_QUANTIZED_OPERATOR = re.compile("[Qq]uantize|Integer|^Q[A-Z]")


@dataclass(frozen=True)
class Prepared:
    """An optimized model's file, or why there is none."""

    path: Path | None
    summary: str


def name_of(model: Model) -> str:
    """Return what messages call the model."""
    return str(model.path or "a model in memory")


@contextlib.contextmanager
def prepared(model: Model, gpu: Gpu, *, only_if_it_helps: bool) -> Iterator[Prepared]:
    """Yield `model` optimized for `gpu`. Its file stays in place until the block ends."""
    if not _is_quantized(model):  # which spares hashing a large float model on every start
        yield Prepared(
            None, "Its main graph has no int8 operator, so there is nothing to speed up."
        )
        return
    if not model.path and not model_files.fits_one_file(model):
        raise InvalidInputError("the model is over 2 GB; save it, and give its path")
    with contextlib.ExitStack() as stack:
        yield _Preparation(model, gpu, only_if_it_helps, stack).result()


def _is_quantized(model: Model) -> bool:
    nodes = [*model.proto.graph.node, *(node for f in model.proto.functions for node in f.node)]
    return any(_QUANTIZED_OPERATOR.search(node.op_type) for node in nodes)


class _Preparation:
    """Leaves on `stack` whatever keeps the file in place."""

    def __init__(
        self, model: Model, gpu: Gpu, only_if_it_helps: bool, stack: contextlib.ExitStack
    ) -> None:
        self.model, self.gpu, self.only_if_it_helps = model, gpu, only_if_it_helps
        self.stack = stack
        self.limit = cache.limit()
        self.entry = Entry(cache.key(model, gpu))

    def result(self) -> Prepared:
        try:
            # The second look is for those who waited while another process wrote the entry.
            cached = self._look_up(exclusive=False) or self._look_up(exclusive=True)
        except OSError as error:
            self._report_no_cache(error)
            return self._build(use_cache=False)
        return cached or self._build(use_cache=True)

    def _wants_model(self, record: Record) -> bool:
        return record.regions > 0 and (record.helps or not self.only_if_it_helps)

    def _look_up(self, *, exclusive: bool) -> Prepared | None:
        """Keeps the lock after a hit, and an exclusive one for the build after a miss."""
        with contextlib.ExitStack() as attempt:
            attempt.enter_context(self.entry.locked(exclusive=exclusive))
            record = self.entry.read()
            if record and not self._wants_model(record):
                return Prepared(None, record.verdict)
            hit = record is not None and record.optimized
            if hit or exclusive:
                self.stack.push(attempt.pop_all())
            return Prepared(self.entry.model_path, "from the cache") if hit else None

    def _build(self, *, use_cache: bool) -> Prepared:
        start = time.perf_counter()
        record, optimized, is_final = self._optimize()
        path = self.entry.model_path
        if not (use_cache and is_final and self._store(record, optimized)) and optimized:
            path = Path(self.stack.enter_context(tempfile.TemporaryDirectory()), path.name)
            model_files.save(optimized, path)
        if optimized is None:
            return Prepared(None, record.verdict)
        return Prepared(path, f"optimized in {time.perf_counter() - start:.0f} s")

    def _optimize(self) -> tuple[Record, Model | None, bool]:
        """The last result is false after a bug of ours, which the next start may not meet."""
        try:  # here, so that a start from the cache needs none of this
            from onnxopt.custom_ops.codegen import targets
            from onnxopt.models import ort_process
            from onnxopt.passes.refusal import Code
            from onnxopt.pipeline.analysis import analyze
            from onnxopt.pipeline.inspection import inspect_analysis
            from onnxopt.pipeline.optimizer import Settings, optimize_analysis
            from onnxopt.support.progress_bars import progress_bars
        except ImportError as error:
            raise UnavailableError(
                f"optimizing needs a full installation of onnxopt ({error}); install its "
                "dependencies, or serve a file that `optimize-model` wrote"
            ) from error

        self.stack.callback(ort_process.close)  # a server should keep no idle child
        analysis, optimized = analyze(self.model), None
        # Inspecting packs the weights once more, so it comes first only where its verdict decides.
        is_wanted = bool(analysis.regions) and not self.only_if_it_helps
        if is_wanted or self._wants_model(record := self._record(inspect_analysis(analysis))):
            name, gpu = name_of(self.model), self._gpu_name
            log(f"optimizing {name} for {gpu}; only the first start waits for this")
            with progress_bars() as progress:
                settings = Settings(arch=targets.for_gpu(self.gpu.arch))
                result = optimize_analysis(analysis, settings, progress)
            analysis, record = result.analysis, self._record(result.inspect())
            if self._wants_model(record):
                optimized, record = result.model, replace(record, optimized=True)
        is_final = all(r.code is not Code.INTERNAL_ERROR for r in analysis.fallback.values())
        return record, optimized, is_final

    @property
    def _gpu_name(self) -> str:
        return f"{self.gpu.name} ({self.gpu.arch})"

    def _record(self, report: InspectReport) -> Record:
        gpu, helps, regions = self._gpu_name, report.outlook == "helps", len(report.regions)
        return Record(name_of(self.model), gpu, helps, report.verdict, regions, optimized=False)

    def _store(self, record: Record, optimized: Model | None) -> bool:
        try:
            self.entry.write(record, optimized)
        except (OSError, OnnxOptError) as error:
            self._report_no_cache(error)
            return False
        with contextlib.suppress(UnavailableError):
            cache.shrink(self.limit)  # our lock keeps this entry
        if self.entry.describe().bytes > self.limit:
            self._report_no_cache("the model is larger than ONNXOPT_CACHE_GIB")
            self.stack.callback(self.entry.empty)
        return True

    def _report_no_cache(self, cause: object) -> None:
        log(
            f"cannot keep the result in {cache.folder()} ({cause}), so every start will optimize "
            "again; XDG_CACHE_HOME names another place",
            logging.WARNING,
        )
