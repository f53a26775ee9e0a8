"""What Lightning itself does after a resume, without any of our callbacks, and what a monitor makes of it."""

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_bounds import ClassGapMonitor
from tests.helpers.harness import TRAIN, VAL, Classifier, Stream, assert_has, fit, gaps_of
from tests.helpers.versions import IS_LIGHTNING_2_4

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using", "ignore:You're resuming from")


def batches_after_resuming(checkpoint, name):
    """The training and validation batches that finish the first epoch."""
    fit(Classifier(), checkpoint, max_epochs=1)
    seen = []

    def noting(split):
        return lambda trainer, module, batch, index: seen.append((trainer.current_epoch, split, index))

    hooks = LambdaCallback(on_train_batch_start=noting("train"), on_validation_batch_start=noting("validation"))
    fit(Classifier(), hooks, ckpt_path=f"{checkpoint.dirpath}/{name}")
    return {split: [i for *where, i in seen if where == [0, split]] for split in ("train", "validation")}


def test_only_lightning_2_4_repeats_the_batch_after_which_it_saved(tmp_path):
    seen = batches_after_resuming(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4), "step=4.ckpt")
    assert seen["train"] == ([3, 4, 5] if IS_LIGHTNING_2_4 else [4, 5])


def test_only_lightning_2_4_repeats_one_batch_of_the_validation_after_which_it_saved(tmp_path):
    seen = batches_after_resuming(ModelCheckpoint(tmp_path, "{step}", save_on_train_epoch_end=False), "step=6.ckpt")
    assert (seen["train"], len(seen["validation"])) == ([], IS_LIGHTNING_2_4)


def test_the_repeated_batch_is_not_taken_for_a_whole_validation_stream(tmp_path):
    data = DataLoader(TRAIN, 16), DataLoader(Stream(VAL), 16)
    fit(Classifier(), ModelCheckpoint(tmp_path, "{step}", save_on_train_epoch_end=False), data=data, max_epochs=1)
    module, monitor = Classifier(), ClassGapMonitor(every_n_train_steps=18)
    fit(module, monitor, data=data, ckpt_path=tmp_path / "step=6.ckpt", max_epochs=3)
    assert_has(monitor.history[-1], gaps_of(module.net.eval()))
