"""The error bounds that a network should get, from its predictions and the share of delta that is due to it."""

import copy
import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_bounds import ErrorBoundMonitor
from lightning_bounds.dashboard.guarantee import guarantee_of
from tests.helpers.harness import CLASSES, VAL, Classifier, loaders, make_trainer, said
from tests.oracles.pac_bayes import binomial_upper

# One of the equal parts of the tenth of delta that is kept for resumes.
RESERVED = 0.1 / 10_000
NOT_KNOWN = "run that made these weights is not known"


def every_epoch(folder, **options):
    return ModelCheckpoint(folder, "{epoch}", save_top_k=-1, **options)


def validated(watcher, module, path=None, **options):
    make_trainer(watcher, **options).validate(module, loaders()[1], ckpt_path=path, verbose=False)
    return watcher.history[-1] if watcher.history else None


def monitor(**arguments):
    return ErrorBoundMonitor(summary=False, **arguments)


@torch.no_grad()
def mistakes(net, data=VAL):
    inputs, labels = data[:]
    return copy.deepcopy(net).cpu().float().eval()(inputs).argmax(1) != labels, labels


def expected_bounds(net, share, data=VAL, *, is_copy=None, class_part=1 / 2, delta=0.05):
    is_wrong, labels = mistakes(net, data)
    counts = torch.ones_like(is_wrong) if is_copy is None else is_wrong | ~is_copy

    def upper(chosen, part):
        return binomial_upper(int((is_wrong & chosen).sum()), int(chosen.sum()), delta * share * part)

    by_class = {f"error_bound_upper/{c}": upper(counts & (labels == c), class_part / CLASSES) for c in range(CLASSES)}
    return {"error_bound/upper": upper(counts, 1 / 2), **by_class}


def assert_bounds(record, net, share, *args, **kwargs):
    __tracebackhide__ = True
    expected = expected_bounds(net, share, *args, **kwargs)
    assert {key: record.get(key) for key in expected} == pytest.approx(expected, abs=1e-8)


def share_of(record):
    return 10 ** record["error_bound_basis/log10_share"]


def share_of_cuts(steps, cuts):
    return 1 / ((cuts + 1) * (cuts + 2) * math.comb(steps, cuts))


def conditions(record):
    return {condition.kind: condition for condition in guarantee_of(record).conditions}


def assert_refused(watcher, reason, *, records=0):
    __tracebackhide__ = True
    assert len(watcher.history) == records
    assert reason in said(watcher)


class Plateau(Classifier):
    """Its scheduler follows `metrics`, one for each epoch. `rates` are the learning rates that the epochs ran with."""

    def __init__(self, metrics=(3, 2, 2, 1, 1, 1, 1, 1), scheduler=ReduceLROnPlateau, net=None, **options):
        super().__init__(net)
        self.metrics, self.scheduler_class, self.options, self.rates = metrics, scheduler, options, []

    def on_validation_epoch_end(self):
        self.log("metric", float(self.metrics[self.current_epoch]))

    def on_train_epoch_start(self):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = self.scheduler_class(optimizer, **{"factor": 0.5, "patience": 0, **self.options})
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "metric"}}
