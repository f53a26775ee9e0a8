"""A run that writes a checkpoint after each epoch, and can be resumed to the same weights."""

from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.helpers.harness import TRAIN, Classifier, MemoryLogger, fit, loaders, mlp, seed_all


def run(monitors, *others, folder, ckpt_path=None, at_epoch_end=True, logger=None, **options):
    # Lightning does not restore generators, so only a run without randomness resumes to the same weights.
    seed_all()
    net = mlp()
    net[3].p = 0.0
    checkpoint = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=at_epoch_end)
    data = DataLoader(TRAIN, 16), loaders()[1]
    logger = logger or MemoryLogger()
    fit(
        Classifier(net),
        *monitors,
        checkpoint,
        *others,
        data=data,
        ckpt_path=ckpt_path,
        max_epochs=4,
        logger=logger,
        **options,
    )
    return logger


class KilledError(Exception):
    pass


def kill_in_third_epoch(trainer, module, outputs, batch, batch_idx):
    if trainer.current_epoch == 2 and batch_idx == 1:
        raise KilledError
