"""Activations by name or as callables, and which of them have closed forms."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.errors import CannotMeasureError, UserCodeError, users_code
from lightning_bounds.isolation.state import preserved
from lightning_bounds.program.activations import ACTIVATIONS, Elementwise

_NAMES = "elu erf gelu hardtanh identity leaky_relu linear mish relu selu sigmoid silu sin softplus softsign swish tanh"
_SYNONYMS = {"linear": "identity", "swish": "silu"}
NAMED = {name: ACTIVATIONS[_SYNONYMS.get(name, name)].function for name in _NAMES.split()}


@dataclass(frozen=True)
class GaussianActivation:
    """Any activation, also a user's own, with the closed forms that its Gaussian expectations have.

    It maps float64 tensors on the CPU. Two are equal if they agree on a wide grid.
    `slopes` are those for negative and positive inputs, if the function is two straight lines that meet at 0.
    """

    name: str = field(compare=False)
    function: Elementwise = field(compare=False)
    fingerprint: bytes = field(repr=False)
    slopes: tuple[float, float] | None
    is_erf: bool
    is_sine: bool

    @property
    def has_closed_form(self) -> bool:
        return self.slopes is not None or self.is_erf or self.is_sine

    def __call__(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return self.function(x.flatten().clone()).double().view(x.shape)

    def derivative(self, x: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            leaf = x.flatten().clone().requires_grad_()
            try:
                with users_code(f"The activation {self.name}"):
                    return torch.autograd.grad(self.function(leaf.clone()).sum(), leaf)[0].view(x.shape)
            except UserCodeError as error:
                raise CannotMeasureError(
                    f"The activation {self.name} has no derivative. Write it with torch operations."
                ) from error


def as_activation(activation: str | Elementwise | GaussianActivation) -> GaussianActivation:
    """Closed forms are recognised by the function's values, so `nn.ReLU()` and `lambda x: x.clamp(min=0)` get theirs.

    >>> as_activation(nn.LeakyReLU(0.25)).slopes
    (0.25, 1.0)
    """
    if isinstance(activation, GaussianActivation):
        return activation
    name, function = _named_function(activation)
    sizes = torch.logspace(-12, 12, 481, dtype=torch.float64, device="cpu")
    grid = torch.cat([-sizes, sizes])
    values = _checked_values(name, function, grid)
    ratios = (values / grid).view(2, -1)
    is_two_lines = bool(ratios.isfinite().all()) and torch.allclose(ratios, ratios[:, :1], rtol=1e-13, atol=0)
    slopes = (float(ratios[0, 240]) + 0.0, float(ratios[1, 240])) if is_two_lines else None
    is_erf, is_sine = (torch.allclose(values, known, rtol=1e-13, atol=0) for known in (grid.erf(), grid.sin()))
    return GaussianActivation(name, function, values.numpy().tobytes(), slopes, is_erf, is_sine)


def _named_function(activation: Any) -> tuple[str, Elementwise]:
    if isinstance(activation, str):
        if activation.lower() not in NAMED:
            raise ValueError(f"There is no activation named {activation!r}. Pass a callable, or one of {list(NAMED)}.")
        return activation, NAMED[activation.lower()]
    if isinstance(activation, type) and issubclass(activation, nn.Module):
        activation = activation()
    if isinstance(activation, nn.Module):
        with torch.inference_mode(False):
            return type(activation).__name__, copy.deepcopy(activation).cpu().double().eval().requires_grad_(False)
    if not callable(activation):
        raise TypeError(f"`activation` must be a name or a callable, got {activation!r}.")
    return getattr(activation, "__name__", type(activation).__name__), activation


def _checked_values(name: str, function: Elementwise, grid: Tensor) -> Tensor:
    advice = "It must map each entry of a float64 tensor by itself, without randomness."
    moderate = grid.abs() < 10
    try:
        with torch.no_grad(), preserved(), users_code(f"The activation {name}"):
            values, some = function(grid.clone()), function(grid[moderate].flip(0)[::3].clone())
    except UserCodeError as error:
        raise ValueError(f"The activation {name} failed with {error.__cause__!r}. {advice}") from error
    if not isinstance(values, Tensor) or values.shape != grid.shape or values.is_complex():
        raise ValueError(f"The activation {name} did not return a real tensor of its input's shape. {advice}")
    if not values[moderate].isfinite().all():
        raise ValueError(f"The activation {name} gives NaN or infinity between -10 and 10. It must be finite there.")
    if not torch.allclose(values[moderate].flip(0)[::3].double(), some.double(), rtol=1e-6, atol=1e-12):
        raise ValueError(f"The activation {name} gave one input two different values. {advice}")
    return values.detach().double()
