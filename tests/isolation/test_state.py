import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

from lightning_bounds.isolation.state import is_generator, preserved, reachable
from tests.helpers.harness import Noisy
from tests.helpers.stateful import STATEFUL


@pytest.mark.parametrize("seeder", ["manual_seed", "manual_seed_all"])
def test_the_seed_reaches_the_generator_of_an_enclosing_blocks_device(seeder, monkeypatch):
    generator = torch.Generator().manual_seed(5)
    backend = types.SimpleNamespace(
        get_rng_state=lambda device: generator.get_state(),
        set_rng_state=lambda state, device: generator.set_state(state),
        **{seeder: generator.manual_seed},
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    with preserved(devices=[torch.device("mps")]):
        with preserved(seed=7):
            assert generator.initial_seed() == 7
        assert generator.initial_seed() == 5


def test_generators_are_found_in_many_shards_and_in_slots():
    owners = [ConcatDataset([Noisy() for _ in range(1000)]), STATEFUL["slots"]()]
    assert sum(map(is_generator, reachable(owners))) == 1001


def test_a_random_state_with_a_newer_bit_generator_is_restored():
    generator = np.random.RandomState(np.random.PCG64(0))
    with preserved([generator]):
        first = generator.rand()
    assert generator.rand() == first
