"""The examples that a certificate counts errors on, and running the model on them with other weights."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils import data

from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.augmentation import is_augmented
from lightning_bounds.engine.measurement import Measurement
from lightning_bounds.engine.training_data import resolved
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.journal import unchanged
from lightning_bounds.pac_bayes.bound import ErrorCounts
from lightning_bounds.pac_bayes.examples import Fingerprints, find_repeats
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import Weights, substituted
from lightning_bounds.quantities.independence import require_independent_scores
from lightning_bounds.sampling import loaders
from lightning_bounds.sampling.samples import LoaderSample, shuffled
from lightning_bounds.targets.labels import class_labels

_SEARCH_EXAMPLES = 1000
_FEW_EXAMPLES = 128
_ADVICE = "Pass a data set of clean examples as `certify_on=`."


def _resolve(trainer: Trainer, given: Any) -> data.DataLoader[Any]:
    given = resolved(trainer, given, "certify_on")
    training = trainer_access.training_loaders(trainer)
    if given is None and len(training) != 1:
        raise CannotMeasureError(f"A certificate is for one distribution, and there are several loaders. {_ADVICE}")
    loader = training[0] if given is None else given
    if given is not None and hasattr(given, "__getitem__") and not isinstance(given, data.IterableDataset):
        like = next(filter(loaders.is_indexable, training), data.DataLoader(given, 128))
        options = {name: getattr(like, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
        loader = data.DataLoader(given, loaders.batch_size_of(like), **options)
    if not loaders.is_indexable(loader):
        raise CannotMeasureError(f"A stream or custom loader cannot be read as a uniform sample. {_ADVICE}")
    return loader  # type: ignore[no-any-return]


def _population(loader: data.DataLoader[Any]) -> Sequence[int]:
    """Each example once, however often a sampler draws it or a rank's padding repeats it."""
    keys, sampler = loaders.examples_of(loader)[0], loaders.own_sampler(loader)
    if not isinstance(sampler, data.SubsetRandomSampler) and len(keys) != len(loader.dataset):  # type: ignore[arg-type]
        raise CannotMeasureError(
            f"{type(sampler).__name__} leaves examples out, so the others may be no uniform sample. {_ADVICE}"
        )
    if not keys:
        raise CannotMeasureError(f"There are no examples to certify on. {_ADVICE}")
    return keys


class _Sample(LoaderSample):
    def __init__(self, loader: data.DataLoader[Any], keys: Sequence[int]) -> None:
        super().__init__(loader, keys)
        size = loaders.batch_size_of(loader)
        self.batch_sizes = [min(size, len(keys) - start) for start in range(0, len(keys), size)]


