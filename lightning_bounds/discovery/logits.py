"""Tells a network's logits from the arithmetic of the loss that follows them, such as a focal term or a margin."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, takewhile

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lightning_bounds.discovery.criteria import Candidate, Criterion
from lightning_bounds.discovery.network import before_conversions, before_selections
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.recording import Evaluating
from lightning_bounds.discovery.tail import Tail, chain_behind, experimenting, on_host, random_like
from lightning_bounds.errors import UserCodeError
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.nodes import Node, ancestors, rewired

Link = Callable[[Tensor], Tensor]
SOFTMAXES: list[Link] = [partial(link, dim=axis) for axis in (1, -1) for link in (torch.softmax, torch.log_softmax)]
_MOVES = {"permute", "transpose", "movedim", "t", "view", "reshape", "flatten", "squeeze", "unsqueeze"}
SIGMOIDS: list[Link] = [torch.sigmoid, logsigmoid]


def softmax_of(values: Tensor, axis: int) -> Link | None:
    """The softmax or log-softmax that could have given these values, if either could."""
    if values.ndim < 2 or values.shape[axis] < 2 or not values.numel():
        return None
    values = values.detach().float()
    is_logarithm = bool((values <= 0).all())
    totals = (values.exp() if is_logarithm else values).sum(axis)
    # The tolerance is wide enough for values that were rounded to 16 bits.
    if (is_logarithm or bool((values >= 0).all())) and agree(torch.ones_like(totals), totals, 0.02):
        return partial(torch.log_softmax if is_logarithm else torch.softmax, dim=axis)
    return None


def is_distribution(values: Tensor) -> bool:
    return any(softmax_of(values, axis) for axis in (1, -1))


def values_on_random_logits(observer: StepObserver, chain: list[Node]) -> dict[Node, Tensor]:
    """Each tensor from the start of `chain` to its end. The observed logits would not do: all may be 0 at first."""
    start, tail = chain[-1], Tail(observer, chain[0], chain[-1:])
    nodes = [start, *(node for node in tail.steps if node in observer.values)]
    try:
        return dict(zip(nodes, tail.run({start: random_like(observer.values[start])}, nodes), strict=True))
    except UserCodeError:
        return {}


def normalised_logits(chain: list[Node], values: dict[Node, Tensor], links: list[Link]) -> Node | None:
    """The earliest node of `chain` to which a later operation applies one of the `links`, however that is written."""
    in_range = [v for v in values.values() if v.is_floating_point() and ((v <= 0).all() or (v.abs() <= 1).all())]
    for node in reversed(chain):
        if node in values and (alike := [value for value in in_range if value.shape == values[node].shape]):
            usable = (link for link in links if values[node].ndim > 1 or link in SIGMOIDS)
            if any(agree(linked, value) for linked in (link(values[node]) for link in usable) for value in alike):
                return node
    return None


def _rises_with(first: Tensor, second: Tensor) -> bool:
    first, second = (on_host(tensor).nan_to_num(0.0, 0.0, 0.0) for tensor in (first, second))
    return bool(((first - first.mean()) * (second - second.mean())).sum() >= 0)


def _laid_out_like_end(observer: StepObserver, chain: list[Node], logits: Node) -> Node | None:
    """`logits` after those of the chain's later operations that only move entries. None if others change the shape."""
    result = logits
    for earlier, node in pairwise(reversed(chain[: chain.index(logits) + 1])):
        if node.name in _MOVES and node.operands[0] is earlier:
            result = rewired([node], {earlier: result})[node]
        elif observer.values[node].shape != observer.values[earlier].shape:
            return None
    return result


def _before_normalising(observer: StepObserver, chain: list[Node], candidate: Candidate) -> Node:
    end, start, criterion = chain[0], chain[-1], candidate.criterion
    observed = observer.values[start].detach()
    is_in_range = bool(criterion.are_probabilities) and bool(((observed >= 0) & (observed <= 1)).all())
    if is_distribution(observed) and not criterion.is_binary:
        values, logits = {node: on_host(observer.values[node]) for node in (start, end)}, start
    else:
        values = values_on_random_logits(observer, chain)
        found = normalised_logits(chain, values, SIGMOIDS if criterion.is_binary else SOFTMAXES)
        # `nll_loss` is meant for log-probabilities, so a module that returns something else is part of the loss.
        if found is None and values and criterion.name == "nll_loss" and not is_distribution(values[end]):
            shifted = Tail(observer, end, [start]).run({start: values[start] + 1})[0]
            found = start if agree(values[end], shifted) else None
        if found is None and is_in_range and end.name in ("clamp", "clip"):
            found = start
        logits = found or end
    if logits is end or end not in values or (laid_out := _laid_out_like_end(observer, chain, logits)) is None:
        return end
    seen = Tail(observer, laid_out, [logits]).run({logits: values[logits]})[0]
    if not criterion.is_binary and is_distribution(values[end]) and bool((values[end] <= 0).all()):
        own = seen if bool((seen >= 0).all()) else seen.softmax(1)
        if not agree(own, values[end].exp(), 1e-3):
            return end  # Another distribution, such as a sharpened one, is what the step predicts.
    return laid_out if _rises_with(seen, values[end]) else end


def has_label_margin(candidate: Candidate, scores: Node) -> bool:
    """Whether the labels enter between `scores` and those that the candidate's loss is given."""
    if candidate.targets is None:
        return False
    labels = before_conversions(candidate.targets, ["one_hot"])[-1]
    given, measured = (labels in ancestors(before_selections(node)[-1:]) for node in (candidate.scores, scores))
    return given and not measured


def without_loss_arithmetic(observer: StepObserver, candidate: Candidate, evaluating: Evaluating) -> Node:
    """The scores of a known loss, from before the labels or anything but a plain softmax or sigmoid changed them.

    A temperature and other operations in front of the softmax stay: they are part of what the model predicts.
    """
    if candidate.criterion.kind is not Criterion.LOSS or candidate.targets is None:
        return candidate.scores
    end = before_selections(candidate.scores)[-1]
    size = observer.values[end].numel()
    chain = list(takewhile(lambda node: observer.values[node].numel() == size, chain_behind(observer, end)))
    labels = before_conversions(candidate.targets, ["one_hot"])[-1]
    free = [node for node in chain if labels not in ancestors([node], given=chain[-1:])]
    if not free or (logits := _laid_out_like_end(observer, chain, free[0])) is None:
        return candidate.scores
    if free == chain:
        logits = end
    if len(free) > 1 and free[0].name not in ("log_softmax", "sigmoid"):
        with experimenting(evaluating):
            earlier = _before_normalising(observer, free, candidate)
        if earlier is not free[0]:
            logits = rewired([logits], {free[0]: earlier})[logits]
    return candidate.scores if logits is end else rewired([candidate.scores], {end: logits})[candidate.scores]
