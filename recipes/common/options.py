"""One way for every recipe to take options, and to put its results into one folder."""

import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, EnumMeta
from functools import update_wrapper
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Union, get_args, get_origin

import lightning
import matplotlib
import rich
from jsonargparse import ArgumentParser
from lightning.fabric.utilities.warnings import PossibleUserWarning
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from lightning_bounds.dashboard.drawing import COLOURS
from lightning_bounds.reporting.spreadsheet import as_csv

T = TypeVar("T")

if TYPE_CHECKING:
    Count = int
else:
    from jsonargparse.typing import PositiveInt as Count

__all__ = ["Count", "RecipeError", "Run", "main"]


class RecipeError(Exception):
    """Ends a recipe with a message in place of a traceback."""


@dataclass
class Run:
    """The options of every recipe.

    Args:
        seed: Seeds every generator.
        output: The folder for all results. By default, runs/ and the recipe's name.
        progress: Show progress bars.
    """

    seed: int = 0
    output: Path = Path("runs", Path(sys.argv[0]).stem)
    progress: bool = True

    def trainer(self, **options: Any) -> lightning.Trainer:
        defaults: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
        return lightning.Trainer(
            default_root_dir=self.output, enable_progress_bar=self.progress, devices=1, **{**defaults, **options}
        )

    def track(self, items: Sequence[T], description: str) -> Iterable[T]:
        return track(items, description, console=Console(stderr=True), disable=not self.progress, auto_refresh=False)

    def save_csv(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Save the rows. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
        columns = list(dict.fromkeys(key for row in rows for key in row))
        text = as_csv([columns, *([row.get(column) for column in columns] for row in rows)])
        (self.output / f"{name}.csv").write_text(text, encoding="utf-8", newline="")

    def report(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Print the rows as a table, and save them."""
        self.save_csv(name, rows)
        table = Table(*(Column(title, overflow="fold") for title in rows[0]), box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*(Text(f"{value:.4g}" if isinstance(value, float) else str(value)) for value in row.values()))
        rich.print(table)
        print(f"Saved in {self.output / name}.csv")


class _AnyCase(EnumMeta):
    def __getitem__(cls, name: Any) -> Any:
        by_lower_case = {choice.casefold(): choice for choice in cls.__members__}
        return super().__getitem__(by_lower_case[str(name).casefold()])


class _Choice(Enum, metaclass=_AnyCase):
    """Stands in for a `Literal` of strings while options are parsed. The parser looks members up by name."""


def _in_any_case(hint: Any) -> Any:
    """The annotation with a `_Choice` for each `Literal` of strings in it."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal and all(isinstance(choice, str) for choice in arguments):
        return _Choice("|".join(arguments), arguments)  # type: ignore[call-arg]
    inner = tuple(map(_in_any_case, arguments))
    generic: Any = Union if origin is UnionType else origin
    return hint if inner == arguments else generic[inner]


def _with_choices_in_any_case(recipe: Callable[..., None]) -> Callable[..., None]:
    signature, stand_in = inspect.signature(recipe), update_wrapper(lambda: None, recipe)
    parameters = [
        option.replace(annotation=_in_any_case(option.annotation)) for option in signature.parameters.values()
    ]
    stand_in.__annotations__ = {option.name: option.annotation for option in parameters}
    vars(stand_in)["__signature__"] = signature.replace(parameters=parameters)
    return stand_in


def _plain(value: Any) -> Any:
    """A parsed option without the parser's own types."""
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value.name if isinstance(value, _Choice) else int(value) if isinstance(value, Count) else value


def main(recipe: Callable[..., None], args: Sequence[str] | None = None) -> None:
    """Call `recipe(run, **options)` with options from the command line, or from YAML with `--config`.

    An option that is annotated with a `Literal` of strings is taken in any letter case.
    """
    parser = ArgumentParser(description=sys.modules[recipe.__module__].__doc__)
    parser.add_argument("--config", action="config")
    parser.add_class_arguments(Run)
    parser.add_function_arguments(_with_choices_in_any_case(recipe), skip={"run"})
    options = parser.parse_args(args).as_dict()
    options = {name: _plain(value) for name, value in options.items()}
    options.pop("config")
    run = Run(options.pop("seed"), Path(options.pop("output")), options.pop("progress"))
    run.output.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", ".*LeafSpec.*|.*training_step. returned .None.*")
    matplotlib.rc("axes", prop_cycle=f"cycler(color={list(COLOURS)})")
    lightning.seed_everything(run.seed, verbose=False)
    try:
        recipe(run, **options)
    except RecipeError as error:
        sys.exit(f"error: {error}")
