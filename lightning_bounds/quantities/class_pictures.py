"""What the figures need of the class gap beyond its logged values."""

import numpy as np

from lightning_bounds.classwise.gaps import ClassGaps
from lightning_bounds.dashboard.keys import PAIR_JOIN, SHOWN_PAIRS
from lightning_bounds.dashboard.records import typical_gap
from lightning_bounds.diagnosis.evidence import Evidence
from lightning_bounds.quantities.classes import ClassTags

# Pairs are ranked as if their class had this many more examples, so that one mistake in a tiny class does not lead.
_EXTRA_EXAMPLES = 10


def _confused_pairs(evidence: Evidence, tags: ClassTags) -> dict[str, float]:
    splits, classes = {"train": evidence.train, "validation": evidence.held_out}, len(evidence.class_sizes)
    codes, weights = {}, []
    for name, split in splits.items():
        if (cells := split.confusions) is None:
            return {}
        codes[name] = cells.labels * classes + cells.predictions
        weights.append(
            cells.counts * (cells.labels != cells.predictions) / (split.examples[cells.labels] + _EXTRA_EXAMPLES)
        )
    pairs, places = np.unique(np.concatenate(list(codes.values())), return_inverse=True)
    totals, values = np.bincount(places, np.concatenate(weights)), {}
    for place in np.argsort(-totals, kind="stable")[: min(SHOWN_PAIRS, np.count_nonzero(totals))]:
        label, prediction = divmod(int(pairs[place]), classes)
        for name, split in splits.items():
            if split.confusions is not None and split.examples[label]:
                share = split.confusions.counts[codes[name] == pairs[place]].sum() / split.examples[label]
                values[f"class_confusion_{name}/{tags[label]}{PAIR_JOIN}{tags[prediction]}"] = float(share)
    return values


def for_figures(gaps: ClassGaps, evidence: Evidence, tags: ClassTags) -> dict[str, float]:
    """The typical class's gap, and the shares of the most confused pairs in both splits."""
    typical = typical_gap(gaps.error.value[gaps.error.value.isfinite()].tolist())
    return {"class_gap_typical/error": typical, **_confused_pairs(evidence, tags)}
