"""A small seeded run of every callback, through the public interface. Each returns its numbers by name."""

import dataclasses
import tempfile
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_bounds as lb
from tests.released.training import Classifier, ManualClassifier, ResidualNet, examples, fit, mlp, normalised_mlp

NAMES = ["cat", "dog", "fox"]
LABELS = ("stage", "epoch", "step")


def _reported(monitor, trainer, prefix=""):
    """For each key: its value in each record, the steps at which the logger got it, and whether callbacks see it."""
    history, received = monitor.history, trainer.logger.received
    numbers = {"records": [[record[label] for label in LABELS] for record in history]}
    for key in sorted({key for record in history for key in record} - set(LABELS)):
        values = [record.get(key) for record in history]
        in_fit, in_test = (received.get(prefix + stage + key, []) for stage in ("", "test_"))
        logged = in_fit + in_test
        if logged:
            torch.testing.assert_close(
                [v for _, v in logged], [v for v in values if v is not None], rtol=1e-6, atol=1e-9
            )
        numbers[key] = {"values": values, "steps": [step for step, _ in in_fit]}
        if in_test:
            numbers[key]["steps_in_test"] = [step for step, _ in in_test]
        if prefix + key in trainer.callback_metrics:
            numbers[key]["is_metric"] = True
    return numbers


def _monitored(monitor, **options):
    return _reported(monitor, fit(monitor, **options))


def _weights(trainer):
    return {f"weights/{name}": value.flatten().tolist() for name, value in trainer.model.state_dict().items()}


def bounds():
    options = {"group_by": 2, "group_names": ["day", "night"], "subtask_weights": {"cat": 1, "fox": 3}}
    return _monitored(lb.BoundsMonitor(class_names=NAMES, probe_size=40, certified_radius=0.01, **options))


def class_gap_in_fit_and_test():
    monitor = lb.ClassGapMonitor(prefix="student/")
    trainer = fit(monitor)
    trainer.test(trainer.model, DataLoader(examples(30, 3), 30), verbose=False)
    return _reported(monitor, trainer, "student/")


def class_gap_by_steps():
    return _monitored(lb.ClassGapMonitor(probe_size=30, every_n_train_steps=3))


def correlation():
    return _monitored(lb.CrossLayerCorrelationMonitor(every_n_epochs=2), build=ResidualNet, max_epochs=4)


def path_norm_by_steps():
    return _monitored(
        lb.PathNormMonitor(every_n_train_steps=3), build=ResidualNet, accumulate_grad_batches=2, max_epochs=3
    )


def path_norm_on_a_box():
    with pytest.warns(lb.MonitorWarning, match="layer_norm"):
        return _monitored(lb.PathNormMonitor(track_weights=False, certified_radius=1e-7), build=normalised_mlp)


def robust_gap():
    return _monitored(lb.RobustGapMonitor(0.05, steps=3, probe_size=30, class_names=NAMES))


def robust_gap_in_l2():
    monitor = lb.RobustGapMonitor(0.1, norm="l2", input_range=None, steps=3, restarts=1, every_n_epochs=2)
    return _monitored(monitor)


def signal_propagation():
    return _monitored(lb.SignalPropagationMonitor(), build=partial(mlp, activation=nn.Tanh))


def signal_propagation_under_manual_optimisation():
    return _monitored(lb.SignalPropagationMonitor(), module=ManualClassifier, num_sanity_val_steps=0)


def pac_bayes():
    """The noise is fresh in each run, so of the draws only the keys and steps are kept."""
    numbers = _monitored(lb.PacBayesMonitor(max_examples=80, scales=[0.03], fractions=[1.0], class_names=NAMES))
    for key in numbers.keys() - {"records", "pac_bayes/prior_error_upper"}:
        del numbers[key]["values"]
    return numbers


def pruning():
    callback = lb.PathMagnitudePruning(0.5, after_epochs=[1, 2], rewind_to_epoch=0)
    trainer = fit(callback, max_epochs=3)
    return _reported(callback, trainer) | _weights(trainer)


def pruning_before_training():
    callback = lb.PathMagnitudePruning(0.3, after_epochs=0)
    trainer = fit(callback, max_epochs=1)
    return _reported(callback, trainer) | _weights(trainer)


def class_noise():
    callback = lb.ClassGradientNoise(["cat", "fox"], 0.1, class_names=NAMES, seed=7)
    trainer = fit(callback, accumulate_grad_batches=2)
    return {"last_std": callback.last_std} | _weights(trainer)


def supersample():
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_epochs": 2, "pairs": 16, "runs": 3, "batch_size": 4, "trainer_options": {"accelerator": "cpu"}}
        results = lb.SupersampleExperiment(examples(40, 1), Classifier, folder, progress=False, **options).run()
    bounds = dataclasses.asdict(results.class_bounds().mean)
    permuted = {f"permuted_{name}": value for name, value in bounds.pop("permuted").items()}
    tensors = dataclasses.asdict(results.supersamples[0]) | bounds | permuted
    return {"epochs": list(results.epochs)} | {name: value.flatten().tolist() for name, value in tensors.items()}


RUNS = {
    run.__name__: run
    for run in (
        *(bounds, class_gap_in_fit_and_test, class_gap_by_steps, correlation, path_norm_by_steps, path_norm_on_a_box),
        *(robust_gap, robust_gap_in_l2, signal_propagation, signal_propagation_under_manual_optimisation, pac_bayes),
        *(pruning, pruning_before_training, class_noise, supersample),
    )
}
