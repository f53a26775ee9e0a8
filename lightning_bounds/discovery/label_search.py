"""Looks for class scores and labels in a step that calls no known loss or metric on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import torch
from torch import Tensor, nn

from lightning_bounds.discovery import logits, network
from lightning_bounds.discovery.criteria import Candidate, Criterion, CriterionCall
from lightning_bounds.discovery.label_experiment import LabelExperiment, Reading, readings
from lightning_bounds.discovery.observer import ModuleCall, StepObserver
from lightning_bounds.discovery.recording import Evaluating
from lightning_bounds.discovery.tail import Tail, chain_behind, experimenting
from lightning_bounds.discovery.task import are_probabilities, reconstructs_input
from lightning_bounds.errors import CannotMeasureError, UserCodeError
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import cloned
from lightning_bounds.graph.nodes import Kind, Node, ancestors

# The search gives up after this many experiments, each of which runs the step's loss a few times on the CPU.
MAX_TRIALS = 64


@dataclass(frozen=True)
class _Trial:
    objective: Node
    reading: Reading


def holds_integers(values: Tensor) -> bool:
    if values.layout != torch.strided or values.is_nested or values.is_complex() or not values.numel():
        return False
    return not values.is_floating_point() or bool((values.frac() == 0).all())


def _is_unused_part(node: Node) -> bool:
    """Such as the indices that come with sorted values."""
    return node.name == "pick" and not isinstance(node.operands[0].function, ModuleCall)


def objectives(observer: StepObserver) -> list[Node]:
    """What the step computes from its weights and then only returns or logs, last first."""
    nodes = [node for node in ancestors(observer.current_nodes) if node in observer.weighted]
    found, logged = [], set[Node]()
    used = {operand for node in nodes for operand in node.operands}
    for node in nodes:
        sources = observer.weighted.intersection(node.operands)
        if sources and sources <= logged:
            logged.add(node)
        elif node in observer.values and node.name == "detach" and observer.values[node].numel() == 1:
            logged.add(node)
            found.append(node)
        elif node in observer.values and node not in used and not _is_unused_part(node):
            found.append(node)
    return list(dict.fromkeys(network.before_conversions(node)[-1] for node in reversed(found)))


def _is_multiple(values: Tensor, of: Tensor) -> bool:
    return values.shape == of.shape and values.dtype == of.dtype and agree(values, of * values.norm() / of.norm())


def _possible_scores(observer: StepObserver, met: Node) -> list[Node]:
    """The tensors that may be the network's output, if `met` is the first of its results to meet the labels."""
    chain = chain_behind(observer, met)
    # Predictions that were cast to floats are no scores.
    chain = [n for n in chain if observer.values[network.before_selections(n)[-1]].is_floating_point()]
    if not chain:
        return []
    if logits.is_distribution(observer.values[chain[-1]]):
        return chain[-1:]
    values = logits.values_on_random_logits(observer, chain) if len(chain) > 1 else {}
    if found := logits.normalised_logits(chain, values, logits.SOFTMAXES + logits.SIGMOIDS):
        later, earlier = chain[: chain.index(found)], chain[chain.index(found) :]
        # A step may take the same column of the output twice, once for each term of its loss.
        same = [node for node in earlier if observer.values[node].numel() == observer.values[found].numel()]
        return [*same, *(node for node in later if _is_pooled(observer, node, found))]
    possible: list[Node] = []
    for node in chain:
        # A temperature belongs to the network, and so does all up to the last use of its inputs.
        if not (possible and node in values and _is_multiple(values[possible[0]], values[node])):
            possible.insert(0, node)
        others = Tail(observer, node, chain[chain.index(node) + 1 :][:1]).fixed
        if any(other.kind is Kind.VARIABLE and other in observer.values for other in others):
            break
    # Probabilities that were averaged over several networks must not be read as logits.
    after_weights = ancestors(chain[-1:], given=filter(observer.applies_weights, ancestors(chain[-1:])))
    if any(node.name in ("softmax", "log_softmax", "sigmoid") for node in after_weights):
        return [node for node in possible if logits.is_distribution(observer.values[node])]
    return possible


