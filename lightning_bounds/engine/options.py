"""The arguments that all monitors share, checked once."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from torch import Tensor, nn

from lightning_bounds.arguments import checked_integer, checked_number, checked_optional_integer, plain
from lightning_bounds.engine.schedule import Periodic, Schedule
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.graph.nodes import module_paths

PROBE_SIZE = 5000


@dataclass(frozen=True, kw_only=True)
class Options:
    """The callbacks' shared arguments, which `ClassGapMonitor` documents."""

    schedule: Schedule
    submodule: str | None = None
    batch_fn: Callable[[Any], tuple[Any, Any]] | None = None
    output_fn: Callable[[Any], Tensor] | None = None
    prefix: str = ""
    on_unsupported: Literal["raise", "warn"] = "raise"
    summary: bool = False
    report: bool = False
    show_images: bool = False
    upload_images: bool = False
    train_loader: Any = None
    probe_size: int | None = PROBE_SIZE
    ignore_index: int | None = None
    time_budget: float | None = None
    suggests_budget: bool = False  # Whether the callback takes `time_budget` at all.
    has_class_names: bool = False  # Then keys hold the classes' names, and not their labels.

    @classmethod
    def among(cls, arguments: Mapping[str, Any], **overrides: Any) -> "Options":
        """The shared ones among a constructor's `locals()`. Each signature repeats them for LightningCLI to see."""
        given = {field.name: plain(arguments[field.name]) for field in fields(cls) if field.name in arguments}
        schedule = Periodic(arguments.get("every_n_epochs"), arguments.get("every_n_train_steps"))
        given["has_class_names"] = arguments.get("class_names") is not None
        return cls(**{"schedule": schedule, "suggests_budget": "time_budget" in arguments, **given, **overrides})

    def __post_init__(self) -> None:
        if self.time_budget is not None:
            checked_number("time_budget", self.time_budget, above=0, most=1, example="0.01 for 1% of the run")
        if self.probe_size is not None:
            checked_integer("probe_size", self.probe_size)
        checked_optional_integer("ignore_index", self.ignore_index, example=255)
        if self.on_unsupported not in ("raise", "warn"):
            raise ConfigurationError(f'`on_unsupported` must be "raise" or "warn", got {self.on_unsupported!r}.')
        if not isinstance(self.prefix, str):
            raise ConfigurationError(f'`prefix` must be a string such as "student/", got {self.prefix!r}.')
        if not isinstance(self.report, bool):
            raise ConfigurationError(
                f"`report` must be True or False, got {self.report!r}. `save_report(path)` takes a path."
            )
        if not isinstance(self.submodule, str | None):
            kind = type(self.submodule).__name__
            raise ConfigurationError(f'`submodule` must be a dotted name such as "model.encoder", got a {kind}.')
        for name, function in (("batch_fn", self.batch_fn), ("output_fn", self.output_fn)):
            if function is not None and not callable(function):
                raise ConfigurationError(f"`{name}` must be a function, got {function!r}.")
        if not isinstance(self.upload_images, bool):
            raise ConfigurationError(f"`upload_images` must be True or False, got {self.upload_images!r}.")
        if self.upload_images and not self.show_images:
            raise ConfigurationError(
                "`upload_images=True` needs the images that `show_images=False` forbids. Drop one."
            )
        is_iterable = hasattr(self.train_loader, "__iter__") and not isinstance(self.train_loader, Tensor)
        if self.train_loader is not None and not is_iterable:
            raise ConfigurationError(
                "`train_loader` must be a DataLoader, or the name of a method of the DataModule or LightningModule "
                f"that returns one; got {type(self.train_loader).__name__}."
            )

    @property
    def probe_limit(self) -> int:
        """The most examples in a sample of a split."""
        return self.probe_size or sys.maxsize

    def part_of(self, model: nn.Module) -> nn.Module | None:
        """The module that `submodule` names."""
        if self.submodule is None:
            return None
        # The first module of a name is the compiled wrapper, which is the one that the step calls.
        modules = {path: module for module, path in reversed(module_paths(model).items())}
        if self.submodule in modules:
            return modules[self.submodule]
        try:
            return model.get_submodule(self.submodule)
        except AttributeError:
            parent = self.submodule.rpartition(".")[0]
            owner = modules.get(parent, model)
            names = [f"{parent}.{name}" if owner is not model else name for name, _ in owner.named_children()]
            raise ConfigurationError(
                f"`submodule={self.submodule!r}` names no module of {type(model).__name__}. Choose from {names}."
            ) from None
