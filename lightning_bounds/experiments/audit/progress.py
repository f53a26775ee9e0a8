"""One bar for a whole audit, in place of Lightning's bar for each pass."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
from tqdm.auto import tqdm

if TYPE_CHECKING:
    ProgressBar = lightning.pytorch.callbacks.ProgressBar
else:

    class ProgressBar(lightning.pytorch.callbacks.ProgressBar, pytorch_lightning.callbacks.ProgressBar):
        """A bar that the Trainers of both `lightning` and `pytorch_lightning` recognise."""


class AuditProgress(ProgressBar):
    """Counts checkpoints, and names the running batch. The monitors add bars for their own slow passes."""

    def __init__(self, checkpoints: int, *, is_enabled: bool) -> None:
        super().__init__()
        self.is_enabled = is_enabled
        self._bar: Any = None
        with suppress(OSError, ValueError, ImportError):  # A broken terminal loses the bar and nothing else.
            if is_enabled:
                self._bar = tqdm(desc="Auditing", total=checkpoints, unit="checkpoint", miniters=0, smoothing=0)

    def _advance(self, checkpoints: int, text: str) -> None:
        if self._bar is not None:
            with suppress(OSError, ValueError):
                self._bar.set_postfix_str(text, refresh=False)
                self._bar.update(checkpoints)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._advance(0, f"{'test' if trainer.testing else 'validation'} batch {batch_idx + 1:,}")

    on_test_batch_end = on_validation_batch_end

    def clear(self) -> None:
        """Make room for a message. The next step draws the bar again."""
        if self._bar is not None:
            with suppress(OSError, ValueError):
                self._bar.clear()

    def count_checkpoint(self) -> None:
        self._advance(1, "")

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError, ValueError):
                self._bar.close()
