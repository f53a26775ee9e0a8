"""The report's two files in a run's folder: the page, and the history from which it can be made again."""

import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from lightning.fabric.utilities.cloud_io import get_filesystem

from lightning_bounds.dashboard.report.data import RunResults
from lightning_bounds.errors import ConfigurationError
from lightning_bounds.reporting import history_file
from lightning_bounds.reporting.locality import is_local_folder
from lightning_bounds.reporting.space import require_room

PAGE, HISTORY = "bounds_report.html", "bounds_history.json"


@contextmanager
def whole_or_not_at_all(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete, also if the machine goes down."""
    unfinished = path.with_name(f".{path.stem}.{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def save_page(text: str, path: str | os.PathLike[str]) -> Path:
    """Write a page or another text, and make its folder if there is none."""
    if (path := Path(path).expanduser()).is_dir():
        raise ConfigurationError(f"{path} is a folder. Give the name of a file, such as {path / 'report.html'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with whole_or_not_at_all(path) as file:
        file.write(text.encode(errors="backslashreplace"))
    return path


def _parsed(content: bytes, path: object) -> RunResults:
    try:
        return history_file.from_text(content)
    except ConfigurationError as error:
        raise ConfigurationError(f"{path} cannot be read. {error}") from None


@dataclass(frozen=True)
class RunFolder:
    """The `log_dir` of one of a run's loggers: a path, or a URL that fsspec knows."""

    logger: Any
    path: str

    @classmethod
    def among(cls, loggers: Iterable[Any]) -> "RunFolder | None":
        """The first. A `save_dir` does not count, since all runs share it."""
        folders = ((logger, getattr(logger, "log_dir", None)) for logger in loggers)
        return next((cls(own, os.fspath(path)) for own, path in folders if isinstance(path, str | os.PathLike)), None)

    @property
    def name(self) -> str:
        return "/".join(Path(os.path.abspath(self.path)).parts[-2:])

    def earlier_results(self) -> RunResults | None:
        """What an earlier call left here. A file that cannot be read is moved aside, and the error says where."""
        path, files = os.path.join(self.path, HISTORY), get_filesystem(self.path)
        try:
            return _parsed(files.cat_file(path), path) if files.isfile(path) else None
        except ConfigurationError as error:
            files.mv(path, aside := f"{path}.{uuid.uuid4().hex[:8]}.unread")
            raise ConfigurationError(f"{error} The report starts anew, and that file is now {aside}.") from None

    def write(self, results: RunResults, reserve: int, uploaders: Collection[tuple[str, str]] = ()) -> str:
        """Returns the page's path. `reserve` bytes of the disk stay free, and only `uploaders` send pictures away."""
        from lightning_bounds.dashboard.report.page import render_page

        files = get_filesystem(self.path)
        is_local = "file" in files.protocol
        results = results if is_local_folder(self.path) else results.without_pictures(but_of=uploaders)
        for name, as_text in ((HISTORY, history_file.as_text), (PAGE, render_page)):
            path, text = os.path.join(self.path, name), as_text(results)
            require_room(self.path, reserve + len(text))
            if is_local:
                save_page(text, path.removeprefix("file://"))
            else:
                files.pipe_file(path, text.encode())
        return os.path.abspath(path.removeprefix("file://")) if is_local else path


def _history_files(given: Path) -> list[Path]:
    if given.is_file():
        return [given]
    if not given.is_dir():
        raise ConfigurationError(f"{given} does not exist. Give the folder of a run, which holds {HISTORY}.")
    found = [given / HISTORY] if (given / HISTORY).exists() else list(given.rglob(HISTORY))
    if not found:
        raise ConfigurationError(
            f"{given / HISTORY} does not exist, nor does a folder below have such a file. A run writes it when it "
            "ends, if it has a monitor and a logger with a folder, such as TensorBoardLogger or CSVLogger. For other "
            "runs, use `lightning-bounds audit`."
        )
    return sorted(found, key=lambda path: (len(str(path)), path))  # version_9 goes before version_10.


def read_runs(paths: Iterable[str | os.PathLike[str]]) -> list[RunResults]:
    """The runs of these history files, folders, or folders of folders. Each is named by the end of its path."""
    files = {file.resolve(): file for path in paths for file in _history_files(Path(path).expanduser())}
    parts = [(file.parent if file.name == HISTORY else file).parts for file in files]
    depth = 1 if len(files) > 1 else 2
    while len({own[-depth:] for own in parts}) < len(set(parts)):
        depth += 1
    runs = []
    for file, own in zip(files.values(), parts, strict=True):
        try:
            runs.append(replace(_parsed(file.read_bytes(), file), name="/".join(own[-depth:])))
        except OSError as error:
            raise ConfigurationError(f"{file} cannot be read. {error.strerror}.") from None
    return runs
