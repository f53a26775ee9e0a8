"""Collects each example's results during a pass. They stay on the device until there are many, or the pass ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bounds.diagnosis import inputs
from lightning_bounds.diagnosis.evidence import Profiles
from lightning_bounds.diagnosis.examples import RIVALS, UNKNOWN, Integers, Scores, combined, places_in
from lightning_bounds.engine.sources import MAX_HELD_OUT_EXAMPLES, Source
from lightning_bounds.targets.outcomes import Outcomes

MAX_PROFILES = 10_000
_PENDING_EXAMPLES = 1 << 14


def _no_integers() -> Integers:
    return np.zeros(0, dtype=np.int64)


@dataclass
class _Summaries:
    """What the first pass over a source found out about its inputs: fingerprints by position, and profiles."""

    positions: Integers
    fingerprints: Integers
    profiles: Profiles | None

    def __post_init__(self) -> None:
        order = self.positions.argsort()
        self.positions, self.fingerprints = self.positions[order], self.fingerprints[order]

    def fingerprints_at(self, positions: Integers) -> Integers | None:
        places = np.searchsorted(self.positions, positions).clip(max=len(self.positions) - 1)
        return self.fingerprints[places] if (self.positions[places] == positions).all() else None


@dataclass(frozen=True)
class InputSummary:
    """What a log keeps of one batch's inputs: a fingerprint of each example, and profiles of the `chosen` ones."""

    fingerprints: Tensor
    chosen: Integers
    profiles: Tensor | None
    shape: tuple[int, ...]


@dataclass
class _Pending:
    """Batches that have not been moved to the host yet. Rows are counted through all of them."""

    rows: int = 0
    positions: list[Integers] = field(default_factory=list)
    known_fingerprints: list[Integers] = field(default_factory=list)
    # By scored example: its row, label, prediction and rivals; its loss and the rivals' probabilities.
    integers: list[Tensor] = field(default_factory=list)
    floats: list[Tensor] = field(default_factory=list)
    hashed_rows: list[Integers] = field(default_factory=list)
    fingerprints: list[Tensor] = field(default_factory=list)
    profiled_rows: list[Integers] = field(default_factory=list)
    profiles: list[Tensor] = field(default_factory=list)


