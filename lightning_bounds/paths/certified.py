"""Radii within which no change of the input can change a correct prediction."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.arguments import checked_number, plain
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import example_count
from lightning_bounds.graph.layers import as_layer
from lightning_bounds.graph.operators import CASTS, RESHAPES
from lightning_bounds.isolation.devices import float64_device, moved
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.logits import require_logits
from lightning_bounds.paths.margins import Evaluated, evaluate_examples, first_and_all
from lightning_bounds.paths.shapes import PerShape
from lightning_bounds.program.interpreter import Program
from lightning_bounds.program.steps import Affine, Linear, Pointwise, Step


def _keeps_distances(step: Step) -> bool:
    """Whether the step only reshapes, adds a constant, or negates all of x for `constant - x`."""
    is_negation = isinstance(step, Pointwise) and step.operator in ("aten.sub", "aten.rsub")
    return is_negation or (isinstance(step, Affine) and step.constants[0] is None) or step.operator in RESHAPES | CASTS


def _final_linear_step(paths: CapturedPaths) -> Step | None:
    """The last step, behind its bias and any reshaping, if that is a linear layer on one vector per example."""
    step = paths.program.outputs[0]
    while _keeps_distances(step):
        if not step.operands or step.operands[0].origin.shape.numel() != step.origin.shape.numel():
            return None
        step = step.operands[0]
    layer = as_layer(step.origin) if isinstance(step, Linear) else None
    is_per_example = layer is not None and layer.input.shape[:-1].numel() == paths.examples
    return step if layer is not None and not layer.is_convolution and is_per_example else None


class _Rates:
    """How fast the differences between logits can change with the input, for one shape of example."""

    def __init__(self, paths: CapturedPaths, input_bound: float | None) -> None:
        require_logits(paths)
        self.graph = paths.graph
        self._box: float | None = plain(input_bound) if paths.needs_box else None
        final = _final_linear_step(paths)
        program = paths.program if final is None else Program(paths.program.steps, final.operands)
        logs = paths.log_sensitivities(input_bound, program)[0].reshape(paths.examples, -1)[0]
        self._log_scale = logs.max().nan_to_num(neginf=0.0)
        # Raised where they would underflow, which only shrinks a radius.
        sensitivities = torch.where(logs.isfinite(), (logs - self._log_scale).clamp(min=-500).exp(), 0.0)
        # One row per class. The l1 distance of two rows bounds how fast the difference of their logits changes.
        self._rows: Tensor | None = None
        if final is not None and (layer := as_layer(final.origin)) is not None:
            weight = layer.by_unit(final.read_constants({})[0].detach())[..., 0]
            self._rows = _with_class_zero(moved(weight, sensitivities.device, sensitivities.dtype) * sensitivities)
        self._own = _with_class_zero(sensitivities) if self._rows is None else self._rows.abs().sum(1)

    def radii(self, evaluated: Evaluated) -> Tensor:
        labels = evaluated.labels.to(self._own.device)
        rates = self._own[labels, None] + self._own
        if self._rows is not None:
            classes, positions = labels.unique(return_inverse=True)
            rates = torch.cdist(self._rows[classes], self._rows, p=1)[positions] + 1e-14 * rates
        leads = evaluated.leads_beyond_rounding(self.graph).to(rates)
        log_radii = torch.where(leads > 0, leads.log() - rates.log() - self._log_scale, -torch.inf)
        radii = log_radii.amin(1).exp() * (1 - 1e-9)
        if self._box is None:
            return radii
        room = (self._box - evaluated.source_sizes).to(radii)
        return torch.minimum(radii, room[:, 0].clamp(min=0)) * (room >= 0).all(1)


@dataclass(frozen=True)
class Certified(Evaluated):
    """Evaluated examples with the radius that is certified for each."""

    radii: Tensor


class Certifier:
    """Computes the radii of `certified_radii` for many batches, between which the weights must not change.

    Each shape of example, and each value of the non-tensor arguments, gets a bound of its own, beginning with that of
    `paths`. More than `MAX_SHAPES` of them are refused.
    """

    def __init__(self, network: Network, paths: CapturedPaths, input_bound: float | None) -> None:
        self._network = network
        self._rates = PerShape(network, paths, lambda captured: _Rates(captured, input_bound))

    def evaluate(self, inputs: Any, targets: Tensor) -> Iterator[Certified]:
        """The batch's logits and radii, in chunks."""
        if not example_count(inputs) and not len(targets):
            return
        rates = self._rates[inputs]
        for part in evaluate_examples(self._network, rates.graph, inputs, targets):
            yield Certified(part.logits, part.labels, part.source_sizes, rates.radii(part))

    def counts(self, evaluated: Certified, radius: float) -> Tensor:
        """Per class: the examples, those classified correctly, and those certified at `radius`."""
        is_correct = evaluated.logits.argmax(1) == evaluated.labels
        flags = (torch.ones_like(is_correct), is_correct, evaluated.radii > radius)
        counts = torch.zeros(3, evaluated.logits.shape[1], dtype=torch.float64)
        return counts.index_add_(1, evaluated.labels.cpu(), torch.stack([flag.cpu() for flag in flags]).double())


