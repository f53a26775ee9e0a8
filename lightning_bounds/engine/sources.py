"""Where in the user's data set the examples of a batch come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils import data

from lightning_bounds.diagnosis.examples import UNKNOWN, Integers
from lightning_bounds.diagnosis.inputs import fingerprints
from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine import trainer_access
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import cloned, example_count, tensors_in
from lightning_bounds.sampling import loaders, samples
from lightning_bounds.sampling.files import file_finder
from lightning_bounds.sampling.samples import LoaderSample, Visitor

if TYPE_CHECKING:
    from lightning_bounds.engine.splits import Probe

# The most held-out examples that have a record, and that are read on the side to find their positions.
MAX_HELD_OUT_EXAMPLES = 50_000

_STREAM = "they come from a stream, or were copied from the batches as they passed"
_REORDERED = "the loader's `collate_fn` or a transfer hook may change their order"
_SEVERAL = "they come from several data sets"
_OTHER_KEYS = "the data set's keys are not integers"
_SHUFFLED = "their order is not fixed, and the data set is too large to look them up. Do not shuffle it"


@dataclass(frozen=True)
class Catalogue:
    """The position, fingerprint and label of each example of a data set."""

    positions: Integers
    fingerprints: Integers
    labels: Integers


@dataclass
class Source:
    """The origin of a sequence of batches.

    With an `order`, they hold the examples at those positions, `batch_size` at a time. With a `catalogue`, examples
    can be looked up by their content. With neither, `obstacle` says why positions are not known. `size` is the number
    of examples that could be drawn, over all ranks. `summaries` is for a reader to keep what it has computed once.
    """

    size: int | None = None
    order: Integers | range | None = None
    batch_size: int = 0
    catalogue: Catalogue | None = None
    obstacle: str | None = None
    file_at: Callable[[int], str | None] | None = None
    loader: data.DataLoader[Any] | None = None  # Reads the examples at the positions.
    summaries: Any = field(default=None, repr=False)

    def positions(self, number: int, examples: int) -> Integers:
        """Those of the nth batch. One that has lost examples on the way has none."""
        start = number * self.batch_size
        found = () if self.order is None else self.order[start : start + self.batch_size]
        return np.asarray(found, dtype=np.int64) if len(found) == examples else np.full(examples, UNKNOWN)


def example_inputs(call: ModelCall, batch: Any) -> list[Tensor]:
    """The model's inputs that have a row for each example, largest first. Empty if they do not describe the example."""
    if call.inputs is None or not call.has_fixed_inputs:
        return []
    found = sorted((t for t in tensors_in(call.inputs_of(batch)) if t.ndim and t.numel()), key=lambda t: -t.numel())
    rows = [t for t in found if len(t) == example_count(batch) and t.layout == torch.strided and not t.is_complex()]
    return rows if rows and rows[0] is found[0] else []


def _as_positions(keys: Sequence[Any]) -> Integers | None:
    are_positions = all(isinstance(key, int | np.integer) and key >= 0 for key in keys)
    return np.array(keys, dtype=np.int64) if are_positions else None


def _fixed_order(loader: data.DataLoader[Any]) -> Integers | range | None:
    """The keys of the running pass, if they can be known without running any code of the user's."""
    sampler = loaders.sampler_of(loader)
    if sampler is loader.batch_sampler or not getattr(loader, "in_order", True):
        return None
    if type(sampler) is data.SequentialSampler:
        return range(len(sampler))
    return _as_positions(list(sampler)) if type(sampler) in (data.DistributedSampler, list, tuple, range) else None


