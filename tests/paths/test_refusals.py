import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_bounds import CannotMeasureError, UnsupportedModelError, log10_lipschitz_bound, log10_path_norm
from tests.helpers.models import Function


def test_one_error_lists_every_operation_with_its_module():
    model = nn.Sequential(
        nn.Linear(4, 4),
        nn.Sequential(nn.LayerNorm(4), nn.Hardshrink()),
        Function(torch.exp),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.Softmax(1),
    )
    with pytest.raises(UnsupportedModelError) as caught:
        log10_path_norm(model, torch.randn(2, 4))
    listed = {(operation.operator, operation.module) for operation in caught.value.operations}
    expected = {"layer_norm": "1.0", "hardshrink": "1.1", "exp": "2", "batch_norm": "3", "softmax": "4"}
    assert listed >= {(f"aten.{name}", path) for name, path in expected.items()}
    assert all(f"{name} in {path}" in str(caught.value) for name, path in expected.items())
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def hidden_from_the_dispatcher(x):
    y = torch.empty_like(x)
    with torch._C._DisableTorchDispatch():
        y.copy_(100 * x)
    return y + x


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x * 2 if x.sum() > 0 else x, "data-dependent"),
        (lambda x: x / (1 + x.abs().max().item()), "data-dependent"),
        (lambda x: x + torch.from_numpy(x.numpy() * 100), "Tensor.numpy"),
        (lambda x: x + torch.tensor(x.tolist()), "Tensor.tolist"),
        (lambda x: functional.dropout(x, 0.5), "random in eval mode"),
        (lambda x: x + torch.randn_like(x), "random in eval mode"),
        (lambda x: x - x.mean(0), "rest of its batch"),
        (lambda x: x.long().float(), "torch.int64"),
        (lambda x: x.view(torch.int32).view(torch.float32), "aten.view"),
        (lambda x: torch.where(x > 0, x, 1.0), "aten.where"),
        (lambda x: x * (x > 1), "aten.gt"),
        (lambda x: x.gather(1, x.argsort(1)), "aten.gather"),
        (lambda x: x / (x.abs() + 1), "divides"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "rounds"),
        (lambda x: functional.threshold(x, 1, 5), "jumps"),
        (lambda x: functional.softplus(x, threshold=1), "jumps"),
        (lambda x: functional.celu(x, -1.0), "exponentially"),
        (lambda x: functional.layer_norm(x, (4,), eps=0.0), "eps is 0"),
        (lambda x: 2**x, "aten.pow"),
        (hidden_from_the_dispatcher, "do not reproduce"),
    ],
)
def test_refused_by_name_even_on_a_box(function, named):
    state = torch.get_rng_state()
    with pytest.raises(UnsupportedModelError, match=named):
        log10_lipschitz_bound(Function(function), torch.ones(2, 4), input_bound=1.0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "model", [Function(lambda x: x * x.sigmoid()), nn.LayerNorm(4), nn.Softmax(1), nn.GroupNorm(2, 4)]
)
def test_what_needs_a_box_says_so(model):
    with pytest.raises(UnsupportedModelError, match="input_bound"):
        log10_lipschitz_bound(model, torch.ones(1, 4))
    with pytest.raises(UnsupportedModelError, match="no path-norm"):
        log10_path_norm(model, torch.ones(1, 4))


def test_an_operation_that_no_output_needs_is_no_obstacle():
    assert log10_path_norm(Function(lambda x: (x.exp(), x)[1]), torch.ones(1, 10)) == pytest.approx(1)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.weight"])
@pytest.mark.parametrize("function", [log10_path_norm, log10_lipschitz_bound])
def test_a_weight_that_is_not_finite_is_named(function, name, value):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.get_parameter(name).data.view(-1)[0] = value
    with pytest.raises(CannotMeasureError, match=f"`{name}` contains NaN or infinity"):
        function(model, torch.ones(1, 3))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (torch.ones(1, 3), {"q": 0}, "`q` must be"),
        (torch.ones(1, 3), {"q": float("inf")}, "`q` must be"),
        (torch.ones(3), {}, "first dimension must count examples"),
        (torch.ones(0, 3), {}, "at least one example"),
        ((1, 3), {}, "at least one example"),
    ],
)
def test_bad_arguments_name_the_fix(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        log10_path_norm(nn.Linear(3, 1), arguments, **options)
