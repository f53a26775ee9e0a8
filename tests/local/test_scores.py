"""A single score decides between two classes, whichever way the model writes its sigmoid."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_bounds import CannotMeasureError, certified_loss, certified_radii, certify, projected_gradient_attack
from tests.helpers.models import Function, with_ones

X, LABELS = torch.tensor([[1.0], [-0.5], [-1.5], [-3.0]]), torch.tensor([1, 1, 0, 0])  # The logit is x + 1.
LOGITS = {
    "column": lambda z: z.sigmoid()[:, 0],
    "slice": lambda z: z.sigmoid()[:, :1],
    "in place": lambda z: z.sigmoid_(),
    "keyword": lambda z: torch.sigmoid(input=z),
    "expit": lambda z: torch.special.expit(z).log(),
    "centred": lambda z: z.sigmoid() - 0.5,
}
PROBABILITIES = {
    "clamped": lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6),
    "complement": lambda z: 1 - (-z).sigmoid(),
    "one of two": lambda z: torch.cat([-z, z], 1).softmax(1)[:, 1],
    "logarithm of one of two": lambda z: torch.cat([-z, z], 1).log_softmax(1)[:, 1],
    "ensemble": lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2,
    "mean": lambda z: torch.cat([z, 2 * z, 3 * z], 1).sigmoid().mean(1),
    "hard": functional.hardsigmoid,
}


def ending_in(ending):
    return Function(lambda x, layer: ending(layer(x)), with_ones(nn.Linear(1, 1)))


@pytest.mark.parametrize("name", LOGITS)
def test_the_class_changes_where_the_logit_is_0(name):
    model = ending_in(LOGITS[name])
    result = certify(model, X, LABELS, 1.0)
    assert result.is_certified.tolist() == (~result.is_broken).tolist() == [True, False, False, True]
    assert torch.equal(projected_gradient_attack(model, X, LABELS, epsilon=1.0).is_robust, result.is_certified)
    radii = certified_radii(model, X, LABELS)
    assert ((radii > 0.4) & (radii <= (X[:, 0] + 1).abs())).all()


@pytest.mark.parametrize("name", PROBABILITIES)
def test_a_probability_is_not_taken_for_a_logit(name):
    model = ending_in(PROBABILITIES[name])
    for function in (certify, certified_loss, lambda *given: certified_radii(*given[:3], input_bound=4.0)):
        with pytest.raises(CannotMeasureError, match="is a probability"):
            function(model, X, LABELS, 1.0)
