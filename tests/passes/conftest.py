import pytest

from tests.passes import checks


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::onnxopt.passes.refusal.InternalErrorWarning")


@pytest.fixture(autouse=True)
def compile_when_slow(pytestconfig, monkeypatch):
    """The interpreter accepts epilogues that the compiler refuses, and compiling takes long."""
    if pytestconfig.getoption("--slow"):
        monkeypatch.setattr(checks, "ARCH", "sm_80")
