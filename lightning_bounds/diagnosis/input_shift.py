"""Whether the inputs of the two splits differ within the classes. No model takes part, so overfitting cannot."""

from dataclasses import dataclass

import numpy as np
import scipy

from lightning_bounds.diagnosis.evidence import Profiles
from lightning_bounds.diagnosis.examples import Floats, Integers, combined, is_oversampled
from lightning_bounds.diagnosis.inputs import MEAN, SPREAD
from lightning_bounds.diagnosis.significance import normal_limit

# A difference matters if one number of the profile orders this share of the pairs of examples by their split.
_SEPARATION = 0.85
# Augmentation does not change the inputs' spread by this factor, or their mean by a spread divided by it.
_OTHER_SCALE = 2.0


@dataclass(frozen=True)
class InputShift:
    """Whether all inputs differ, the classes whose inputs do, and each split's typical mean and spread of an input."""

    is_overall: bool = False
    classes: tuple[int, ...] = ()
    means: tuple[float, float] = (0.0, 0.0)
    spreads: tuple[float, float] = (0.0, 0.0)


def _separations(train: Profiles, held_out: Profiles, classes: list[int]) -> tuple[Floats, Floats]:
    """By class and column, the area under the ROC curve minus 1/2; and by class, its variance without a shift."""
    areas, variances = [], []
    for label in classes:
        first, second = (side.values[side.labels == label] for side in (train, held_out))
        ranks, pairs = (
            scipy.stats.rankdata(np.concatenate([first, second]), axis=0)[: len(first)],
            len(first) * len(second),
        )
        areas.append((ranks.sum(0) - len(first) * (len(first) + 1) / 2) / pairs - 0.5)
        variances.append((len(first) + len(second) + 1) / (12 * pairs))
    return np.array(areas), np.array(variances)[:, None]


def _hashes(profiles: Profiles) -> Integers:
    bits = np.ascontiguousarray(profiles.values, dtype=np.float32).view(np.int32)
    return combined(*bits.T.astype(np.int64))


def input_shift(train: Profiles, held_out: Profiles, level: float, *, may_be_augmented: bool) -> InputShift:
    """Mann and Whitney's test of each column within each class, and van Elteren's over the classes."""
    is_kept = ~is_oversampled(_hashes(train), _hashes(held_out))
    train = Profiles(train.labels[is_kept], train.values[is_kept], train.shape)
    classes = np.intersect1d(train.labels, held_out.labels).tolist()
    if not classes:
        return InputShift()
    areas, variances = _separations(train, held_out, classes)
    overall, overall_variance = (areas / variances).sum(0) / (1 / variances).sum(), 1 / (1 / variances).sum()
    limit = normal_limit(level / (4 * areas.shape[1]))
    differs = abs(overall) >= max(_SEPARATION - 0.5, limit * overall_variance**0.5)
    (mean, spread), (other_mean, other_spread) = (
        np.median(side.values[:, [MEAN, SPREAD]], axis=0).tolist() for side in (train, held_out)
    )
    scales = (mean, other_mean), (spread, other_spread)
    if may_be_augmented or train.shape is None or train.shape != held_out.shape:
        # Crops, padding and sizes move the regions, so only the scale can be compared.
        smaller, larger = sorted([spread, other_spread])
        is_rescaled = larger > _OTHER_SCALE * smaller or abs(mean - other_mean) > larger / _OTHER_SCALE
        return InputShift(bool(is_rescaled and differs[[MEAN, SPREAD]].any()), (), *scales)
    limits = np.maximum(_SEPARATION - 0.5, normal_limit(level / (4 * areas.size)) * np.sqrt(variances))
    shifted = np.array(classes)[(abs(areas) >= limits).any(1)].tolist()
    # One large class can carry the overall test. It is then the only one to blame.
    is_overall = differs.any() and (not shifted or len(shifted) > len(classes) / 2)
    return InputShift(bool(is_overall), tuple(shifted), *scales)
