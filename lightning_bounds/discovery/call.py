"""How a batch becomes a network's inputs, its scores and their targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bounds.discovery.example_loss import ExampleLoss
from lightning_bounds.discovery.observer import CONVERSIONS, ModuleCall
from lightning_bounds.discovery.recording import Recording
from lightning_bounds.errors import CannotMeasureError, users_code
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments, cloned, example_count, settings_in, take_examples, tensors_in
from lightning_bounds.graph.nodes import Node, ancestors, evaluate
from lightning_bounds.isolation.devices import HOST, moved_together
from lightning_bounds.isolation.state import preserved
from lightning_bounds.targets.labels import class_labels, classification
from lightning_bounds.targets.outcomes import HIGHEST_SCORE, DecisionRule, Form, Outcomes, outcomes_of

# Their integers are dimensions and exponents, which no schedule changes.
_TAKE_FIXED_INTEGERS = {*CONVERSIONS, "by_example", "mean", "sum", "pow", "getitem"}


def _origins(nodes: list[Node]) -> set[Any]:
    """The places in the batch, and the stored tensors, among `nodes`."""
    places = {node.args[1:] for node in nodes if node.name == "pick"}
    return places | {id(node.function()) for node in nodes if node.name == "stored"}


@dataclass(frozen=True)
class Task:
    """The recorded computations of a classifier's scores and targets."""

    scores: Node
    targets: Node
    are_probabilities: bool
    ignore_index: int | None
    found_in: str
    form: Form
    # If a recorded Python number may be one of the batch's sizes: the shapes for which it is known to be right.
    fixed_shapes: tuple[tuple[int | None, ...], ...] | None = None
    rule: DecisionRule = HIGHEST_SCORE
    # Whether the step changes the scores by their labels before its loss. `scores` are those from before that.
    has_label_margin: bool = False

    @property
    def summary(self) -> str:
        sentences = [f"Scores and labels come from {self.found_in}."]
        if self.form is not Form.CLASSES:
            sentences.append(f"They are read as {self.form.value}.")
        if self.rule.threshold != HIGHEST_SCORE.threshold:
            sentences.append(f"Errors are counted at the step's own threshold, probability {self.rule.threshold:.4g}.")
        if self.rule.top_k > 1:
            sentences.append(f"The class gap counts top-{self.rule.top_k} errors, as the step's metric does.")
        return " ".join(sentences)

    @cached_property
    def row_selectors(self) -> set[Any]:
        """What the targets depend on, if the step picks some of them by a mask or an index."""
        nodes = ancestors([self.targets])
        if not any(
            node.name in ("__getitem__", "index_select", "narrow", "split") and len(node.operands) > 1 for node in nodes
        ):
            return set()
        return _origins(nodes)

    @cached_property
    def masks(self) -> set[Any]:
        """What the mask depends on, if the step applies one to its loss."""
        if self.targets.name != "masked":
            return set()
        labels, mask = self.targets.args[:2]
        return _origins(ancestors([mask])) - _origins(ancestors([labels]))


