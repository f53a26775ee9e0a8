"""What quantizing or perturbing the weights does on some inputs, beside the bounds on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.arguments import checked_integer, checked_number
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, users_code
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import cloned, example_count
from lightning_bounds.graph.nodes import Node, ancestors
from lightning_bounds.isolation.devices import as_float64, differentiable_kernels, moved, widest_float
from lightning_bounds.isolation.model import full_precision
from lightning_bounds.paths.domains.base import Reader
from lightning_bounds.paths.layer_shares import layer_shares
from lightning_bounds.paths.path_graph import PathGraph
from lightning_bounds.paths.weight_bounds import Neighbourhood, log10_change_bound, quantized_constants
from lightning_bounds.program.concrete import run_batch
from lightning_bounds.program.steps import Step
from lightning_bounds.robustness.output_change import beyond_rounding


@dataclass(frozen=True)
class WeightChange:
    """The effect of a change of the weights.

    Attributes:
        log10_upper: A bound, for all inputs whose entries stay within `input_bound`.
        log10_measured: A measurement on the given inputs, and -inf if it shows no effect.
        layer_shares: Each layer's share of the bound, largest first. They add up to 1, and are a diagnostic.
        input_bound: The largest absolute entry of an input that the bound covers.
    """

    log10_upper: float
    log10_measured: float
    layer_shares: dict[str, float]
    input_bound: float

    def __str__(self) -> str:
        layers = ", ".join(f"{name} {share:.0%}" for name, share in list(self.layer_shares.items())[:5])
        return (
            f"log10 of the change: {self.log10_measured:.2f} measured; at most {self.log10_upper:.2f} for inputs "
            f"within {self.input_bound:.4g}.\nLargest shares of the bound: {layers or 'none'}."
        )


class _Trial:
    """A captured model and a batch, on which it runs with any constants."""

    def __init__(self, model: nn.Module, inputs: Any, input_bound: float | None) -> None:
        self.paths = PathGraph(model, inputs).current()
        self.dtype = widest_float(self.paths.graph.device)
        with torch.inference_mode(False):
            self._inputs = cloned(Network(model).arguments(inputs))
        self.count, graph = example_count(self._inputs), self.paths.graph
        numeric = ancestors(node for node in graph.sources if node.name != "aten.embedding")
        given = graph.given(self._inputs)
        sizes = [float(as_float64(x).abs().max()) for node, x in given.items() if node in numeric]
        if not all(map(math.isfinite, sizes)):
            raise ValueError("`inputs` contains NaN or infinity. Remove or replace those examples.")
        largest = max(sizes, default=0.0)
        self.input_bound = largest if input_bound is None else checked_number("input_bound", input_bound)
        if self.input_bound < largest:
            raise ConfigurationError(f"`input_bound` is {input_bound!r}, but `inputs` reach {largest:.6g}. Raise it.")

    def outputs(self, reader: Reader | None = None) -> list[Tensor]:
        """Each with one row per example."""
        with full_precision():
            found = run_batch(self.paths.graph, self.paths.program, self._inputs, self.dtype, reader)
        # A row keeps the captured batch dimension, unless the model squeezes that away.
        return [rows[:, 0] if rows.shape[1:2] == (self.paths.examples,) else rows for rows in found]

    def beside_bound(self, measured: float, other: Reader, log10_bound: float) -> WeightChange:
        log10_measured = math.log10(measured) if measured else -math.inf
        return WeightChange(log10_bound, log10_measured, layer_shares(self.paths, other), self.input_bound)


def measure_quantization(
    model: nn.Module, inputs: Any, *, quantize: int | Callable[[Tensor], Tensor] = 8, input_bound: float | None = None
) -> WeightChange:
    """How far quantizing the weights moves the outputs on `inputs`, beside `log10_quantization_bound`.

    The measurement is the largest l1 change of one example's outputs, in eval mode. The model is not changed.

    Args:
        model: A module that has a path-norm.
        inputs: A batch (a tensor, or a tuple or dict of arguments).
        quantize: Maps a weight to its rounded values; or a number of bits, for symmetric rounding per tensor.
        input_bound: The largest absolute entry of any input that the bound covers; by default that of `inputs`.

    Returns:
        `.log10_upper`, `.log10_measured`, and `.layer_shares` with the layers that add most to the bound first.

    >>> layer = nn.Linear(2, 1)
    >>> layer.weight.data = torch.tensor([[1.0, 0.9]])
    >>> print(measure_quantization(nn.Sequential(layer), torch.tensor([[1.0, 0.1]]), quantize=2))
    log10 of the change: -2.00 measured; at most -1.00 for inputs within 1.
    Largest shares of the bound: 0 100%.
    """
    trial = _Trial(model, inputs, input_bound)
    # Rounding may be random, and all three results must be about the same weights.
    quantized = cache(quantized_constants(trial.paths, quantize))
    bound = log10_change_bound(trial.paths, quantized, trial.input_bound)
    with torch.no_grad():
        pairs = zip(trial.outputs(), trial.outputs(quantized), strict=True)
        changes = torch.cat([beyond_rounding(before, after).reshape(trial.count, -1) for before, after in pairs], 1)
    return trial.beside_bound(float(changes.sum(1).max()), quantized, bound)


def _largest_rise(trial: _Trial, nearby: Neighbourhood, loss_at: Callable[[Reader], Tensor], steps: int) -> float:
    """The highest loss that projected ascent finds among the nearby weights, less that of the model's own."""
    # By constant, how far each entry has gone toward the end of its range, from -1 to 1.
    positions: dict[Node, Tensor] = {}

    def shifted(node: Node, weight: Tensor) -> Tensor:
        weight = moved(weight.detach(), trial.paths.graph.device, trial.dtype)
        if node not in positions:
            positions[node] = torch.zeros_like(weight, requires_grad=True)
        return weight + positions[node] * nearby.reach(weight)

    def read(step: Step) -> list[Any]:
        return nearby.constants(step, shifted)

    losses = [loss_at(read)]
    for done in range(steps if positions else 0):
        gradients = torch.autograd.grad(losses[-1], list(positions.values()), materialize_grads=True)
        for position, gradient in zip(positions.values(), gradients, strict=True):
            position.detach().add_(gradient.sign(), alpha=2 / (done + 1)).clamp_(-1, 1)
        losses.append(loss_at(read))
    if not (found := torch.stack(losses).detach()).isfinite().all():
        raise CannotMeasureError(
            "The loss is NaN or infinite at these weights or near them. Check `targets` and `loss`."
        )
    return float(beyond_rounding(found[0], found.max()))


