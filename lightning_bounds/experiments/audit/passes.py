"""A Trainer that runs the user's own validation or test loop on loaded weights, and does nothing else."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers.logger import DummyLogger

from lightning_bounds.engine import trainer_access
from lightning_bounds.engine.callback import Callback, MeasuringCallback, rehearse
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UserCodeError, users_code
from lightning_bounds.experiments.audit.checkpoints import Checkpoint
from lightning_bounds.experiments.audit.data import Loaders
from lightning_bounds.experiments.audit.progress import AuditProgress
from lightning_bounds.experiments.trainers import new_trainer
from lightning_bounds.isolation.patches import assigned, replaced
from lightning_bounds.reporting.reporter import without_terminal
from lightning_bounds.sampling.loaders import batch_size_of, examples_of, is_indexable, shuffled
from lightning_bounds.sampling.samples import LoaderSample, copied_from

# Any other option would write files, cut the data short, or concern training.
TRAINER_OPTIONS = ("accelerator", "devices", "precision", "strategy", "plugins")
_FROM_A_STREAM = 32
_DATA_HOOKS = ("prepare_data", "setup", "teardown", "train_dataloader", "val_dataloader")
_MODEL_HOOKS = ("configure_model", "configure_callbacks")
_LOOP_HOOKS = ("{}_step", *(f"on_{{}}_{span}{end}" for span in ("", "epoch_", "batch_") for end in ("start", "end")))


def defines_step(model: Any, loop: str) -> bool:
    return getattr(getattr(model, f"{loop}_step"), "__qualname__", "") != f"LightningModule.{loop}_step"


def attached_trainer(model: Any, datamodule: Any, options: Mapping[str, Any], progress: AuditProgress) -> Any:
    """A Trainer that the model and the DataModule already know, as they expect in `setup`."""
    options = {**options, "inference_mode": False}  # As in the validation of a `fit`.
    try:
        with users_code("The Trainer"):
            trainer = new_trainer(model, progress, options, root=Path(), shows_bar=True, advice="Choose one device.")
    except UserCodeError as error:
        raise ConfigurationError(str(error)) from error.__cause__
    trainer.logger = DummyLogger()  # Many validation hooks write to `self.logger.experiment`.
    trainer.strategy.connect(model)
    model.trainer, trainer.datamodule = trainer, datamodule
    if datamodule is not None:
        datamodule.trainer = trainer
    return trainer


def configure(trainer: Any) -> None:
    """Give the model its layers and its precision, so that a checkpoint can be loaded without loss."""
    with users_code("`configure_model`"), trainer.init_module():
        trainer.lightning_module.configure_model()
    trainer.precision_plugin.convert_module(trainer.lightning_module)


class _Rehearsal(Callback):
    """In a run, the training step explains a held-out step that calls no known loss. So it has to here."""

    def __init__(self, monitors: Sequence[MeasuringCallback], training_loader: Any) -> None:
        self._monitors, self._loader = monitors, training_loader

    def _training_batch(self, trainer: Any) -> Any:
        batches: list[Any] = []
        if is_indexable(self._loader):
            keys = shuffled(examples_of(self._loader)[0], batch_size_of(self._loader))
            LoaderSample(self._loader, keys, keep=False).read(batches.append)
        else:
            copied_from(self._loader, _FROM_A_STREAM).visit(batches.append)
        if not batches:
            raise CannotMeasureError("The training loader gave no batch.")
        return trainer_access.transferred(trainer, batches[0])

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        for monitor in self._monitors if batch_idx == dataloader_idx == 0 else ():
            rehearse(monitor, partial(self._training_batch, trainer))

    on_test_batch_end = on_validation_batch_end


def run_pass(trainer: Any, checkpoint: Checkpoint, loaders: Loaders, monitors: Sequence[Any], *, is_test: bool) -> None:
    """The hooks that prepare the model and the data have run already, and must not undo the loading."""
    model, own_callbacks = trainer.lightning_module, trainer.callbacks
    found = trainer_access.loaders_in(loaders.train)
    training = [] if loaders.training_size is None else found  # The monitors are given a stream as their own loader.
    rehearsal = [_Rehearsal(monitors, found[0])] if len(found) == 1 else []
    position = checkpoint.epoch or 0, checkpoint.step or 0
    loop, other = ("test", "validation") if is_test else ("validation", "test")
    with ExitStack() as stack:
        stack.enter_context(assigned(trainer, "callbacks", [*own_callbacks, *rehearsal, *monitors]))
        for owner, names in ((model, _DATA_HOOKS + _MODEL_HOOKS), (trainer.datamodule, _DATA_HOOKS)):
            for name in () if owner is None else names:
                stack.enter_context(replaced(owner, name, lambda *_, **__: None))
        # Each call of the Trainer forgets its training data just before `setup`.
        assume = partial(trainer_access.assume_training, trainer, training, *position)
        stack.enter_context(replaced(model, "setup", lambda stage: assume()))
        for hook in () if defines_step(model, loop) else _LOOP_HOOKS:
            stack.enter_context(assigned(model, hook.format(loop), getattr(model, hook.format(other))))
        stack.enter_context(without_terminal())
        try:
            with users_code(f"The {loop} loop"):
                evaluate = trainer.test if is_test else trainer.validate
                evaluate(model, loaders.test if is_test else loaders.val, verbose=False)
        except SystemExit as exit:  # Lightning's answer to Ctrl-C, which would end a notebook's kernel too.
            raise exit.__context__ if isinstance(exit.__context__, KeyboardInterrupt) else exit from None
