"""The program that `CaseProcess` starts."""

from __future__ import annotations

import traceback

import onnxruntime as ort

from onnxopt.custom_ops.devices.executors import Executor
from onnxopt.errors import InvalidInputError, OnnxOptError, UnavailableError
from onnxopt.support.worker import serve
from onnxopt.workloads.case import Case
from onnxopt.workloads.results import CaseResult
from onnxopt.workloads.running.checking import run_case
from onnxopt.workloads.running.machine import Machine, measure_machine
from onnxopt.workloads.running.settings import Settings


class Service:
    """Whatever goes wrong in a case becomes its verdict."""

    def ready(self) -> None:
        """Answer once everything is imported."""

    def machine(self, wanted: Executor | None) -> Machine:
        return measure_machine(wanted)

    def run(self, case: Case, machine: Machine, settings: Settings) -> CaseResult:
        try:
            return run_case(case, machine, settings)
        except InvalidInputError as error:
            return CaseResult.of(case, "invalid", str(error))
        except (UnavailableError, MemoryError) as error:
            return CaseResult.of(case, "refused", str(error) or "out of memory")
        except OnnxOptError as error:
            return CaseResult.of(case, "fail", str(error))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            detail = f"{type(error).__name__} at {place.filename}:{place.lineno}: {error}"
            return CaseResult.of(case, "crash", detail)


if __name__ == "__main__":
    ort.set_default_logger_severity(4)  # what it would log becomes the detail of a verdict
    serve(Service())
