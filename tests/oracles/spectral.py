"""Slopes from l2 to l2 that a model attains, from whole Jacobians."""

import torch


def flat_outputs(model, x):
    outputs = model(x)
    return torch.cat([part.flatten() for part in (outputs if isinstance(outputs, tuple) else (outputs,))])


def jacobians(model, example, count=6):
    """At points of many sizes around 0, which open and close different gates."""
    sizes = torch.logspace(-2, 1.5, count).tolist()
    points = (size * (torch.randn_like(example) + torch.randn(()).item()) for size in sizes)
    found = [torch.autograd.functional.jacobian(lambda x: flat_outputs(model, x), x, vectorize=True) for x in points]
    return torch.stack(found).flatten(2)


def steepest_jacobian(model, example, count=6):
    return torch.linalg.matrix_norm(jacobians(model, example, count), 2).max().item()


class FreeGate(torch.nn.Module):
    """Stands for an activation: each entry is multiplied by `low` or `high`, whatever the input."""

    def __init__(self, low, high):
        super().__init__()
        self.low, self.high, self.slopes = low, high, None

    def forward(self, x):
        if self.slopes is None:
            self.slopes = torch.full_like(x, self.high).requires_grad_()
        return x * self.slopes


def steepest_over_gates(model, example, rounds=4):
    """The largest spectral norm found by flipping the `FreeGate`s of an otherwise affine model."""
    gates, steepest = [module for module in model.modules() if isinstance(module, FreeGate)], 0.0
    model(example)
    for _ in range(rounds):
        jacobian = torch.func.jacrev(lambda x: flat_outputs(model, x))(example)
        norm = torch.linalg.matrix_norm(jacobian.flatten(1), 2)
        steepest = max(steepest, norm.item())
        for gate, ascent in zip(gates, torch.autograd.grad(norm, [gate.slopes for gate in gates]), strict=True):
            gate.slopes = torch.full_like(ascent, gate.low).masked_fill(ascent > 0, gate.high).requires_grad_()
    return steepest
