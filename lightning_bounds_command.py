"""The entry point of `lightning-bounds`.

It stands beside the package, because importing any part of that loads torch and Lightning, which takes seconds. So
`--help` and mistakes in the arguments are answered at once. The work is done in `lightning_bounds.experiments.command`.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def _add_report(subcommands: Any) -> None:
    text = "Turn the folder of a run into a page, or compare several runs."
    parser = subcommands.add_parser("report", help=text, description=text)
    parser.add_argument("folders", metavar="FOLDER", type=Path, nargs="+", help="a run's folder, as its logger has it")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="the page to write")
    parser.add_argument("--table", metavar="FILE", type=Path, help="also write the history as a tidy CSV table")
    parser.add_argument("--no-images", dest="show_images", action="store_false", help="leave out pictures of examples")


def _parser() -> argparse.ArgumentParser:
    description = "Reports on training runs, and guarantees for their checkpoints."
    parser = argparse.ArgumentParser(prog="lightning-bounds", description=description)
    subcommands = parser.add_subparsers(dest="subcommand", required=True)
    _add_report(subcommands)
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
