"""The samples of the Trainer's data that monitors run the model on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_bounds.discovery.call import ModelCall, Task
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.augmentation import is_augmented, without_augmentation
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.sources import Sources
from lightning_bounds.engine.steps import evaluating
from lightning_bounds.engine.training_data import TrainingData
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.graph.inputs import Arguments, host_copy, map_leaves, settings_in, take_examples
from lightning_bounds.isolation.journal import unchanged
from lightning_bounds.isolation.state import preserved
from lightning_bounds.sampling import loaders, samples
from lightning_bounds.sampling.labels import LabelFinder
from lightning_bounds.sampling.points import MAX_SHAPES, ProbePoints, shape_of
from lightning_bounds.sampling.samples import CopiedSample, LoaderSample, Visitor


@dataclass
class Probe:
    """A fixed sample of a split, in batches as a step would receive them. `visit` is called inside `evaluating`."""

    parts: list[LoaderSample | CopiedSample]
    prepare: Callable[[Any], Any]
    origin: str
    is_distinct_on_ranks: bool = False
    class_sizes: dict[int, float] | None = None
    is_augmented: bool = False
    hook_owner: object = None
    population: int | None = None  # How many examples it was drawn from.
    # Found once for each probe: whether its inputs are on another scale than validation's, and its points for a call.
    is_on_another_scale: bool | None = None
    points: tuple[ModelCall, ProbePoints] | None = None

    @property
    def is_copied(self) -> bool:
        """Whether its batches were copied as they passed, so that any augmentation goes unnoticed."""
        return any(isinstance(part, CopiedSample) for part in self.parts)

    def visit(self, visitor: Visitor) -> None:
        # Seeded, so that a resumed run sees what an unbroken one does, also through a hook that draws numbers.
        with preserved(seed=0) if self.hook_owner is None else unchanged([self.hook_owner], seed=0):
            for part in self.parts:
                part.visit(lambda batch: visitor(self.prepare(batch)))


class Splits:
    """Samples are drawn when first needed, and again whenever the Trainer reloads its training data."""

    def __init__(self, trainer: Trainer, options: Options, trained_on: list[Any]) -> None:
        self._data = TrainingData(trainer, options.train_loader, trained_on)
        self._trainer = trainer
        self._transfer: Callable[..., Any] = partial(trainer_access.transferred, trainer)
        self._options = options
        self._share = slice(trainer.global_rank, None, trainer.world_size)
        self._seen_in_training = CopiedSample(options.probe_limit)
        self._seen_in_validation = defaultdict[int, CopiedSample](partial(CopiedSample, options.probe_limit))
        self._probes: dict[str, Probe] = {}
        self._labels = LabelFinder()
        self._loaded: object = None
        self.sources = Sources(trainer, self._read)
        self.held_out_shapes: dict[str, Any] = {}

    def find_loaders(self) -> None:
        """Call the user's `*_dataloader` methods now, rather than during a pass. An error recurs where it matters."""
        with suppress(CannotMeasureError, ConfigurationError):
            _ = self._data.given() or self._data.own()

    def offer_training_batch(self, batch: Any) -> None:
        self._forget_if_reloaded()
        if not self._seen_in_training.is_full and self.copies_training_batches:
            self._seen_in_training.offer(batch)

    def offer_held_out_batch(self, batch: Any, loader: int) -> None:
        if not all(map(loaders.is_indexable, trainer_access.held_out_loaders(self._trainer)[loader : loader + 1])):
            self._seen_in_validation[loader].offer(batch)

    def note_held_out_shape(self, batch: Any) -> None:
        """Keep two examples of each shape of batch. Some of the shapes may be the labels', so there is a wide limit."""
        if (shape := shape_of(batch)) not in self.held_out_shapes and len(self.held_out_shapes) < 4 * MAX_SHAPES:
            self.held_out_shapes[shape] = host_copy(batch if settings_in(batch) else take_examples(batch, slice(2)))

    def end_pass(self, *, is_training: bool) -> None:
        """A second pass over a short stream would repeat its examples."""
        for sample in [self._seen_in_training] if is_training else self._seen_in_validation.values():
            sample.close()

    @property
    def has_training_data(self) -> bool:
        return bool(self._data.given() or self._data.own())

    @property
    def copies_training_batches(self) -> bool:
        return self._data.must_be_copied

    def _cached(self, name: str, build: Callable[[], Probe]) -> Probe:
        self._forget_if_reloaded()
        if name not in self._probes:
            self._probes[name] = build()
        return self._probes[name]

    def _forget_if_reloaded(self) -> None:
        """A reloaded loader may hold other examples, even over the same data set."""
        if (loaded := trainer_access.loaded_training_data(self._trainer)) is not self._loaded:
            self.held_out_shapes = self.held_out_shapes if self._loaded is None else {}
            self._loaded, self._probes = loaded, {}
            self._seen_in_training = CopiedSample(self._options.probe_limit)

    def _transferring(self, parts: list[Any], origin: str, *, loader: int = 0, **properties: Any) -> Probe:
        transfer = partial(self._transfer, dataloader_idx=loader)
        return Probe(parts, transfer, origin, **properties, hook_owner=trainer_access.datamodule(self._trainer))

    def _read(self, loader: DataLoader[Any], keys: Sequence[Any], visitor: Visitor) -> None:
        with evaluating(self._trainer):
            self._transferring([LoaderSample(loader, keys, keep=False)], "").visit(visitor)

    def _copies(self, sample: CopiedSample, split: str) -> Probe:
        if sample.examples == 0:
            raise CannotMeasureError(f"No {split} batch has passed yet, and its loader cannot be read on the side.")
        device = self._trainer.strategy.root_device
        origin = f"copies of the first batches as {split} saw them, with any augmentation"
        return Probe([sample], lambda batch: map_leaves(lambda tensor: tensor.to(device), batch), origin)

    def _fitting(self, call: ModelCall) -> list[Any]:
        def fits(loader: DataLoader[Any]) -> bool:
            probe = self._transferring([LoaderSample(loader, loaders.examples_of(loader)[0][:2])], "")
            try:
                probe.visit(call.outcomes if isinstance(call.task, Task) else call.inputs_of)
            except (CannotMeasureError, ConfigurationError):
                return False
            return True

        return self._data.usable(fits)

    def training(self, call: ModelCall) -> Probe:
        """This rank's share of a class-stratified sample, or of all that the user's own loader holds."""
        if self.copies_training_batches and self._data.own():
            return self._copies(self._seen_in_training, "training")
        # Lightning may set validation up late, and until then its transform cannot stand in for augmentation.
        has_validation = bool(trainer_access.held_out_loaders(self._trainer))
        return self._cached(
            "stratified" if has_validation else "stratified, before validation", lambda: self._stratify(call)
        )

    def _stratify(self, call: ModelCall) -> Probe:
        found, is_given = self._fitting(call), bool(self._data.given())
        if not loaders.is_indexable(found[0]):
            return self._given_stream(found[0])
        parts, sizes, is_distinct, augmented, is_cleaned = [], Counter[int](), True, False, False
        populations = [self._data.keys(loader) for loader in found]
        total, has_classes = sum(len(keys) for keys, _ in populations), call.has_one_class_each
        for loader, (keys, is_shared) in zip(found, populations, strict=True):
            size = len(keys) if is_given else self._options.probe_limit * len(keys) // max(total, 1)
            with unchanged([trainer_access.datamodule(self._trainer)]):
                chosen, class_sizes = samples.stratified_keys(
                    loader,
                    keys,
                    size,
                    (lambda batch: call.labels_of(self._transfer(batch))) if has_classes else None,
                    call.require_task().ignore_index if has_classes else None,
                    self._labels,
                )
            clean = None
            if is_augmented(self._trainer, LoaderSample(loader, chosen[:8]), call):
                clean = without_augmentation(self._trainer, loader, chosen, call)
                augmented, is_cleaned = augmented or clean is None, is_cleaned or clean is not None
            share = self._share if is_shared else slice(None)
            parts.append(LoaderSample(loader if clean is None else clean, chosen, share=share))
            sizes.update(
                {
                    label: count / (self._trainer.world_size if is_shared else 1)
                    for label, count in (class_sizes or {}).items()
                }
            )
            is_distinct &= is_shared
        origin = "the given `train_loader`" if is_given else "all training examples"
        if not is_given and total > self._options.probe_limit:
            origin = f"a fixed {'class-stratified' if sizes else 'uniform'} sample of the {total:,} training examples"
        origin += ", read with validation's transform in place of the augmentation" * is_cleaned
        return self._transferring(
            parts,
            origin,
            is_distinct_on_ranks=is_distinct,
            class_sizes=dict(sizes) or None,
            is_augmented=augmented,
            population=total,
        )

    def datasets(self) -> list[Any]:
        """Those of training and of the first held-out loader."""
        found = [*(self._data.given() or self._data.own()), *trainer_access.held_out_loaders(self._trainer)[:1]]
        return [loader.dataset for loader in found if isinstance(loader, DataLoader)]

    def _given_stream(self, stream: Any) -> Probe:
        def build() -> Probe:
            sample = samples.copied_from(stream, self._options.probe_limit)
            return self._transferring([sample], "the start of the given `train_loader`")

        return self._cached("given stream", build)

    def points(self, call: ModelCall) -> ProbePoints:
        """From a uniform sample of the training data or, where that cannot be fed, from the observed step's inputs."""
        self._forget_if_reloaded()
        known = self._probes["uniform"].points if "uniform" in self._probes else None
        points = known[1] if known and known[0] is call and call.has_fixed_inputs else ProbePoints()
        if points.inputs is None and call.inputs is not None:
            with evaluating(self._trainer), suppress(CannotMeasureError):
                (probe := self._uniform(call)).visit(lambda batch: points.include(call.inputs_of(batch)))
                probe.points = call, points
        if points.inputs is None:
            points.include(call.example)
        return points

    def visit_inputs(self, call: ModelCall, visitor: Callable[[Arguments], None]) -> None:
        """The model's inputs in each batch of that sample or, where it cannot be fed, those of the observed step."""
        if call.inputs is None:
            visitor(call.example)
        else:
            self._uniform(call).visit(lambda batch: visitor(call.inputs_of(batch)))

    def _uniform(self, call: ModelCall) -> Probe:
        if self.copies_training_batches and self._data.own():
            return self._copies(self._seen_in_training, "training")

        def build() -> Probe:
            loader = self._fitting(call)[0]
            if not loaders.is_indexable(loader):
                return self._given_stream(loader)
            keys = samples.shuffled(self._data.keys(loader)[0], self._options.probe_limit)
            return self._transferring(
                [LoaderSample(loader, keys, keep=call.may_drift or not call.has_fixed_inputs)], "the training data"
            )

        return self._cached("uniform", build)

    def held_out(self, loader: int = 0) -> Probe:
        """This rank's share of a uniform sample of the validation data, for measuring between validations."""
        found = trainer_access.held_out_loaders(self._trainer)[loader : loader + 1]
        if not found or not loaders.is_indexable(found[0]):
            return self._copies(self._seen_in_validation[loader], "validation")

        def build() -> Probe:
            keys, is_shared = loaders.examples_of(found[0])
            chosen = samples.shuffled(keys, self._options.probe_limit)
            return replace(self.of_loader(found[0], chosen, is_shared, index=loader), population=len(keys))

        return self._cached(f"held out {loader}", build)

    def of_loader(
        self, loader: DataLoader[Any], keys: Sequence[Any], is_shared: bool, *, index: int = 0, keep: bool = True
    ) -> Probe:
        """The examples with these keys in the held-out loader of this index. If `is_shared`, this rank's share."""
        sample = LoaderSample(loader, keys, share=self._share if is_shared else slice(None), keep=keep)
        return self._transferring([sample], "the validation data", loader=index, is_distinct_on_ranks=is_shared)
