"""A monitor that is quick on tiny data, and a recount of what it certified."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_bounds import PacBayesMonitor
from tests.helpers.harness import TRAIN
from tests.oracles import pac_bayes as oracle


def small_monitor(**arguments):
    """With a grid of one point."""
    return PacBayesMonitor(**{"scales": [0.2], "fractions": [1.0], **arguments})


@torch.no_grad()
def assert_is_certified(
    module, monitor, examples=TRAIN, *, prior=None, grid_size=1, precision=nullcontext, has_exact_tail=True
):
    """The logged bounds are the oracle's for the network that is handed back, with each example counted once.

    The first release stored the prior's own bound without the exact tail.
    """
    found, record = monitor.certificate, monitor.history[-1]
    net = monitor.certified_network(module).net.cpu()
    batches = [(inputs.to(next(net.parameters()).dtype), labels) for inputs, labels, *_ in DataLoader(examples, 16)]
    with precision():
        is_wrong = torch.cat([net(inputs).argmax(1) != labels for inputs, labels in batches])
    labels, classes = torch.cat([labels for _, labels in batches]), len(found.class_error_upper)

    def upper(errors, count, delta):
        if has_exact_tail:
            return oracle.certified_upper(errors, count, found, delta)
        return oracle.error_upper(errors, count, found.log_ratio, delta)

    share = found.delta / 2 / (grid_size if found.scale else 1)
    assert (found.examples, record["pac_bayes/error_measured"]) == (len(labels), int(is_wrong.sum()) / len(labels))
    expected = upper(int(is_wrong.sum()), len(labels), share / 2)
    assert record["pac_bayes/error_upper"] == found.error_upper == pytest.approx(expected)
    for index in range(classes):
        own = is_wrong[labels == index]
        expected = upper(int(own.sum()), len(own), share / 2 / classes)
        assert record[f"pac_bayes_error_upper/{index}"] == pytest.approx(expected)
    if prior is not None:
        stored = monitor.state_dict()["memory"]["prior"][0]["weights"]
        torch.testing.assert_close(stored, dict(prior.cpu().state_dict()), rtol=0, atol=0)
