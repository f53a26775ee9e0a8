import numpy as np
import pytest

from lightning_bounds.pac_bayes import draws


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """The noise goes on from one draw to the next, and is the same in each run of a test. Gives the real source."""
    real, generator = draws.fresh_generator, np.random.default_rng(0)
    monkeypatch.setattr(draws, "fresh_generator", lambda: generator)
    return real
