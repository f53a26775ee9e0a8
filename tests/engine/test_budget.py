"""`time_budget`, on a clock that only training batches and measurements advance."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

import lightning_bounds
from lightning_bounds import ClassGapMonitor, ConfigurationError, CrossLayerCorrelationMonitor
from lightning_bounds.diagnosis.diagnose import Diagnosis
from lightning_bounds.engine import budget
from lightning_bounds.quantities import correlation
from tests.helpers.harness import TRAIN, Classifier, Stream, fit, loaders, said
from tests.helpers.ranks import TWO_RANKS

KEY = "cross_layer/alignment"


class Clock:
    """A batch takes one second, so an epoch takes six."""

    def __init__(self):
        self.now = self.measuring = 0.0
        self.cost = 3.0
        self.callback = LambdaCallback(on_train_batch_start=self.tick)

    def tick(self, trainer, *_):
        self.now += 1 + 100 * trainer.global_rank


@pytest.fixture
def clock(monkeypatch):
    clock, measure = Clock(), correlation.Correlation.measure

    def slowly(*args):
        clock.now += clock.cost
        clock.measuring += clock.cost
        return measure(*args)

    monkeypatch.setattr(budget, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(correlation.Correlation, "measure", slowly)
    return clock


@pytest.mark.parametrize(
    ("schedule", "options", "first", "last"),
    [
        ({}, {}, 6, 180),
        ({}, {"limit_val_batches": 0}, 6, 180),
        ({}, {"val_check_interval": 4}, 4, 178),
        ({}, {"val_check_interval": 7, "check_val_every_n_epoch": None}, 7, 175),
        ({}, {"check_val_every_n_epoch": 4}, 24, 168),
        ({}, {"max_epochs": -1, "max_steps": 180}, 6, 180),
        ({}, {"data": (DataLoader(Stream(TRAIN), 16), loaders()[1])}, 6, 180),
        ({"every_n_epochs": 1}, {}, 6, 180),
        ({"every_n_epochs": 4}, {}, 24, 168),
        ({"every_n_train_steps": 7}, {}, 7, 175),
    ],
)
def test_it_measures_as_often_as_fits_and_at_both_ends(clock, schedule, options, first, last):
    monitor = CrossLayerCorrelationMonitor(time_budget=0.08, **schedule)
    fit(Classifier(), clock.callback, monitor, **{"max_epochs": 30, "limit_val_batches": 1, **options})
    steps = [record["step"] for record in monitor.history]
    assert (steps[0], steps[-1], len(set(steps))) == (first, last, len(steps))
    assert 0.08 * clock.now - 2 * clock.cost < clock.measuring <= 0.08 * clock.now
    assert "time_budget" not in said(monitor)


def test_an_early_stop_gets_a_last_measurement_and_watched_keys_keep_their_value(clock):
    seen, monitor = [], CrossLayerCorrelationMonitor(time_budget=0.001)
    look = LambdaCallback(on_train_epoch_end=lambda trainer, _: seen.append(trainer.callback_metrics[KEY].item()))
    fit(Classifier(), clock.callback, monitor, look, EarlyStopping(KEY, patience=3), max_epochs=30)
    assert [(record["epoch"], record["step"]) for record in monitor.history] == [(0, 6), (3, 24)]
    assert seen == [pytest.approx(monitor.history[0][KEY])] * 4


def test_the_findings_of_a_made_up_last_measurement_know_its_epoch(monkeypatch):
    seen, monitor = [], ClassGapMonitor(time_budget=1e-9)
    monkeypatch.setattr(Diagnosis, "findings", lambda _, at: seen.append((at.epochs, at.is_last)) or [])
    fit(Classifier(), monitor, EarlyStopping("class_error/worst", patience=3), max_epochs=30)
    assert seen == [(1, False), (4, True)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ranks_agree_although_their_clocks_do_not(clock):
    monitor = CrossLayerCorrelationMonitor(time_budget=0.001)
    fit(Classifier(), clock.callback, monitor, max_epochs=5, strategy=DDPStrategy(start_method="fork"), **TWO_RANKS)
    assert [record["epoch"] for record in monitor.history] == [0, 4]


@pytest.mark.parametrize("epochs", [2, 5])
@pytest.mark.parametrize(("cost", "mentions"), [(0.6, 0), (0.7, 1), (3.0, 1)])
def test_a_costly_schedule_stays_and_is_mentioned_once(clock, cost, mentions, epochs, capsys):
    clock.cost = cost
    fit(Classifier(), clock.callback, monitor := CrossLayerCorrelationMonitor(), max_epochs=epochs)
    assert len(monitor.history) == epochs
    assert capsys.readouterr().err.count("takes over 10% of the run's time. Pass `time_budget=") == mentions


@pytest.mark.parametrize("name", [name for name in lightning_bounds.__all__ if name.endswith("Monitor")])
@pytest.mark.parametrize("share", [0, 5, "1%"])
def test_every_monitor_takes_a_share(name, share):
    with pytest.raises(ConfigurationError, match="time_budget"):
        getattr(lightning_bounds, name)(*[0.1] * (name == "RobustGapMonitor"), time_budget=share)
