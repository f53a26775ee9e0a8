"""Lightning brings nothing of a callback back from a spawned process, so its state travels through a file."""

import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch


class Mailbox:
    """A private temporary file that belongs to the process that built the callback."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"lightning_bounds-{uuid.uuid4().hex}.pt")
        weakref.finalize(self, _remove_if_owner, self._path, self._owner)

    def send(self, state: dict[str, Any]) -> None:
        if os.getpid() != self._owner:
            with open(self._path, "wb", opener=lambda path, flags: os.open(path, flags | os.O_EXCL, 0o600)) as file:
                torch.save(state, file)

    def receive(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        state: dict[str, Any] = torch.load(self._path, weights_only=True)
        self._path.unlink()
        return state


def _remove_if_owner(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