@dataclass(frozen=True)
class ModelCall:
    """How a step calls its model: the network, and the computations of its inputs, scores and targets from a batch.

    Call the methods that run the model inside `untouched`. `inputs` is None if their preparation cannot be repeated,
    and `example` then stands in for them. `has_fixed_inputs` is False if they depend on the weights, as an inner
    part's do. If the model does not classify, `task` is a sentence that says why, and a regression has a `loss`.
    """

    network: Network
    description: str
    example: Arguments
    batch: Node
    inputs: Node | None
    task: Task | str
    first_batch: Any
    is_inferred: bool = True
    has_fixed_inputs: bool = True
    loss: ExampleLoss | None = None

    @property
    def summary(self) -> str:
        shapes = [f"shape {tuple(t.shape[1:])}" if t.ndim > 1 else "one number" for t in tensors_in(self.example)]
        inputs = "examples of " if len(shapes) == 1 else f"{len(shapes)} inputs per example: "
        task = f" {self.task.summary}" if isinstance(self.task, Task) else ""
        task += f" {self.loss.summary}" if self.loss else ""
        return f"Measuring {self.description} on {inputs}{', '.join(shapes)}.{task}"

    def require_task(self) -> Task:
        if isinstance(self.task, str):
            raise CannotMeasureError(self.task)
        return self.task

    @property
    def has_one_class_each(self) -> bool:
        return isinstance(self.task, Task) and self.task.form is Form.CLASSES

    def require_loss(self) -> ExampleLoss:
        if self.loss is None:
            raise CannotMeasureError(self.task if isinstance(self.task, str) else "The step is no regression here.")
        return self.loss

    @cached_property
    def loss_origins(self) -> set[Any]:
        """The places in the batch that a regression's loss reads."""
        nodes = ancestors([self.loss.losses]) if self.loss else []
        return {node.args[1:] for node in nodes if node.name == "pick" and node.operands[0].name == "batch"}

    def losses_of(self, batch: Any, recording: Recording | None = None) -> list[Tensor]:
        """A regression's loss for each example, then its predictions and targets if they are known."""
        loss = self.require_loss()
        return replay([loss.losses, *(loss.compared or ())], {loss.batch: batch}, recording)

    def targets_of(self, batch: Any) -> Tensor | None:
        if self.loss is None:
            return replay([self.require_task().targets], {self.batch: batch})[0]  # type: ignore[no-any-return]
        return replay([self.loss.compared[1]], {self.loss.batch: batch})[0] if self.loss.compared else None

    @cached_property
    def _nodes(self) -> list[Node]:
        ends = [self.task.scores, self.task.targets] if isinstance(self.task, Task) else []
        ends += [self.loss.losses] if self.loss else []
        return ancestors([*ends, *([self.inputs] if self.inputs else [])])

    @cached_property
    def modules(self) -> list[nn.Module]:
        """The modules whose outputs the scores are made of."""
        return list(dict.fromkeys(n.function.module for n in self._nodes if isinstance(n.function, ModuleCall)))

    def runs_like(self, other: "ModelCall") -> bool:
        """Whether both call the same modules with the same Python values, which might choose a head."""
        mine, theirs = (
            [(n.function.module, settings_in(n.args)) for n in call._nodes if isinstance(n.function, ModuleCall)]
            for call in (self, other)
        )
        return mine == theirs

    @cached_property
    def may_drift(self) -> bool:
        """Whether the step computes with Python values that were recorded as they stood, such as a temperature."""

        only_in_loss = set(self._nodes).difference(ancestors([self.inputs] if self.inputs else [])) if self.loss else ()

        def is_fixed(node: Node) -> bool:
            if isinstance(node.function, ModuleCall):
                return not settings_in(node.args)
            if node in only_in_loss:
                numbers = [value for value in settings_in((node.args, node.kwargs)) if not isinstance(value, str)]
                return not numbers or (node.name.strip("_") in _TAKE_FIXED_INTEGERS and float not in map(type, numbers))
            return node.name in {*CONVERSIONS, "batch", "size", "arguments"}

        has_own_rule = isinstance(self.task, Task) and self.task.rule != HIGHEST_SCORE
        return self.is_inferred and (has_own_rule or not all(map(is_fixed, self._nodes)))

    @property
    def outline(self) -> list[str]:
        return [node.name for node in self._nodes]

    def inputs_of(self, batch: Any) -> Arguments:
        assert self.inputs is not None
        return replay([self.inputs], {self.batch: cloned(batch)})[0]  # type: ignore[no-any-return]

    def require_classes(self) -> Task:
        if (task := self.require_task()).form is not Form.CLASSES:
            raise CannotMeasureError(f"It needs one class per example, and the step has {task.form.value}.")
        return task

    def _require_highest_score(self) -> Task:
        """Margins, attacks and certificates are about the class with the highest score."""
        if (threshold := (task := self.require_classes()).rule.threshold) != HIGHEST_SCORE.threshold:
            raise CannotMeasureError(
                f"It needs predictions by the highest score, and the step has the threshold {threshold:.4g}. Pass an "
                f"`output_fn=` that subtracts {math.log(threshold / (1 - threshold)):.4g} from the logit of class 1."
            )
        return task

    def labels_of(self, batch: Any) -> Tensor:
        return class_labels(replay([self.require_classes().targets], {self.batch: batch})[0])

    def scored_examples(self, batch: Any, limit: int | None = None) -> tuple[Arguments, Tensor]:
        """The inputs and labels of those of the batch's first `limit` examples that the loss does not ignore."""
        inputs, labels = self.inputs_of(batch), self.labels_of(cloned(batch))
        if len(labels) != example_count(inputs):
            raise CannotMeasureError("The step scores only some rows of a batch. Use the loss's `ignore_index`.")
        ignored = self._require_highest_score().ignore_index
        rows = [row for row, label in enumerate(labels[:limit].tolist()) if label != ignored]
        return take_examples(inputs, rows), labels[rows]

    def scores_of(self, batch: Any, recording: Recording | None = None) -> tuple[Tensor, Tensor]:
        """Scores and targets. With a recording no module runs, and `CallMismatchError` says if it does not fit."""
        task = self.require_task()
        if task.fixed_shapes is not None and not _has_shapes(batch, task.fixed_shapes):
            raise CannotMeasureError(
                "The step computes with a size that differs between batches. Move that into a module, or pass "
                "`batch_fn=` and `output_fn=`."
            )
        scores, targets = replay([task.scores, task.targets], {self.batch: batch}, recording)
        return scores, targets

    def class_count(self) -> int:
        """The number of classes, if each example has one."""
        task = replace(self.require_classes(), rule=HIGHEST_SCORE)
        return replace(self, task=task).classify(cloned(self.first_batch))[0].shape[1]

    def classify(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Logits and labels of the examples that the loss does not ignore."""
        return self.as_classes(*self.scores_of(batch), example_count(batch))

    def as_classes(self, scores: Tensor, targets: Tensor, examples: int) -> tuple[Tensor, Tensor]:
        task = self._require_highest_score()
        logits, labels = classification(
            scores, targets, are_probabilities=task.are_probabilities, ignore_index=task.ignore_index
        )
        if len(labels) > examples > 0 and self.is_inferred:
            raise CannotMeasureError(
                "The step scores several tokens or pixels per example, and those are not independent."
            )
        return logits, labels

    def outcomes(self, batch: Any) -> Outcomes:
        """What the model got right and wrong. Unlike `classify`, this takes targets of any form."""
        return self.as_outcomes(*self.scores_of(batch), example_count(batch))

    def as_outcomes(self, scores: Tensor, targets: Tensor, examples: int) -> Outcomes:
        task = self.require_task()
        is_one_map = task.form is not Form.CLASSES and examples == 1
        if is_one_map and len(scores) > 1 and scores.shape == targets.squeeze().shape:
            scores, targets = scores[None], targets.reshape(1, *scores.shape)  # `squeeze()` took the batch dimension.
        if task.form is Form.CLASSES:  # One transfer of a few numbers, where each check on a device would be a wait.
            scores, targets = moved_together([scores, targets], HOST)
        found = outcomes_of(
            scores,
            targets,
            task.form,
            are_probabilities=task.are_probabilities,
            ignore_index=task.ignore_index,
            rule=task.rule,
        )
        rows = len(torch.atleast_1d(targets))
        are_flattened = rows > examples > 0
        is_aligned = rows == examples and not task.row_selectors
        return replace(
            found, are_independent=found.are_independent and not are_flattened, rows=found.rows if is_aligned else None
        )


def _has_shapes(batch: Any, shapes: tuple[tuple[int | None, ...], ...]) -> bool:
    return all(
        tensor.ndim == len(shape)
        and all(size in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True))
        for tensor, shape in zip(tensors_in(batch), shapes, strict=False)
    )


def replay(outputs: list[Node], given: dict[Node, Any], recording: Recording | None = None) -> list[Any]:
    """Run recorded operations of the user's again. With a recording, its outputs stand in for the modules."""

    def run(node: Node, value_of: Callable[[Node], Any]) -> Any:
        if recording is not None and isinstance(node.function, ModuleCall):
            arguments = Node(lambda value: value, node.args).run(value_of)
            return recording.output_of(node.function.module, arguments)
        with users_code(f"`{node.name}`"):
            return node.run(value_of)

    if recording is None:
        return evaluate(outputs, given, run)
    with preserved(devices={tensor.device for tensor in tensors_in(list(given.values()))}):
        return evaluate(outputs, given, run)
