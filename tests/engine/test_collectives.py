"""A model that talks to the other ranks in `forward`."""

import datetime

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed, nn
from torch.distributed import _functional_collectives as functional

from lightning_bounds import BoundsMonitor
from tests.helpers.harness import Classifier, fit, mlp, said, seed_all
from tests.helpers.ranks import TWO_RANKS

CALLS = {
    "all_gather": lambda x: distributed.all_gather([x.detach().clone() for _ in range(2)], x.detach()),
    "all_reduce": lambda x: distributed.all_reduce(x.detach().clone()),
    "barrier": lambda x: distributed.barrier(),
    "objects": lambda x: distributed.all_gather_object([None, None], len(x)),
    "functional": lambda x: functional.all_reduce(x.detach(), "sum", distributed.group.WORLD).sum().item(),
    "none": lambda x: distributed.get_rank() + distributed.get_world_size(),
}


class Talking(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.net, self.is_on = name, mlp(noisy=False), False

    def forward(self, x):
        if self.is_on:
            CALLS[self.name](x)
        return self.net(x)


class StartsTalking(Classifier):
    """Only in the second epoch, so that nothing could have warned the monitor."""

    def setup(self, stage):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.

    def on_train_epoch_start(self):
        self.net.is_on = self.current_epoch > 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", CALLS)
def test_a_collective_in_forward_is_refused_and_the_run_is_as_without_the_monitor(name):
    modules, monitor = [], BoundsMonitor(summary=False)
    for monitors in ([], [monitor]):
        seed_all()
        modules.append(StartsTalking(Talking(name)))
        strategy = DDPStrategy(start_method="fork", timeout=datetime.timedelta(seconds=60))
        fit(modules[-1], *monitors, strategy=strategy, **TWO_RANKS)
    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
    assert ("talks to the other ranks" in said(monitor), len(monitor.history)) == (
        (False, 2) if name == "none" else (True, 1)
    )
