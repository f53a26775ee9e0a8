"""`lightning-bounds audit`: measures the checkpoints of a run that LightningCLI configured."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lightning_bounds.dashboard.tables import paragraph
from lightning_bounds.dashboard.wording import percent_up
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, MonitorWarning
from lightning_bounds.experiments.audit.audit import audit
from lightning_bounds.experiments.audit.checkpoints import checkpoint_paths, read_checkpoint
from lightning_bounds.experiments.audit.result import AuditResult, short_names
from lightning_bounds.experiments.command.configuration import configured_run

_COLUMNS = {
    "class_gap/overall": ("gap", "{:+.1%}".format),
    "loss_gap/overall": ("gap in loss", "{:+.3g}".format),
    "error_bound/upper": ("true error at most", percent_up),
    "error_bound/robust_upper": ("under attack at most", percent_up),
}


def _first_content(paths: Sequence[Path]) -> dict[str, Any]:
    for path in paths:
        with suppress(CannotMeasureError):  # The audit names it.
            return {key: value for key, value in read_checkpoint(path).content.items() if "hyper_param" in str(key)}
    return {}


def _table(result: AuditResult) -> Table:
    """One row for each checkpoint and split."""
    keys = [key for key in _COLUMNS if any(key in record or f"test_{key}" in record for record in result.history)]
    numbers = (Column(title, justify="right") for title in ("epoch", "step", *(_COLUMNS[key][0] for key in keys)))
    table = Table(Column("checkpoint", overflow="fold"), "split", *numbers, box=box.SIMPLE_HEAD)
    names = short_names([own.path for own in result.checkpoints if own.path])
    for own in result.checkpoints:
        record, name = own.record, Text(names[own.path] if own.path else "the weights as built")
        labels = ["-" if record[label] is None else str(record[label]) for label in ("epoch", "step")]
        for split, stem in (("validation", ""), ("test", "test_")):
            if any(stem + key in record for key in keys):
                cells = (_COLUMNS[key][1](record[stem + key]) if stem + key in record else "-" for key in keys)
                table.add_row(name, split, *labels, *cells)
    return table


def run(
    config: Path,
    checkpoints: Sequence[Path],
    output: Path,
    model: str | None,
    data: str | None,
    settings: Sequence[tuple[str, str, str]],
    accelerator: str,
    **options: Any,
) -> int:
    """Print the last checkpoint's findings and a table, and write the page. The status is 1 if any was skipped.

    `options` are arguments of `audit`. Unless they are None, they replace those of the run's own monitors.
    """
    if output.is_dir():
        raise ConfigurationError(f"{output} is a folder. Give the name of a file, such as {output / 'audit.html'}.")
    sys.path.append(str(Path.cwd()))  # The training script had its own folder there.
    paths = checkpoint_paths(checkpoints)
    found = configured_run(config, {"model": model, "data": data}, settings, _first_content(paths))
    options = found.options | {name: value for name, value in options.items() if value is not None}
    options["trainer_options"]["accelerator"] = accelerator
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MonitorWarning)  # Their texts are then printed, without a line of our source.
        warnings.filterwarnings("ignore", ".*LeafSpec.*|.*does not have many workers.*")
        result = audit(found.model, datamodule=found.datamodule, checkpoints=paths, **options)
    if not result.checkpoints:
        raise CannotMeasureError("None of the checkpoints could be measured.")
    page, console = result.save_html(output), Console()
    with suppress(OSError, ValueError):  # A closed pipe, or a terminal that cannot show a class name.
        for finding in result.findings:
            console.print(paragraph(finding), "", sep="\n")
        console.print(_table(result))
    print(f"Report: {page.absolute()}")
    return int(bool(result.skipped))
