import fcntl

import pytest

from onnxopt.custom_ops.devices.cuda_device import gpus


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long sweeps")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not gpus():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keep parallel workers off the GPU while a test that is marked `alone` runs."""
    with item.config.inipath.open() as lock:
        alone = item.get_closest_marker("alone") and gpus()
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        return (yield)
