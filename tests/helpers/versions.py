"""Where Lightning 2.4 behaves otherwise than its later releases."""

import lightning
import torch

IS_LIGHTNING_2_4 = lightning.__version__.startswith("2.4.")


def compiled_module(module, backend):
    """Lightning 2.4 lets the compiler trace into `log`, which fails there with or without our callbacks."""
    if IS_LIGHTNING_2_4:
        module.log = torch.compiler.disable(module.log)
    return torch.compile(module, backend=backend)
