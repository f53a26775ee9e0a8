"""The loss of always predicting the mean target, against which a regression's loss is judged."""

from typing import Any

import torch
from torch import Tensor

from lightning_bounds.discovery.call import ModelCall, replay
from lightning_bounds.engine.splits import Probe
from lightning_bounds.graph.inputs import cloned, example_count


def loss_of_the_mean(call: ModelCall, probe: Probe) -> float | None:
    """The step's mean loss on the probe if each output were its mean target. Call this inside `evaluating`.

    Targets of varying shape share one mean. None where the loss does not compare predictions with targets.
    """
    loss = call.require_loss()
    if loss.compared is None:
        return None
    predictions = loss.compared[0]
    sums: dict[int, tuple[Tensor, int]] = {}  # By the size of an example's target.
    losses: list[Tensor] = []

    def rows_of(batch: Any) -> tuple[Tensor, Tensor]:
        targets = call.targets_of(cloned(batch))
        assert targets is not None
        return targets, targets.reshape(example_count(batch), -1).float()

    def add_targets(batch: Any) -> None:
        rows = rows_of(batch)[1]
        total, count = sums.get(rows.shape[1], (0, 0))
        sums[rows.shape[1]] = total + rows.sum(0), count + len(rows)

    def add_losses(batch: Any) -> None:
        targets, rows = rows_of(batch)
        guesses = mean.expand_as(rows).reshape(targets.shape)
        losses.append(replay([loss.losses], {loss.batch: batch, predictions: guesses})[0])

    probe.visit(add_targets)
    if not sums:
        return None
    if len(sums) == 1:
        mean = torch.div(*next(iter(sums.values())))
    else:
        entries = sum(size * count for size, (_, count) in sums.items())
        mean = torch.stack([total.sum() for total, _ in sums.values()]).sum() / entries
    probe.visit(add_losses)
    return float(torch.cat(losses).mean())
