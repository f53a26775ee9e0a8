"""A bound holds for one shape of example and one value of the other arguments, so each gets its own."""

import pytest
import torch
from torch import nn

from lightning_bounds import (
    CannotMeasureError,
    certified_accuracy,
    generalization_bounds,
    log10_path_norm,
    path_norm_penalty,
)
from lightning_bounds.paths import shapes

LABELS = torch.tensor([1, 0])


class Blurred(nn.Module):
    """Steeper on long sequences, where fewer of the kernel's taps fall on the padding."""

    def __init__(self):
        super().__init__()
        self.blur = nn.Conv1d(1, 1, 9, padding=4, bias=False)
        nn.init.ones_(self.blur.weight)

    def forward(self, x, gain=None):
        score = self.blur(x).mean(-1) * (1 if gain is None else gain)
        return torch.cat([-score, score], 1)


def sequences(length):
    return torch.tensor([0.1, -0.1])[:, None, None].repeat(1, 1, length)


@pytest.mark.parametrize("radius", [0.09, 0.11, 0.2])
@pytest.mark.parametrize(
    "inputs",
    [
        [sequences(2), sequences(64), sequences(2), sequences(7)],
        [(sequences(5), gain) for gain in (None, 0.01, 50, 0.01)],
        [{"x": sequences(5), "gain": gain} for gain in (0.01, 50.0)],
    ],
)
def test_certified_accuracy_is_exact_for_a_linear_model_in_every_batch(inputs, radius):
    assert certified_accuracy(Blurred(), [(x, LABELS) for x in inputs], radius).overall == (radius < 0.1)


def test_generalization_bounds_take_the_worst_shape_in_any_order():
    short, long = (sequences(2), LABELS), (sequences(64), LABELS)
    worst = generalization_bounds(Blurred(), [long, long]).log10_loss_gap
    assert generalization_bounds(Blurred(), [short, long]).log10_loss_gap == worst
    assert generalization_bounds(Blurred(), [long, short]).log10_loss_gap == worst


def test_too_many_shapes_are_refused_and_batch_sizes_do_not_count(monkeypatch):
    monkeypatch.setattr(shapes, "MAX_SHAPES", 2)
    data = [(sequences(length)[:size], LABELS[:size]) for length in (3, 4) for size in (2, 1)]
    assert certified_accuracy(Blurred(), data, 0.05).overall == 1
    with pytest.raises(CannotMeasureError, match="in over 2 ways"):
        certified_accuracy(Blurred(), [*data, (sequences(5), LABELS)], 0.05)


def test_the_penalty_follows_a_non_tensor_argument():
    model = Blurred()
    for inputs in ((sequences(5), 1.0), (sequences(5), 30.0)):
        assert path_norm_penalty(model, inputs).expm1().log10().item() == pytest.approx(log10_path_norm(model, inputs))
