"""Decides for each example whether any allowed change makes a classifier wrong, cheapest method first."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import tensors_in
from lightning_bounds.isolation.devices import has_float64
from lightning_bounds.isolation.model import full_precision, untouched
from lightning_bounds.local.examples import Examples
from lightning_bounds.local.layers.base import Layer, Rows
from lightning_bounds.local.margins import interval_margins, logit_count, margins
from lightning_bounds.local.network import LayeredNetwork, plain_arithmetic
from lightning_bounds.local.passes import Objective, State
from lightning_bounds.local.region import lowest_point
from lightning_bounds.local.splitting import ASCENT_STEPS, Splitting
from lightning_bounds.local.tightening import full_work, tightened
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.robustness.attack import RESTARTS, STEPS, Attack
from lightning_bounds.robustness.victim import Victim, differentiating
from lightning_bounds.targets.labels import class_labels, classification

Method = Literal["intervals", "linear", "splitting"]
METHODS = ("intervals", "linear", "splitting")

# At an effort of 1, for each example: the work on the box before one gate, and the parts of the region.
GATE_ALLOWANCE = 1 << 29
PARTS = 512
# A network is too large if tightening all of it would take this many allowances.
_TOO_LARGE = 32
# On a network that takes this share of an allowance, the first few examples show whether it is worth going on.
_COSTLY, _TRIALS = 1 / 2, 3
# How far a bound is from the margin at the example, in units of that margin. Below 1, it certifies.
_NEAR_MISS, _WORTH_SPLITTING, _HOPELESS = 1.1, 8.0, 100.0
_FEW_INPUTS = 16
# What splitting leaves undecided is attacked again, towards more classes, with one restart for so many allowed parts.
_PARTS_PER_RESTART = 32
_GIVEN_UP = (
    f"This network is too large or too deep to certify at this radius: on its first {_TRIALS} correctly classified "
    f"examples, the bounds were over {_HOPELESS:g} times too wide. The others were not tried. Train with "
    "`certified_loss`, or use a smaller radius."
)


@dataclass(frozen=True)
class Verdicts:
    """What is known about each example. One that is neither certified nor broken is undecided.

    Attributes:
        is_certified: Proved to be classified as its target everywhere within the radius.
        is_broken: The model was run on a point within the radius, and misclassified it.
        points: That point, or else the example itself.
        note: Why the search was cut short, if the network is too large to gain anything.
    """

    is_certified: Tensor
    is_broken: Tensor
    points: Tensor
    note: str | None = None


class _Batch:
    """Examples with their labels, and the verdicts so far. `shortfall` is the best bound's, as in `_NEAR_MISS`."""

    def __init__(self, examples: Examples, labels: Tensor, logits: Tensor) -> None:
        self.examples, self.labels, self.logits = examples, labels, logits
        self.is_broken = logits.argmax(1) != labels
        self.is_certified = torch.zeros_like(self.is_broken)
        self.points = examples.moving.clone()
        self.suspects = self.points.reshape(len(labels), -1).clone()
        self.shortfall = torch.full_like(logits[:, 0], torch.inf)
        others = torch.arange(logits.shape[1] - 1, device=labels.device)
        self.leads = logits.gather(1, labels[:, None]) - logits.gather(1, others + (others >= labels[:, None]))
        self.is_open = torch.ones_like(self.leads, dtype=torch.bool)

    def is_undecided(self, rows: Rows, within: float = torch.inf) -> Tensor:
        return (~self.is_broken & ~self.is_certified & (self.shortfall <= within))[rows]

    def enter(self, rows: Tensor, bounds: Tensor) -> None:
        """Take in lower bounds on these examples' margins. NaN proves nothing."""
        self.is_open[rows] = is_open = self.is_open[rows] & ~(bounds > 0)
        self.is_certified[rows] = ~is_open.any(1)
        shortfalls = (1 - bounds.to(self.leads.dtype) / self.leads[rows]).nan_to_num(torch.inf, torch.inf)
        self.shortfall[rows] = self.shortfall[rows].minimum(shortfalls.where(is_open, 0.0).amax(1))


