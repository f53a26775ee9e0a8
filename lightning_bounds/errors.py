"""The errors that this package raises on purpose."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


class ConfigurationError(ValueError):
    """The arguments of a monitor or its Trainer ask for something that cannot work."""


class CannotMeasureError(ValueError):
    """A quantity has no meaning, or no trustworthy value, for this model or data."""


@dataclass(frozen=True)
class UnsupportedOperation:
    """One operation that cannot be bounded: its name, the module that runs it, and why."""

    operator: str
    module: str
    reason: str


class UnsupportedModelError(CannotMeasureError):
    """Lists every operation that cannot be bounded, with its module path."""

    def __init__(self, operations: Iterable[UnsupportedOperation]) -> None:
        self.operations = tuple(dict.fromkeys(operations))
        modules = defaultdict(list)
        for operation in self.operations:
            modules[operation.operator, operation.reason].append(operation.module)
        lines = [f"- {operator} in {', '.join(paths)}: {reason}" for (operator, reason), paths in modules.items()]
        advice = "Measure a part of the model that lacks them; a monitor takes its name as `submodule=`."
        super().__init__("\n".join(["These operations cannot be bounded:", *lines, advice]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.operations,)


def require_format(state: Any, version: int, what: str, otherwise: str) -> None:
    """Refuse stored state of another format. `otherwise` says what can be done without upgrading."""
    if (found := state.get("format_version") if isinstance(state, dict) else None) != version:
        raise ConfigurationError(
            f"The stored {what} has format {found!r}, and this release reads format {version}. Upgrade "
            f"lightning_bounds if a newer one wrote it, or {otherwise}."
        )
