"""Which loaders hold the training data, and which of their examples training can reach."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, SequentialSampler

from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.ranks import is_spread_over_ranks
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, users_code
from lightning_bounds.isolation.journal import unchanged
from lightning_bounds.sampling import loaders


def resolved(trainer: Trainer, given: Any, argument: str) -> Any:
    """`given`, or what the DataModule's or module's method of that name returns."""
    if not isinstance(given, str):
        return given
    owners = (trainer_access.datamodule(trainer), trainer.lightning_module)
    method = next((getattr(owner, given) for owner in owners if hasattr(owner, given)), None)
    if not callable(method):
        raise ConfigurationError(f"`{argument}={given!r}` names no method of the DataModule or the module.")
    with unchanged([trainer.lightning_module], locks_large_arrays=False), users_code(f"`{given}`"):
        return method()


def declared_validation_loaders(trainer: Trainer) -> list[Any]:
    """Those that `val_dataloader` gives. Many DataModules have none in `test`."""
    owners = [trainer.lightning_module, trainer_access.datamodule(trainer)]
    try:
        with unchanged(owners, locks_large_arrays=False):
            return trainer_access.declared_loaders(trainer, "val_dataloader")
    except CannotMeasureError:
        return []


class TrainingData:
    """`trained_on` are the loaders of an earlier `fit`, for a Trainer that no longer knows any."""

    def __init__(self, trainer: Trainer, train_loader: Any, trained_on: list[Any]) -> None:
        self._trainer = trainer
        self._train_loader = train_loader
        self._trained_on = trained_on
        self._given: list[Any] | None = None
        self._before_training: list[Any] | None = None

    @property
    def must_be_copied(self) -> bool:
        """Whether what training sees can only be known from its own batches: a stream, or a random part of the data."""
        if self.given():
            return False
        found = self.own()
        is_random_part = self._batch_limit(found) is not None and not all(map(_is_in_order, found))
        return is_random_part or not all(map(loaders.is_indexable, found))

    def _batch_limit(self, found: list[Any]) -> int | None:
        limit = self._trainer.num_training_batches
        is_limited = len(found) == 1 and loaders.is_indexable(found[0]) and 0 < limit < len(found[0])
        return int(limit) if is_limited else None

    def given(self) -> list[Any]:
        """The monitor's own `train_loader`, unless it is the stream that training reads."""
        if self._given is None:
            given = resolved(self._trainer, self._train_loader, "train_loader")
            is_trainers_stream = not loaders.is_indexable(given) and any(
                getattr(given, "dataset", given) is getattr(own, "dataset", own) for own in self.own()
            )
            self._given = [] if given is None or is_trainers_stream else [given]
        return self._given

    def own(self) -> list[Any]:
        if self._trainer.train_dataloader is not None:
            return trainer_access.training_loaders(self._trainer)
        if self._before_training is None:
            owners = [self._trainer.lightning_module, trainer_access.datamodule(self._trainer)]
            try:
                with unchanged(owners, locks_large_arrays=False):
                    self._before_training = trainer_access.training_loaders(self._trainer)
            except CannotMeasureError:
                self._before_training = []  # Most DataModules load their training data only for `fit`.
        return self._before_training or self._trained_on

    def usable(self, fits: Callable[[DataLoader[Any]], bool]) -> list[Any]:
        """The given loader, or the Trainer's: of several, those whose batches the model's call `fits`."""
        if not (found := self.given() or self.own()):
            raise CannotMeasureError("This Trainer has no training data. Pass it to the monitor as `train_loader=`.")
        if len(found) == 1 or (found := list(filter(fits, found))):
            return found
        raise CannotMeasureError(
            "No single training loader gives batches like those of validation. Pass one that does as `train_loader=`."
        )

    def keys(self, loader: DataLoader[Any]) -> tuple[Sequence[Any], bool]:
        keys, is_shared = loaders.examples_of(loader)
        if self.given():
            return keys, True
        if (limit := self._batch_limit([loader])) is not None and self._trainer.train_dataloader is not None:
            keys = keys[: limit * loaders.batch_size_of(loader) * (self._trainer.world_size if is_shared else 1)]
        return keys, is_shared


def _is_in_order(loader: Any) -> bool:
    if not loaders.is_indexable(loader):
        return False
    sampler = loaders.sampler_of(loader)
    if is_spread_over_ranks(loader):
        return not sampler.shuffle and loaders.own_sampler(loader) is sampler
    return type(sampler) is SequentialSampler
