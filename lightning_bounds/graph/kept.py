"""Keeps a capture on its model between training steps, for the penalties."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_bounds.graph.inputs import Arguments, map_leaves
from lightning_bounds.graph.staleness import call_signature

T = TypeVar("T")

_ATTRIBUTE = "_penalty_captures"


class _Captures:
    """A model's cached captures, stored on it so that they are freed with it. Copies and pickles get None instead."""

    def __init__(self) -> None:
        self.by_kind: dict[object, tuple[list[Any], Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _in_weights_precision(model: nn.Module, inputs: Arguments) -> Arguments:
    """Cast autocast's half-precision activations to the weights' dtype, since a capture runs without autocast."""
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), None)

    def converted(tensor: Tensor) -> Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.to(dtype) if is_half and torch.is_autocast_enabled(tensor.device.type) else tensor

    return map_leaves(converted, inputs)  # type: ignore[no-any-return]


def kept_capture(
    model: nn.Module,
    example_input: Any,
    capture: Callable[[nn.Module, Arguments], T],
    *,
    is_stale: Callable[[T], bool] = lambda _: False,
) -> T:
    """`capture(model, example_input)`, made again only if it `is_stale` or the call's signature has changed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, got {type(model).__name__}.")
    captures = vars(model)[_ATTRIBUTE] = vars(model).get(_ATTRIBUTE) or _Captures()
    inputs = Arguments.of(example_input)
    signature = call_signature(inputs)
    kept = captures.by_kind.get(capture)
    if kept is None or kept[0] != signature or is_stale(kept[1]):
        kept = captures.by_kind[capture] = signature, capture(model, _in_weights_precision(model, inputs))
    return kept[1]


def uncompiled(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, kept out of `torch.compile`. As a decorator, torch's own switch would import the compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
