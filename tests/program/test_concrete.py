"""The program, run on ordinary tensors, is the model: in its values, its gradients and its reverse sweep."""

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

from lightning_bounds import UnsupportedModelError, log10_path_norm
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments
from lightning_bounds.program import steps
from lightning_bounds.program.concrete import Concrete, run_batch
from lightning_bounds.program.lowering import RULES, lower
from tests.helpers.models import Function
from tests.helpers.operators import OPERATIONS, as_model
from tests.oracles.random_graphs import random_network, randomised

# A few operators run under `vmap` as a loop over the examples, which torch points out.
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
# These two cast to float32 or use a constant of that precision.
TOLERANCES = {"arithmetic": 1e-5, "hardsigmoid": 1e-6}


def program_of(model, *inputs):
    graph = Network(model).capture(inputs)
    return graph, lower(graph)


def assert_program_equals_model(model, *inputs, tolerance=1e-9, gradients=True):
    graph, program = program_of(model, *inputs)
    moving = [x.requires_grad_() for x in inputs if x.is_floating_point()] + list(model.parameters())
    expected = model(*inputs)
    (found,) = run_batch(graph, program, Arguments(inputs, {}), torch.float64)
    assert found.shape == (len(expected), 1, *expected.shape[1:])
    torch.testing.assert_close(found[:, 0], expected, rtol=tolerance, atol=tolerance)
    if gradients:
        direction = torch.randn_like(expected)
        pair = (torch.autograd.grad(y, moving, direction, materialize_grads=True) for y in (found[:, 0], expected))
        torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance)


def assert_sweep_equals_autograd(model, x):
    graph, program = program_of(model, x)
    domain, values = Concrete(graph.given(), x.dtype), {}
    (output,) = program.run(domain, lambda step, value, _: values.setdefault(step, value))
    direction = torch.randn_like(output)

    def pull_back(step, coefficients):
        operands = [values[operand] for operand in step.operands]
        if isinstance(step, steps.Affine | steps.Add | steps.Move | steps.Linear | steps.Total):
            operands = [torch.zeros_like(operand) for operand in operands]
        return domain.pull_back(step, coefficients, operands)

    arrived = program.run_backward({program.outputs[0]: direction}, pull_back)
    (found,) = (coefficients for step, coefficients in arrived.items() if isinstance(step, steps.Source))
    (expected,) = torch.autograd.grad(model(x.requires_grad_()), x, direction)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operator(name):
    # The model's own gradient stops at a `detach`, and the program's does not.
    model, has_gradient = as_model(OPERATIONS[name]), name != "more rearranging"
    x = torch.randn(6, 2, 4).double() * torch.logspace(-1.5, 1.5, 6).double().view(-1, 1, 1)
    assert_program_equals_model(model, x.clone(), tolerance=TOLERANCES.get(name, 1e-9), gradients=has_gradient)
    if has_gradient:
        assert_sweep_equals_autograd(model, x[3:4].clone())


def test_every_rule_and_every_primitive_has_a_case():
    x = torch.zeros(1, 2, 4).double()
    programs = [program_of(as_model(operation), x)[1] for operation in OPERATIONS.values()]
    used = [step for program in programs for step in program.steps]
    built_in = {name for name, rule in RULES.items() if rule.__module__.startswith("lightning_bounds.")}
    # A cast makes no step of its own; the case "arithmetic" has two.
    assert built_in - {step.operator for step in used} == {"aten._to_copy"}
    kinds = {kind for kind in vars(steps).values() if isinstance(kind, type) and issubclass(kind, steps.Step)}
    missing = {kind for kind in kinds if not kind.__subclasses__()} - set(map(type, used))
    # Select and Average need a second input, and have their own tests. The others have no exact value.
    assert missing == {steps.Select, steps.Average, steps.LipschitzMap, steps.Unsupported}


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    model, x = random_network(seed)
    assert_program_equals_model(model, torch.randn(3, *x.shape[1:]).double(), tolerance=1e-6)
    assert_sweep_equals_autograd(model, x)


def test_a_small_resnet(device):
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3)
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(64, 3)
    model, x = randomised(model).double().eval().to(device), torch.randn(3, 3, 20, 20, device=device).double()
    assert_program_equals_model(model, x.clone(), tolerance=1e-6)
    assert_sweep_equals_autograd(model, x[:1].clone())


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)

    def forward(self, tokens, is_padding):
        x = self.layer(self.table(tokens), torch.ones(5, 5).bool().triu(1), is_padding)
        x = x + functional.scaled_dot_product_attention(x, x, x, attn_mask=~is_padding[:, None])
        return self.head(torch.where(is_padding[..., None], 0.5 - x, x * (tokens > 2)[..., None]).mean(1))


def test_a_transformer_on_tokens_with_masks_that_differ_between_examples(device):
    is_padding = torch.arange(5) >= torch.tensor([[5], [2], [4]])
    with torch.device(device):
        model = randomised(Transformer()).double().eval()
        assert_program_equals_model(model, torch.randint(7, (3, 5)), is_padding.to(device))


class WithMask(nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def forward(self, x, mask):
        return torch.where(self.condition(mask), x, -2 * x)


@pytest.mark.filterwarnings("ignore:where received a uint8 condition")
@pytest.mark.parametrize(
    "condition",
    [lambda mask: 3 * mask.byte(), lambda mask: torch.ones(mask.shape).bool().bitwise_and_(mask)],
)
def test_masks_of_bytes_and_masks_that_are_made_in_place(condition):
    inputs = torch.randn(3, 4).double(), torch.rand(3, 4) > 0.5
    assert 10 ** log10_path_norm(WithMask(condition), inputs) == pytest.approx(4 * 3)
    assert_program_equals_model(WithMask(condition), *inputs)


def test_gradients_pass_a_detach():
    model, x = Function(lambda x: 3 * x.detach().sin()), torch.randn(4, 2, requires_grad=True)
    (found,) = run_batch(*program_of(model, x), Arguments((x,), {}), torch.float32)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x)[0], 3 * x.cos())


def test_a_model_that_was_captured_on_two_examples_and_an_input_that_all_share():
    class Squeezing(nn.Module):
        def forward(self, x, shift):
            return (x.squeeze() - shift).softmax(1)

    inputs = torch.randn(5, 1, 3), torch.randn(3)
    (found,) = run_batch(*program_of(Squeezing(), *inputs), Arguments(inputs, {}), torch.float32)
    torch.testing.assert_close(found, Squeezing()(*inputs)[:, None].expand(5, 2, 3))


def test_other_shapes_and_operators_without_a_rule_are_refused():
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match=r"shapes \[\(2, 1\)\], but were captured as \[\(1, 3\)\]"):
        run_batch(*program_of(nn.ReLU(), x), Arguments((x[:, :1],), {}), x.dtype)
    with pytest.raises(UnsupportedModelError, match=r"aten\.exp"):
        run_batch(*program_of(Function(torch.exp), x), Arguments((x,), {}), x.dtype)
