"""What the first release stored still serves: checkpoints resume, and supersample runs are recognised."""

import math

import pytest
import torch

from tests.released import stored
from tests.released.resuming import CALLBACKS, EPOCHS, EPOCHS_BEFORE, learners, train

# The checkpoints may come from a later Lightning than the installed one.
pytestmark = pytest.mark.filterwarnings("ignore:The loaded checkpoint was produced with Lightning")
RELEASED_GROUPS = {"epoch", "step", *(key.partition("/")[0] for key in stored.read("logged_keys"))}


def checkpoint(name):
    return stored.FOLDER / "checkpoints" / f"{name}.ckpt"


def state_in(name):
    (state,) = torch.load(checkpoint(name), weights_only=True)["callbacks"].values()
    return state


def records_in(state):
    """Reads format 1 as docs/formats.md describes it."""
    records = [dict(zip(state["labels"], row, strict=True)) for row in zip(*state["labels"].values(), strict=True)]
    for table in (state["headlines"], state["details"]):
        for record, row in zip(records, table["values"].tolist(), strict=True):
            record.update((key, value) for key, value in zip(table["keys"], row, strict=True) if not math.isnan(value))
    return records


def released_keys_of(record):
    return {k: v for k, v in record.items() if k.removeprefix("loader1_").partition("/")[0] in RELEASED_GROUPS}


@pytest.mark.parametrize("name", [name for name in CALLBACKS if name != "pac_bayes"])
def test_a_released_checkpoint_resumes_like_an_unbroken_run(name):
    unbroken, unbroken_trainer = train(name)
    resumed, trainer = train(name, ckpt_path=checkpoint(name))
    torch.testing.assert_close(trainer.model.state_dict(), unbroken_trainer.model.state_dict())
    if name != "class_noise":
        before = records_in(state_in(name))
        assert resumed.history[: len(before)] == before
        assert len(resumed.history) == len(unbroken.history) > len(before)
        for record, expected in list(zip(resumed.history, unbroken.history, strict=True))[len(before) :]:
            assert record["stage"] == expected["stage"]
            assert released_keys_of(record) == pytest.approx(released_keys_of(expected), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("bounds", "followed_classes"),
        ("bounds", "loader1_followed_classes"),
        ("bounds", "least_certified_classes"),
        ("bounds", "weights_fingerprint"),
        ("robust_gap", "least_robust_classes"),
    ],
)
def test_the_checkpoints_have_something_to_remember(name, entry):
    assert state_in(name)["memory"][entry]


def test_a_certificate_keeps_its_prior_and_its_best_bound_and_spends_no_confidence_twice():
    before = records_in(state_in("pac_bayes"))
    unbroken, _ = train("pac_bayes")
    resumed, _ = train("pac_bayes", ckpt_path=checkpoint("pac_bayes"))
    assert resumed.history[:EPOCHS_BEFORE] == before
    assert len(resumed.history) == EPOCHS
    for record, expected in list(zip(resumed.history, unbroken.history, strict=True))[EPOCHS_BEFORE:]:
        assert record["pac_bayes/error_upper"] <= before[-1]["pac_bayes/error_upper"]
        # The checkpoint's bound on the prior is from the PAC-Bayes inequality, and today's from the exact tail.
        own = [found["pac_bayes/prior_error_upper"] for found in (expected, record, before[-1])]
        assert own == sorted(own)
    shares = [record["pac_bayes_draw/delta"] for record in resumed.history]
    assert shares == pytest.approx(stored.read("resumed_certificate")["shares of delta"])


def test_learners_are_described_as_in_stored_supersample_runs():
    assert learners() == stored.read("learners")
