import contextlib

import pytest
import torch

from lightning_bounds.isolation import precision
from lightning_bounds.isolation.precision import full_precision

BACKENDS = torch.backends
pytestmark = pytest.mark.skipif(not hasattr(BACKENDS, "fp32_precision"), reason="needs both sets of flags")


def newer_flags():
    kernels = (
        BACKENDS.cuda.matmul,
        BACKENDS.cudnn.conv,
        BACKENDS.cudnn.rnn,
        BACKENDS.mkldnn.matmul,
        BACKENDS.mkldnn.conv,
    )
    return [kernel.fp32_precision for kernel in kernels]


def older_flags():
    """Only those that torch agrees to read."""
    readers = {
        "cudnn": lambda: BACKENDS.cudnn.allow_tf32,
        "cublas": lambda: BACKENDS.cuda.matmul.allow_tf32,
        "matmul": torch.get_float32_matmul_precision,
    }
    found = {}
    for name, read in readers.items():
        with contextlib.suppress(RuntimeError):
            found[name] = read()
    return found


@pytest.fixture(autouse=True)
def default_flags_afterwards():
    yield
    BACKENDS.fp32_precision, BACKENDS.cudnn.allow_tf32 = "none", True
    BACKENDS.cudnn.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    BACKENDS.cuda.matmul.fp32_precision = BACKENDS.mkldnn.matmul.fp32_precision = "none"


SETTINGS = {
    "default": lambda: None,
    "older, high": lambda: torch.set_float32_matmul_precision("high"),
    "older, medium": lambda: torch.set_float32_matmul_precision("medium"),
    "older, cuBLAS": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "older, cuDNN off": lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
    "newer, all": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "newer, cuBLAS": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "newer, convolutions off": lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_both_sets_of_flags_are_off_readable_and_restored(setting):
    SETTINGS[setting]()
    newer, older = newer_flags(), older_flags()
    with full_precision():
        assert set(newer_flags()) <= {"none", "ieee"}
        assert older_flags().keys() >= older.keys()
        assert set(older_flags().values()) <= {False, "highest"}
        if "cudnn" in older:
            with BACKENDS.cudnn.flags(enabled=False):
                pass
    assert (newer_flags(), older_flags()) == (newer, older)


def test_a_torch_without_the_newer_flags(monkeypatch):
    monkeypatch.setattr(precision, "_kernel_flags", list)
    torch.set_float32_matmul_precision("high")
    with full_precision():
        assert older_flags() == {"cudnn": False, "cublas": False, "matmul": "highest"}
    assert older_flags() == {"cudnn": True, "cublas": True, "matmul": "high"}
