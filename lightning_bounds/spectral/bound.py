"""The Lipschitz bound from l2 to l2, and how fast it lets a classifier's margins change."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Network
from lightning_bounds.paths.captured import LN_10, CapturedPaths, rounded_up
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.growth import Growth
from lightning_bounds.program.interpreter import Domain
from lightning_bounds.program.steps import Step
from lightning_bounds.spectral.constants import host_constants
from lightning_bounds.spectral.gram import Gram, concatenated, scale_error, summed
from lightning_bounds.spectral.maps import Channels, ones
from lightning_bounds.spectral.moves import Layout
from lightning_bounds.spectral.planning import Plan, Planner


class _Grams(Domain[Gram | None]):
    """Follows the plans: backward for the influences, and then forward for the matrices. None stands for no change."""

    def __init__(self, plans: Mapping[Step, Plan]) -> None:
        self._plans = plans
        self.influences: dict[Step, Tensor] = {}
        # For each operand of a step, the influences before its first map, between them, and after the last.
        self._along_maps: dict[Step, dict[int, list[Tensor]]] = {}

    def pull_back(self, step: Step, influence: Tensor | None) -> list[Tensor | None]:
        if influence is None or (plan := self._plans.get(step)) is None:
            return [None] * len(step.operands)
        self.influences[step] = influence
        parts = influence.split(plan.parts) if plan.parts else [influence] * len(step.operands)
        along = self._along_maps[step] = {place: [parts[place]] for place in plan.maps}
        for place, maps in plan.maps.items():
            for one in reversed(maps):
                along[place].insert(0, one.pull(along[place][0]))
        return [along[place][0] if place in along else None for place in range(len(step.operands))]

    def apply(self, step: Step, *operands: Gram | None) -> Gram | None:
        if step not in self._along_maps:
            return Gram(ones([1]).log()) if getattr(step, "is_primary", False) else None
        plan, along, parts = self._plans[step], self._along_maps[step], []
        for place, maps in plan.maps.items():
            x = operands[place]
            assert x is not None
            for one, before, after in zip(maps, along[place], along[place][1:], strict=False):
                x = one.push(x, before, after)
            parts.append(x)
        if len(parts) == 1:
            return parts[0]
        if plan.parts:
            return concatenated(parts, [own[-1] for own in along.values()])
        return summed(parts, self.influences[step])


def _joined(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else torch.logaddexp(2 * a, 2 * b) / 2


@dataclass(frozen=True)
class L2Bound:
    """The matrices of a model's outputs, or None for those that cannot change, and what follows from them."""

    outputs: list[tuple[Layout, Gram | None]]
    examples: int

    @cached_property
    def log10_upper(self) -> float:
        """log10 of an L with `||f(x) - f(x')||_2 <= L * ||x - x'||_2`."""
        logs = [x.diagonal(torch.zeros_like(x.logs), 2).logs.max() for _, x in self.outputs if x is not None]
        return rounded_up((2 * torch.stack(logs)).logsumexp(0) / 2).item() / LN_10 if logs else -math.inf

    def log_margin_rates(self, labels: Tensor) -> Tensor:
        """For each label y and class j, ln of the most that `f_y - f_j` moves per unit of l2 change of the input.

        That rate is `sqrt(P_yy + P_jj - 2 P_yj)`. The result has shape (labels, classes), in float64 on the host, and
        is -inf for j = y. The model must give one vector of logits per example; a single logit is class 1, against a
        constant class 0.
        """
        if len(self.outputs) != 1:
            raise CannotMeasureError("The model returns several tensors. Wrap it so that it returns only the logits.")
        ((layout, x),) = self.outputs
        classes, labels = layout.shape.numel() // self.examples, labels.cpu()
        x = x or Gram(ones([1]) * -math.inf)
        for regrouping in layout.regrouped(Channels(classes)):
            x = regrouping.push(x, torch.zeros_like(x.logs), ones([classes]).log())
        if classes == 1:
            x = Gram(torch.cat([x.logs - math.inf, x.logs]))
        top = torch.maximum(x.logs[labels, None], x.logs)
        own, other = ((logs - top).exp().nan_to_num(0.0) for logs in (x.logs[labels, None], x.logs))
        squares = own.square() + other.square() - (0.0 if x.matrix is None else 2 * own * other * x.matrix[labels])
        logs = (squares + 8 * scale_error(x.logs)).log() / 2 + top
        return rounded_up(logs).scatter(1, labels[:, None], -math.inf)


def l2_bound(paths: CapturedPaths, growth: Growth | None = None) -> L2Bound:
    """The l2 bound of a captured model with its current weights, computed on the host. `growth` sees each step."""
    paths.require(PathSums)
    paths.require_finite_weights()
    program = paths.program
    with paths.computing(), torch_access.below_autograd():
        planner = Planner(host_constants(paths.graph, program))
        layouts = program.run(planner)
        grams = _Grams(planner.plans)
        outputs = zip(program.outputs, layouts, strict=True)
        start: dict[Step, Tensor | None] = {step: ones([x.channels.number]).log() for step, x in outputs}
        program.run_backward(start, grams.pull_back, _joined)

        def see(step: Step, x: Gram | None, finished: set[Step]) -> None:
            assert growth is not None
            logs = ones([0]) if x is None else x.logs
            if (influence := grams.influences.get(step)) is not None:
                logs = logs + (influence - influence.max())  # A channel counts as far as the outputs read it.
            growth.see(step, logs, finished)

        results = program.run(grams, None if growth is None else see)
    return L2Bound([(a, x if a.varies else None) for a, x in zip(layouts, results, strict=True)], paths.examples)


def log10_l2_lipschitz_bound(model: nn.Module, example_input: Any) -> float:
    """log10 of an L with `||f(x) - f(x')||_2 <= L * ||x - x'||_2` for all inputs. A bound.

    It follows a matrix over each tensor's channels through the model, and so uses how successive layers align. That
    usually puts it far below the product of their spectral norms, and rescaling neurons leaves it unchanged. For one
    linear layer it is the spectral norm, or a little more if that has over 2,048 inputs and over 2,048 outputs or 2^24
    weights. `x` is the first floating-point input, or the first embedding of a model on tokens; other inputs stay
    fixed.

    Args:
        model: A module that has a path-norm. It is taken in eval mode.
        example_input: A batch. The result holds for examples of its shape and type, with its non-tensor arguments.

    Returns:
        log10 L, for one example. It is -inf if the outputs cannot change.

    Raises:
        UnsupportedModelError: with every operation that has no path-norm.

    >>> layer = nn.Linear(2, 2)
    >>> layer.weight.data = torch.tensor([[6.0, -8.0], [4.0, 3.0]])
    >>> round(10 ** log10_l2_lipschitz_bound(layer, torch.zeros(1, 2)), 6)
    10.0
    """
    network = Network(model)
    return l2_bound(CapturedPaths(network, network.capture(example_input))).log10_upper
