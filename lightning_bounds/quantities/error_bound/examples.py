"""Which held-out examples a bound is counted on, and the fingerprints of those that training and validation saw."""

from collections.abc import Iterable, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from lightning_bounds.diagnosis.inputs import fingerprints
from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.augmentation import is_augmented
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.sources import example_inputs
from lightning_bounds.engine.splits import Probe
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import example_count, holds_examples, tensors_in
from lightning_bounds.quantities.independence import require_independent_scores
from lightning_bounds.sampling import loaders
from lightning_bounds.sampling.samples import CopiedSample, LoaderSample

NO_EXAMPLES = torch.zeros(0, dtype=torch.int64, device="cpu")
_FEW_EXAMPLES, _LEAST_EXAMPLES = 128, 16
_TRACED_EXAMPLES = 4096
_UNIFORM = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.DistributedSampler)


def merged(parts: Iterable[Tensor]) -> Tensor:
    """The distinct fingerprints among the parts."""
    return torch.cat([NO_EXAMPLES, *parts]).unique()  # type: ignore[no-any-return]


def fingerprints_of(call: ModelCall, batch: Any) -> Tensor:
    """On the host, a hash of each example: of the model's inputs or, failing those, of the batch without its labels."""
    count = example_count(batch)
    inputs = example_inputs(call, batch) or [
        tensor
        for tensor in tensors_in(batch)
        if holds_examples(tensor, count) and tensor.shape[1:].numel() > 1 and tensor.layout == torch.strided
    ]
    if not inputs:
        raise CannotMeasureError(
            "The model's inputs have no row for each example, so repeated examples cannot be found. Say with "
            "`batch_fn=` how a batch gives such inputs."
        )
    return fingerprints(inputs).cpu()


def _fingerprints_in(probe: Probe, call: ModelCall) -> Tensor:
    found = [NO_EXAMPLES]
    probe.visit(lambda batch: found.append(fingerprints_of(call, batch)))
    return torch.cat(found)


@dataclass(frozen=True)
class TrainingExamples:
    """One rank's share of the training examples that were compared. `population` is None if it is not known."""

    fingerprints: Tensor = NO_EXAMPLES
    population: int | None = None
    is_distinct_on_ranks: bool = False
    is_augmented: bool = False


@dataclass(frozen=True)
class TrainingTrace:
    """The fingerprints that a checkpoint keeps of the training examples, so that another split is noticed.

    `copies` are those that validation had too. `sample` is a uniform one of the others.
    """

    copies: Tensor = NO_EXAMPLES
    sample: Tensor = NO_EXAMPLES

    def extended(self, trained: Tensor, validated: Tensor) -> "TrainingTrace":
        is_copy = torch.isin(trained, validated)
        least = merged([self.sample, trained[~is_copy]])[:_TRACED_EXAMPLES].clone()  # Hashes, so in no real order.
        return TrainingTrace(merged([self.copies, trained[is_copy]]), least)


class TrainingReader:
    """Reads the training examples once, and again only when the Trainer has others."""

    def __init__(self) -> None:
        self._source: object = None
        self._found = TrainingExamples()

    def examples(self, measurement: Measurement) -> TrainingExamples:
        # Without training data the bound is still given, and says that it was compared with none.
        with suppress(CannotMeasureError), measurement.evaluating():
            probe = measurement.splits.training(measurement.call)
            source = [(part, part.examples if isinstance(part, CopiedSample) else 0) for part in probe.parts]
            if source != self._source:
                self._source, self._found = source, TrainingExamples()
                unkept = [
                    LoaderSample(part.loader, part.keys, keep=False) if isinstance(part, LoaderSample) else part
                    for part in probe.parts
                ]
                found = _fingerprints_in(replace(probe, parts=unkept), measurement.call)
                population = _reachable_examples(probe, measurement)
                self._found = TrainingExamples(found, population, probe.is_distinct_on_ranks, probe.is_augmented)
        return self._found


def _reachable_examples(probe: Probe, measurement: Measurement) -> int | None:
    """How many examples training may see over all epochs, if that is known.

    A custom sampler, or a limit on the batches of a shuffled loader, may give other examples in each epoch.
    """
    if probe.is_copied:
        found = trainer_access.loaders_in(measurement.trainer.train_dataloader)
    else:
        found = [part.loader for part in probe.parts if isinstance(part, LoaderSample)]
        fixed = (*_UNIFORM, data.WeightedRandomSampler, list, tuple, range)
        if all(type(loaders.own_sampler(loader)) in fixed for loader in found):
            return probe.population
    if not found or not all(loaders.is_indexable(loader) and isinstance(loader.dataset, Sized) for loader in found):
        return probe.population
    return sum(len(loader.dataset) for loader in found)


