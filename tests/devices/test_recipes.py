"""The recipes of the papers' experiments train and evaluate on a second device."""

import pytest

from class_noise import class_noise
from common import models
from common.options import Run
from prune import compare
from tests.helpers.devices import placed_on


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "table", "flags"),
    [
        (class_noise, "runs", "--size 16 --seeds 2 --stds [0.1] --model cnn"),
        (compare, "pruning", "--amounts [0.5] --fine_tune_epochs 0 --batch_size 512 --model cnn"),
    ],
)
def test_a_recipe_trains_and_evaluates_on_the_device(recipe, table, flags, device, run, monkeypatch):
    trainer, cnn, seen = Run.trainer, models.cnn, set()

    def watched(*arguments):
        (net := cnn(*arguments)).register_forward_pre_hook(
            lambda _, x: seen.add(x[0].device) if len(x[0]) > 2 else None
        )
        return net

    monkeypatch.setattr(Run, "trainer", lambda self, **options: trainer(self, **placed_on(device), **options))
    monkeypatch.setattr(models, "cnn", watched)
    assert run(recipe, table, "--dataset", "digits", "--epochs", 1, *flags.split())
    assert seen == {device}
