"""The entry point of `lightning-bounds`.

It stands beside the package, because importing any part of that loads torch and Lightning, which takes seconds. So
`--help` and mistakes in the arguments are answered at once. The work is done in `lightning_bounds.experiments.command`.
"""

import argparse
import importlib
import re
import sys
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

_ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps")


def _add_report(subcommands: Any) -> None:
    text = "Turn the folder of a run into a page, or compare several runs."
    parser = subcommands.add_parser("report", help=text, description=text)
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="+", help="a run's folder, as its logger has it")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="the page to write")
    parser.add_argument("--table", metavar="FILE", type=Path, help="also write the history as a tidy CSV table")
    parser.add_argument("--no-images", dest="show_images", action="store_false", help="leave out pictures of examples")


def _setting(text: str) -> tuple[str, str, str]:
    if (found := re.fullmatch(r"(model|data)\.(?:init_args\.)?(\w+)=(.*)", text, re.DOTALL)) is None:
        raise argparse.ArgumentTypeError(f"expected model.NAME=VALUE or data.NAME=VALUE, got {text!r}")
    return found[1], found[2], found[3]


def _number(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise argparse.ArgumentTypeError(f"expected a number such as 0.01 or 2/255, got {text!r}") from None


def _add_audit(subcommands: Any) -> None:
    text = "Measure saved checkpoints: their gaps, findings, bounds, and a guarantee on the true error."
    add = subcommands.add_parser("audit", help=text, description=text).add_argument
    add("config", metavar="CONFIG", type=Path, help="the run's LightningCLI configuration, such as its config.yaml")
    add("checkpoints", metavar="CHECKPOINT", type=Path, nargs="*", help="a file, or a folder of .ckpt files")
    add("-o", "--output", metavar="FILE", type=Path, default=Path("audit.html"), help="default: %(default)s")
    add("--model", metavar="CLASS", help="the LightningModule's import path, if the configuration does not give it")
    add("--data", metavar="CLASS", help="the same for the DataModule")
    text = "give or change an argument, as in data.batch_size=64; may be repeated"
    add("--set", dest="settings", metavar="KEY=VALUE", type=_setting, action="append", default=[], help=text)
    add("--delta", type=_number, help="the chance that any bound is wrong; default: the run's, or 0.05")
    add("--certified-radius", metavar="RADIUS", type=_number, help="also bound the error under attack, as in 2/255")
    add("--accelerator", type=str.lower, choices=_ACCELERATORS, default="auto", help="default: %(default)s")
    add("--no-images", dest="show_images", action="store_false", default=None, help="leave out pictures of examples")
    add("--no-progress", dest="progress", action="store_false", help="show no progress bars")


def _parser() -> argparse.ArgumentParser:
    description = "Reports on training runs, and guarantees for their checkpoints."
    parser = argparse.ArgumentParser(prog="lightning-bounds", description=description)
    subcommands = parser.add_subparsers(dest="subcommand", required=True)
    _add_report(subcommands)
    _add_audit(subcommands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, by default with the process's arguments, and return the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    options = vars(_parser().parse_args([*map(str.lower, words[:1]), *words[1:]]))
    name = options.pop("subcommand")

    from lightning_bounds.errors import CannotMeasureError, ConfigurationError

    try:
        return importlib.import_module(f"lightning_bounds.experiments.command.{name}").run(**options) or 0
    except (CannotMeasureError, ConfigurationError, OSError) as error:
        print(f"lightning-bounds {name}: error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
