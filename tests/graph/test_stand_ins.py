"""Values that leave torch: harmless if they are only recorded, refused if they could come back."""

import contextlib
import json
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_bounds import UnsupportedModelError, log10_lipschitz_bound, log10_measured_slope

X = torch.tensor([[1.0, 2.0, 3.0], [-1.0, 0.5, 2.0]])


class Recording(nn.Module):
    """`2 * x`, times whatever `side(self, 2 * x)` returns."""

    def __init__(self, side):
        super().__init__()
        self.side, self.log, self.total, self.last, self.array = side, [], 0.0, None, np.zeros(3, np.float32)

    def forward(self, x):
        hidden = 2 * x
        factor = self.side(self, hidden)
        return hidden * (1 if factor is None else factor)


def accumulate(model, hidden):
    model.total += hidden.numpy().sum(0) / len(hidden.numpy())


def average(model, hidden):
    model.total = 0.9 * model.total + 0.1 * hidden.abs().max().item()


def overwrite_later(model, hidden):
    model.last = hidden.numpy()
    hidden.mul_(1)


@pytest.mark.parametrize(
    "side",
    [
        lambda m, h: setattr(m, "last", h.detach().mean(0).cpu().numpy()),
        lambda m, h: m.log.append({"norm": round(h.norm().item(), 3)}),
        lambda m, h: m.log.extend(h.argmax(1).tolist()),
        lambda m, h: m.log.append(np.histogram(np.abs(h.numpy()).T[1:], bins=3)),
        lambda m, h: m.log.append(((h.numpy() > 0).mean(), h.numpy().copy(), h.numpy().shape)),
        lambda m, h: m.log.append(np.stack([row for row in h.numpy() if isinstance(row, np.ndarray)])),
        accumulate,
        average,
        overwrite_later,
    ],
)
def test_a_record_does_not_block_the_bound_or_the_slope(side):
    model = Recording(side)
    assert 10 ** log10_lipschitz_bound(model, X) == pytest.approx(6)
    assert 10 ** log10_measured_slope(model, X) == pytest.approx(6, rel=1e-5)
    assert (model.log, model.total, model.last) == ([], 0.0, None)


def clip_through_the_array(model, hidden):
    array = hidden.numpy()
    array[array > 1e6] = 0


def scale_a_view_in_place(model, hidden):
    row = hidden.numpy().T[0]
    row *= 1


def use_the_previous_call(model, hidden):
    factor = 100 if model.last is not None and model.last.max() > 1e6 else 1
    model.last = hidden.numpy()
    return factor


def catch_a_division_by_zero(model, hidden):
    try:
        model.last = 1 / (hidden.max().item() - 1e6)
    except ZeroDivisionError:
        return 100


def swallow_the_read(model, hidden):
    with contextlib.suppress(Exception):
        return 100 if hidden.max().item() > 1e6 else 1


def write_to_an_output_argument(model, hidden):
    hidden.numpy().max(0, model.array)
    return 100 if model.array.max() > 1e6 else 1


def add_to_a_real_array(model, hidden):
    model.array += hidden.numpy()[0]
    return 100 if model.array.max() > 1e6 else 1


def write_behind_an_earlier_array(model, hidden):
    array = (buffer := torch.zeros(3)).numpy()
    buffer.copy_(hidden[0])
    return 100 if array.max() > 1e6 else 1


def write_to_borrowed_memory(model, hidden):
    torch.from_numpy(model.array).copy_(hidden[0])
    return 100 if model.array.max() > 1e6 else 1


class Peek:
    def __radd__(self, value):
        self.is_large = value > 1e6
        return 0.0


def hand_to_an_operand(model, hidden):
    hidden.max().item() + (peek := Peek())
    return 100 if peek.is_large else 1


@pytest.mark.parametrize(
    "side",
    [
        lambda m, h: 100 if h.numpy().max() > 1e6 else 1,
        lambda m, h: 100 if h.max().item() == 1e6 else 1,
        lambda m, h: 100 if (h > 1e6).any().item() is True else 1,
        lambda m, h: 100 if (h > 1e6).numpy()[0, 0] is np.True_ else 1,
        lambda m, h: 100 if 1e6 in h.tolist()[0] else 1,
        lambda m, h: 100 if f"{h.max().item():.0f}" == "1000000" else 1,
        lambda m, h: 100 if json.dumps(h.tolist()).count("e+") else 1,
        lambda m, h: 100 if isinstance((1e6 - h.max().item()) ** 0.5, complex) else 1,
        lambda m, h: 1 + len(h.numpy()[h.numpy() > 1e6]),
        lambda m, h: 1 + len(np.flatnonzero(h.numpy() > 1e6)),
        lambda m, h: 1 + len(np.ones(h.shape)[h.numpy() > 1e6]),
        lambda m, h: [1, 100][(h > 1e6).sum().item()],
        lambda m, h: {0: 1}.get((h > 1e6).sum().item(), 100),
        lambda m, h: 1 + h.sub(1e6).relu().max().item(),
        lambda m, h: torch.tensor(1 + h.sub(1e6).relu().max().item()),
        lambda m, h: 1 + torch.from_numpy(h.sub(1e6).relu().numpy()),
        lambda m, h: 1 + torch.as_tensor(np.asarray(h.sub(1e6).relu().numpy())),
        lambda m, h: m.log.append(np.clip(h.numpy(), -1e6, 1e6, out=h.numpy())),
        lambda m, h: len(np.histogram(h.numpy(), bins="auto")[0]),
        lambda m, h: m.log.append(np.median(h.numpy(), overwrite_input=True)),
        clip_through_the_array,
        scale_a_view_in_place,
        use_the_previous_call,
        catch_a_division_by_zero,
        swallow_the_read,
        write_to_an_output_argument,
        add_to_a_real_array,
        write_behind_an_earlier_array,
        write_to_borrowed_memory,
        hand_to_an_operand,
    ],
)
def test_a_value_that_could_come_back_on_a_rare_input_is_refused(side):
    with pytest.raises(UnsupportedModelError, match=r"outside torch|data-dependent|NumPy array"):
        log10_lipschitz_bound(Recording(side), X)


GLOBAL_LOG = []


def test_no_stand_in_stays_in_a_log_outside_the_model():
    def side(model, hidden):
        value = hidden.max().item()
        globals()["GLOBAL_LOG"] += [value, {"a": (1, (value,))}, deque([value]), SimpleNamespace(value=value)]

    log10_lipschitz_bound(Recording(side), X)
    kinds = {type(entry) for entry in GLOBAL_LOG}
    text = json.dumps(GLOBAL_LOG, default=lambda entry: list(entry) if type(entry) is deque else vars(entry))
    GLOBAL_LOG.clear()
    assert kinds == {float, dict, deque, SimpleNamespace}
    assert '[6.0, {"a": [1, [6.0]]}, [6.0], {"value": 6.0}' in text
