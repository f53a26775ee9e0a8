"""Whose fault an exception is: the user's, the package's, or nobody's when memory runs out."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lightning_bounds.discovery import observer as observer_module
from lightning_bounds.discovery.declared import declared_call
from lightning_bounds.discovery.inference import infer_call
from lightning_bounds.discovery.observer import StepObserver
from lightning_bounds.discovery.recording import CallMismatchError
from lightning_bounds.errors import UserCodeError
from lightning_bounds.isolation.model import untouched

BATCH = [torch.linspace(-1, 1, 24).view(6, 4), torch.arange(6) % 3]


class Failing(nn.Linear):
    error = None

    def forward(self, x):
        if self.error is not None:
            raise self.error
        return super().forward(x)


def observed():
    root = nn.Sequential(Failing(4, 3)).eval()
    observer = StepObserver(root, BATCH)
    with observer.observing():
        loss = cross_entropy(root[0](BATCH[0]), BATCH[1])
    assert loss == cross_entropy(root[0](BATCH[0]), BATCH[1])
    return observer


@pytest.fixture(params=["inferred", "declared"])
def call_of(request):
    def conclude(observer):
        evaluating = partial(untouched, observer.root)
        if request.param == "inferred":
            return infer_call(observer, evaluating, None, None)
        return declared_call(observer, evaluating, None, tuple, None, has_forward=False)

    return conclude


def test_running_out_of_memory_is_no_verdict(call_of):
    observer = observed()
    observer.root[0].error = torch.OutOfMemoryError("full")
    with pytest.raises(torch.OutOfMemoryError):
        call_of(observer)


def test_a_bug_in_the_observer_spares_the_step_and_is_raised_afterwards(call_of, monkeypatch):
    monkeypatch.setattr(observer_module, "loss_call", lambda *_: 1 / 0)
    observer = observed()
    with pytest.raises(ZeroDivisionError) as raised:
        call_of(observer)
    assert "_record" in [entry.name for entry in raised.traceback]


def test_the_models_exceptions_are_the_users(call_of):
    call = call_of(observer := observed())
    observer.root[0].error = KeyError("theirs")
    for run in (lambda: call.classify(BATCH), lambda: call.network.function(BATCH[0])):
        with pytest.raises(UserCodeError, match="KeyError"):
            run()


def test_a_recording_of_other_inputs_does_not_fit(call_of):
    call = call_of(observer := observed())
    assert torch.equal(call.scores_of(BATCH, observer.recording)[0], observer.root(BATCH[0]))
    with pytest.raises(CallMismatchError):
        call.scores_of([BATCH[0] + 1, BATCH[1]], observer.recording)
