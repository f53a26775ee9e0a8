"""Checks that an example's scores depend on that example's input alone, as any bound on the true error assumes.

Call the functions that run the model inside `Measurement.evaluating`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import (
    Place,
    cloned,
    example_count,
    map_leaves,
    placed_tensors,
    take_examples,
    tensor_at,
)


def differ(first: Tensor, second: Tensor, *, up_to_scale: bool = False) -> bool:
    """Beyond what another device or kernel would change. No shift of an example's scores changes its class."""
    if first.shape != second.shape:
        return True
    tolerance = 0.05 if min(first.itemsize, second.itemsize) < 4 else 3e-3
    sides = [side.cpu().double().reshape(len(side), -1) for side in (first, second)]
    if up_to_scale:
        sides = [side - side.mean(1, keepdim=True) if side.shape[1] > 1 else side for side in sides]
        sides = [nn.functional.normalize(side.flatten(), dim=0) for side in sides]
    return not bool((sides[0] - sides[1]).norm() <= tolerance * sides[0].norm())


def _any_differ(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    # A class that is masked out has an infinite score.
    sides = (torch.cat(side).nan_to_num(0.0, 0.0, 0.0) for side in zip(*pairs, strict=True))
    return bool(pairs) and differ(*sides)


def _in_other_company(call: ModelCall, batch: Any, size: int) -> tuple[Tensor, Tensor] | None:
    """The first example's scores, and those when it takes the place of all the others too."""
    if example_count(batch) != size or size < 2:
        return None
    alone = call.scores_of(cloned(take_examples(batch, [0] * size)))[0]
    among = call.scores_of(cloned(batch))[0]
    return (among[:1].cpu(), alone[:1].cpu()) if len(among) == len(alone) == size else None


def _twice(call: ModelCall, batch: Any) -> tuple[Tensor, Tensor]:
    first, second = (call.scores_of(cloned(batch))[0].reshape(-1, 1).cpu() for _ in range(2))
    return first, second


def _places_of_labels(call: ModelCall, batch: Any) -> set[Place]:
    found = call.targets_of(cloned(batch))
    targets = [] if found is None else found.flatten().tolist()
    candidates = ((place, t) for place, t in placed_tensors(batch) if t.ndim and t.numel() == len(targets))
    return {place for place, tensor in candidates if tensor.flatten().tolist() == targets}


def _under_other_labels(call: ModelCall, batch: Any, places: set[Place]) -> tuple[Tensor, Tensor]:
    """The batch's scores, and those when its examples have swapped their labels."""
    labels = {id(tensor_at(batch, *place)) for place in places}
    swapped = map_leaves(lambda tensor: tensor.roll(1, 0) if id(tensor) in labels else tensor, batch)
    first, second = (call.scores_of(cloned(side))[0].reshape(-1, 1).cpu() for side in (batch, swapped))
    return first, second


def require_independent_scores(call: ModelCall, batches: Iterable[tuple[Any, int]]) -> None:
    """Refuse a model whose scores depend on the batch, on chance or on the label. Each batch comes with its size."""
    batches = list(batches)
    in_other_company = list(filter(None, (_in_other_company(call, *pair) for pair in batches)))
    if _any_differ([_twice(call, batches[0][0])]) or _any_differ(in_other_company):
        raise CannotMeasureError(
            "In eval mode an example's scores depend on the rest of its batch or on chance, so the errors are not "
            "independent. BatchNorm needs running statistics, and dropout must be off."
        )
    task = call.require_task()
    # In one small batch, another input can equal the labels by chance.
    places = set.intersection(*(_places_of_labels(call, batch) for batch, _ in batches))
    swappable = batches if places and not task.row_selectors else []
    if task.has_label_margin or _any_differ([_under_other_labels(call, batch, places) for batch, _ in swappable]):
        raise CannotMeasureError(
            "An example's scores depend on its label, as under a margin loss, and no prediction can. Score "
            "without the labels in `validation_step`, or say how with `batch_fn=`."
        )
