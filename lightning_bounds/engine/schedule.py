"""When a callback measures."""

from dataclasses import dataclass

from lightning_bounds.arguments import checked_integer
from lightning_bounds.errors import ConfigurationError


class Schedule:
    """Says for each kind of occasion in `fit` whether a measurement is due. `validate` and `test` always measure."""

    def at_start(self) -> bool:
        """On the initial weights."""
        return False

    def at_step(self, before: int, after: int) -> bool:
        """After a training batch that took the global step from `before` to `after`."""
        return False

    def at_validation(self, epoch: int) -> bool:
        return False

    def at_epoch_end(self, epoch: int, *, validates: bool, was_measured: bool) -> bool:
        """`validates` says whether the run has validation at all, and `was_measured` whether this epoch has values."""
        return False


@dataclass
class Periodic(Schedule):
    """By default at each validation, or at each epoch's end in a run without any."""

    every_n_epochs: int | None = None
    every_n_train_steps: int | None = None
    includes_start: bool = False

    def __post_init__(self) -> None:
        for name in ("every_n_epochs", "every_n_train_steps"):
            if (period := getattr(self, name)) is not None:
                setattr(self, name, checked_integer(name, period))
        if self.every_n_epochs and self.every_n_train_steps:
            raise ConfigurationError("Pass `every_n_epochs` or `every_n_train_steps`, not both.")

    def at_start(self) -> bool:
        return self.includes_start

    def at_step(self, before: int, after: int) -> bool:
        # With several optimizers a batch takes several steps, so it may jump over the multiple.
        period = self.every_n_train_steps
        return period is not None and after // period > before // period

    def at_validation(self, epoch: int) -> bool:
        return self.every_n_train_steps is None and (epoch + 1) % (self.every_n_epochs or 1) == 0

    def at_epoch_end(self, epoch: int, *, validates: bool, was_measured: bool) -> bool:
        return self.at_validation(epoch) and not was_measured and (self.every_n_epochs is not None or not validates)