class ExampleLog:
    """One rank's results on one split at one measurement.

    Args:
        source: Where the batches come from.
        limit: Of more examples than this, a uniform sample is kept, the same at every measurement.
        always_kept: Gives the fingerprints of examples that are kept besides, up to `limit` more.
    """

    def __init__(
        self, source: Source, limit: float = math.inf, always_kept: Callable[[], Integers] = _no_integers
    ) -> None:
        self.size, self.obstacle, self.catalogue = source.size, source.obstacle, source.catalogue
        self.catalogue_paths = np.empty(0, dtype=object)
        self.profiles: Profiles | None = None
        self._source, self._limit, self._always_kept = source, limit, always_kept
        self._pending = _Pending()
        self._parts: list[Scores] = []
        self._sampling_keys: list[Integers] = []
        self._profiles: list[tuple[Integers, Any]] = []
        self._shapes: set[tuple[int, ...]] = set()
        self._batches = self._rows = self._profiled = 0
        self._is_closed = False

    def needs_inputs(self, examples: int) -> bool:
        """Whether the next batch's inputs have yet to be summarised."""
        return self._known_fingerprints(examples) is None

    def _known_fingerprints(self, examples: int) -> Integers | None:
        summaries: _Summaries | None = self._source.summaries
        return None if summaries is None else summaries.fingerprints_at(self._source.positions(self._batches, examples))

    def add(self, outcomes: Outcomes, examples: int, batch_inputs: InputSummary | None) -> None:
        """Take in a batch of `examples` examples with one class each, and their inputs if it `needs_inputs`."""
        assert outcomes.logits is not None
        labels = outcomes.subjects
        others = outcomes.logits.softmax(1).scatter(1, labels[:, None], -1.0)
        probabilities, rivals = others.topk(min(RIVALS, others.shape[1] - 1))
        classes = torch.vstack([labels, outcomes.predictions, rivals.T])
        self._add(classes, torch.vstack([outcomes.losses, probabilities.T]), outcomes.rows, examples, batch_inputs)

    def _add(
        self, classes: Tensor, numbers: Tensor, rows: Tensor | None, examples: int, batch_inputs: InputSummary | None
    ) -> None:
        pending = self._pending
        positions, known = self._source.positions(self._batches, examples), self._known_fingerprints(examples)
        if rows is None:
            self.obstacle = "the step picks the rows that it scores"
            rows, examples = torch.arange(classes.shape[1], device=classes.device), classes.shape[1]
            positions = known = np.full(examples, UNKNOWN)
        if known is None and batch_inputs is not None:
            self._keep(batch_inputs)
        pending.positions.append(positions)
        pending.known_fingerprints.append(np.full(examples, UNKNOWN) if known is None else known)
        pending.integers.append(torch.cat([rows[None] + pending.rows, classes]))
        pending.floats.append(numbers.float())
        pending.rows += examples
        self._batches += 1
        if pending.rows >= _PENDING_EXAMPLES:
            self._move_to_host()

    def summary_of(self, tensors: Sequence[Tensor]) -> InputSummary | None:
        """For the next batch's inputs, which then need not be held while the model runs."""
        if not tensors:
            return None
        chosen = slice(0)
        if self._source.summaries is None and self._profiled < MAX_PROFILES:
            order = self._source.order
            stride = math.ceil(((self.size or 0) if order is None else len(order)) / MAX_PROFILES) or 1
            chosen = slice(-(self._rows + self._pending.rows) % stride, None, stride)
        rows = np.arange(len(tensors[0]))[chosen]
        profiles = inputs.profiles(tensors[0][chosen]) if len(rows) else None
        return InputSummary(inputs.fingerprints(tensors), rows, profiles, tuple(tensors[0].shape[1:]))

    def _keep(self, summary: InputSummary) -> None:
        pending = self._pending
        pending.hashed_rows.append(pending.rows + np.arange(len(summary.fingerprints)))
        pending.fingerprints.append(summary.fingerprints)
        if summary.profiles is not None:
            pending.profiled_rows.append(pending.rows + summary.chosen)
            pending.profiles.append(summary.profiles)
            self._profiled += len(summary.chosen)
            self._shapes.add(summary.shape)

    def _paths(self, positions: Integers) -> Any:
        paths = np.empty(len(positions), dtype=object)
        if (file_at := self._source.file_at) is not None:
            paths[:] = [None if position == UNKNOWN else file_at(position) for position in positions.tolist()]
        return paths

    def _move_to_host(self) -> None:
        pending, self._pending = self._pending, _Pending()
        if not pending.integers:
            return
        integers, floats = (torch.cat(parts, 1).cpu().numpy() for parts in (pending.integers, pending.floats))
        (rows, labels, predictions), rivals = integers[:3], integers[3:].T
        losses, probabilities = floats[0], floats[1:].T
        positions, hashes = np.concatenate(pending.positions)[rows], np.concatenate(pending.known_fingerprints)
        if pending.fingerprints:
            hashes[np.concatenate(pending.hashed_rows)] = torch.cat(pending.fingerprints).cpu().numpy()
        if pending.profiles:
            places = places_in(rows, np.concatenate(pending.profiled_rows))
            values = torch.cat(pending.profiles).cpu().numpy()
            self._profiles.append((labels[places[places != UNKNOWN]], values[places != UNKNOWN]))
        paths, hashes = self._paths(positions), hashes[rows]
        self._parts.append(Scores(positions, paths, hashes, labels, predictions, rivals, losses, probabilities))
        # Without positions the inputs choose the sample, unless their order is all that is known of them.
        names = np.where(positions != UNKNOWN, positions, hashes if self.catalogue else self._rows + rows)
        self._sampling_keys.append(combined(names))
        self._rows += pending.rows
        if sum(map(len, self._parts)) > self._limit:
            self._thin_out(int(self._limit))

    def _thin_out(self, limit: int) -> None:
        scores, keys = Scores.joined(self._parts), np.concatenate(self._sampling_keys)
        order = keys.argsort(kind="stable")
        besides = order[limit:][np.isin(scores.fingerprint[order[limit:]], self._always_kept())][:limit]
        kept = np.sort(np.concatenate([order[:limit], besides]))
        self._parts, self._sampling_keys = [scores[kept]], [keys[kept]]

    def scores(self) -> Scores | None:
        """All that has been kept, or None without a batch. Nothing can be added afterwards."""
        if not self._is_closed:
            self._close()
        return self._parts[0] if self._parts else None

    def _close(self) -> None:
        self._move_to_host()
        self._is_closed, source = True, self._source
        self._parts = [Scores.joined(self._parts)] if self._parts else []
        if self.catalogue is not None:
            self.catalogue_paths = self._paths(self.catalogue.positions)
        if source.summaries is not None:
            self.profiles = source.summaries.profiles
        elif any(len(labels) for labels, _ in self._profiles):
            labels, values = map(np.concatenate, zip(*self._profiles, strict=True))
            self.profiles = Profiles(labels, values, self._shapes.pop() if len(self._shapes) == 1 else None)
        is_whole = self._limit == math.inf or self._rows <= MAX_HELD_OUT_EXAMPLES
        if source.summaries is None and self._parts and is_whole:
            known = self._parts[0][self._parts[0].position != UNKNOWN]
            source.summaries = _Summaries(known.position, known.fingerprint, self.profiles) if len(known) else None

    def __getstate__(self) -> dict[str, Any]:
        """Other ranks get the results, and nothing of the data set."""
        self.scores()
        return {**vars(self), "_source": None, "_always_kept": None, "_profiles": [], "_sampling_keys": []}
