"""Finds the rule by which a step turns its scores into predictions, where that is not the highest score."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_bounds.discovery.call import Task
from lightning_bounds.discovery.criteria import Criterion
from lightning_bounds.discovery.network import before_conversions, before_selections
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.tail import chain_behind, on_host
from lightning_bounds.discovery.task import OWN_THRESHOLD
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.nodes import Kind, Node, ancestors
from lightning_bounds.targets.outcomes import DecisionRule

_ABOVE = ("gt", "ge", "__gt__", "__ge__", "greater", "greater_equal")


class _Scores:
    """Recognises the task's scores by value, since a step may compute them twice or in two ways."""

    def __init__(self, observer: StepObserver, task: Task, values: Tensor) -> None:
        self._observer, self._task = observer, task
        forms = [values, *(observer.values[node] for node in before_selections(task.scores) if node in observer.values)]
        self._forms = [on_host(form) for form in forms]
        self._margins = [margin for form in self._forms if (margin := self._margin(form)) is not None]

    def _margin(self, scores: Tensor) -> Tensor | None:
        """The logit of class 1, if there are two classes."""
        axis = self._task.form.class_axis
        if axis is None or scores.ndim < 2 or scores.shape[axis] == 1:
            return (scores.logit() if self._task.are_probabilities else scores).flatten()
        logits = scores.log() if self._task.are_probabilities else scores
        return logits.diff(dim=axis).flatten() if scores.shape[axis] == 2 else None

    def _values(self, node: Node) -> list[Tensor]:
        return [
            on_host(self._observer.values[form]) for form in before_selections(node) if form in self._observer.values
        ]

    def are_logits(self, node: Node) -> bool:
        return any(agree(margin, values.flatten(), 0.02) for margin in self._margins for values in self._values(node))

    def are_probabilities(self, node: Node) -> bool:
        probabilities = [margin.sigmoid() for margin in self._margins]
        return any(agree(p, values.flatten(), 0.02) for p in probabilities for values in self._values(node))

    def are_behind(self, node: Node) -> bool:
        chain = [on_host(self._observer.values[found]) for found in chain_behind(self._observer, node)]
        return any(
            agree(form, values) or agree(form, values.log_softmax(-1)) for form in self._forms for values in chain
        )


def _is_compared_with_labels(observer: StepObserver, decision: Node) -> bool:
    """Whether `decision` reaches a metric, or meets a tensor from the batch, before it is summed or enters a loss."""
    derived, size = {decision}, observer.values[decision].numel()
    for node, values in observer.values.items():
        if derived.isdisjoint(node.operands):
            continue
        others = [
            op for op in node.operands if op not in derived and op.kind is Kind.VARIABLE and op in observer.values
        ]
        from_batch = [op for op in others if before_conversions(op)[-1] not in observer.weighted]
        if others and others == from_batch:
            return True
        if not others and values.numel() == size:
            derived.add(node)
    return any(candidate.predictions in derived for candidate in observer.candidates)


def _written_thresholds(observer: StepObserver, scores: _Scores) -> list[Tensor]:
    """The probabilities at which the step's own comparisons, and those of functional metrics, predict class 1."""
    found = []
    for node in observer.current_nodes:
        if node.name not in _ABOVE or len(node.args) != 2 or node.args[0] not in observer.weighted:
            continue
        compared, limit = node.args
        if (isinstance(limit, Node) and limit in observer.weighted) or not _is_compared_with_labels(observer, node):
            continue
        limit = torch.as_tensor(on_host(observer.value_of(limit)) if isinstance(limit, Node) else limit).double()
        if observer.values[node].numel() != observer.values[compared].numel():
            continue  # A curve over many thresholds.
        # torchmetrics skips its sigmoid on a batch whose logits all happen to lie in [0, 1], after testing for that.
        is_tested = any(n.name.strip("_") == "le" and n.args == (compared, 1) for n in observer.values)
        if scores.are_probabilities(compared) or (is_tested and scores.are_logits(compared)):
            found.append(limit)
        elif scores.are_logits(compared):
            found.append(limit.sigmoid())
    return found


def with_decision_rule(observer: StepObserver, task: Task, values: Tensor) -> Task | str:
    """The task with the threshold or `top_k` of the step's metrics, or why it has no single one.

    `values` are the task's scores on the observed batch. If any metric decides in the usual way, that way stays.
    """
    metrics = [c for c in observer.candidates if c.criterion.kind is Criterion.METRIC and c.decisions is None]
    metrics = [c for c in metrics if c.criterion.threshold is not None or c.criterion.top_k is not None]
    is_usual = all(c.criterion.threshold in (None, 0.5) and c.criterion.top_k in (None, 1) for c in metrics)
    if is_usual and not any(node.name in _ABOVE for node in observer.values):
        return task
    scores = _Scores(observer, task, values)
    thresholds = [
        torch.tensor(c.criterion.threshold, dtype=torch.float64)
        for c in metrics
        if c.criterion.threshold is not None and (scores.are_probabilities(c.scores) or scores.are_logits(c.scores))
    ] or _written_thresholds(observer, scores)
    ranks = {c.criterion.top_k for c in metrics if c.criterion.top_k is not None and scores.are_behind(c.scores)}
    decided = (ancestors([c.predictions], given=[c.scores]) for c in observer.candidates if c.predictions is not None)
    if any(all(node.name not in _ABOVE for node in steps) for steps in decided):
        return task  # The step takes an argmax, or rounds.
    limits = {tuple(dict.fromkeys(round(value, 6) for value in limit.flatten().tolist())) for limit in thresholds}
    if (0.5,) in limits or 1 in ranks or not (limits or ranks):
        return task
    if len(limits) > 1 or any(len(limit) > 1 or not 0 < limit[0] < 1 for limit in limits):
        return OWN_THRESHOLD
    return replace(
        task, rule=DecisionRule(float(thresholds[0].flatten()[0])) if limits else DecisionRule(top_k=min(ranks))
    )
