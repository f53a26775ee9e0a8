"""A projected-gradient attack in l-infinity and l2."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.arguments import checked_integer
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, users_code
from lightning_bounds.graph.capture import Network
from lightning_bounds.isolation.devices import moved
from lightning_bounds.isolation.model import untouched
from lightning_bounds.robustness.threat import Norm, PerChannel, Region, Threat, checked_radii
from lightning_bounds.robustness.victim import Victim, differentiating
from lightning_bounds.targets.labels import classification

STEPS = 10
RESTARTS = 2


@dataclass(frozen=True)
class AttackResult:
    """Per example. A measurement: an example that `is_robust` may still be broken by a stronger attack.

    Attributes:
        points: The misclassified input that was found, or else the example itself.
        is_correct: Classified as its target without attack.
        is_robust: Classified as its target at every point that was tried.
        is_stalled: Robust, but with a gradient of exactly 0 at the start of each search, so the attack had no guide.
        classes: How many classes the model scores.
    """

    points: Tensor
    is_correct: Tensor
    is_robust: Tensor
    is_stalled: Tensor
    classes: int


@dataclass(frozen=True)
class Attack:
    """The attack's settings: the gradient steps in a restart, the number of restarts, and the seed of their starts."""

    steps: int = STEPS
    restarts: int = RESTARTS
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("restarts", 1), ("seed", 0)):
            object.__setattr__(self, name, checked_integer(name, getattr(self, name), least=least))

    def run(
        self, victim: Victim, targets: Tensor, radii: Tensor, threat: Threat, ends: Tensor | None = None
    ) -> AttackResult:
        """Attack each example of `victim` within its `Region`. Call this within `differentiating`."""
        source = victim.source
        everything = torch.arange(len(source), device=source.device)
        with torch.no_grad():
            logits, labels = classification(victim.logits(source, everything).to(source.device), targets.clone())
        is_correct, classes = logits.argmax(1) == labels, logits.shape[1]
        others = logits.clamp(min=torch.finfo(logits.dtype).min).scatter(1, labels[:, None], -torch.inf)
        rivals = others.topk(min(self.restarts, classes - 1)).indices
        radii = moved(radii, source.device, torch.promote_types(source.dtype, torch.float32))
        radii = radii.expand(len(source), *radii.shape[1:])
        can_move = (radii > 0).reshape(len(source), -1).any(1)
        result = AttackResult(source.clone(), is_correct, is_correct.clone(), is_correct & can_move, classes)
        generator = torch.Generator().manual_seed(self.seed)
        for restart in range(self.restarts):
            rows = everything[result.is_robust & can_move]
            if len(rows) == 0:
                break
            region = Region(threat, source[rows], radii[rows], None if ends is None else ends[rows])
            start = region.random_offsets(generator) if restart else region.centre()
            visit, rank = divmod(restart, rivals.shape[1])
            class_pairs = torch.stack([labels, rivals[:, rank]], dim=1)
            # A step of two radii crosses the whole region and forgets its start, so repeated searches take less.
            self._climb(victim, region, start, 2 / 2 ** (visit % 3), rows, class_pairs, result)
        result.is_stalled.logical_and_(result.is_robust)
        return result

    def _climb(
        self,
        victim: Victim,
        region: Region,
        offsets: Tensor,
        first_step: float,
        rows: Tensor,
        class_pairs: Tensor,
        result: AttackResult,
    ) -> None:
        """One restart. Raise the rival's logit over the label's, and enter each misclassified point in `result`."""
        for step in range(self.steps + 1):
            points = region.points(offsets).requires_grad_()
            with torch.set_grad_enabled(step < self.steps):
                logits = victim.logits(points, rows).to(points.device)
            holds = logits.argmax(1) == class_pairs[rows, 0]
            all_hold = bool(holds.all())
            if not all_hold:
                result.points[rows[~holds]] = points.detach()[~holds]
                result.is_robust[rows[~holds]] = False
            if step == self.steps or not bool(holds.any()):
                return
            gradient = _gradient(logits.gather(1, class_pairs[rows]).diff().sum(), points)
            if step == 0:
                result.is_stalled[rows] &= ~(gradient.abs() > 0).reshape(len(rows), -1).any(1)
            if not all_hold:
                rows, offsets, gradient = rows[holds], offsets[holds], gradient[holds]
                region.keep(holds)
            offsets = region.stepped(offsets, gradient, first_step * (1 - step / self.steps) ** 2)


