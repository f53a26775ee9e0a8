"""Notices a classification loss that is not a plain mean over its examples."""

import inspect
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_bounds.discovery.criteria import Criterion, loss_call

_CHANGE_SHARES = ("weight", "pos_weight", "size_average", "reduce")


class ReductionObserver(TorchFunctionMode):
    """`doubt` describes the last such loss that was called inside this context."""

    def __init__(self) -> None:
        super().__init__()
        self.doubt: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            criterion = loss_call(func, args, kwargs)
            if criterion is not None and criterion.kind is Criterion.LOSS and result.requires_grad:
                given = inspect.signature(func).bind(*args, **kwargs).arguments
                if (reduction := given.get("reduction", "mean")) != "mean":
                    self.doubt = f"`{criterion.name}` with `reduction={reduction!r}`"
                elif others := [name for name in _CHANGE_SHARES if given.get(name) is not None]:
                    self.doubt = f"`{criterion.name}` with `{others[0]}`"
        return result
