"""The supersample bounds, one group and one pair at a time."""

import math

import numpy as np
import torch
from sklearn.metrics import mutual_info_score


def _term(values, bits):
    return math.sqrt(2 * mutual_info_score([str(value) for value in values], bits))


def one_group(predictions, losses, members, masks):
    """(gap, delta-CMI, e-CMI, f-CMI, training loss) of the examples marked in `members` (pairs, 2)."""
    runs, sums = range(len(masks)), np.zeros(5)
    for i, (first, second) in enumerate(members.tolist()):
        if first or second:
            bits, loss = masks[:, i].tolist(), losses[:, i].int().tolist()
            differences = [first * loss[r][0] - second * loss[r][1] for r in runs]
            sums += [
                np.mean([(2 * bits[r] - 1) * differences[r] for r in runs]),
                _term(differences, bits),
                _term(loss, bits),
                _term(predictions[:, i].tolist(), bits),
                np.mean([(first, second)[bits[r]] * loss[r][bits[r]] for r in runs]),
            ]
    return sums / (int(members.sum()) / 2) if members.any() else np.full(5, math.nan)


def by_group(predictions, labels, masks, groups, count):
    return np.stack([one_group(predictions, predictions != labels, groups == g, masks) for g in range(count)], 1)


def by_rate(predictions, members_of, success_of, masks, count):
    """Training minus held-out rate of successes, such as recall. The other rows are those of the failures."""
    rows, is_trained = [], masks[..., None].numpy() == np.arange(2)
    for c in range(count):
        members, failures = members_of(c).numpy(), (~success_of(c)).numpy()
        train, held_out = (
            1 - (failures & members & side).sum() / len(masks) / (members.sum() / 2)
            for side in (is_trained, ~is_trained)
        )
        rows.append([train - held_out, *one_group(predictions, ~success_of(c), members_of(c), masks)[1:4], 1 - train])
    return np.array(rows).T


def made_up(runs=9, pairs=14, classes=3, errors=(0.2, 0.6)):
    """Predictions, labels and masks of a learner that guesses at these rates on its own and on other examples."""
    labels, masks = torch.randint(classes, (pairs, 2)), torch.randint(2, (runs, pairs))
    guesses = torch.rand(runs, pairs, 2) < torch.where(masks[..., None] == torch.arange(2), *errors)
    return torch.where(guesses, torch.randint(classes + 1, guesses.shape), labels), labels, masks
