import copy

import pytest
import torch
from torch import nn

from lightning_bounds import ConfigurationError, PathMagnitudePruning, path_magnitude_scores, rescale_neurons_
from tests.helpers.models import Function
from tests.oracles.random_graphs import randomised


def residual_network():
    def branch(inputs, kernel):
        return nn.Sequential(nn.Conv2d(inputs, 3, kernel, padding=kernel // 2), nn.BatchNorm2d(3))

    block = Function(lambda x, a, b: a(x) + b(x), branch(3, 3), branch(3, 1))
    layers = branch(2, 3), nn.ReLU(), block, nn.ReLU(), nn.Flatten(), nn.Linear(3 * 4 * 5, 2)
    return randomised(nn.Sequential(*layers)).double().eval(), torch.zeros(1, 2, 4, 5).double()


def plain_scores(model, x):
    """A twin with squared weights and no biases, in which each BatchNorm scales its channels to their variance."""
    twin, weights = copy.deepcopy(model), {}
    for name, module in twin.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            variance = (module.weight**2 * module.running_var / (module.running_var + module.eps)).view(-1, 1, 1)
            module.forward = lambda x, v=variance: x * (v / x.mean((0, 2, 3), keepdim=True)).nan_to_num(0, 0).detach()
        elif isinstance(module, nn.Conv2d | nn.Linear):
            weights[f"{name}.weight"], module.bias = module.weight, None
            module.weight.data.square_()
    twin(torch.ones_like(x)).sum().log().backward()
    return {name: (weight * weight.grad).detach() for name, weight in weights.items()}


@pytest.mark.parametrize("has_dead_channel", [False, True])
def test_equals_a_plain_twin(has_dead_channel):
    model, x = residual_network()
    if has_dead_channel:
        model[2].parts[0][0].weight.data[1] = 0
    scores = path_magnitude_scores(model, x, q=2, calibrated=True)
    torch.testing.assert_close(scores, plain_scores(model, x), rtol=1e-9, atol=0)


def test_rescaling_neurons_changes_no_score():
    model, x = residual_network()
    rescale_neurons_(twin := copy.deepcopy(model), x, seed=1)
    assert not torch.allclose(twin[-1].weight, model[-1].weight)
    scores = (path_magnitude_scores(net, x, q=2, calibrated=True) for net in (model, twin))
    torch.testing.assert_close(*scores, rtol=1e-9, atol=0)


def test_a_channel_that_averages_correlated_inputs_counts_as_much_as_one_that_does_not():
    model = nn.Sequential(nn.Linear(18, 2), nn.BatchNorm1d(2, momentum=1), nn.Linear(2, 1, bias=False))
    model[0].weight.data, model[2].weight.data = torch.eye(2).repeat_interleave(9, 1), torch.ones(1, 2)
    model[0].bias.data.zero_()
    model(x := torch.cat([torch.randn(4000, 1).expand(-1, 9), torch.randn(4000, 9)], 1))
    plain, calibrated = (path_magnitude_scores(model, x, q=2, calibrated=own)["2.weight"][0] for own in (False, True))
    assert plain.tolist() == pytest.approx([0.1, 0.9], abs=0.02)
    assert calibrated.tolist() == pytest.approx([0.5, 0.5], abs=1e-5)


def test_without_batch_norm_or_biases_it_changes_nothing():
    model, x = nn.Sequential(nn.Linear(3, 4, bias=False), nn.ReLU(), nn.Linear(4, 2, bias=False)), torch.zeros(1, 3)
    torch.testing.assert_close(*(path_magnitude_scores(model, x, q=2, calibrated=own) for own in (False, True)))


def test_it_needs_squares_and_a_flag():
    with pytest.raises(ConfigurationError, match="needs `q=2`"):
        path_magnitude_scores(*residual_network(), calibrated=True)
    with pytest.raises(ConfigurationError, match="needs `q=2`"):
        PathMagnitudePruning(calibrated=True)
    with pytest.raises(ConfigurationError, match="True or False"):
        PathMagnitudePruning(q=2, calibrated="no")
