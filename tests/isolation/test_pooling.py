import copy
import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn

from lightning_bounds.isolation.pooling import quick_pooling

SETTINGS = [
    {"kernel_size": size, "stride": stride, "padding": padding, "dilation": gap}
    for size, stride, padding, gap in itertools.product([2, 3, (3, 2)], [None, 1, (1, 2)], [0, (1, 0)], [1, 2])
]


def images():
    x = torch.randn(8, 9, 31, 34, generator=torch.Generator().manual_seed(0))
    x.view(-1)[::97], x.view(-1)[::1013], x.view(-1)[::389] = -math.inf, math.nan, math.inf
    return x


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.flatten(0, 1), lambda x: x.bfloat16()])
def test_the_values_are_torchs_without_its_kernel(form, monkeypatch):
    x, pools = form(images()), nn.ModuleList(nn.MaxPool2d(**own) for own in [*SETTINGS, {"kernel_size": 1}])
    expected = [pool(x) for pool in pools]
    monkeypatch.setattr(nn.functional, "max_pool2d", pytest.fail)
    with quick_pooling(pools):
        for pool, right in zip(pools, expected, strict=True):
            torch.testing.assert_close(found := pool(x), right, rtol=0, atol=0, equal_nan=True, check_stride=True)
            assert found.data_ptr() != x.data_ptr()
    assert all("forward" not in vars(pool) for pool in pools)


@pytest.mark.parametrize("setting", [{"ceil_mode": True}, {"return_indices": True}])
def test_other_settings_stay_with_torch(setting):
    x, pool = images(), nn.MaxPool2d(2, **setting)
    expected = pool(x)
    with quick_pooling(pool):
        torch.testing.assert_close(pool(x), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("setting", [(np.int64(2),), ((np.int64(2), 3), np.int32(1)), ([2],), (2, ())])
def test_settings_and_inputs_come_in_any_form_that_torch_takes(setting):
    x, pool = images(), nn.MaxPool2d(*setting)
    expected = pool(x)
    with quick_pooling(pool):
        torch.testing.assert_close(pool(input=x), expected, rtol=0, atol=0, equal_nan=True)


def test_a_copy_of_the_model_pools_as_torch_does():
    with quick_pooling(pool := nn.MaxPool2d(2)):
        twin = copy.deepcopy(pool)
    assert twin.forward.__func__ is nn.MaxPool2d.forward
