"""Runs the tests in tests/devices on the simulator, which takes over a whole process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this release of torch cannot define a device in Python",
)
@pytest.mark.parametrize("marker", ["not slow", pytest.param("slow", marks=pytest.mark.slow)], ids=["quick", "costly"])
def test_on_the_simulated_device(marker, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marker, f"--basetemp={tmp_path / 'runs'}", "tests/devices"]
    environment = {**os.environ, "TEST_DEVICE": "simulated", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    hint = "Repeat with `TEST_DEVICE=simulated pytest tests/devices`."
    assert run.returncode == 0, f"{run.stdout[-8000:]}\n{run.stderr[-2000:]}\n{hint}"
