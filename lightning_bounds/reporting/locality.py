"""Whether a file stays on this machine. W&B is asked only if the user has imported it."""

import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

# Known by its name, since a spawned process may have no `wandb.run` to ask.
_WANDB_RUN_FOLDER = re.compile(r"/(offline-)?run-\d{8}_\d{6}-[^/]+/files(/|$)")


def is_local_folder(folder: object) -> bool:
    """Whether a path or URL names a folder of this machine that is not a W&B run's, which W&B uploads."""
    url = urlsplit(path := str(folder))
    if url.scheme in ("file", "local"):
        if url.netloc not in ("", "localhost"):
            return False
        path = url.path
    elif "://" in path or (len(url.scheme) > 1 and url.path.startswith("/")):  # One letter is a drive on Windows.
        return False
    return not _WANDB_RUN_FOLDER.search(Path(path).resolve().as_posix())


def wandb_reads_tensorboard() -> bool:
    """After `sync_tensorboard=True` or `wandb.tensorboard.patch()`, W&B uploads the event files of any folder."""
    return bool(getattr(sys.modules.get("wandb"), "patched", {}).get("tensorboard"))
