"""Scaled floats give the path sums that logarithms give, or say that they cannot."""

import pytest
import torch

from lightning_bounds import PathGraph
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.numbers.logarithms import LogNumbers
from lightning_bounds.paths.numbers.scaled import ScaledNumbers
from lightning_bounds.paths.numbers.underflow import OutOfRangeError
from tests.oracles.random_graphs import random_network

CPU = torch.device("cpu")


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "decades"), [(torch.float32, 25), (torch.float64, 280)])
@pytest.mark.parametrize("q", [1.0, 2.0])
def test_a_result_is_right_or_refused_for_weights_of_any_size(q, dtype, decades):
    refused = 0
    for seed in range(40):
        model, x = random_network(seed)
        program = PathGraph(model, x).current().program
        for weight in model.parameters():
            spread = decades * (seed % 4) / 3
            weight.mul_(10 ** (spread * (2 * torch.rand_like(weight) - 1)) * (torch.rand_like(weight) > seed % 3 / 3))
        numbers = ScaledNumbers(CPU, dtype, q)
        try:
            found = list(map(numbers.logs, program.run(PathSums(numbers))))
        except OutOfRangeError:
            assert seed % 4, "Zeros alone are no reason to refuse."
            refused += 1
        else:
            expected = program.run(PathSums(LogNumbers(CPU, q)))
            torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e3 * torch.finfo(dtype).eps)
    assert refused < 30
