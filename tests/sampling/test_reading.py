"""Reading a sample leaves the data set, collate function and sampler as they were, with and without a fork."""

import multiprocessing
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import data

from lightning_bounds.errors import CannotMeasureError, UserCodeError
from lightning_bounds.isolation import worker
from lightning_bounds.isolation.data import noting_fallbacks
from lightning_bounds.sampling import loaders, samples
from tests.helpers.harness import TRAIN
from tests.helpers.stateful import STATEFUL, generator_function

needs_fork = pytest.mark.skipif(not worker.can_fork(), reason="needs fork")


class Calling(data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 8

    def __getitem__(self, key):
        return self.function(key)


class CallingSampler(Calling):
    def __iter__(self):
        return (key for key in range(8) if self.function(key) is not None)


def read(loader, batches=([5, 2], [7, 1])):
    with loaders.reading(loader, list(batches)) as loaded:
        return [batch.tolist() for batch in loaded]


@pytest.fixture
def obstacles():
    with noting_fallbacks() as noted:
        yield noted


@pytest.fixture(params=[pytest.param(True, marks=needs_fork), False], ids=["fork", "no fork"])
def forks(request, monkeypatch):
    monkeypatch.setattr(worker, "can_fork", lambda: request.param)
    return request.param


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_data_set_keeps_its_state(kind, forks, obstacles):
    expected = list(map(STATEFUL[kind](), range(8)))
    dataset = Calling(STATEFUL[kind]())
    assert read(data.DataLoader(dataset, collate_fn=torch.tensor)) != []
    assert [dataset[key] for key in range(8)] == expected
    assert bool(obstacles) != forks


def test_a_collate_function_a_sampler_and_a_stream_keep_their_state(forks):
    expected = list(map(STATEFUL["slots"](), range(8)))
    function = STATEFUL["slots"]()
    read(data.DataLoader(range(8), collate_fn=lambda keys: torch.tensor(function(0))))
    assert loaders.examples_of(data.DataLoader(range(8), sampler=CallingSampler(function)))[0] == list(range(8))
    assert samples.copied_from(data.DataLoader(Calling(function), 2), 4).examples == 4
    assert list(map(function, range(8))) == expected


def test_a_suspended_generator_is_read_in_a_fork_or_refused(forks):
    loader = data.DataLoader(Calling(generator_function()))
    if forks:
        assert read(loader) == [[0, 1], [2, 3]]
    else:
        with pytest.raises(CannotMeasureError, match="cannot be copied"):
            read(loader)
    assert loader.dataset[0] == 0


def test_a_sample_does_not_depend_on_where_it_is_read(monkeypatch):
    loader = data.DataLoader(Calling(STATEFUL["closure"]()))
    expected = read(loader)
    monkeypatch.setattr(worker, "can_fork", lambda: False)
    assert read(loader) == expected


def test_torchs_own_data_sets_need_no_process(monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("forked"), raising=False)
    dataset = data.ConcatDataset([data.Subset(TRAIN, [3, 4]), TRAIN])
    loader = data.DataLoader(dataset, sampler=data.SubsetRandomSampler([1, 0]), num_workers=1)
    with loaders.reading(loader, [loaders.examples_of(loader)[0]]) as batches:
        assert next(batches)[1].tolist() == TRAIN.tensors[1][3:5].tolist()


@needs_fork
@pytest.mark.parametrize("buffering", [0, 2])
def test_an_open_file_keeps_its_position(tmp_path, buffering):
    (tmp_path / "rows").write_bytes(bytes(range(20)))
    with (tmp_path / "rows").open("rb", buffering=buffering) as file:
        loader = data.DataLoader(Calling(lambda key: file.read(1)[0]))
        assert loader.dataset[0] == 0
        assert read(loader) == [[1, 2], [3, 4]]
        assert [loader.dataset[0] for _ in range(5)] == [1, 2, 3, 4, 5]


@needs_fork
def test_a_connection_is_only_used_by_the_process_that_owns_it(obstacles):
    def ask(key):
        ours.sendall(bytes([key]))
        return theirs.recv(1)[0]

    ours, theirs = socket.socketpair()
    with ours, theirs:
        loader = data.DataLoader(Calling(ask))
        assert read(loader) == [[5, 2], [7, 1]]
    assert obstacles == {"they fail in a forked process"}


@needs_fork
def test_a_data_set_that_waits_for_a_thread_is_read_in_this_process(monkeypatch, obstacles):
    monkeypatch.setattr(worker, "PATIENCE_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as pool:
        loader = data.DataLoader(Calling(lambda key: key if key in (5, 2) else pool.submit(abs, key).result()))
        assert loader.dataset[0] == 0
        assert read(loader) == [[5, 2], [7, 1]]
    assert obstacles == {"they get stuck in a forked process"}


@needs_fork
def test_a_data_set_on_a_device_is_never_forked(monkeypatch, obstacles):
    class OnDevice(torch.Tensor):
        device = torch.device("cuda")

    monkeypatch.setattr(os, "fork", lambda: pytest.fail("forked"))
    dataset = Calling(abs)
    dataset.images = torch.ones(1).as_subclass(OnDevice)
    assert read(data.DataLoader(dataset)) == [[5, 2], [7, 1]]
    assert obstacles == {"they hold tensors on a device"}


@needs_fork
def test_a_crash_is_refused_and_not_repeated_in_this_process():
    with pytest.raises(CannotMeasureError, match="crashed"):
        read(data.DataLoader(Calling(lambda key: os.kill(os.getpid(), signal.SIGKILL))))


def test_an_error_keeps_its_cause_and_running_out_of_memory_its_class(forks):
    with pytest.raises(UserCodeError) as caught:
        read(data.DataLoader(Calling(lambda key: 1 / 0)))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(MemoryError):
        read(data.DataLoader(Calling(lambda key: bytearray(1 << 60))))


@needs_fork
def test_the_worker_is_gone_when_the_reader_stops_early():
    with loaders.reading(data.DataLoader(Calling(lambda key: os.getpid())), [[0]] * 10_000) as batches:
        pid = int(next(batches))
    assert pid != os.getpid()
    assert not os.path.exists(f"/proc/{pid}")


@needs_fork
def test_torchs_threads_do_not_stall_the_worker(obstacles):
    threads, wide = torch.get_num_threads(), torch.ones(1 << 20)
    torch.set_num_threads(2)
    try:
        loader = data.DataLoader(Calling(lambda key: (wide * key).mean()))
        assert loader.dataset[3] == 3
        assert read(loader) == [[5, 2], [7, 1]]
    finally:
        torch.set_num_threads(threads)
    assert not obstacles


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_in_a_daemon_with_the_loaders_own_kind_of_worker(workers, monkeypatch):
    def set_up(worker_id):
        data.get_worker_info().dataset.function = lambda key: -key

    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    dataset = Calling(lambda key: key if data.get_worker_info() is None else 0)
    loader = data.DataLoader(
        dataset, num_workers=workers, worker_init_fn=set_up, multiprocessing_context="fork" if workers else None
    )
    assert read(loader, [[5, 2]]) == ([[-5, -2]] if workers else [[5, 2]])
    assert multiprocessing.current_process().daemon