def _is_pooled(observer: StepObserver, node: Node, logits_node: Node) -> bool:
    """Whether `node` is a distribution of another shape, such as a mean over crops."""
    values = observer.values[node]
    return values.shape != observer.values[logits_node].shape and logits.is_distribution(values)


def _trials(observer: StepObserver) -> Iterator[_Trial]:
    """Each pair of a tensor from the batch and a network's output that meet on the way to an objective."""
    ends = objectives(observer)
    regressed = [c.scores for c in observer.candidates if c.criterion.kind is Criterion.REGRESSION]
    # The squared error of probabilities may be Brier's loss, which the experiment can tell.
    regressed = [scores for scores in regressed if not logits.is_distribution(observer.values[scores])]
    regressed = [node for scores in regressed for node in chain_behind(observer, scores)]
    possible_scores = cache(partial(_possible_scores, observer))
    for labels in observer.current_nodes:
        if labels.kind is not Kind.VARIABLE or labels in observer.weighted:
            continue
        if not holds_integers(observer.values[labels]):
            continue
        for objective in ends:
            fixed = Tail(observer, objective, [labels]).fixed
            met = [node for node in fixed if node in observer.weighted and node.kind is Kind.VARIABLE]
            for scores in dict.fromkeys(scores for node in met for scores in possible_scores(node)):
                if scores not in regressed and not reconstructs_input(observer, scores, labels):
                    yield from (_Trial(objective, reading) for reading in readings(observer, scores, labels))


def _has_other_targets(observer: StepObserver, reading: Reading) -> bool:
    """Whether the step judges the scores by another item of the batch, so that the labels may be mere groups."""
    own, labels = (set(network.batch_items(observer, [node])) for node in (reading.scores, reading.labels))
    items = (set(network.batch_items(observer, [o])) for o in objectives(observer) if reading.scores in ancestors([o]))
    for found in items:
        others = [observer.values[node] for node in found - own - labels if node in observer.values]
        if others and (found.isdisjoint(labels) or not all(map(holds_integers, others))):
            return True
    return False


def _verified(observer: StepObserver, trial: _Trial, is_probability: bool, *, as_loss: bool) -> Reading | None:
    if not as_loss and _has_other_targets(observer, trial.reading):
        return None
    test = LabelExperiment(observer, trial.objective, trial.reading, torch.sigmoid if is_probability else None)
    for label_set in test.label_sets():
        try:
            if reading := test.as_loss(label_set) if as_loss else test.as_metric(label_set):
                return reading
        except UserCodeError:
            continue  # The step's operations reject such labels or scores.
    return None


def found_by_behaviour(observer: StepObserver, evaluating: Evaluating, part: nn.Module | None) -> Iterator[Candidate]:
    """The scores and labels that pass `LabelExperiment`: those of a loss first, then those of a metric."""
    with experimenting(evaluating):
        trials = list(islice(_trials(observer), MAX_TRIALS))
    trials.sort(key=lambda trial: network.preference(trial.reading.scores, part))
    is_probability = cache(partial(are_probabilities, observer))
    for as_loss in (True, False):
        for trial in trials:
            scores, labels = trial.reading.scores, trial.reading.labels
            is_binary = trial.reading.axis is None
            try:
                is_sigmoid = is_binary and is_probability(scores, trial.reading.form)
            except CannotMeasureError:
                continue  # The scores' meaning is unknown, but the weights can still be measured.
            with experimenting(evaluating):
                reading = _verified(observer, trial, is_sigmoid, as_loss=as_loss)
            if reading is not None:
                seen = cloned(observer.values[scores]), cloned(observer.values[labels])
                name = "the step's own loss" if as_loss else "the step's own metric"
                call = CriterionCall(Criterion.HAND_WRITTEN, name, *seen, None, reading.ignore_index, is_binary)
                yield Candidate(call, scores, labels, form=reading.form, mask=reading.mask)
