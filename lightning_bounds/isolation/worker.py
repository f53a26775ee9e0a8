"""Runs the user's data code in a forked process, whose side effects end with it."""

import gc
import io
import multiprocessing
import os
import pickle
import signal
import stat
import sys
import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation.shared_memory import unshare

# A worker is taken to be stuck after this long without using the CPU, or this many such periods without a result.
PATIENCE_SECONDS = 5.0
_PERIODS = 120
_DONE, _FAILED = b"done", b"failed"


class NoWorkerError(CannotMeasureError):
    """The data cannot be read in a forked process, though they may be in this one. The message is a clause."""


def can_fork() -> bool:
    """Windows has no fork, and on macOS the system's libraries do not survive one."""
    return sys.platform == "linux" and hasattr(os, "fork") and os.path.isdir("/proc/self/fd")


def in_worker(produce: Callable[[], Iterable[Any]], what: str) -> Generator[Any, None, None]:
    """The items of `produce()`, computed in a forked process. Closing the iterator ends that process.

    Raises `NoWorkerError` if the worker cannot start, raises or gets stuck, and `CannotMeasureError` if it dies.
    """
    pid, connection = _start(produce)
    try:
        while (message := _receive(pid, connection, what)) != _DONE:
            if message == _FAILED:
                raise NoWorkerError("they fail in a forked process")
            yield pickle.loads(message)
    finally:
        with suppress(ProcessLookupError, ChildProcessError):  # Reaped already, where SIGCHLD is ignored.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        connection.close()


def _start(produce: Callable[[], Iterable[Any]]) -> tuple[int, Connection]:
    """A bare fork, since `multiprocessing` lets no daemon, such as a pool's worker, have children."""
    for stream in (sys.stdout, sys.stderr):  # Or the worker would print what is waiting in them again.
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    try:
        ours, theirs = multiprocessing.Pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That other threads may hold locks. A stuck worker is noticed.
            pid = os.fork()
    except (OSError, RuntimeError) as error:
        raise NoWorkerError(f"no process could be forked ({error})") from error
    if pid == 0:
        _serve(produce, theirs)
    theirs.close()
    return pid, ours


def _receive(pid: int, connection: Connection, what: str) -> bytes:
    used = _cpu_ticks(pid)
    for _ in range(_PERIODS):
        if connection.poll(PATIENCE_SECONDS):
            try:
                return connection.recv_bytes()
            except (EOFError, OSError):
                # Repeating it here might take the training process down too.
                raise CannotMeasureError(f"{what} crashed the process that was reading it.") from None
        if used == (used := _cpu_ticks(pid)):
            break
    raise NoWorkerError("they get stuck in a forked process")


def _cpu_ticks(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()[11:13]
    except OSError:
        return []


def _serve(produce: Callable[[], Iterable[Any]], connection: Connection) -> NoReturn:
    """Never returns to the caller's code, and runs none of the parent's exit handlers."""
    ending = _FAILED
    try:
        gc.freeze()  # Finalising the parent's garbage could delete its temporary files.
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):  # Such as Lightning's, which saves a checkpoint and requeues.
                signal.signal(number, signal.SIG_IGN)
        torch.set_num_threads(1)  # OpenMP's threads were not forked, and waiting for them would never end.
        unshare()
        _separate_files(keep=connection.fileno())
        for item in produce():
            buffer = io.BytesIO()
            _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(item)
            connection.send_bytes(buffer.getbuffer())
        ending = _DONE
    finally:
        try:
            connection.send_bytes(ending)
        finally:
            os._exit(0)


def _separate_files(keep: int) -> None:
    """Give readable files a position of their own, and cut off sockets and pipes, whose state cannot be shared."""
    import fcntl  # Not on Windows.

    unusable = os.open("/", os.O_RDONLY)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor <= 2 or descriptor == keep or not os.path.lexists(path := f"/proc/self/fd/{descriptor}"):
            continue
        mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
            os.dup2(unusable, descriptor)
        elif stat.S_ISREG(mode) and flags & os.O_ACCMODE != os.O_WRONLY:
            try:
                own = os.open(path, flags & (os.O_ACCMODE | os.O_APPEND))
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            except OSError:
                own = os.dup(unusable)
            os.dup2(own, descriptor)
            os.close(own)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if not value.is_cpu:
            raise pickle.PicklingError("A tensor on a device cannot leave a forked process.")
        is_part = value.layout == torch.strided and value.untyped_storage().nbytes() > value.nbytes
        # A view would take the whole data set along.
        return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL) if is_part else NotImplemented
