"""Recurrent cells in the operations that torch uses on the CPU. Accelerators fuse them into one opaque kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import linear


def _lstm_cell(
    x: Tensor,
    state: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    enter, forget, candidate, leave = (linear(state[0], w_hh, b_hh) + linear(x, w_ih, b_ih)).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _gru_cell(
    x: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    new, old = linear(x, w_ih, b_ih).chunk(3, 1), linear(hidden, w_hh, b_hh).chunk(3, 1)
    reset, keep = (old[0] + new[0]).sigmoid(), (old[1] + new[1]).sigmoid()
    candidate = (new[2] + old[2] * reset).tanh()
    return (hidden - candidate) * keep + candidate


UNFUSED_CELLS: dict[str, Callable[..., Any]] = {"aten.lstm_cell": _lstm_cell, "aten.gru_cell": _gru_cell}
