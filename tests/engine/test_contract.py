"""The contract of every monitor: in each set-up its values are right, and training is the same to the bit.

A new monitor joins by adding itself to `MONITORS`, and its expected values to `harness.all_values`.
"""

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner

from tests.helpers.harness import (
    Classifier,
    all_values,
    assert_has,
    loaders,
    make_trainer,
    said,
    seed_all,
    training_state,
)
from tests.helpers.setups import MONITORS, SETUPS, Configurable, Data, plain_copy, train


def merged(monitors, index=-1):
    return {key: value for monitor in monitors if monitor.history for key, value in monitor.history[index].items()}


@pytest.mark.parametrize(("monitors", "sanity_steps"), [("bundle", 2), ("separate", 0)])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * ("inductor" in n)) for n in SETUPS])
@pytest.mark.may_warn("no validation data")
def test_right_values_and_identical_training(name, monitors, sanity_steps):
    setup = SETUPS[name]
    monitors = MONITORS[monitors](**setup.schedule)
    _, without = train(setup, [], sanity_steps)
    module, with_monitors = train(setup, monitors, sanity_steps)
    if "inductor" in name:  # One validation batch runs eagerly, which changes the last bits of its loss.
        without, with_monitors = without[::2], with_monitors[::2]
    assert with_monitors == without
    expected, record = all_values(plain_copy(module)), merged(monitors)
    gaps = {key: expected.pop(key) for key in list(expected) if key.startswith("class_gap")}
    assert_has(record, expected, setup.tolerance)
    assert record["lipschitz/log10_measured"] <= record["lipschitz/log10_upper"]
    if setup.gap_tolerance is None:
        assert "no validation data" in said(monitors[-1])
    else:
        assert_has(record, gaps, setup.gap_tolerance)
        assert "Skipped" not in "".join(map(said, monitors))


@pytest.mark.parametrize("monitors", MONITORS)
def test_validate_and_test_before_fit_and_fit_twice(monitors):
    def run(callbacks, check):
        seed_all()
        module, trainer = Classifier(), make_trainer(*callbacks)
        for stage in ("validate", "test", "fit", "fit", "test"):
            trainer.fit_loop.max_epochs += stage == "fit"
            result = getattr(trainer, stage)(
                module, datamodule=Data(), **({} if stage == "fit" else {"verbose": False})
            )
            check(stage, module, result)
        return training_state(module)

    def check(stage, module, result):
        with torch.random.fork_rng():
            assert_has(merged(monitors), {**all_values(module.net), "stage": stage})
        key = {"validate": "class_gap/worst", "test": "test_class_gap/worst"}.get(stage)
        assert key is None or result[0][key] == pytest.approx(merged(monitors)["class_gap/worst"])

    monitors = MONITORS[monitors]()
    assert run(monitors, check) == run([], lambda *_: None)


@pytest.mark.parametrize("monitors", MONITORS)
@pytest.mark.may_warn("no training data")
def test_validate_without_any_training_data(monitors):
    module, monitors = Classifier(), MONITORS[monitors]()
    make_trainer(*monitors).validate(module, loaders()[1], verbose=False)
    assert_has(
        merged(monitors), {key: value for key, value in all_values(module.net).items() if "class_gap" not in key}
    )
    assert "Pass it to the monitor as `train_loader=`" in said(monitors[-1])


@pytest.mark.parametrize("monitors", MONITORS)
def test_the_tuner_leaves_no_records(monitors):
    class Tunable(Classifier):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    def run(callbacks):
        seed_all()
        module, data, trainer = Tunable(), Data(), make_trainer(*callbacks)
        Tuner(trainer).scale_batch_size(module, datamodule=data, max_trials=2)
        Tuner(trainer).lr_find(module, datamodule=data, num_training=20, max_lr=0.1)
        assert merged(callbacks) == {}
        trainer.fit(module, datamodule=data)
        return module, training_state(module)

    monitors = MONITORS[monitors]()
    module, state = run(monitors)
    assert state == run([])[1]
    assert [record["epoch"] for record in monitors[0].history] == [0, 1]
    assert_has(merged(monitors), all_values(module.net))


def first_and_second(batch):
    return batch[0], batch[1]


def test_lightning_cli_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train"])
    (tmp_path / "config.yaml").write_text(f"""
trainer:
  max_epochs: 2
  devices: 1
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_bounds.BoundsMonitor
      init_args:
        class_names: [a, b, c]
        submodule: net
        batch_fn: {__name__}.first_and_second
        every_n_epochs: 2
        prefix: cli/
        on_unsupported: raise
    - class_path: lightning_bounds.PathNormMonitor
    - class_path: lightning_bounds.ClassGapMonitor
    - class_path: lightning_bounds.CrossLayerCorrelationMonitor
""")
    cli = LightningCLI(
        Configurable, Data, args=["fit", "--config", str(tmp_path / "config.yaml")], seed_everything_default=0
    )
    expected = all_values(cli.model.net)
    for prefix in ("", "cli/"):
        for key in ("class_gap/worst", "path_norm/log10_l1", "cross_layer/alignment"):
            assert cli.trainer.callback_metrics[prefix + key].item() == pytest.approx(expected[key], abs=1e-5)