def _with_class_zero(values: Tensor) -> Tensor:
    """A single logit competes with a constant one."""
    return torch.cat([torch.zeros_like(values), values]) if len(values) == 1 else values


def _certifier(model: nn.Module, example_input: Any, input_bound: float | None) -> Certifier:
    network = Network(model)
    return Certifier(network, CapturedPaths(network, network.capture(example_input), to_logits=True), input_bound)


def certified_radii(model: nn.Module, inputs: Any, targets: Tensor, *, input_bound: float | None = None) -> Tensor:
    """For each example, an l-infinity radius within which it stays classified as its target; 0 if it is not. A bound.

    The radius is the least, over the other classes c, of `(f_y - f_c) / L_yc`. With a final linear layer,
    `L_yc = sum_j abs(W_yj - W_cj) S_j` for the sensitivities S of its inputs; otherwise `S_y + S_c`. A model that
    needs `input_bound` is certified only as far as that box reaches. On an ordinary network, `certify` proves far more.

    Only the first floating-point input may move; its shape and the other inputs stay fixed. The class is the argmax of
    the logits, before any final softmax or sigmoid and in exact arithmetic: a lead within the model's rounding at the
    example counts as none.

    Args:
        model: A classifier made of supported operators.
        inputs: A batch of examples.
        targets: Their labels.
        input_bound: The largest absolute entry of any input that the bound covers, for models that need one.

    Returns:
        One radius per example, in float64: on the device of `targets`, or on the CPU if that has no float64.

    >>> layer = nn.Linear(2, 1, bias=False)
    >>> layer.weight.data = torch.tensor([[1.0, -3.0]])
    >>> certified_radii(layer, torch.tensor([[2.0, 0.0]] * 2), torch.tensor([1, 0])).round(decimals=4).tolist()
    [0.5, 0.0]
    """
    parts = _certifier(model, inputs, input_bound).evaluate(inputs, targets)
    return torch.cat([part.radii for part in parts]).to(float64_device(torch.as_tensor(targets).device))


@dataclass(frozen=True)
class CertifiedAccuracy:
    """Lower bounds on the accuracy under any attack, on the given examples. A class without examples has NaN."""

    overall: float
    per_class: Tensor
    clean: float

    @classmethod
    def of(cls, counts: Tensor) -> "CertifiedAccuracy":
        examples, correct, certified = counts
        return cls(float(certified.sum() / examples.sum()), certified / examples, float(correct.sum() / examples.sum()))


def certified_accuracy(
    model: nn.Module, data: Iterable[Any], radius: float, *, input_bound: float | None = None
) -> CertifiedAccuracy:
    """The share of the examples whose `certified_radii` exceed `radius`. A lower bound on the accuracy under attack.

    On an ordinary network, `certify` proves far more. Each shape of example, and each value of the non-tensor
    arguments, is bounded separately. Data with more than 100 such kinds of batch are refused.

    Args:
        model: A classifier made of supported operators.
        data: Yields (inputs, targets) batches.
        radius: The l-infinity radius, in the units of the model's input.
        input_bound: The largest absolute entry of any input that the bound covers, for models that need one.

    Returns:
        The certified share, `overall` and `per_class`, and the `clean` accuracy.

    >>> layer = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.ones_(layer.weight)
    >>> data = [(torch.tensor([[-1.0], [1.0], [0.1]]), torch.tensor([0, 1, 1]))]
    >>> certified_accuracy(layer, data, 0.5).per_class.tolist()
    [1.0, 0.5]
    """
    radius = checked_number("radius", radius)
    example_input, batches = first_and_all(data)
    certifier = _certifier(model, example_input, input_bound)
    counts = (certifier.counts(part, radius) for batch in batches for part in certifier.evaluate(*batch))
    return CertifiedAccuracy.of(sum(counts, torch.zeros(())))
