"""A guarantee on the test error, out of a training run."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_bounds.arguments import checked_integer, checked_number, one_or_several
from lightning_bounds.engine.callback import MeasuringCallback
from lightning_bounds.engine.options import Options
from lightning_bounds.errors import CannotMeasureError, ConfigurationError
from lightning_bounds.pac_bayes.certificate import Certificate
from lightning_bounds.pac_bayes.draws import Grid
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.pac_bayes.weights import Model
from lightning_bounds.quantities.classes import ClassTags
from lightning_bounds.quantities.pac_bayes.bound import PacBayesBound, checked_prior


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
        ignore_index: As for `ClassGapMonitor`.
        submodule, batch_fn, output_fn, prefix, on_unsupported, summary, report: Likewise.
        every_n_epochs, every_n_train_steps, time_budget: Likewise.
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
        class_names: Iterable[str] | None = None,
        ignore_index: int | None = None,
        submodule: str | None = None,
        batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
        output_fn: Callable[[Any], Tensor] | None = None,
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        prefix: str = "",
        on_unsupported: Literal["raise", "warn"] = "raise",
        summary: bool = True,
        report: bool = True,
        time_budget: float | None = None,
    ) -> None:
        max_examples = checked_integer("max_examples", max_examples)
        delta = checked_number("delta", delta, least=1e-100, below=1, example="0.05 for 95% confidence")
        is_data = hasattr(certify_on, "__getitem__") or hasattr(certify_on, "__iter__")
        if certify_on is not None and (not is_data or isinstance(certify_on, Tensor | tuple | dict)):
            raise ConfigurationError(
                "`certify_on` must be a data set, a DataLoader, or the name of a method that returns one; got "
                f"{type(certify_on).__name__}."
            )
        grid = Grid(tuple(one_or_several(scales)), tuple(one_or_several(fractions)))
        tags = ClassTags(class_names)
        self._bound = PacBayesBound(checked_prior(prior), certify_on, max_examples, delta, grid, tags)
        super().__init__(Options.among(locals()), [self._bound])

    @property
    def certificate(self) -> Certificate | None:
        """The best certificate so far, with its network's weights. Of several ranks, the first has it."""
        self._collect()
        return self._bound.state.certificate

    def certified_network(self, model: Model) -> Model:
        """The network that the logged bounds hold for.

        Args:
            model: The LightningModule that was trained. It is not changed.

        Returns:
            A copy of it, in eval mode and with the certified weights.
        """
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
        live = self._bound.state
        super().load_state_dict(state_dict)
        if self._bound.state is not live:  # `test(ckpt_path="best")` loads nothing.
            self._bound.state.resume_after(live.account)
