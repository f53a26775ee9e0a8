"""When a monitor measures."""

from dataclasses import dataclass

from lightning_bounds.arguments import checked_integer
from lightning_bounds.errors import ConfigurationError


@dataclass(frozen=True)
class Schedule:
    """By default at each validation, or at each epoch's end in a run without any."""

    every_n_epochs: int | None
    every_n_train_steps: int | None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                checked_integer(name, value)
        if self.every_n_epochs and self.every_n_train_steps:
            raise ConfigurationError("Pass `every_n_epochs` or `every_n_train_steps`, not both.")

    def _is_due_in(self, epoch: int) -> bool:
        return self.every_n_train_steps is None and (epoch + 1) % (self.every_n_epochs or 1) == 0

    def at_validation(self, epoch: int) -> bool:
        return self._is_due_in(epoch)

    def at_epoch_end(self, epoch: int, *, validates: bool, was_measured: bool) -> bool:
        return self._is_due_in(epoch) and not was_measured and (self.every_n_epochs is not None or not validates)

    def at_step(self, before: int, after: int) -> bool:
        """With several optimizers a batch takes several steps, so it may jump over the multiple."""
        period = self.every_n_train_steps
        return period is not None and after // period > before // period
