"""Certificates around each example."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.arguments import checked_number, plain
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.graph.capture import Network
from lightning_bounds.local.examples import Examples
from lightning_bounds.local.limits import InputRange, checked_threat
from lightning_bounds.local.verifier import METHODS, Method, Verdicts, Verifier
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.robustness.threat import Norm


def certify(
    model: nn.Module,
    inputs: Any,
    targets: Tensor,
    radius: float | Tensor,
    *,
    norm: Norm = "linf",
    input_range: InputRange | None = None,
    method: Method = "linear",
    effort: float = 1.0,
) -> Verdicts:
    """Prove for each example that no input within `radius` is misclassified, or find one that is. A bound.

    A certificate holds for the model in eval mode: in exact arithmetic, and as it rounds in its own type with sums in
    any order. The class is the argmax of the logits, before any final softmax or sigmoid. The work is limited by
    counts, so results repeat. A network that is too large to gain anything is given up early, with a warning.

    Args:
        model: A classifier made of supported operators. It gives logits, or one logit for two classes.
        inputs: A batch: a tensor, or a tuple or dict of arguments. Only the first floating-point tensor moves.
        targets: The class of each example.
        radius: In the units of the model's input; one number, a vector with one per example, or, in l-infinity, a
            tensor with more axes that broadcasts against the inputs.
        norm: "linf" or "l2".
        input_range: The lowest and highest value of an input, such as (0, 1). Each may be a tensor that broadcasts
            against the inputs. By default there is no limit.
        method: "intervals" (Gowal et al. 2018), "linear" relaxations (CROWN, Zhang et al. 2018), or "splitting"
            (beta-CROWN, Wang et al. 2021). Each includes those before it.
        effort: Multiplies the limits on the work for each example.

    Returns:
        Per example, `is_certified` and `is_broken`; neither means undecided. `points` has the counterexamples.

    Raises:
        UnsupportedModelError: with every operation that has no sound rule.

    >>> layer = nn.Linear(2, 1, bias=False)
    >>> layer.weight.data = torch.tensor([[1.0, -3.0]])
    >>> result = certify(layer, torch.tensor([[2.0, 0.0], [1.0, 0.0]]), torch.tensor([1, 1]), 0.4)
    >>> result.is_certified.tolist(), result.is_broken.tolist()
    ([True, False], [False, True])
    """
    if plain(method) not in METHODS:
        raise ConfigurationError(f'`method` must be "intervals", "linear" or "splitting", got {method!r}.')
    (threat, ends), effort = checked_threat(norm, input_range), checked_number("effort", effort, above=0)
    network = Network(model)
    paths = CapturedPaths(network, network.capture(inputs), to_logits=True)
    verifier = Verifier(network, paths, effort)
    examples = Examples.checked(paths, network.arguments(inputs), radius, threat, ends)
    verdicts = verifier.verdicts(examples, torch.as_tensor(targets), plain(method))
    if verdicts.note is not None:
        warnings.warn(verdicts.note, stacklevel=2)
    return verdicts
