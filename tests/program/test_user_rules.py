"""Rules that users register: inexact unless they say more, and good for path bounds either way."""

import pytest
import torch

from lightning_bounds import UnsupportedModelError, log10_lipschitz_bound, log10_path_norm, register_rule
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.program.concrete import run_batch
from lightning_bounds.program.lowering import lower
from tests.helpers.models import Function

X = torch.tensor([[0.3, -2.0]])
MATRIX = torch.tensor([[1.0, -2.0], [3.0, 0.5]])


def model_of(name, function):
    """A model that is one new operator."""
    operator = torch.library.custom_op(f"tests::{name}", function, mutates_args=(), schema="(Tensor x) -> Tensor")
    return operator, Function(lambda x: operator(x))


def run_program(model):
    graph = Network(model).capture(X)
    return run_batch(graph, lower(graph), Arguments((X,), {}), X.dtype)[0][:, 0]


def norm_and_bound(model):
    return 10 ** log10_path_norm(model, X), 10 ** log10_lipschitz_bound(model, X)


@pytest.mark.parametrize("exact", [False, True])
def test_a_function_known_by_its_lipschitz_constant_has_only_path_bounds(exact):
    wave, model = model_of(f"wave_{exact}", lambda x: -torch.cos(5 * x))
    with pytest.raises(UnsupportedModelError, match=r"tests\.wave.*no rule"):
        log10_path_norm(model, X)
    register_rule(wave, exact=exact)(lambda op: op.pointwise(op["x"], lipschitz=5.0, at_zero=-1.0, largest=1.0))
    assert norm_and_bound(model) == pytest.approx((12, 10))
    with pytest.raises(UnsupportedModelError, match=r"tests\.wave.*only magnitudes"):
        run_program(model)


def test_a_rule_that_calls_a_difference_a_sum_keeps_its_path_bounds_and_is_not_run():
    mixer, model = model_of("mixer", lambda x: (x @ MATRIX - (2 * x.flip(1) + 1)).cumsum(1) * -3)

    @register_rule(mixer)
    def rule(op):
        flipped = op.affine(op.move(lambda x: x.flip(1), op["x"]), scale=2.0, shift=1.0)
        difference = op.add(op.bilinear(torch.matmul, op["x"], MATRIX), flipped)
        return op.multiply(op.total(lambda x: x.cumsum(1), difference), 3.0)

    assert norm_and_bound(model) == pytest.approx((3 * (2 * 7 + 5.5), 3 * (2 * 6 + 4.5)))
    with pytest.raises(UnsupportedModelError, match=r"tests\.mixer in \(Function\): .*`exact`"):
        run_program(model)


def test_an_exact_rule_serves_both():
    ripple, model = model_of("ripple", lambda x: x - torch.sin(5 * x))
    register_rule(ripple, exact=True)(lambda op: op.subtract(op["x"], op.activation(op.multiply(op["x"], 5), "sin")))
    assert norm_and_bound(model) == pytest.approx((12, 12))
    torch.testing.assert_close(run_program(model), model(X))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="already has a rule"):
        register_rule(torch.ops.aten.relu)(lambda op: op["self"])
    with pytest.raises(TypeError, match="custom_op"):
        register_rule(torch.relu)
    misspelt, model = model_of("misspelt", torch.sin)
    register_rule(misspelt)(lambda op: op.activation(op["x"], "sine"))
    with pytest.raises(ValueError, match=r"no activation named 'sine'.*'sin'"):
        log10_path_norm(model, X)
