"""The exact adversarial risk of a linear classifier."""

import numpy as np
import torch
from scipy.optimize import brentq


def _largest_gain(slope, low, high, epsilon, norm):
    """The maximum of `slope . offset` over the offsets in the ball with `low <= offset <= high`."""
    if norm == "linf":
        return slope @ np.clip(epsilon * np.sign(slope), low, high)

    def along(t):  # By Lagrange, the best offset is one of these.
        return np.clip(t * slope, low, high)

    if np.linalg.norm(along(1e9)) <= epsilon:
        return slope @ along(1e9)
    return slope @ along(brentq(lambda t: np.linalg.norm(along(t)) - epsilon, 0, 1e9, maxiter=500))


def linear_worst_margins(weight, bias, inputs, labels, epsilon, norm="linf", input_range=(-np.inf, np.inf)):
    """The least lead of each example's class over another, anywhere in its region."""
    weight, bias, inputs = (tensor.detach().cpu().double().numpy() for tensor in (weight, bias, inputs.flatten(1)))
    if len(weight) == 1:
        weight, bias = np.concatenate([0 * weight, weight]), np.concatenate([0 * bias, bias])
    margins = []
    for x, label in zip(inputs, labels.tolist(), strict=True):
        logits, room = weight @ x + bias, (input_range[0] - x, input_range[1] - x)
        rivals = (rival for rival in range(len(weight)) if rival != label)
        margins.append(
            min(
                logits[label] - logits[c] - _largest_gain(weight[c] - weight[label], *room, epsilon, norm)
                for c in rivals
            )
        )
    return torch.tensor(margins)


def expected_risks(margins_of, train, validation, epsilon):
    """The values that the monitor should log, from `margins_of(inputs, labels, epsilon)`."""
    values = {}
    for kind, radius in (("", epsilon), ("natural_", 0.0)):
        sides = [((margins_of(*split[:], radius) <= 0).double(), split[:][1]) for split in (train, validation)]
        risks = {"robust/{}": [float(errors.mean()) for errors, _ in sides]}
        for label in validation[:][1].unique().tolist():
            risks[f"robust_{{}}/{label}"] = [float(errors[labels == label].mean()) for errors, labels in sides]
        for key, (seen, unseen) in risks.items():
            named = {"train_risk": seen, "validation_risk": unseen, "gap": unseen - seen}
            values.update({key.format(kind + name): value for name, value in named.items()})
    return values
