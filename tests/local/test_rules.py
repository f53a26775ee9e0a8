"""Every rule, against a dense grid over the region of a network with two inputs."""

import pytest
import torch
from torch import nn

from lightning_bounds import log10_local_lipschitz_bound
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.local.ascent import Dual, ascend
from lightning_bounds.local.examples import Examples
from lightning_bounds.local.lipschitz import local_bounds
from lightning_bounds.local.network import LayeredNetwork, plain_arithmetic
from lightning_bounds.local.passes import Objective
from lightning_bounds.local.tightening import tightened
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.robustness.threat import Threat
from tests.helpers.models import Function
from tests.helpers.operators import OPERATIONS, as_model

RADII = torch.tensor([0.0, 0.003, 0.1, 0.5, 3.0], dtype=torch.float64)
CASES = {
    **OPERATIONS,
    "relu, then overlapping pool": lambda x: nn.functional.max_pool1d(x.relu(), 3, 1, 1),
    "dilated pool, then relu": lambda x: nn.functional.max_pool2d(x[:, None], 2, 1, 1, (1, 2), ceil_mode=True).relu(),
    "residual": lambda x: (x.relu() - x.flip(2)).tanh() + x.relu().flip(1),
    "convolution": nn.Sequential(nn.Conv1d(2, 4, 2, 2, 1, groups=2), nn.BatchNorm1d(4), nn.ReLU(), nn.Conv1d(4, 2, 2)),
    "transposed convolution": nn.ConvTranspose1d(2, 2, 3, 2),
    "squeezed": lambda x: x.sum(1).squeeze().softmax(1),
}


def on_two_inputs(operation, dtype):
    """Two inputs, spread over the operation's eight, and mixed again behind it."""
    spread, operation = nn.Linear(2, 8).double(), as_model(operation)
    nn.init.normal_(spread.weight)
    width = operation(torch.zeros(2, 2, 4, dtype=torch.float64))[0].numel()

    def forward(x, spread, operation, mix):
        return mix(operation(spread(x).view(-1, 2, 4)).reshape(len(x), -1))

    return Function(forward, spread, operation, nn.Linear(width, 2)).to(dtype).eval()


def grid_around(centres, norm, points=17):
    offsets = torch.cartesian_prod(*[torch.linspace(-1, 1, points, dtype=torch.float64)] * 2)
    offsets = offsets / offsets.norm(dim=1, keepdim=True).clamp(min=1) if norm == "l2" else offsets
    return (centres[:, None] + RADII[:, None, None] * offsets).clamp(-2, 2).to(centres.dtype)


def check_against_grid(model, norm, dtype, work):
    centres = (2 * torch.rand(len(RADII), 2) - 1).to(dtype)
    grid = grid_around(centres, norm).requires_grad_()
    values = model(grid.flatten(0, 1)).view(*grid.shape[:2], 2)
    least = torch.cat([values, -values], 2).amin(1).detach()
    paths = CapturedPaths(Network(model), Network(model).capture(centres))
    examples = Examples.checked(paths, Arguments.of(centres), RADII, Threat(norm, (-2, 2), None, None))
    with plain_arithmetic(paths):
        network = LayeredNetwork(paths, work, {})
        entries = torch.tensor([0, 1, 0, 1]).view(1, 4, 1).expand(len(RADII), -1, -1)
        signs = torch.tensor([1, 1, -1, -1], dtype=work).view(1, 4, 1).expand_as(entries)
        objective = Objective(network.output, entries, signs)
        by_intervals = network.lower_bounds(objective, network.intervals(examples.given(network)), by_intervals=True)
        state = tightened(network, examples.given(network), 1e9)
        linear = network.lower_bounds(objective, state)
        dual = Dual.initial(network, network.output, state)
        optimised = ascend(network, objective.take(slice(None), slice(1)), state, dual, 3)[0]
    for bounds, truth in ((by_intervals, least), (linear, least), (optimised[:, None], least[:, :1])):
        assert (bounds <= truth).all()
        # Without a radius only rounding is left, so no rule passes by giving up.
        assert ((truth - bounds)[0] < 0.05 * (1 + truth[0].abs())).all()
    return paths, examples, grid, values


# Pools and paddings in one and three dimensions go through the same rules as in two.
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n[-1] in "13")) for n in CASES])
def test_bounds_hold_on_a_grid(name):
    model = on_two_inputs(CASES[name], torch.float64)
    paths, examples, grid, values = check_against_grid(model, "linf", torch.float64, torch.float64)
    if name != "more rearranging":  # Its `detach` hides the slope from autograd.
        rows = (
            torch.autograd.grad((values[..., 0] + s * values[..., 1]).sum(), grid, retain_graph=True) for s in (1, -1)
        )
        slopes = torch.stack([row.abs().sum(2) for (row,) in rows]).amax((0, 2))
        bounds = local_bounds(paths, examples)
        assert (10**bounds >= slopes).all()
        assert (bounds < torch.inf).all()


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", CASES)
def test_bounds_hold_in_float32(name, norm):
    check_against_grid(on_two_inputs(CASES[name], torch.float64), norm, torch.float64, torch.float32)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", ["convolution", "residual", "relu, then overlapping pool"])
def test_bounds_hold_for_a_float32_model(name, norm):
    check_against_grid(on_two_inputs(CASES[name], torch.float32), norm, torch.float32, torch.float32)


def test_local_lipschitz_bound_is_exact_where_no_gate_is_open():
    model = nn.Sequential(nn.Linear(5, 9), nn.ReLU(), nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 4)).double()
    x = torch.randn(6, 5, dtype=torch.float64)
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0], dtype=torch.float64)] * 4)
    exact = (signs @ torch.vmap(torch.func.jacrev(model))(x)).abs().sum(2).amax(1)
    torch.testing.assert_close(10 ** log10_local_lipschitz_bound(model, x, 1e-9), exact.detach(), rtol=1e-6, atol=0)
