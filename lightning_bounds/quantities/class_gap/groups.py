"""Reads each example's group from a batch, and names the groups."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lightning_bounds.arguments import checked_names, plain
from lightning_bounds.classwise.tally import Group, groups_in
from lightning_bounds.dashboard.keys import distinct_tags
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, users_code
from lightning_bounds.graph.inputs import example_count, tensor_at

GroupBy = int | str | Callable[[Any], Any]


class Grouping:
    """The monitor's `group_by` and `group_names`."""

    def __init__(self, group_by: GroupBy | None, group_names: Iterable[str] | None) -> None:
        group_by = plain(group_by)
        if not (isinstance(group_by, int | str | None) or callable(group_by)):
            raise ConfigurationError(
                f"`group_by` must be a position or key in the batch, or a function of the batch; got {group_by!r}."
            )
        if group_names is not None and group_by is None:
            raise ConfigurationError("`group_names` must list the names of the values 0, 1, ... that `group_by` reads.")
        self.is_wanted = group_by is not None
        self._group_by = group_by
        self._names = checked_names("group_names", group_names)

    def of(self, batch: Any) -> list[Group]:
        place = self._group_by
        try:
            with users_code(f"Reading it from a batch ({type(batch).__name__})"):
                if isinstance(place, int) and isinstance(batch, list | tuple):
                    values = batch[place]
                else:
                    values = place(batch) if callable(place) else tensor_at(batch, place)
            groups = groups_in(values)
        except CannotMeasureError as error:
            raise ConfigurationError(
                f"`group_by={place!r}` failed on a batch. {error} Training and validation batches must both hold it."
            ) from error
        if len(groups) != example_count(batch):
            raise ConfigurationError(f"`group_by` gave {len(groups)} groups for {example_count(batch)} examples.")
        if self._names is not None and (unnamed := set(groups) - set(range(len(self._names)))):
            raise ConfigurationError(f"`group_names` has {len(self._names)} names, and none for {unnamed.pop()!r}.")
        return groups

    def tags(self, groups: Sequence[Group]) -> list[str]:
        if self._names is None:
            return distinct_tags(groups)
        return [distinct_tags(self._names)[int(group)] for group in groups]
