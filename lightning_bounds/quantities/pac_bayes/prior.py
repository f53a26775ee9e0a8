"""Taking a trained model as a prior, with a record of what it was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.utils import data

from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.sharding import sharded_modules
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.pac_bayes.examples import Fingerprints
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.sampling import loaders


def snapshot_prior(model: nn.Module, *, trained_on: Any = None) -> Prior:
    """A copy of the model as it is now, for `PacBayesMonitor(prior=...)`, which refuses the examples that it saw.

    Args:
        model: The LightningModule. What it saw is read from the training and validation loaders of its last Trainer,
            since validation picks checkpoints and settings.
        trained_on: Further data sets or loaders that it saw, such as those of an earlier run. Where the model has no
            Trainer this is required, and `[]` says that it saw none of the certifying examples.

    Returns:
        The weights with fingerprints of those examples, which `save` writes to a file.
    """
    if sharded_modules(model):
        raise ConfigurationError(
            "No rank holds all of a sharded model. Load its checkpoint and take that as the prior."
        )
    observed = _loaders_of_last_run(model)
    if trained_on is None and not observed:
        raise ConfigurationError(
            "The model has no Trainer that says what it was trained on. Pass its training and validation data sets "
            "as `trained_on=[...]`, or `trained_on=[]` if none of them can hold a certifying example."
        )
    if trained_on is None and model.trainer.reload_dataloaders_every_n_epochs:  # type: ignore[union-attr]
        raise ConfigurationError(
            "The Trainer reloads its data, so earlier epochs may have seen other examples than the last. Pass data "
            "sets with all of them as `trained_on=[...]`, or `trained_on=[]` if every epoch had the same."
        )
    named = [] if trained_on is None else trained_on if isinstance(trained_on, list | tuple) else [trained_on]
    readable = list(filter(loaders.is_indexable, observed))
    if trained_on is None and len(readable) < len(observed):
        raise ConfigurationError(
            "The model was trained on a stream or custom loader, which cannot be read again. Pass data sets with its "
            "examples as `trained_on=[...]`, or `trained_on=[]` if it cannot hold a certifying example."
        )
    seen = [Fingerprints.of(loader, _possible_keys(loader)) for loader in readable]
    if named:  # The user's clean twins stand in for augmented data.
        seen = [replace(part, is_random=False) for part in seen]
    seen += [Fingerprints.of(loader, _possible_keys(loader)) for loader in map(_as_loader, named)]
    return Prior.of(model, seen=seen)


def _loaders_of_last_run(model: Any) -> list[Any]:
    try:
        trainer = model.trainer
    except (AttributeError, RuntimeError):
        return []
    if trainer is None or trainer.train_dataloader is None:
        return []
    return trainer_access.training_loaders(trainer) + trainer_access.loaders_in(trainer.val_dataloaders)


def _as_loader(examples: Any) -> data.DataLoader[Any]:
    if isinstance(examples, data.Dataset) and not isinstance(examples, data.IterableDataset):
        return data.DataLoader(examples)
    if not loaders.is_indexable(examples):
        raise ConfigurationError(
            f"`trained_on` must list indexable data sets or their DataLoaders, got {type(examples).__name__}."
        )
    return examples  # type: ignore[no-any-return]


def _possible_keys(loader: data.DataLoader[Any]) -> Sequence[int]:
    """A sampler of unknown kind may draw other examples in each epoch, so it counts as having drawn all."""
    if isinstance(loaders.own_sampler(loader), data.SubsetRandomSampler):
        return loaders.examples_of(loader)[0]
    return range(len(loader.dataset))  # type: ignore[arg-type]