def _require_classes(outputs: list[Tensor], targets: Tensor) -> None:
    """Cross-entropy accepts more than it is right for, and its Lipschitz constant is 1 only for probabilities."""
    if len(outputs) > 1 or outputs[0].ndim < 2 or outputs[0].shape[1] < 2:
        raise ConfigurationError(
            "The default `loss`, cross-entropy, needs one output with a score for each of several classes, but the "
            f"outputs have the shapes {[tuple(output.shape) for output in outputs]}. Pass `loss=`, such as "
            "`binary_cross_entropy_with_logits` for a single score."
        )
    if targets.is_floating_point() and targets.shape == outputs[0].shape:
        rounding = max(1e-6, torch.finfo(targets.dtype).eps)
        if not bool((targets >= 0).all() & (as_float64(targets).sum(1) <= 1 + rounding).all()):
            raise ConfigurationError(
                "The default `loss`, cross-entropy, needs labels or class probabilities, but some `targets` are "
                "negative or add up to more than 1. Pass `loss=` with its `loss_lipschitz=`."
            )


def measure_sharpness(
    model: nn.Module,
    inputs: Any,
    targets: Tensor,
    *,
    rho: float = 0.01,
    radius: float = 0.0,
    steps: int = 10,
    loss: Callable[[Any, Tensor], Tensor] = nn.functional.cross_entropy,
    loss_lipschitz: float = 1.0,
    input_bound: float | None = None,
) -> WeightChange:
    """How far nearby weights raise the mean loss on `inputs`, beside `log10_sharpness_bound`.

    The measurement is the largest rise that projected gradient ascent finds, in eval mode, so the true sharpness lies
    between it and the bound. It moves the same weights as the bound does. The model is not changed.

    Args:
        model: A module that has a path-norm.
        inputs: A batch (a tensor, or a tuple or dict of arguments).
        targets: The second argument of `loss`.
        rho, radius: Each weight may move by `rho` times its magnitude plus `radius`, with BatchNorm folded.
        steps: Steps of the ascent, each a forward and a backward pass of the batch.
        loss: Maps the outputs (a list, if there are several) and `targets` to the mean loss or to each example's.
        loss_lipschitz: That loss's Lipschitz constant in the l1 norm of one example's outputs; 1 for cross-entropy.
        input_bound: The largest absolute entry of any input that the bound covers; by default that of `inputs`.

    Returns:
        `.log10_upper`, `.log10_measured`, and `.layer_shares` with the layers that add most to the bound first.

    >>> model, x, y = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)), torch.rand(6, 4), torch.arange(6) % 3
    >>> found = measure_sharpness(model, x, y, rho=0, radius=1e-3)
    >>> found.log10_measured <= found.log10_upper, sorted(found.layer_shares)
    (True, ['0', '2'])
    """
    nearby, steps = Neighbourhood.checked(rho, radius), checked_integer("steps", steps)
    loss_lipschitz = checked_number("loss_lipschitz", loss_lipschitz, above=0)
    trial = _Trial(model, inputs, input_bound)
    grown = nearby.grown_constants(trial.paths)
    bound = log10_change_bound(trial.paths, grown, trial.input_bound) + math.log10(loss_lipschitz)
    if not isinstance(targets, Tensor):
        raise TypeError(f"`targets` must be a torch.Tensor, got {type(targets).__name__}. Use torch.as_tensor.")

    def loss_at(reader: Reader) -> Tensor:
        outputs = trial.outputs(reader)
        if loss is nn.functional.cross_entropy:
            _require_classes(outputs, targets)
        wanted = moved(
            cloned(targets), outputs[0].device, trial.dtype if targets.is_floating_point() else targets.dtype
        )
        with users_code("`loss`"):
            return loss(outputs[0] if len(outputs) == 1 else outputs, wanted).mean()

    with differentiable_kernels(has_recurrence=False):
        rise = _largest_rise(trial, nearby, loss_at, steps)
    if rise and math.log10(rise) > bound:
        raise ConfigurationError(
            f"The loss rose by {rise:.3g}, more than `loss_lipschitz={loss_lipschitz:g}` allows. Pass the Lipschitz "
            "constant of `loss`, and average that over the examples."
        )
    return trial.beside_bound(rise, grown, bound)
