"""Which checkpoint `validate` or `test` has loaded."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from lightning_bounds.isolation.patches import replaced


class EvaluatedCheckpoint:
    """Notes its epoch and step, which Lightning restores only in `fit` and shows no callback if it has only weights."""

    def __init__(self, trainer: Trainer) -> None:
        self.labels: dict[str, int] = {}
        self.on_load: Callable[[Mapping[str, Any]], None] | None = None  # For a monitor that needs more of it.
        self._patch = ExitStack()
        load = trainer.strategy.load_model_state_dict

        def noting(checkpoint: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
            self.close()
            if {"epoch", "global_step"} <= checkpoint.keys():
                self.labels = {"epoch": checkpoint["epoch"], "step": checkpoint["global_step"]}
            if self.on_load is not None:
                self.on_load(checkpoint)
            load(checkpoint, *args, **kwargs)

        self._patch.enter_context(replaced(trainer.strategy, "load_model_state_dict", noting))

    def close(self) -> None:
        self._patch.close()
