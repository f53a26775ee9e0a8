"""Whose code a class or function is: the user's, an installed library's, or the training stack's."""

import sys
from functools import cache
from typing import Any

# What these own is not the user's state, and may be in use by another thread.
_FOREIGN = frozenset(
    {"builtins", "typing", "abc", "logging", "threading", "queue", "multiprocessing", "asyncio", "concurrent", "numpy"}
    | {"lightning", "pytorch_lightning", "lightning_bounds", "tensorboard", "wandb", "mlflow", "tqdm", "rich", "torch"}
    | {"torchmetrics", "lightning_utilities", "matplotlib"}
)


def is_foreign(definition: Any) -> bool:
    """Whether a class or function belongs to the training stack, whose insides are left alone."""
    return _is_foreign(str(getattr(definition, "__module__", "")))


@cache
def _is_foreign(module: str) -> bool:
    return module.partition(".")[0] in _FOREIGN and not module.startswith(("torch.utils.data", "torch.quasirandom"))


@cache
def is_library(module: str | None) -> bool:
    """Whether the Python module of this name is part of the standard library or of an installed package."""
    package, file = str(module).partition(".")[0], str(getattr(sys.modules.get(str(module)), "__file__", ""))
    return (
        package in sys.stdlib_module_names or package in _FOREIGN or "site-packages" in file or "dist-packages" in file
    )
