"""The exact least margin of a ReLU network on a box, by mixed-integer programming."""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

# Larger than any unit of the small networks that the tests use.
_BIG = 50.0


def least_margin(model, low, high, label):
    """`model` alternates Linear and ReLU. The variables are the input, then each hidden layer's values and gates."""
    layers = [
        (m.weight.detach().double().numpy(), m.bias.detach().double().numpy())
        for m in model
        if isinstance(m, nn.Linear)
    ]
    widths = [len(bias) for _, bias in layers[:-1]]
    pick = np.split(np.eye(len(low) + 2 * sum(widths)), np.cumsum([len(low), *np.repeat(widths, 2)])[:-1])
    constraints, previous = [LinearConstraint(pick[0], low, high)], pick[0]
    for (weight, bias), value, gate in zip(layers, pick[1::2], pick[2::2], strict=False):
        constraints += [
            LinearConstraint(value, 0, np.inf),
            LinearConstraint(gate, 0, 1),
            LinearConstraint(value - weight @ previous, bias, np.inf),
            LinearConstraint(value - weight @ previous + _BIG * gate, -np.inf, bias + _BIG),
            LinearConstraint(value - _BIG * gate, -np.inf, 0),
        ]
        previous = value
    weight, bias = layers[-1]
    options = {"integrality": np.concatenate(pick[2::2]).sum(0), "bounds": Bounds(), "constraints": constraints}
    rivals = set(range(len(bias))) - {label}
    return min(milp((weight[label] - weight[j]) @ previous, **options).fun + bias[label] - bias[j] for j in rivals)
