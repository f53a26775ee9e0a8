"""A guarantee on the test error, out of a training run."""

import os
from collections.abc import Callable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_bounds.arguments import checked_integer
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.engine.schedule import Schedule
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.pac_bayes.certificate import Certificate
from lightning_bounds.pac_bayes.confidence import DeltaBudget
from lightning_bounds.pac_bayes.draws import Grid
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import Model
from lightning_bounds.quantities.classes import ClassTags
from lightning_bounds.quantities.pac_bayes.bound import PacBayesBound


class PacBayesMonitor(MeasuringCallback):
    """Logs a bound on the true error, overall and per class, of a network drawn near the trained one.

    With probability 1 - `delta`, every bound of the run holds, resumes included. The keys describe the best network
    so far, which `certified_network` returns. The examples must be independent draws from the distribution that the
    network will meet, and neither the prior nor the preprocessing may depend on them.

    Args:
        prior: By default the initialisation, and weights that look loaded or trained are refused. Or what
            `snapshot_prior` returned, or the path that it was saved to. Or "start": the weights at the start of the
            run, on your word that they saw no certifying example.
        certify_on: The certifying examples, unaugmented: a data set, a DataLoader, or the name of a method of the
            DataModule or LightningModule that returns one. By default, the Trainer's training data.
        delta: The chance that any bound of the run is wrong.
        max_examples: Of more examples than this, a fixed uniform sample is used.
        scales: The noise's standard deviations to choose from. Fix them without looking at a certificate.
        fractions: How far to go from the prior to the trained weights, likewise.
        class_names: One name per class, in label order. By default a class is logged under its index.

    The other arguments are those of `ClassGapMonitor`.
    """

    def __init__(
        self,
        *,
        prior: str | Path | Prior | None = None,
        certify_on: Any = None,
        delta: float = 0.05,
        max_examples: int = 100_000,
        scales: Sequence[float] = Grid.scales,
        fractions: Sequence[float] = Grid.fractions,
        class_names: Sequence[str] | None = None,
        ignore_index: int | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
        summary: bool = True,
    ) -> None:
        checked_integer("max_examples", max_examples)
        if not isinstance(delta, float) or not 1e-100 <= delta < 1:
            raise ConfigurationError(f"`delta` must lie between 0 and 1, as 0.05 for 95% confidence; got {delta!r}.")
        is_data = hasattr(certify_on, "__getitem__") or hasattr(certify_on, "__iter__")
        if certify_on is not None and (not is_data or isinstance(certify_on, Tensor | tuple | dict)):
            raise ConfigurationError(
                "`certify_on` must be a data set, a DataLoader, or the name of a method that returns one; got "
                f"{type(certify_on).__name__}."
            )
        grid = Grid(*(tuple(side) if hasattr(side, "__iter__") else (side,) for side in (scales, fractions)))  # type: ignore[arg-type]
        tags = ClassTags(class_names)
        self._bound = PacBayesBound(_named(prior), certify_on, max_examples, delta, grid, tags)
        schedule = Schedule(every_n_epochs, every_n_train_steps)
        options = Options(
            submodule, batch_fn, output_fn, schedule, prefix, on_unsupported, summary, ignore_index=ignore_index
        )
        super().__init__(options, [self._bound])

    @property
    def certificate(self) -> Certificate | None:
        """The best certificate so far, with its network's weights. Of several ranks, the first has it."""
        self._history.collect()
        return next(map(Certificate.from_state, self._history.memory.get("certificate", ())), None)

    def certified_network(self, model: Model) -> Model:
        """A copy of the LightningModule, in eval mode, with the weights that the logged bounds hold for."""
        if (certificate := self.certificate) is None:
            raise CannotMeasureError(
                "Nothing has been certified in this process. Call `fit` first, and ask on the first rank. "
                + " ".join(self.notes)
            )
        return certificate.network(model)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.is_global_zero:
            self._bound.note_as_built(pl_module)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        memory = self._history.memory
        live = DeltaBudget(*memory.get("account", ()))
        before = memory.get("account")
        super().load_state_dict(state_dict)
        if before is not None and memory.get("account") is before:
            return  # Nothing was loaded, as in `test(ckpt_path="best")`.
        for name, kind in (("prior", Prior), ("certificate", Certificate)):
            for state in memory.get(name, ()):
                kind.from_state(state)  # Refuses a newer format.
        # The Tuner restores a state from before any training, which starts no new leg.
        if "prior" in memory or "account" in memory or live != DeltaBudget():
            stored = DeltaBudget(*memory.get("account", ()))
            memory["account"] = list(astuple(max(live, stored, key=lambda account: account.resumes).resumed()))


def _named(prior: Any) -> Prior | Literal["start"] | None:
    if prior is None or isinstance(prior, Prior) or (isinstance(prior, str) and prior == "start"):
        return prior  # type: ignore[return-value]
    if isinstance(prior, str | os.PathLike):
        return Prior.load(prior)
    raise ConfigurationError(
        f'`prior` must come from `snapshot_prior(model)`, or be the path of a saved one, or "start"; got '
        f"{type(prior).__name__}. Weights alone do not say which examples they saw."
    )