def validation_fingerprints(measurement: Measurement, sources: Iterable[tuple[int, Any]]) -> tuple[Tensor, int]:
    """This rank's share of the examples in some loaders, each with its index; and how many loaders cannot be read."""
    found, unread = [], 0
    for index, loader in sources:
        unread += 1
        with suppress(CannotMeasureError), measurement.evaluating():
            if loaders.is_indexable(loader):
                probe = measurement.splits.of_loader(loader, *loaders.examples_of(loader), index=index, keep=False)
                found.append(_fingerprints_in(probe, measurement.call))
                unread -= 1
    return merged(found), unread


class HeldOutExamples:
    """The first held-out loader, which must give each of its examples unchanged and equally often.

    If the Trainer's pass covers only the loader's start, which may be sorted by class, `substitute` is a uniform sample
    to use in its place.
    """

    def __init__(self, measurement: Measurement, loader: Any) -> None:
        self.loader = loader
        self.is_stream = not loaders.is_indexable(loader)
        self._few: tuple[Probe, int] | None = None  # A small uniform sample, and its size.
        self.substitute: Probe | None = None
        trainer = measurement.trainer
        batches = (trainer.num_test_batches if trainer.testing else trainer.num_val_batches)[0]
        if self.is_stream:
            limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
            if (isinstance(limit, int) or limit < 1) and not trainer_access.is_dry_run(trainer):
                raise CannotMeasureError(
                    "The Trainer's limit on held-out batches cuts a stream short, and its start may be no uniform "
                    "sample. Lift the limit, or give a data set with a length."
                )
            return
        keys, is_shared = _population(loader)
        few = loaders.shuffled(keys, _FEW_EXAMPLES)
        with measurement.evaluating():
            if is_augmented(trainer, LoaderSample(loader, few), measurement.call):
                raise CannotMeasureError(
                    "The held-out examples differ from one read to the next, so they are augmented. Give their loader "
                    "no random transform."
                )
        few = few[: max(_LEAST_EXAMPLES, loaders.batch_size_of(loader))]
        self._few = measurement.splits.of_loader(loader, few, is_shared=False), len(few)
        size = loaders.batch_size_of(loader) * (trainer.world_size if is_shared else 1)
        is_cut_short = batches < len(loader)
        if is_cut_short or (_drops_examples(loader) and len(keys) % size):
            chosen = loaders.shuffled(keys, int(batches * size) if is_cut_short else len(keys))
            self.substitute = measurement.splits.of_loader(loader, chosen, is_shared)

    def whole(self, measurement: Measurement) -> Probe:
        """What to use in place of a pass that was resumed in its middle."""
        if self.is_stream:
            raise CannotMeasureError("The run resumed within a validation, whose rest may be no uniform sample.")
        return self.substitute or measurement.splits.of_loader(self.loader, *_population(self.loader), keep=False)

    def require_independent(self, measurement: Measurement, batch: Any) -> None:
        """Each example must give one prediction, which depends on it alone. A stream is checked on `batch`."""
        batches = [] if self._few else [batch]
        with measurement.evaluating():
            if self._few is not None:
                self._few[0].visit(batches.append)
                if (rows := sum(map(example_count, batches))) > self._few[1]:
                    raise CannotMeasureError(
                        f"{self._few[1]} held-out examples gave {rows} rows of a batch. Crops or parts of one example "
                        "are not independent. Give each example one row."
                    )
            require_independent_scores(measurement.call, [(batch, example_count(batch)) for batch in batches])


def _drops_examples(loader: data.DataLoader[Any]) -> bool:
    return any(getattr(part, "drop_last", False) for part in (loader.batch_sampler, loaders.sampler_of(loader)))


def _population(loader: data.DataLoader[Any]) -> tuple[Sequence[Any], bool]:
    """The loader's keys, and whether the ranks share them. A sampler that favours some examples is refused."""
    (keys, is_shared), sampler = loaders.examples_of(loader), loaders.own_sampler(loader)
    is_listed = isinstance(sampler, list | tuple | range)
    is_whole = len(keys) == len(loader.dataset)  # type: ignore[arg-type]
    if isinstance(sampler, data.WeightedRandomSampler) or not (type(sampler) in _UNIFORM or is_listed or is_whole):
        raise CannotMeasureError(
            f"{type(sampler).__name__} weights the held-out examples or leaves some out, so they may be no uniform "
            "sample. Give their loader no sampler, and choose examples with a `Subset`."
        )
    if not len(keys):
        raise CannotMeasureError("The held-out loader has no examples.")
    return keys, is_shared