class Sources:
    """Finds the source of the training probe and of the first held-out loader, once for each.

    `read` passes the examples with some keys to a visitor, in batches as a step would receive them.
    """

    def __init__(self, trainer: Trainer, read: Callable[[data.DataLoader[Any], Sequence[Any], Visitor], None]) -> None:
        self._trainer, self._read = trainer, read
        self._known: dict[str, tuple[object, Source]] = {}

    def _cached(self, role: str, owner: object, find: Callable[[], Source]) -> Source:
        if role not in self._known or self._known[role][0] is not owner:
            try:
                source = find()
            except CannotMeasureError as error:  # The gaps do not depend on positions.
                source = Source(obstacle=f"looking them up failed. {str(error).rstrip('.')}")
            self._known[role] = owner, source
        return self._known[role][1]

    def loader_of(self, split: str) -> data.DataLoader[Any] | None:
        """The loader in whose data set the positions of a split's examples lie, if they are known."""
        roles = ["train"] if split == "train" else ["pass", "held out"]
        return next((self._known[role][1].loader for role in roles if role in self._known), None)

    def of_probe(self, role: str, probe: "Probe", call: ModelCall) -> Source:
        def find() -> Source:
            if len(probe.parts) > 1:
                return Source(probe.population, obstacle=_SEVERAL)
            if not isinstance(part := probe.parts[0], LoaderSample):
                return Source(obstacle=_STREAM)
            if (order := _as_positions(part.keys)) is None or not self._keeps_order(part.loader, order.tolist(), call):
                return Source(probe.population, obstacle=_OTHER_KEYS if order is None else _REORDERED)
            batch_size = loaders.batch_size_of(part.loader)
            files = file_finder(part.loader.dataset)
            return Source(probe.population, order, batch_size, file_at=files, loader=part.loader)

        return self._cached(role, probe, find)

    def of_running_pass(self, call: ModelCall) -> Source:
        loader = trainer_access.held_out_loaders(self._trainer)[0]
        order = _fixed_order(loader) if loaders.is_indexable(loader) else None
        source = self._cached("pass", loader, lambda: self._of_loader(loader, order, call))
        if source.order is not None:
            source.order = order  # A distributed sampler may shuffle anew in each epoch.
        return source

    def _of_loader(self, loader: Any, order: Integers | range | None, call: ModelCall) -> Source:
        if not loaders.is_indexable(loader):
            return Source(obstacle=_STREAM)
        keys, files = loaders.examples_of(loader)[0], file_finder(loader.dataset)
        if not self._keeps_order(loader, keys, call):
            return Source(len(keys), obstacle=_REORDERED)
        if order is not None:
            return Source(len(keys), order, loaders.batch_size_of(loader), file_at=files, loader=loader)
        if not isinstance(keys, range) and _as_positions(keys) is None:
            return Source(len(keys), obstacle=_OTHER_KEYS)
        if len(keys) > MAX_HELD_OUT_EXAMPLES:
            return Source(len(keys), obstacle=_SHUFFLED)
        return Source(len(keys), catalogue=self._catalogue(loader, keys, call), file_at=files, loader=loader)

    def _keeps_order(self, loader: data.DataLoader[Any], keys: Sequence[Any], call: ModelCall) -> bool:
        """Whether reversing a batch's keys reverses its rows. Collate functions for text often sort by length."""
        is_standard = loader.collate_fn is data.default_collate and not trainer_access.has_transfer_hooks(self._trainer)
        if is_standard or len(chosen := samples.shuffled(keys, loaders.batch_size_of(loader))) < 2:
            return True
        found: list[list[Tensor]] = []

        def describe(batch: Any) -> None:
            inputs = example_inputs(call, batch)
            targets = tensors_in(call.targets_of(cloned(batch)))
            found.append([*map(torch.atleast_1d, targets), *([fingerprints(inputs)] if inputs else [])])

        self._read(loader, chosen, describe)
        self._read(loader, chosen[::-1], describe)
        # Augmentation changes the fingerprints, and equal labels show nothing. Either is enough if it shows the order.
        return any(a.flip(0).equal(b) and not a.equal(b) for a, b in zip(*found, strict=False))

    def _catalogue(self, loader: data.DataLoader[Any], keys: Sequence[Any], call: ModelCall) -> Catalogue:
        source = Source(order=np.array(keys, dtype=np.int64), batch_size=loaders.batch_size_of(loader))
        positions: list[Integers] = []
        contents: list[Tensor] = []

        def describe(batch: Any) -> None:
            if not (inputs := example_inputs(call, batch)):
                raise CannotMeasureError("Their order is not fixed, and their inputs cannot be told apart.")
            hashes = fingerprints(inputs)
            has_classes = call.has_one_class_each
            labels = call.labels_of(batch).to(hashes.device) if has_classes else torch.full_like(hashes, UNKNOWN)
            if len(labels) != len(hashes):
                raise CannotMeasureError("The step scores only some rows of a batch.")
            positions.append(source.positions(len(positions), len(hashes)))
            contents.append(torch.stack([hashes, labels]))

        self._read(loader, keys, describe)
        return Catalogue(np.concatenate(positions), *torch.cat(contents, 1).cpu().numpy())
