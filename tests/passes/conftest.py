import pytest

from tests.passes import checks


@pytest.fixture(autouse=True)
def compile_when_slow(pytestconfig, monkeypatch):
    """The interpreter accepts epilogues that the compiler refuses, and compiling takes long."""
    if pytestconfig.getoption("--slow"):
        monkeypatch.setattr(checks, "ARCH", "sm_80")
