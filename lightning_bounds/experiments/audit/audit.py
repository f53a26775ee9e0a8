"""The public function `audit`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from lightning_bounds.arguments import checked_names, checked_number, plain_values
from lightning_bounds.callbacks.bounds import BoundsMonitor
from lightning_bounds.engine.options import PROBE_SIZE
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.experiments.audit.auditor import Auditor
from lightning_bounds.experiments.audit.checkpoints import PathLike, checkpoint_paths
from lightning_bounds.experiments.audit.data import DataSource, Loaders
from lightning_bounds.experiments.audit.monitors import Settings
from lightning_bounds.experiments.audit.passes import TRAINER_OPTIONS, defines_step
from lightning_bounds.experiments.audit.result import AuditResult
from lightning_bounds.experiments.trainers import original_module
from lightning_bounds.quantities.certified_threat import InputRange
from lightning_bounds.reporting.loggers import is_a
from lightning_bounds.robustness.threat import PerChannel


def audit(
    model: Any,
    *,
    datamodule: Any = None,
    train_loader: Any = None,
    val_loader: Any = None,
    test_loader: Any = None,
    checkpoints: PathLike | Iterable[PathLike] | None = None,
    delta: float = 0.05,
    certified_radius: float | None = None,
    certified_effort: float = 1.0,
    input_range: InputRange = "auto",
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    class_names: Iterable[str] | None = None,
    probe_size: int | None = PROBE_SIZE,
    ignore_index: int | None = None,
    submodule: str | None = None,
    batch_fn: Callable[[Any], tuple[Any, Any]] | None = None,
    output_fn: Callable[[Any], Tensor] | None = None,
    show_images: bool = True,
    progress: bool = True,
    trainer_options: Mapping[str, Any] | None = None,
) -> AuditResult:
    """Measure saved checkpoints without training: their gaps, findings, bounds, and a guarantee on the true error.

    The numbers are those that `BoundsMonitor` and `ErrorBoundMonitor` give in a run, which need not have had them.
    The model and the random generators are left as they were, and no file is written. Checkpoints are loaded with
    `weights_only=True`. One that is missing, is damaged or does not fit is named in a warning, and the rest go on.

    Args:
        model: A LightningModule with a `validation_step` or a `test_step`.
        datamodule: Gives the splits for which no loader is passed. After it come the model's own methods.
        train_loader: The training data. All of them are searched for leaks and wrong labels.
        val_loader: The data that the run validated on. Their guarantee allows for the whole run, so it needs a
            checkpoint that has more than weights.
        test_loader: Data that chose nothing. Their guarantee is a single look, and their keys start with `test_`.
        checkpoints: Files, or folders of `.ckpt` files. Without any, the weights are measured as they are.
        delta: The chance that any bound of this call is wrong. It is divided over the checkpoints and the splits.
        certified_radius: Also bound the error, and its gap to training, under any attack within this l-infinity radius.
        certified_effort, input_range, mean, std: As for `PathNormMonitor`.
        probe_size: The most training examples behind the gaps, as for `ClassGapMonitor`.
        class_names, ignore_index, submodule, batch_fn, output_fn, show_images: As for `ClassGapMonitor`.
        progress: Whether to show a progress bar.
        trainer_options: The Trainer's `accelerator`, `devices`, `precision`, `strategy` or `plugins`, for one device.

    Returns:
        `.history` has one record for each checkpoint that was measured, `.findings` are the last one's, and
        `.save_html(path)` writes the report. `.checkpoints` has each one's findings and notes, and `.skipped` says why
        others were left out.
    """
    if not is_a(model := original_module(model), "LightningModule"):
        raise ConfigurationError(f"`model` must be a LightningModule, got {type(model).__name__}.")
    if not any(defines_step(model, loop) for loop in ("validation", "test")):
        raise ConfigurationError(f"{type(model).__name__} needs a `validation_step` or a `test_step` to be audited.")
    if datamodule is not None and not is_a(datamodule, "LightningDataModule"):
        raise ConfigurationError(
            f"`datamodule` must be a LightningDataModule, got {type(datamodule).__name__}. Pass a loader as "
            "`train_loader=`, `val_loader=` or `test_loader=`."
        )
    if unknown := sorted((trainer_options or {}).keys() - TRAINER_OPTIONS):
        raise ConfigurationError(f"`trainer_options` takes only {', '.join(TRAINER_OPTIONS)}; got {unknown}.")
    delta = checked_number("delta", delta, least=1e-50, below=1, example="0.05 for 95% confidence")
    shared: dict[str, Any] = {"class_names": checked_names("class_names", class_names), "ignore_index": ignore_index}
    shared |= {"submodule": submodule, "batch_fn": batch_fn, "output_fn": output_fn}
    threat: dict[str, Any] = {"certified_radius": certified_radius, "certified_effort": certified_effort}
    threat |= {"input_range": plain_values(input_range), "mean": plain_values(mean), "std": plain_values(std)}
    BoundsMonitor(**shared, **threat, probe_size=probe_size)  # Checks those arguments before any file is read.
    source = DataSource(datamodule, Loaders(train_loader, val_loader, test_loader))
    auditor = Auditor(model, source, Settings(shared, threat, probe_size, show_images), delta, trainer_options or {})
    return auditor.run(checkpoint_paths(checkpoints), shows_progress=progress)
