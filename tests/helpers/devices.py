"""The second device of the tests in tests/devices: the simulator, or a real accelerator."""

import dataclasses
import gc
import os
from collections.abc import Mapping
from functools import partial

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.helpers.harness import Classifier, fit

HOST = torch.device("cpu")
IS_SIMULATED = os.environ["TEST_DEVICE"] == "simulated"
if IS_SIMULATED:
    from tests.helpers import simulator

    DEVICE = simulator.DEVICE
else:
    DEVICE = torch.empty(0, device=torch.accelerator.current_accelerator()).device

needs_simulator = pytest.mark.skipif(not IS_SIMULATED, reason="reads the simulator's meters")


class _AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def placed_on(device):
    """The Trainer's arguments for this device."""
    if IS_SIMULATED:
        return {"strategy": SingleDeviceStrategy(device, accelerator=_AnyDevice())}
    return {"accelerator": device.type}


def trained(device, build, callback, module=Classifier, **options):
    """Train from one seed, and give the callback's records."""
    torch.manual_seed(0)
    fit(module(build()), callback, **placed_on(device), **options)
    return getattr(callback, "history", None)


def peak_bytes(function):
    """The most memory that the device holds during the call, beyond what it held before."""
    gc.collect()
    if IS_SIMULATED:
        before = simulator.state.peak_bytes = simulator.state.live_bytes
        function()
        return simulator.state.peak_bytes - before
    if not hasattr(backend := torch.get_device_module(DEVICE), "max_memory_allocated"):
        pytest.skip("this device does not report its peak memory")
    backend.reset_peak_memory_stats()
    before = backend.memory_allocated()
    function()
    return backend.max_memory_allocated() - before


def flattened(result, path=""):
    """Each number or text in nested results, by where it is."""
    if dataclasses.is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if hasattr(result, "tolist"):
        result = result.tolist()
    if isinstance(result, list | tuple):
        result = dict(enumerate(result))
    if not isinstance(result, Mapping):
        return {path: result}
    return {place: v for key, part in result.items() for place, v in flattened(part, f"{path}/{key}").items()}


def assert_same(found, expected):
    """The simulator computes with the CPU's kernels. Real ones round differently, and training amplifies that."""
    __tracebackhide__ = True
    tolerance = 1e-4 if IS_SIMULATED else 5e-3
    near = partial(pytest.approx, rel=tolerance, abs=tolerance / 10, nan_ok=True)
    wanted = {place: near(v) if isinstance(v, float) else v for place, v in flattened(expected).items()}
    assert wanted, "The case gives no value to compare."
    assert flattened(found) == wanted
