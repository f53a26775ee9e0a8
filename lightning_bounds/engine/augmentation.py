"""Whether training examples are augmented, and how to read them without it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.engine import trainer_access
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.closeness import agree
from lightning_bounds.graph.inputs import cloned, tensors_in
from lightning_bounds.isolation.journal import unchanged
from lightning_bounds.sampling.clean import are_on_one_scale, with_validations_transform
from lightning_bounds.sampling.loaders import is_indexable
from lightning_bounds.sampling.points import shape_of
from lightning_bounds.sampling.samples import LoaderSample

_VERIFIED_EXAMPLES = 32


def _batches(trainer: Trainer, sample: LoaderSample, seed: int) -> list[Any]:
    batches: list[Any] = []
    with unchanged([trainer_access.datamodule(trainer)], seed=seed):
        sample.read(lambda batch: batches.append(trainer_access.transferred(trainer, batch)), seed=seed)
    return batches


def _inputs(call: ModelCall, batches: list[Any]) -> list[Tensor]:
    return tensors_in(batches if call.inputs is None else list(map(call.inputs_of, batches)))


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(agree(a, b, 0.0) for a, b in zip(first, second, strict=False))


def is_augmented(trainer: Trainer, sample: LoaderSample, call: ModelCall) -> bool:
    """Whether two reads give the model different inputs. A data set, collate function or transfer hook can augment."""
    return not _are_equal(*(_inputs(call, _batches(trainer, sample, seed)) for seed in (0, 1)))


def without_augmentation(
    trainer: Trainer, loader: DataLoader[Any], keys: Sequence[Any], call: ModelCall
) -> DataLoader[Any] | None:
    """A loader of the same examples with validation's transform, if that is verified to be right on some of `keys`.

    They must come out the same at each read, in validation's shape, on the scale that training sees, and with
    training's labels.
    """
    keys = keys[:: max(1, len(keys) // _VERIFIED_EXAMPLES)][:_VERIFIED_EXAMPLES]

    def is_right(clean: DataLoader[Any]) -> bool:
        trained, found, again = (
            _batches(trainer, LoaderSample(source, keys), seed)
            for source, seed in ((loader, 0), (clean, 0), (clean, 1))
        )
        inputs = _inputs(call, found)
        if not _are_equal(inputs, _inputs(call, again)) or not are_on_one_scale(_inputs(call, trained), inputs):
            return False
        # A collate function that mixes examples gives no labels to compare with, and a crop moves a mask's.
        if clean.collate_fn is loader.collate_fn and call.has_one_class_each:
            labels = ([call.labels_of(cloned(batch)) for batch in side] for side in (trained, found))
            if not _are_equal(*labels):
                return False
        return call.inputs is not None and shape_of(call.inputs_of(found[0])) == shape_of(call.example)

    for validation in filter(is_indexable, trainer_access.held_out_loaders(trainer)[:1]):
        with suppress(CannotMeasureError):
            for clean in with_validations_transform(loader, validation):
                with suppress(CannotMeasureError):  # Validation's transform may not take training's raw examples.
                    if is_right(clean):
                        return clean
    return None
