import os

import pytest
import torch

# Without a chosen device these tests run through tests/test_second_device.py, in a process of their own.
collect_ignore_glob = [] if "TEST_DEVICE" in os.environ else ["test_*.py"]


@pytest.fixture(
    params=["with float64", "without float64"] if os.environ.get("TEST_DEVICE") == "simulated" else ["real"]
)
def device(request, monkeypatch):
    from tests.helpers import devices

    if devices.IS_SIMULATED:
        monkeypatch.setattr(devices.simulator.state, "has_float64", request.param == "with float64")
    else:
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Or training itself would leave the CPU's.
    return devices.DEVICE
