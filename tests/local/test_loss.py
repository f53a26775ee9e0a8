import torch
from torch import nn
from torch.nn import functional

from lightning_bounds import certified_loss, certify
from tests.helpers.models import ResidualNet


def by_hand(model, x, labels, radius):
    first, last = model[0], model[2]
    low, high = (x - radius).clamp(0, 1), (x + radius).clamp(0, 1)
    centre, spread = first((low + high) / 2), (high - low) / 2 @ first.weight.abs().T
    low, high = (centre - spread).relu()[:, None], (centre + spread).relu()[:, None]
    weight, bias = last.weight - last.weight[labels, None], last.bias - last.bias[labels, None]
    return functional.cross_entropy(torch.maximum(weight * low, weight * high).sum(2) + bias, labels)


def test_it_is_the_cross_entropy_of_the_interval_margins_for_the_current_weights():
    model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 4), nn.LogSoftmax(1)).double()
    x, labels = torch.rand(9, 5, dtype=torch.float64), torch.randint(4, (9,))
    with torch.inference_mode():
        certified_loss(model, x, labels, 0.1)
    for _ in range(2):
        losses = certified_loss(model, x, labels, 0.2, input_range=(0, 1)), by_hand(model, x, labels, 0.2)
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
        model[0].weight.data.normal_()


def test_it_is_the_plain_loss_at_radius_0_and_above_every_loss_within_a_radius():
    model, x, labels = ResidualNet(3).eval(), torch.rand(4, 1, 6, 6), torch.randint(3, (4,))
    plain = functional.cross_entropy(model(x), labels)
    torch.testing.assert_close(certified_loss(model, x, labels, 0.0), plain)
    corners = x + 0.1 * torch.randn(200, *x.shape).sign()
    worst = functional.cross_entropy(model(corners.flatten(0, 1)), labels.repeat(200), reduction="none").view(200, 4)
    assert certified_loss(model, x, labels, 0.1) >= worst.amax(0).mean() > plain


def test_one_logit_gets_the_binary_cross_entropy():
    model, x, labels = nn.Linear(3, 1), torch.randn(6, 3), torch.randint(2, (6, 1)).float()
    worst = model(x) - (2 * labels - 1) * 0.1 * model.weight.abs().sum()
    expected = functional.binary_cross_entropy_with_logits(worst, labels)
    torch.testing.assert_close(certified_loss(model, x, labels, 0.1), expected)


def test_training_on_it_gives_a_certificate():
    labels = torch.randint(2, (64,))
    x = torch.cat([labels[:, None] + 0.1 * torch.randn(64, 1), 0.3 * labels[:, None].expand(-1, 30)], 1)
    model = nn.Sequential(nn.Linear(31, 8), nn.GELU(), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(60):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = certified_loss(model, x, labels, 0.2 * min(1, step / 20))
        loss.backward()
        optimizer.step()
    assert certify(model, x, labels, 0.2).is_certified.float().mean() > 0.9
