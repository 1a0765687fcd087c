"""The way of a model: analyze, lower, compile, package."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import onnx

from onnxopt.custom_ops.codegen import compiler
from onnxopt.custom_ops.devices.cuda_device import gpus
from onnxopt.custom_ops.lowering.region import lower
from onnxopt.custom_ops.lowering.schedules import Chooser, by_rule
from onnxopt.custom_ops.tuning import file, tuner
from onnxopt.errors import InvalidInputError
from onnxopt.models.model_files import Model, ModelSource, embed, load
from onnxopt.models.regions import restore
from onnxopt.pipeline.analysis import analyze
from onnxopt.pipeline.packaging import package
from onnxopt.pipeline.shape_hints import Shapes, symbol_values
from onnxopt.support.progress import Progress, silent

TUNE_SECONDS = 300.0
_DEFAULT_ARCHS = ("sm_80", "sm_90")


def optimize(
    model: ModelSource,
    *,
    arch: str | Sequence[str] | None = None,
    shape: Shapes | Sequence[Shapes] | None = None,
    tune: bool = False,
    tune_seconds: float = TUNE_SECONDS,
    tuning_file: str | os.PathLike[str] | None = None,
    freeze_initializers: bool = False,
) -> onnx.ModelProto:
    """Return a new model whose int8 parts run on the GPU. `model` is not changed.

    Args:
        model: A ModelProto or a path. One with nothing to speed up comes back as it is.
        arch: The GPUs to compile for, such as "sm_90". By default those present, or with none
            sm_80 and sm_90. An empty sequence compiles nothing, for `interpret` alone.
        shape: Input shapes by name, or several such mappings, for which to choose kernels. The
            result still accepts every shape that `model` does.
        tune: Choose kernels by measuring them on the GPU, or from earlier measurements.
        tune_seconds: Start no measurement after this time. The slowest layers come first.
        tuning_file: Where measurements are kept. By default in the user's cache folder.
        freeze_initializers: Treat initializers that are also inputs as constants. They are then
            inputs no longer.
    """
    optimized = optimize_model(
        load(model),
        arch=arch,
        shape=shape,
        tune=tune,
        tune_seconds=tune_seconds,
        tuning_file=tuning_file,
        freeze_initializers=freeze_initializers,
    )
    return embed(optimized)


def optimize_model(
    model: Model,
    *,
    arch: str | Sequence[str] | None = None,
    shape: Shapes | Sequence[Shapes] | None = None,
    tune: bool = False,
    tune_seconds: float = TUNE_SECONDS,
    tuning_file: str | os.PathLike[str] | None = None,
    freeze_initializers: bool = False,
    progress: Progress = silent,
) -> Model:
    """Like `optimize`, but external tensors stay on disk."""
    archs = _targets(arch)
    if not tune_seconds >= 0:
        raise InvalidInputError(f"the time for tuning is {tune_seconds} s, expected 0 or more")
    if tuning_file is not None and not tune:
        raise InvalidInputError("a tuning file is only read when tuning; add --tune")
    original = restore(model)
    analysis = analyze(original, freeze_initializers=freeze_initializers)
    hints = symbol_values(analysis, shape)
    if not analysis.regions:
        return original
    choose: Chooser = by_rule
    if tune:
        path = file.default_path() if tuning_file is None else Path(tuning_file)
        choose = tuner.tune(analysis.regions, hints, archs, path, tune_seconds, progress)
    lowered = [lower(region, hints, choose) for region in analysis.regions]
    jobs = [(kernel, name) for part in lowered for name in archs for kernel in part.plan.kernels]
    compiled = iter(compiler.compile_kernels(jobs, progress))
    code = [
        {name: [next(compiled) for _ in part.plan.kernels] for name in archs} for part in lowered
    ]
    return package(analysis, lowered, code)


def _targets(arch: str | Sequence[str] | None) -> list[str]:
    if arch is None:
        arch = [gpu.arch for gpu in gpus() if gpu.arch in compiler.ARCHS] or _DEFAULT_ARCHS
    names = {arch} if isinstance(arch, str) else set(arch)
    for name in names:
        if name not in compiler.ARCHS:
            known = ", ".join(compiler.ARCHS)
            raise InvalidInputError(f"unknown architecture {name!r}; expected one of {known}")
    return [*sorted(names, key=compiler.capability), compiler.PORTABLE] if names else []
