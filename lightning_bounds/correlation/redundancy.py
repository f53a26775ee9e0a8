"""Finds the hidden units that a layer could do without, from the weights alone. A diagnostic."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from lightning_bounds.graph.hidden_units import HiddenUnits

# A dead unit passes on less than this share of the units' root mean square.
_WEAK = 0.01
# Or its offset is this many times its spread below 0, where the activation is flat.
_SILENT = 10
# An activation that levels off, as tanh and ReLU6 do, passes on no more for incoming weights longer than this.
_LEVELS_OFF = 6
_NEAR_COSINE = 0.99
_MANY_SHARE, _MANY_UNITS = 0.2, 3
# With fewer inputs, random units are often alike.
FEWEST_INPUTS = 6


@dataclass(frozen=True)
class RedundantUnits:
    """The output units that a layer could do without, by index.

    Args:
        examined: How many units were looked at: all, or a fixed sample of a very wide layer's.
        dead: Units whose effect on the next layer is nearly constant.
        duplicates: For each near-duplicate, the unit to merge it into.
    """

    examined: int
    dead: tuple[int, ...]
    duplicates: dict[int, int]


@dataclass(frozen=True)
class UnitWeights:
    """By examined unit: its `index` in the layer, and what `estimators.alignment` found about it."""

    index: np.ndarray
    incoming_length: np.ndarray
    outgoing_length: np.ndarray
    closest: np.ndarray


@np.errstate(all="ignore")  # BatchNorm's statistics may be anything, and what is not finite gives no result.
def redundant_units(
    hidden: HiddenUnits, vectors: Mapping[str, np.ndarray], units: UnitWeights, products: Callable[[], np.ndarray]
) -> RedundantUnits | None:
    """The dead and near-duplicate units, if there are many.

    Args:
        hidden: What lies between the layer and the next.
        vectors: The values of `hidden.vectors` at the examined units.
        units: Their weights' lengths.
        products: Gives the upper triangle of the incoming weights' inner products. It is costly, and rarely called.
    """
    # A unit's activation reads gain * (weights . input) + offset.
    gain, offset = np.ones(len(units.index)), vectors.get("bias", 0.0)
    centre, spread = offset, units.incoming_length
    if "variance" in vectors:
        centre, gamma = vectors.get("beta", 0.0), vectors.get("gamma", 1.0)
        gain = gamma / np.sqrt(vectors["variance"] + hidden.eps)
        offset, spread = (offset - vectors["mean"]) * gain + centre, np.abs(gamma)
    length = np.abs(gain) * units.incoming_length
    passed = (length if hidden.is_homogeneous else length.clip(max=_LEVELS_OFF)) * units.outgoing_length
    typical = math.sqrt(passed @ passed / len(passed))
    if not 0 < typical < math.inf:  # As where a layer starts at 0, and nothing is known of its units yet.
        return None
    is_dead = length * units.outgoing_length < _WEAK * typical
    if hidden.saturates:
        is_dead |= centre < -_SILENT * spread
    many = max(_MANY_UNITS, _MANY_SHARE * len(is_dead))
    is_candidate = ~is_dead & (units.closest > _NEAR_COSINE)
    if np.count_nonzero(is_dead | is_candidate) < many:
        return None
    twins = {}
    if is_candidate.any():
        twins = _twins(products(), gain, offset + np.zeros_like(gain), ~is_dead, hidden.is_homogeneous)
    if is_dead.sum() + len(twins) < many:
        return None
    duplicates = {int(units.index[unit]): int(units.index[twin]) for unit, twin in twins.items()}
    return RedundantUnits(len(is_dead), tuple(units.index[is_dead].tolist()), duplicates)


def _twins(
    products: np.ndarray, gain: np.ndarray, offset: np.ndarray, is_alive: np.ndarray, is_homogeneous: bool
) -> dict[int, int]:
    """For each unit that is near an earlier one that stays, the first of those.

    The weights must be near both with and without the offset, since the inputs' scale is not known. Only a homogeneous
    activation lets their lengths differ.
    """
    length = np.abs(gain) * np.sqrt(products.diagonal())
    whole = np.hypot(length, offset)
    twins, is_free = dict[int, int](), is_alive.copy()
    for unit in range(len(gain)):
        if is_free[unit]:
            is_free[unit] = False
            inner = gain[unit] * gain * products[unit]
            with_offset = inner + offset[unit] * offset
            scale = whole[unit] * whole if is_homogeneous else (whole[unit] ** 2 + whole**2) / 2
            is_near = is_free & (inner > _NEAR_COSINE * length[unit] * length) & (with_offset > _NEAR_COSINE * scale)
            twins |= dict.fromkeys(np.flatnonzero(is_near).tolist(), unit)
            is_free &= ~is_near
    return twins
