"""What becomes of an error, by its kind and by the phase of the run."""

import os

import pytest
import torch
from rich.console import Console
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import (
    BoundsMonitor,
    CannotMeasureError,
    ConfigurationError,
    MonitorWarning,
    PathNormMonitor,
    UnsupportedModelError,
    log10_lipschitz_bound,
    summary_table,
)
from lightning_bounds.engine.failures import Phase, ends_run
from lightning_bounds.errors import InternalErrorWarning
from lightning_bounds.graph.tracer import Tracer
from lightning_bounds.paths.captured import CapturedPaths
from tests.helpers.harness import TRAIN, Classifier, fit, loaders, make_trainer, mlp, said
from tests.helpers.models import Function

EARLY = {Phase.CHECKING, Phase.WAITING, Phase.FIRST_EVALUATION}


@pytest.mark.parametrize(
    ("error", "if_required", "otherwise"),
    [
        (ConfigurationError(), EARLY, EARLY),
        (UnsupportedModelError([]), {Phase.CHECKING, Phase.FIRST_EVALUATION}, set()),
        (CannotMeasureError(), {Phase.CHECKING}, set()),
        (MemoryError(), set(), set()),
        (KeyError(), set(), set()),
    ],
)
def test_the_phases_in_which_an_error_ends_the_run(error, if_required, otherwise):
    for is_required, expected in ((True, if_required), (False, otherwise)):
        assert {phase for phase in Phase if ends_run(error, phase, is_required=is_required)} == expected


def planted_bug(*args, **kwargs):
    return {}["planted"]


@pytest.mark.provokes_internal_error
@pytest.mark.parametrize(("owner", "method"), [(CapturedPaths, "__init__"), (Tracer, "node_of")])
def test_a_bug_gives_one_warning_with_its_traceback_and_blames_nobody(owner, method, monkeypatch):
    monkeypatch.setattr(owner, method, planted_bug)
    with pytest.warns(MonitorWarning) as caught:
        trainer = fit(Classifier(), monitor := BoundsMonitor(on_unsupported="raise"), max_epochs=3)
    (warning,) = (found for found in caught if issubclass(found.category, MonitorWarning))
    assert warning.category is InternalErrorWarning
    assert all(part in str(warning.message) for part in ("internal error", "Traceback", "planted_bug", "KeyError"))
    assert trainer.current_epoch == len(monitor.history) == 3


@pytest.mark.parametrize("sanity_steps", [2, 0])
@pytest.mark.parametrize("schedule", [{}, {"every_n_train_steps": 6}])
@pytest.mark.parametrize("failing_pass", [0, 2, 5, 12])
@pytest.mark.may_warn("ran out of memory")
def test_running_out_of_memory_once_costs_at_most_one_measurement(failing_pass, schedule, sanity_steps):
    class Marked(Classifier):
        is_stepping = False

        def loss(self, batch):
            self.is_stepping = True
            loss, self.is_stepping = super().loss(batch), False
            return loss

    def run_out(*_):
        if not module.is_stepping:
            os.write(passes, b".")  # A file, since a monitor undoes what its passes do to the model's objects.
            if os.fstat(passes).st_size == failing_pass + 1:
                raise (torch.OutOfMemoryError if sanity_steps else RuntimeError)("DefaultCPUAllocator: no memory")

    passes, module = os.open("passes", os.O_WRONLY | os.O_CREAT), Marked()
    module.net[0].register_forward_pre_hook(run_out)
    monitor = BoundsMonitor(on_unsupported="raise", **schedule)
    fit(module, monitor, max_epochs=3, num_sanity_val_steps=sanity_steps)
    assert os.fstat(passes).st_size > failing_pass
    os.close(passes)
    assert "Skipped" not in "".join(note for note in monitor.notes if "ran out of memory" not in note)
    assert sum({"class_gap/worst", "lipschitz/log10_upper"} <= record.keys() for record in monitor.history) >= 2
    assert "output_change/log10_upper" in monitor.history[-1]


def test_the_users_exception_is_named_as_theirs():
    def batch_fn(batch):
        if module.global_step:
            raise OSError("the disk is gone")
        return batch

    with pytest.warns(MonitorWarning, match="`batch_fn` raised OSError: the disk is gone"):
        fit(module := Classifier(), BoundsMonitor(batch_fn=batch_fn))


@pytest.mark.may_warn("Skipped the path-norm")
def test_a_bound_on_a_box_logs_its_box_and_the_note_follows_it():
    class Growing(Classifier):
        def train_dataloader(self):
            return DataLoader(TensorDataset(TRAIN[:][0] * (1 + self.current_epoch), TRAIN[:][1]), 16)

    module, monitor = Growing(nn.Sequential(nn.LayerNorm(6), mlp())), PathNormMonitor()
    make_trainer(monitor, reload_dataloaders_every_n_epochs=1).fit(module, val_dataloaders=loaders()[1])
    largest, last = TRAIN[:][0].abs().max().item(), monitor.history[-1]
    assert [record["lipschitz/box"] for record in monitor.history] == [largest, 2 * largest]
    expected = log10_lipschitz_bound(module.net, TRAIN[:][0], input_bound=last["lipschitz/box"])
    assert last["lipschitz/log10_upper_on_box"] == pytest.approx(expected)
    assert f"above {2 * largest:.4g}" in said(monitor)


def test_notes_are_plain_strings_and_a_summary_repeats_the_warnings_among_them():
    with pytest.warns(MonitorWarning, match="aten.exp"):
        fit(Classifier(nn.Sequential(mlp(), Function(lambda x: x + x.exp()))), monitor := BoundsMonitor())
    assert {type(note) for note in monitor.notes} == {str}
    console = Console(record=True, width=200)
    console.print(summary_table(monitor.history, notes=monitor.notes))
    text = console.export_text()
    assert ("Not measured. Skipped" in text, "Measuring" in text) == (True, False)


@pytest.mark.provokes_internal_error
def test_the_suite_fails_on_bugs_and_on_warnings_that_a_test_does_not_name(pytester):
    pytester.makeini("[pytest]\nmarkers = may_warn")
    pytester.makepyfile("""
        import warnings, pytest
        from lightning_bounds import MonitorWarning
        from lightning_bounds.engine.failures import attempt

        def test_hidden_bug():
            attempt(lambda: 1 / 0)

        @pytest.mark.may_warn("this one")
        @pytest.mark.parametrize("text", ["this one", "another"])
        def test_warning(text):
            warnings.warn(text, MonitorWarning)
    """)
    result = pytester.runpytest_inprocess("-p", "tests.helpers.named_warnings")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["*ZeroDivisionError*", "*Unnamed warning: another*"])
