"""Runs a monitor on a step that is given as a loss function."""

import warnings

from lightning_bounds import BoundsMonitor, MonitorWarning
from tests.helpers.harness import Classifier, fit, mlp


def scored_by(loss, net=None, val_loss=None):
    """A module whose steps call `loss(net(batch[0]), *batch[1:])`. A loss that is a module becomes its child."""

    def step(function):
        return lambda self, batch: function(self.net(batch[0]), *batch[1:])

    module = Classifier(mlp(noisy=False) if net is None else net, step(loss), val_loss and step(val_loss))
    module.criterion, module.val_criterion = loss, val_loss
    return module


def measured(module, data=None, monitor=None, **options):
    """The monitor after one epoch. Its refusals stay in its notes, for the test to look at."""
    monitor = BoundsMonitor(summary=False) if monitor is None else monitor
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MonitorWarning)
        fit(module, monitor, data=data, **{"max_epochs": 1, **options})
    assert not [str(warning.message) for warning in caught if "internal error" in str(warning.message)]
    module.eval()
    return monitor
