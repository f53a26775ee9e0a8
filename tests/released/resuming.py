"""Runs whose checkpoints the first release wrote, and descriptions by which it recognised supersample runs."""

from functools import partial

from torch import nn
from torch.utils.data import DataLoader

import lightning_bounds as lb
from lightning_bounds.experiments.identity import learner_settings
from tests.released.training import FEATURES, Classifier, examples, fit

EPOCHS_BEFORE, EPOCHS = 2, 4
# Past 100 classes, a monitor remembers which of them have keys.
MANY_CLASSES = 104
CALLBACKS = {
    "bounds": partial(lb.BoundsMonitor, certified_radius=1e-4, summary=False),
    "robust_gap": partial(lb.RobustGapMonitor, 0.01, steps=1, restarts=1, summary=False),
    "signal_propagation": partial(lb.SignalPropagationMonitor, summary=False),
    "pruning": partial(lb.PathMagnitudePruning, 0.6, after_epochs=[1, 2, 3], rewind_to_epoch=0),
    "class_noise": partial(lb.ClassGradientNoise, 1, 0.1),
    "pac_bayes": partial(lb.PacBayesMonitor, scales=[0.03], fractions=[1.0], summary=False),
}


def _wide_head():
    return nn.Sequential(nn.Linear(FEATURES, 4), nn.Tanh(), nn.Linear(4, MANY_CLASSES))


def train(name, *others, ckpt_path=None):
    """The callback and its Trainer. Nothing is shuffled, since Lightning does not restore generators."""
    callback = CALLBACKS[name]()
    classes, size = (MANY_CLASSES, 312) if name in ("bounds", "robust_gap") else (3, 48)
    held_out = [DataLoader(examples(size, seed, classes), size) for seed in ((2, 3) if name == "bounds" else (2,))]
    data = DataLoader(examples(size, 1, classes), size // 4), held_out
    model = {"build": _wide_head, "module": partial(Classifier, rate=5.0)} if classes == MANY_CLASSES else {}
    return callback, fit(callback, *others, data=data, max_epochs=EPOCHS, ckpt_path=ckpt_path, **model)


def learners():
    callbacks = {
        "no callback": [],
        "monitors": [CALLBACKS[name]() for name in ("bounds", "robust_gap", "signal_propagation", "pac_bayes")],
        "other monitors": [lb.ClassGapMonitor(), lb.PathNormMonitor(), lb.CrossLayerCorrelationMonitor()],
        "default pruning": [lb.PathMagnitudePruning()],
        "pruning": [lb.PathMagnitudePruning(0.6, after_epochs=(2, 3), rewind_to_epoch=1, submodule="net", prefix="a/")],
        "default noise": [lb.ClassGradientNoise(1, 1)],
        "noise": [
            lb.ClassGradientNoise(
                ["b", "a"], 0.5, class_names=["a", "b"], seed=3, reduction="sum", ignore_index=9, submodule="net"
            )
        ],
        "several": [lb.ClassGradientNoise(0, 0.1), lb.BoundsMonitor(), lb.PathMagnitudePruning(0.2)],
    }
    options = {"gradient_clip_val": 1.0, "log_every_n_steps": 5}
    return {name: learner_settings(Classifier(), {"callbacks": own, **options}) for name, own in callbacks.items()}
