"""ONNX Runtime, the provider, real plans and real kernels together, on the stand-in driver."""

import functools
import gc

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import onnxopt
from onnxopt.workloads.demo import INPUT, demo_model
from tests.provider import native, networks, standin
from tests.provider.handmade import allocate, open_session, use_gpu, write
from tests.provider.networks import images, reference

REGRESSIONS = sorted(native.ROOT.parent.glob("shared/regressions/*.onnx"))


@functools.cache
def optimized(network, arch="sm_90"):
    return onnxopt.optimize(network(), arch=arch)


def numpy_feeds(model, fast, batches):
    session = onnxopt.session(fast)
    assert standin.count("cuModuleUnload") == 0, "the best target did not load"
    for batch in batches:
        before = standin.count("launches")
        results = session.run(None, {"x0": images(batch)})
        assert standin.count("launches") > before
        assert_array_equal(results, reference(model, images(batch)))
        assert len(np.unique(results[0])) > 5
    return standin.count("cuGraphLaunch")


# The second GPU runs the PTX.
@pytest.mark.parametrize("gpu", ["sm_90", "sm_89"])
def test_numpy_feeds_on_a_driver_of_the_series_r535(gpu):
    model, fast = networks.one_region(), optimized(networks.one_region)
    graphs = standin.run(numpy_feeds, model, fast, (2, 1, 2), gpus=[gpu], driver_version=12020)
    assert graphs == 3


def test_regions_between_cpu_nodes():
    model, fast = networks.two_regions(), optimized(networks.two_regions, "sm_80")
    assert standin.run(numpy_feeds, model, fast, (2, 3), gpus=["sm_86"]) == 2 * 2


def device_tensors(model, fast):
    use_gpu()
    session = open_session(fast)
    assert session.run(None, {"x0": images(0)})[0].shape == (0, *networks.SHAPE)
    x = images(2)
    memory = allocate(x.nbytes + 4)
    for address in (memory, memory + 4):
        write(address, x)
        binding = session.io_binding()
        binding.bind_input("x0", "cuda", 0, np.float32, x.shape, address)
        binding.bind_output(model.graph.output[0].name, "cuda")
        session.run_with_iobinding(binding)
        assert_array_equal(binding.copy_outputs_to_cpu(), reference(model, x))
    assert standin.count("cuGraphLaunch") == 2
    del session, binding
    gc.collect()
    assert standin.live_objects() == {"allocations": 1, "bytes": x.nbytes + 4}


def test_device_tensors_and_an_empty_batch():
    standin.run(device_tensors, networks.one_region(), optimized(networks.one_region))


def run_model(model, feeds):
    return onnxopt.session(model).run(None, feeds), standin.count("cuGraphLaunch")


def test_a_network_runs_from_its_stored_code_to_the_stock_runtimes_logits():
    x = np.random.default_rng(0).normal(size=(2, 3, 64, 64)).astype(np.float32)
    fast = optimized(demo_model, "sm_80")
    (logits,), graphs = standin.run(run_model, fast, {INPUT: x}, gpus=["sm_120"])
    assert_array_equal(logits, reference(demo_model(), x)[0])
    assert graphs == 1
    assert len(np.unique(logits)) > 5


@pytest.mark.slow
def test_a_whole_network_from_a_file_with_external_data(tmp_path):
    fast = optimized(demo_model)
    feeds = {INPUT: np.random.default_rng(0).normal(size=(2, 3, 64, 64)).astype(np.float32)}
    expected = onnxopt.interpret(fast, feeds)
    onnx.save(fast, tmp_path / "fast.onnx", save_as_external_data=True)
    results, graphs = standin.run(run_model, tmp_path / "fast.onnx", feeds, large_tiles=True)
    assert_array_equal(results, expected)
    assert graphs == 1


@pytest.mark.slow
@pytest.mark.parametrize("path", REGRESSIONS or [None], ids=lambda path: path and path.stem)
def test_the_provider_runs_each_awkward_model(path):
    if path is None:
        pytest.skip("../shared is absent")
    fast = onnxopt.optimize(path, arch="sm_80")
    if not onnxopt.inspect(fast).regions:
        pytest.skip("it has no region")
    for file in path.parent.glob(f"{path.stem}.feed*.npz"):
        feeds = dict(np.load(file))
        results, graphs = standin.run(run_model, fast, feeds, gpus=["sm_80"], large_tiles=True)
        np.testing.assert_equal(results, onnxopt.interpret(fast, feeds))
        assert graphs > 0