class Verifier:
    """Certifies batches for a model captured up to its logits, with the weights as they are when it is made.

    `effort` multiplies the counts that limit the work on each example. `note` says why it has given up, if it has.
    Once splitting has used up the `splitting_allowance`, that method stops after its attack.
    """

    def __init__(self, network: Network, paths: CapturedPaths, effort: float = 1.0, parts: int = PARTS) -> None:
        self._network, self._paths = network, paths
        self._allowance, self._most_parts = effort * GATE_ALLOWANCE, int(effort * parts)
        self._tables: dict[Any, Any] = {}
        with plain_arithmetic(paths):
            self._fast = LayeredNetwork(paths, working_type(paths), self._tables)
        self._logits = logit_count(paths)
        paths.require_finite_weights()
        self._full_work = full_work(self._fast)
        self._is_too_large = self._full_work > _TOO_LARGE * self._allowance
        self._trials = _TRIALS if self._full_work > _COSTLY * self._allowance else 0
        self.note: str | None = None
        self.batch_size, self.splitting_allowance = self._fast.batch_size, math.inf

    @cached_property
    def _precise(self) -> LayeredNetwork:
        """In float64 the bound's own rounding costs nothing, and its arithmetic twice as much."""
        if self._fast.dtype == torch.float64 or not has_float64(self._fast.device):
            return self._fast
        return LayeredNetwork(self._paths, torch.float64, self._tables)

    @property
    def work(self) -> int:
        """The entries touched so far, those in float64 counted twice."""
        precise = vars(self).get("_precise", self._fast)
        return self._fast.work + (0 if precise is self._fast else 2 * precise.work)

    def verdicts(self, examples: Examples, targets: Tensor, method: Method) -> Verdicts:
        labels = class_labels(targets).to(self._fast.device)
        if len(labels) != len(examples):
            raise CannotMeasureError(f"Got {len(labels)} targets for {len(examples)} examples; each needs exactly one.")
        size, found = 4 * self.batch_size, []
        for first in range(0, len(examples), size):
            with plain_arithmetic(self._paths):
                some = examples.take(slice(first, first + size))
                logits, own = classification(self._model_logits(some, some.moving), labels[first : first + size])
                self._decide(batch := _Batch(some, own, logits), method)
            found.append((batch.is_certified, batch.is_broken, batch.points))
        is_certified, is_broken, points = map(torch.cat, zip(*found, strict=True))
        if bool((is_certified & is_broken).any()):
            raise AssertionError("The model misclassifies a point that a bound has certified.")
        return Verdicts(is_certified, is_broken, points, self.note)

    def _victim(self, examples: Examples) -> Victim:
        are_logarithms = self._paths.graph.dropped_activation == "log_sigmoid"

        def scores(*args: Any, **kwargs: Any) -> Tensor:
            output = next(x for x in tensors_in(self._network.function(*args, **kwargs)) if x.is_floating_point())
            return output.exp() if are_logarithms else output

        return Victim(scores, examples.inputs, are_probabilities=are_logarithms)

    def _model_logits(self, examples: Examples, points: Tensor) -> Tensor:
        with untouched(self._network.root), full_precision():
            return self._victim(examples).logits(points, torch.arange(len(points), device=points.device))

    def _confirm(self, batch: _Batch, rows: Tensor, points: Tensor) -> Tensor:
        """Run the model near these flat points, one for each of `rows`, and record and return where it is wrong."""
        examples = batch.examples.take(rows)
        points = examples.nearest_allowed(points)
        is_wrong = self._model_logits(examples, points).argmax(1) != batch.labels[rows]
        # One point per example, since a write with repeated rows could mix them.
        for row, index in dict(zip(rows[is_wrong].tolist(), is_wrong.nonzero()[:, 0].tolist(), strict=True)).items():
            batch.is_broken[row], batch.points[row] = True, points[index]
        return is_wrong

    def _decide(self, batch: _Batch, method: Method) -> None:
        rows = batch.is_undecided(slice(None)).nonzero()[:, 0]
        while self._trials and len(rows) and self.note is None:
            self._bound(batch, rows[:1], method)
            is_hopeless = not bool(batch.is_certified[rows[0]] | (batch.shortfall[rows[0]] <= _HOPELESS))
            self._trials, rows = self._trials - 1 if is_hopeless else 0, rows[1:]
            if is_hopeless and not self._trials:
                self.note = _GIVEN_UP
        if self.note is None:
            self._bound(batch, rows, method)

    def _bound(self, batch: _Batch, rows: Tensor, method: Method) -> None:
        def left(within: float = torch.inf) -> Tensor:
            return rows[batch.is_undecided(rows, within)]

        for some in _batches(rows, self._fast.batch_size):
            self._first_bounds(batch, some, method)
        if method == "intervals":
            return
        if len(failed := left()):
            self._confirm(batch, failed, batch.suspects[failed])
        if self._is_too_large:
            if method == "splitting" and not self._trials and len(failed := left()):
                self._attack(batch, failed)
            return
        if len(near := left(_NEAR_MISS)) and (precise := self._precise) is not self._fast:
            for some in _batches(near, precise.batch_size):
                given = batch.examples.take(some).given(precise)
                self._linear(batch, some, precise, tightened(precise, given, self._allowance))
        if method == "splitting" and len(failed := left()):
            self._attack(batch, failed)
            has_few_inputs = self._fast.input.size <= _FEW_INPUTS
            for some in _batches(left(torch.inf if has_few_inputs else _WORTH_SPLITTING), self._fast.batch_size):
                if self.splitting_allowance > 0:
                    before = self.work
                    self._split(batch, some, has_few_inputs)
                    self.splitting_allowance -= self.work - before
            if (restarts := self._most_parts // _PARTS_PER_RESTART) > RESTARTS and len(failed := left()):
                self._attack(batch, failed, restarts)

    def _first_bounds(self, batch: _Batch, rows: Tensor, method: Method) -> None:
        network = self._fast
        state = network.intervals(batch.examples.take(rows).given(network))
        batch.enter(rows, interval_margins(network, batch.labels[rows], self._logits, state))
        kept = batch.is_undecided(rows, _HOPELESS if self._is_too_large else torch.inf).nonzero()[:, 0]
        if method != "intervals" and len(kept):
            state = state.take(kept)
            if not self._is_too_large:
                state = tightened(network, state.boxes, self._allowance)
            self._linear(batch, rows[kept], network, state)

    def _open_margins(self, batch: _Batch, rows: Tensor, network: LayeredNetwork) -> tuple[Objective, Tensor, Tensor]:
        """One row for each margin that is not proved yet, with its example's place in `rows`, and its own."""
        owners, rivals = batch.is_open[rows].nonzero().unbind(1)
        whole = margins(network, batch.labels[rows], self._logits)
        return (
            Objective(whole.layer, whole.entries[owners, rivals, None], whole.signs[owners, rivals, None]),
            owners,
            rivals,
        )

    def _linear(self, batch: _Batch, rows: Tensor, network: LayeredNetwork, state: State) -> None:
        """One linear bound for each open margin. Where an example's worst one is least is its suspect."""
        objective, owners, rivals = self._open_margins(batch, rows, network)
        bounds = torch.full(batch.is_open[rows].shape, torch.inf, dtype=network.dtype, device=network.device)
        for gate in network.gates:
            state.lines_of(gate)
        for pairs in _batches(torch.arange(len(owners), device=owners.device), network.batch_size):
            own, seen = state.take(examples := owners[pairs]), dict[Layer, Tensor]()
            bounds[examples, rivals[pairs]] = found = network.sweep(objective.take(pairs), own, seen=seen)[:, 0]
            worst = ((found <= 0) & (bounds.argmin(1)[examples] == rivals[pairs])).nonzero()[:, 0]
            if len(worst) and network.input in seen:
                points = lowest_point(own.boxes[network.input].take(worst), seen[network.input][worst, 0])
                batch.suspects[rows[examples[worst]]] = points.to(batch.suspects.dtype)
        batch.enter(rows, bounds)

    def _attack(self, batch: _Batch, rows: Tensor, restarts: int = RESTARTS) -> None:
        """No splitting can certify what an attack breaks, and the attack is far cheaper."""
        examples, model = batch.examples.take(rows), self._network.root
        with untouched(model), differentiating(model):
            victim = self._victim(examples)
            if not victim.logits(
                victim.source.clone().requires_grad_(), torch.arange(len(rows), device=rows.device)
            ).requires_grad:
                return
            radii, ends = examples.search_limits()
            result = Attack(restarts=restarts).run(victim, batch.labels[rows], radii, examples.threat, ends)
        self._fast.work += 3 * STEPS * restarts * len(rows) * self._fast.row_cost(self._fast.output)
        if len(broken := (~result.is_robust).nonzero()[:, 0]):
            self._confirm(batch, rows[broken], result.points[broken])

    def _split(self, batch: _Batch, rows: Tensor, has_few_inputs: bool) -> None:
        network = self._precise
        given = batch.examples.take(rows).given(network)
        state = tightened(network, given, self._allowance, ASCENT_STEPS // 2)
        searches = [partial(Splitting.by_gates, most_parts=self._most_parts)]
        if has_few_inputs:
            searches.insert(0, partial(Splitting.by_inputs, most_parts=8 * self._most_parts, allowance=self._allowance))
        for search in searches:
            if len(kept := batch.is_undecided(rows).nonzero()[:, 0]):
                rows, state = rows[kept], state.take(kept)
                objective, owners, _ = self._open_margins(batch, rows, network)

                def confirm(examples: Tensor, points: Tensor, rows: Tensor = rows) -> Tensor:
                    return self._confirm(batch, rows[examples], points)

                batch.is_certified[rows] = search(Splitting(network, state, objective, owners, confirm))


def _batches(rows: Tensor, size: int) -> tuple[Tensor, ...]:
    return rows.split(size) if len(rows) else ()


def working_type(paths: CapturedPaths) -> torch.dtype:
    """float32, unless the model needs more."""
    is_double = any(node.dtype == torch.float64 for node in paths.graph.nodes)
    return torch.float64 if is_double else torch.float32