def _gradient(lead: Tensor, points: Tensor) -> Tensor:
    with users_code("The model's backward pass"):
        gradient = torch.autograd.grad(lead, points, allow_unused=True)[0] if lead.requires_grad else None
    if gradient is None:
        raise CannotMeasureError(
            "The model's scores have no gradient with respect to its input, so it cannot be attacked. Remove any "
            "`no_grad` or `detach` on the way, and freeze weights with `requires_grad_(False)` instead."
        )
    return gradient


def projected_gradient_attack(
    model: nn.Module,
    inputs: Any,
    targets: Tensor,
    epsilon: float | Tensor,
    *,
    norm: Norm = "linf",
    input_range: Sequence[float] | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    steps: int = STEPS,
    restarts: int = RESTARTS,
    seed: int = 0,
    output_fn: Callable[[Any], Tensor] | None = None,
) -> AttackResult:
    """Search by projected gradient ascent (PGD) for a misclassified input within `epsilon` of each example.

    Restart k climbs `f_c - f_y`, where c is the k-th likeliest wrong class, with shrinking steps. The first starts
    at the example, the others at random, and once every class has had its turn they begin again. The logits f are
    taken before any final softmax or sigmoid, so saturation does not stall it. A linear classifier with at most
    `restarts + 1` classes gets its exact l-infinity risk. Otherwise this measurement underestimates the risk.

    The model runs in eval mode, under the caller's autocast, on the whole batch at once. It is left as it was, without
    `.grad`, and no global generator moves.

    Args:
        model: A classifier that gives logits, or one logit for two classes.
        inputs: A batch: a tensor, or a tuple or dict of arguments. Only the first floating-point tensor moves.
        targets: The class of each example.
        epsilon: The radius in raw units, or one radius per example.
        norm: "linf" or "l2".
        input_range: The lowest and highest raw value, such as (0, 1). By default there is no limit.
        mean, std: Say that `inputs` are `(raw - mean) / std`: a number, one per channel, or a tensor that
            broadcasts to an example. Without them, `inputs` are raw.
        steps: Gradient steps in each restart.
        restarts: How many searches, the first included.
        seed: For the random starts.
        output_fn: `output -> logits`, for a model that returns more.
    Returns: For each example, whether it withstood the attack, and the misclassified input if it did not.

    >>> layer = nn.Linear(2, 1, bias=False)
    >>> layer.weight.data = torch.tensor([[1.0, -3.0]])
    >>> x, labels = torch.tensor([[2.0, 0.0]] * 2), torch.tensor([1, 1])
    >>> projected_gradient_attack(layer, x, labels, torch.tensor([0.49, 0.51])).is_robust.tolist()
    [True, False]
    """
    threat, attack = Threat(norm, input_range, mean, std), Attack(steps, restarts, seed)
    radii, arguments = checked_radii(epsilon), Network(model).arguments(inputs)
    function = model if output_fn is None else lambda *args, **kwargs: output_fn(model(*args, **kwargs))
    with untouched(model), differentiating(model):
        victim, targets = Victim(function, arguments), torch.as_tensor(targets)
        count = len(victim.source)
        if count == 0 or targets.shape[:1] != (count,) or radii.shape not in ((), (count,)):
            raise ConfigurationError(
                f"Expected at least one example, a target for each, and one `epsilon` for all or for each; got {count} "
                f"examples, targets of shape {tuple(targets.shape)} and `epsilon` of shape {tuple(radii.shape)}."
            )
        threat.require_admits(victim.source)
        return attack.run(victim, targets, radii, threat)
