"""Class-wise bounds that take their information term as an argument, since no estimate of it suits a network."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.arguments import checked_number
from lightning_bounds.classwise.cmi_inputs import checked_count, checked_indices, checked_probabilities, group_sizes


def _nats(name: str, given: Any) -> Tensor:
    values = torch.as_tensor(given.cpu() if isinstance(given, Tensor) else given, dtype=torch.float64, device="cpu")
    if not bool((values >= 0).all()):
        raise ValueError(f"`{name}` is in nats and cannot be negative or NaN, got {float(values.min())}.")
    return values


def class_weight_cmi_bound(
    information: Any, labels: Any, *, num_classes: int | None = None, class_probabilities: Any = None
) -> Tensor:
    """A bound on each class's gap from the information in the weights W, for any loss in [0, 1].

    |gap_y| <= sum_i sqrt(2 I(W; U_i)) / n_y over the pairs that hold y, in the notation of `class_cmi_bounds`.

    Args:
        information: An upper limit on I(W; U_i) in nats, given the supersample: one number, or one per pair.
        labels: True classes, (pairs, 2).
        num_classes: The length of the result. By default, up to the largest label.
        class_probabilities: As for `class_cmi_bounds`.
    Returns: The bound of each class, or NaN for a class without examples.

    >>> class_weight_cmi_bound([0.02, 0.0], [[0, 1], [1, 1]]).round(decimals=3).tolist()
    [0.4, 0.133]
    """
    labels = checked_indices("labels", labels, ("pairs", 2)).astype(np.int64)
    probabilities = checked_probabilities("class_probabilities", class_probabilities)
    count, nats = checked_count("num_classes", num_classes, labels, probabilities), _nats("information", information)
    if nats.shape not in ((), (len(labels),)):
        raise ValueError(f"`information` must be one number or {len(labels)}, one per pair; got {tuple(nats.shape)}.")
    terms = (2 * nats).sqrt().expand(len(labels))
    left, right = torch.from_numpy(labels).T
    sums = terms.new_zeros(count).index_add(0, left, terms).index_add(0, right[left != right], terms[left != right])
    examples = np.bincount(labels.ravel(), minlength=count)
    return sums / torch.from_numpy(group_sizes("class_probabilities", examples, len(labels), probabilities))


def class_kl_bound(kl: Any, *, sigma: float = 0.5) -> Tensor:
    """A bound on each class's expected gap from a KL divergence: |expected gap_y| <= sqrt(2 sigma^2 KL).

    Args:
        kl: An upper limit on KL(P(W, X | Y = y) || P(W) P(X | Y = y)) in nats, for the weights W and a training example
            (X, Y): one number, or one per class.
        sigma: The loss must be sigma-sub-Gaussian on fresh examples of y. A loss in [a, b] has sigma = (b - a) / 2.
    Returns: The bounds, shaped like `kl`.

    >>> class_kl_bound([0.0, 0.5]).tolist()
    [0.0, 0.5]
    """
    sigma = checked_number("sigma", sigma, above=0, example="0.5 for the 0-1 loss")
    return sigma * (2 * _nats("kl", kl)).sqrt()
