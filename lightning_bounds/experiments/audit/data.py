"""Where an audit's loaders come from: its arguments, else the DataModule, else the model's own methods."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.training_data import resolved
from lightning_bounds.errors import UserCodeError, users_code
from lightning_bounds.isolation.patches import assigned
from lightning_bounds.isolation.state import preserved
from lightning_bounds.sampling import loaders

_SPLITS_OF_STAGE = {"fit": ("train", "val"), "test": ("test",)}
_RANDOM_SETUP = Note(
    NoteKind.RESERVATION,
    "random setup",
    "`setup` draws from a global random generator. If it splits the data so, the split is the run's only if that "
    "generator is in the state that it had then. Otherwise training examples pass for held-out ones, and no gap or "
    "guarantee holds.",
    "Give the split a generator of its own, with a fixed seed.",
)


@dataclass(frozen=True)
class Loaders:
    """What each `*_dataloader` method would return, or None."""

    train: Any = None
    val: Any = None
    test: Any = None

    @property
    def training_size(self) -> int | None:
        """The number of training examples, or None for a stream or no data."""
        found = trainer_access.loaders_in(self.train)
        if not found or not all(map(loaders.is_indexable, found)):
            return None
        return sum(len(loaders.examples_of(loader)[0]) for loader in found)


def _generators() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state()
    return torch.get_rng_state().tolist(), np.asarray(key).tolist(), position


def _overrides(owner: Any, method: str) -> bool:
    return owner is not None and getattr(getattr(owner, method), "__qualname__", "") != f"DataHooks.{method}"


def _has_data(found: Any) -> bool:
    """A DataModule that was not set up for a split often makes a loader of None."""
    parts = trainer_access.loaders_in(found)
    return bool(parts) and not any(isinstance(part, DataLoader) and part.dataset is None for part in parts)


class DataSource:
    """Sets the DataModule up once for all checkpoints, and again for each that holds a state of it."""

    def __init__(self, datamodule: Any, given: Loaders) -> None:
        self.datamodule, self.given = datamodule, given
        self.notes: list[Note] = []
        # Setting up again what a Trainer has used could draw another split.
        self._was_used = getattr(datamodule, "trainer", None) is not None
        self._stages: set[str] = set()
        self._plain: dict[str, Any] | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """On exit, tear down what was set up."""
        with ExitStack() as stack:
            if self.datamodule is not None:
                stack.enter_context(assigned(self.datamodule, "trainer", self.datamodule.trainer))
            try:
                yield
            finally:
                for stage in sorted(self._stages):
                    with users_code("The DataModule's `teardown`"):
                        self.datamodule.teardown(stage)

    @contextmanager
    def loaders_for(self, trainer: Any, content: Mapping[str, Any]) -> Iterator[Loaders]:
        """The loaders under the DataModule's state in a checkpoint's `content`. The model is set up too."""
        found = {split: resolved(trainer, given, f"{split}_loader") for split, given in vars(self.given).items()}
        with ExitStack() as stack:
            if self.datamodule is not None:
                state = content.get(type(self.datamodule).__qualname__)
                own = self._of_datamodule(state, stack) if state or self._plain is None else self._plain
                self._plain = self._plain if state else own
                found = {split: own.get(split) if given is None else given for split, given in found.items()}
            model = trainer.lightning_module
            with users_code("The model's `prepare_data`"):
                model.prepare_data()
            for stage, splits in _SPLITS_OF_STAGE.items():
                own_splits = [s for s in splits if found[s] is None and _overrides(model, f"{s}_dataloader")]
                if own_splits or stage == "fit":
                    self._set_up(model, stage, splits_data=bool(own_splits))
                found |= _loaders_of(model, own_splits)
            yield Loaders(**found)

    def _of_datamodule(self, state: Any, undo: ExitStack) -> dict[str, Any]:
        """Each stage's loaders are taken before the next is set up, which may replace the data sets."""
        datamodule, found = self.datamodule, dict[str, Any]()
        for stage, splits in _SPLITS_OF_STAGE.items():
            wanted = [s for s in splits if getattr(self.given, s) is None and _overrides(datamodule, f"{s}_dataloader")]
            if not wanted and stage != "fit":
                continue
            if not self._is_ready(wanted):
                if not self._stages:
                    with users_code("The DataModule's `prepare_data`"):
                        datamodule.prepare_data()
                self._stages.add(stage)
                self._set_up(datamodule, stage, splits_data=True)
            if state:
                with users_code("Loading the DataModule's state"):
                    undo.callback(datamodule.load_state_dict, copy.deepcopy(datamodule.state_dict()))
                    datamodule.load_state_dict(copy.deepcopy(state))
            found |= _loaders_of(datamodule, wanted)
        return found

    def _is_ready(self, splits: list[str]) -> bool:
        with suppress(UserCodeError):
            return self._was_used and all(map(_has_data, _loaders_of(self.datamodule, splits).values()))
        return False

    def _set_up(self, owner: Any, stage: str, *, splits_data: bool) -> None:
        """Every stage starts from the same generators, so a `setup` that ignores the stage repeats its split."""
        before = _generators()
        with preserved():
            with users_code(f"`{type(owner).__name__}.setup`"):
                owner.setup(stage)
            if splits_data and _generators() != before:
                self.notes = [_RANDOM_SETUP]


def _loaders_of(owner: Any, splits: list[str]) -> dict[str, Any]:
    found = {}
    for split in splits:
        with users_code(f"`{split}_dataloader`"):
            found[split] = getattr(owner, f"{split}_dataloader")()
    return {split: own for split, own in found.items() if trainer_access.loaders_in(own) not in ([], [[]])}