class CertifyingExamples:
    """A fixed uniform sample, of which the prior saw nothing. Building it checks that."""

    def __init__(self, measurement: Measurement, given: Any, size: int, prior: Prior) -> None:
        loader = _resolve(measurement.trainer, given)
        population = _population(loader)
        keys = shuffled(population, size)
        self._loader, self._keys, self._attributes = loader, keys, prior.attributes
        self.read_few_again()
        identities = Fingerprints.of(loader, keys)
        with measurement.evaluating():
            is_random = identities.is_random or is_augmented(measurement.trainer, self._few, measurement.call)
        if is_random:
            raise CannotMeasureError(f"The examples differ from one read to the next, so they are augmented. {_ADVICE}")
        is_repeat = find_repeats(identities, prior.seen)
        firsts, repeats = ([keys[i] for i in flags.nonzero()[:, 0].tolist()] for flags in (~is_repeat, is_repeat))
        self._search = _Sample(loader, firsts[:_SEARCH_EXAMPLES])
        self._parts = self._search, _Sample(loader, firsts[_SEARCH_EXAMPLES:]), _Sample(loader, repeats)
        self.repeats = len(repeats)
        self.size, self.population = len(keys), len(population)
        self.fingerprint = int(identities.contents.sum())

    def read_few_again(self) -> None:
        """A kept copy would hide that the data set has been changed in place."""
        self._few = _Sample(self._loader, self._keys[:_FEW_EXAMPLES])

    def _run(
        self,
        measurement: Measurement,
        weights: Weights,
        samples: Sequence[_Sample],
        function: Any,
        *,
        with_own_attributes: bool = False,
    ) -> list[Any]:
        """`function(batch, its number of examples, its sample)` for each batch, with `weights` in the model."""
        trainer, results = measurement.trainer, []
        with (
            measurement.evaluating(),
            unchanged([trainer_access.datamodule(trainer)]),
            substituted(trainer.lightning_module, weights, {} if with_own_attributes else self._attributes),
        ):
            for sample in samples:
                sizes = iter(sample.batch_sizes)
                sample.visit(
                    lambda batch, sizes=sizes, sample=sample: results.append(  # type: ignore[misc]
                        function(trainer_access.transferred(trainer, batch), next(sizes), sample)
                    )
                )
        return results

    def _count(
        self, measurement: Measurement, weights: Weights, samples: Sequence[_Sample]
    ) -> tuple[ErrorCounts, Tensor]:
        """The counts, and the labels behind them."""

        def judge(batch: Any, size: int, sample: _Sample) -> tuple[Tensor, Tensor, Tensor, int]:
            logits, labels = _classify(measurement, batch, size)
            is_wrong = (logits.argmax(1) != labels).cpu()
            return is_wrong, labels.cpu(), torch.full_like(is_wrong, sample is self._parts[-1]), logits.shape[1]

        *columns, classes = zip(*self._run(measurement, weights, samples, judge), strict=True)
        is_wrong, labels, is_repeat = map(torch.cat, columns)
        return ErrorCounts.of(is_wrong, labels, max(classes), is_repeat=is_repeat), labels

    def count_errors(self, measurement: Measurement, weights: Weights) -> tuple[ErrorCounts, Tensor]:
        return self._count(measurement, weights, self._parts)

    def estimate_error(self, measurement: Measurement, weights: Weights) -> float:
        try:
            counts = self._count(measurement, weights, [self._search])[0]
        except CannotMeasureError:
            return 1.0  # Too much noise overflows half precision.
        return int(counts.errors.sum()) / max(1, counts.total)

    def classify_few(self, measurement: Measurement, weights: Weights) -> tuple[Tensor, Tensor]:
        found = self._run(measurement, weights, [self._few], lambda batch, size, _: _classify(measurement, batch, size))
        logits, labels = (torch.cat(column).cpu() for column in zip(*found, strict=True))
        return logits, labels

    def scores_of_few(self, measurement: Measurement, weights: Weights, *, with_own_attributes: bool = False) -> Tensor:
        """In the dtype that the model gave."""

        def scores(batch: Any, *_: Any) -> Tensor:
            found = measurement.call.scores_of(batch)[0].cpu()
            return found if found.ndim else found[None]

        return torch.cat(self._run(measurement, weights, [self._few], scores, with_own_attributes=with_own_attributes))

    def require_independent_scores(self, measurement: Measurement, weights: Weights) -> None:
        batches = self._run(measurement, weights, [self._few], lambda batch, size, _: (batch, size))
        with measurement.evaluating(), substituted(measurement.trainer.lightning_module, weights, self._attributes):
            require_independent_scores(measurement.call, batches)


def _classify(measurement: Measurement, batch: Any, size: int) -> tuple[Tensor, Tensor]:
    scores, targets = measurement.call.scores_of(batch)
    # Before any are ignored, since the few that remain may still share an example.
    if (count := len(class_labels(targets))) > size:
        raise CannotMeasureError(
            f"{size} examples of the data set gave {count} predictions. Tokens, pixels, nodes or crops of one "
            "example are not independent, so they cannot be certified."
        )
    return measurement.call.as_classes(scores, targets, size)
