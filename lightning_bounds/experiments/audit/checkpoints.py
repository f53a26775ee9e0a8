"""Finds checkpoint files, reads them without running their code, and loads them into a model."""

import os
import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.arguments import is_integer
from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.wording import listed
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UserCodeError, users_code

PathLike = str | os.PathLike[str]
_LONGEST_REASON = 400


@dataclass(frozen=True)
class Checkpoint:
    """A file's content, in Lightning's form. Without a `path` it stands for the weights as they are.

    `epoch` and `step` are None if the file does not give them.
    """

    path: Path | None
    content: dict[str, Any] = field(repr=False)
    epoch: int | None
    step: int | None

    @property
    def tells_its_run(self) -> bool:
        """Whether it has more than weights, so that the run's validations and feedback can be counted."""
        return "lr_schedulers" in self.content

    def follows(self, other: "Checkpoint") -> bool:
        """Whether it seems to be a later checkpoint of the same run."""
        if self.path is None or other.path is None or self.step is None or other.step is None:
            return False
        return self.path.parent == other.path.parent and self.step > other.step


def _by_numbers(path: Path) -> list[Any]:
    """Puts `epoch=9` before `epoch=10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", str(path)))]


def checkpoint_paths(given: PathLike | Iterable[PathLike] | None) -> list[Path]:
    """The files in the given order, each once. A folder stands for the `.ckpt` files in and below it."""
    items = (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if isinstance(given, Mapping) or not all(isinstance(item, str | os.PathLike) for item in items):
        raise ConfigurationError(f"`checkpoints` must be the paths of files or folders, got {given!r:.80}.")
    found: dict[str, Path] = {}
    for path in (Path(os.path.expanduser(item)) for item in items):
        files = sorted(path.rglob("*.ckpt"), key=_by_numbers) if os.path.isdir(path) else []
        for file in files or [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _require_checksums(path: Path) -> None:
    """`torch.load` does not compare them, and would take changed bytes for weights. Saving them is optional."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(entry.CRC for entry in archive.infolist()) and archive.testzip() is not None:
                raise CannotMeasureError("The file is damaged: its content does not match its checksums.")


def _unpickled(path: Path) -> Any:
    with users_code("Reading it"), path.open("rb") as file:
        _require_checksums(path)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    if not names:
        raise CannotMeasureError("The file is damaged, or is no checkpoint.")
    raise CannotMeasureError(
        f"It holds {listed(sorted(names))}, which `weights_only=True` does not load, since that could run any code. If "
        "you trust the file, allow them with `torch.serialization.add_safe_globals` first."
    )


def read_checkpoint(path: Path) -> Checkpoint:
    """A Lightning checkpoint, or a bare `state_dict`. Raises a `CannotMeasureError` that says what else it is."""
    if os.path.isdir(path):
        raise CannotMeasureError("It is a folder without `.ckpt` files.")
    if not os.path.exists(path):
        raise CannotMeasureError("There is no such file.")
    try:
        content = _unpickled(path)
    except UserCodeError as error:
        if isinstance(error.__cause__, PermissionError):
            raise CannotMeasureError("There is no permission to read it.") from None
        raise CannotMeasureError(f"The file is damaged, or is no checkpoint. {_shortened(error)}") from None
    if isinstance(content, Mapping) and content and all(isinstance(value, Tensor) for value in content.values()):
        return Checkpoint(path, {"state_dict": content}, None, None)
    if not isinstance(content, Mapping) or not isinstance(content.get("state_dict"), Mapping):
        raise CannotMeasureError("It is neither a Lightning checkpoint nor a `state_dict`.")
    epoch, step = (int(content[name]) if is_integer(content.get(name)) else None for name in ("epoch", "global_step"))
    return Checkpoint(path, dict(content), epoch, step)


def _shortened(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON]}..."


def load_weights(model: Any, checkpoint: Checkpoint) -> list[Note]:
    """Load it as a Trainer would. A model that allows missing weights gets a note on them."""
    try:
        with users_code("Loading it"):
            if "global_step" in checkpoint.content:  # The hook expects what Lightning saved.
                model.on_load_checkpoint(checkpoint.content)
            is_strict = model.strict_loading and checkpoint.path is not None
            outcome = model.load_state_dict(checkpoint.content["state_dict"], strict=is_strict)
    except UserCodeError as error:
        raise CannotMeasureError(f"It does not fit {type(model).__name__}. {_shortened(error)}") from None
    if checkpoint.path is None or not (missing := getattr(outcome, "missing_keys", None)):
        return []
    if set(missing) >= model.state_dict().keys():
        raise CannotMeasureError(f"It does not fit {type(model).__name__}: it has none of that model's weights.")
    text = f"The checkpoint lacks {listed(missing, 3)}, so the model's own values were measured there."
    return [Note(NoteKind.SCOPE, "missing weights", text)]
