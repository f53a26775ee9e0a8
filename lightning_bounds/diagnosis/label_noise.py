"""Wrong training labels: examples that the model ranks as another class more often in training than in validation.

A model fits its training examples at least as well as new ones, so with clean labels the opposite holds.
"""

from collections.abc import Iterator

import numpy as np

from lightning_bounds.diagnosis import significance
from lightning_bounds.diagnosis.course import Course, Mixup
from lightning_bounds.diagnosis.evidence import OWN_FINDINGS, Evidence, Weighed
from lightning_bounds.diagnosis.examples import UNKNOWN, ExampleRecord, Floats, Integers, Mask
from lightning_bounds.diagnosis.finding import Finding

# An example counts for every rival that leads its label by enough probability, not only for the strongest: examples
# of a hard class are taken now for one neighbour and now for another. Two leads are tested: wrong labels stand out
# from hard examples by a large one, which a model that is still unsure never gives. Each has its shares of the
# false-alarm rate: for the pairs of classes, for the classes with any rival, and for all classes together.
_SHARES_BY_LEAD = {0.0: (0.65, 0.03, 0.07), 0.3: (0.15, 0.03, 0.07)}
# Augmentation may multiply the rate of a mistake by this much.
_AUGMENTATION = 2.0
# Of two rivals that lead on the same examples, the weaker one is named too if it has this share of the evidence.
_AS_LIKELY = 0.8
_KEPT_MIXUPS = 100
_WITNESSES = 20

_ADVICE = (
    "Open these examples, and correct or drop the wrong labels. If the labels are right, training holds a harder "
    "kind of example than {held_out} does."
)


def _comparable(train: ExampleRecord, held_out: ExampleRecord) -> tuple[ExampleRecord, ExampleRecord]:
    """Averages can be compared only if they cover the same measurements. Otherwise the latest one stands alone."""
    if np.ptp(np.concatenate([train.measurements, held_out.measurements])) == 0:
        return train, held_out
    return ExampleRecord.of(train.latest), ExampleRecord.of(held_out.latest)


def _leads(record: ExampleRecord, label: int, rival: int) -> Floats:
    """The rival's lead over each example's label, and -inf for other labels. Either may be `UNKNOWN`, for any."""
    leads = np.where((record.rivals == rival) | (rival == UNKNOWN), record.leads, -np.inf).max(1)
    return np.where((record.latest.label == label) | (label == UNKNOWN), leads, -np.inf)


def _cells(record: ExampleRecord, lead: float, classes: int) -> Integers:
    """Each pair of a label and a rival that leads it as one number, and each such example's label with any rival."""
    starts, (rows, places) = record.latest.label * (classes + 1), np.nonzero(record.leads > lead)
    return np.concatenate([starts[rows] + record.rivals[rows, places] + 1, starts[rows[places == 0]]])


def _mixups(evidence: Evidence, train: ExampleRecord, held_out: ExampleRecord, level: float) -> Iterator[Mixup]:
    classes, allowance = len(evidence.gaps), _AUGMENTATION if evidence.may_be_augmented else 1.0
    sizes, held_out_sizes = (np.bincount(record.latest.label, minlength=classes) for record in (train, held_out))
    for lead, (for_pairs, for_classes, for_all) in _SHARES_BY_LEAD.items():
        found = [_cells(record, lead, classes) for record in (train, held_out)]
        cells, places = np.unique(np.concatenate(found), return_inverse=True)
        hits, others = (np.bincount(part, minlength=len(cells)) for part in np.split(places, [len(found[0])]))
        labels, rivals = cells // (classes + 1), cells % (classes + 1) - 1
        table = np.stack([hits, sizes[labels], others, held_out_sizes[labels]])
        # The same hits among fewer held-out examples stand for a rate that is higher by the allowance.
        allowed = np.vstack([table[:3], np.maximum(others, np.ceil(table[3] / allowance))])
        is_significant = np.zeros(len(cells), dtype=bool)
        for family, share in ((rivals != UNKNOWN, for_pairs), (rivals == UNKNOWN, for_classes)):
            is_significant[family] = significance.significant_among(*allowed[:, family], level=share * level)
        candidates = [
            (int(labels[cell]), int(rivals[cell]), float(significance.fisher(*allowed[:, cell])), table[:, cell])
            for cell in np.flatnonzero(is_significant)
        ]
        by_class = (rivals == UNKNOWN) & (table[3] > 0)
        if (p_value := significance.stratified(*allowed[:, by_class])) <= for_all * level:
            # The held-out rate is given for the class frequencies of training.
            rate = (others[by_class] / table[3, by_class] * table[1, by_class]).sum() / sizes[held_out_sizes > 0].sum()
            totals = [hits[by_class].sum(), sizes[held_out_sizes > 0].sum(), rate * len(held_out.latest)]
            candidates.append((UNKNOWN, UNKNOWN, p_value, np.array([*totals, len(held_out.latest)])))
        for label, rival, p_value, counts in sorted(candidates, key=lambda found: found[2])[:_KEPT_MIXUPS]:
            witnesses = train.latest.identity[_leads(train, label, rival) > lead][:_WITNESSES]
            first, second, third, fourth = map(round, counts.tolist())
            yield Mixup(label, rival, p_value, first, second, third, fourth, witnesses.tolist())


def _excess(mixup: Mixup) -> float:
    """How many more training examples were taken for another class than the held-out rate explains."""
    return mixup.hits - mixup.trials * mixup.held_out_hits / mixup.held_out_trials


def _without_neighbours(record: ExampleRecord, mixups: list[Mixup]) -> list[Mixup]:
    """Without pairs that merely repeat a stronger one: wrongly labelled examples resemble their class's neighbours."""
    kept = [mixup for mixup in mixups if mixup.rival == UNKNOWN]
    for first, *others in _by_label(sorted((m for m in mixups if m.rival != UNKNOWN), key=_excess, reverse=True)):
        kept.append(first)
        covered = _suspects(record, first)
        for mixup in others:
            is_repeat = np.isin(mixup.witnesses, record.latest.identity[covered]).mean() > 0.5
            if not is_repeat or _excess(mixup) >= _AS_LIKELY * _excess(first):
                kept.append(mixup)
                covered = covered | _suspects(record, mixup)
    return kept


def _not_explained(mixups: list[Mixup]) -> list[Mixup]:
    """Without wide ones that are mostly due to narrower ones, and narrow ones that noise in all labels explains."""
    pairs = [mixup for mixup in mixups if mixup.rival != UNKNOWN]
    everywhere = [mixup for mixup in mixups if mixup.label == UNKNOWN]
    classes = [
        mixup
        for mixup in mixups
        if mixup.rival == UNKNOWN != mixup.label
        and _excess(mixup) > 2 * sum(_excess(pair) for pair in pairs if pair.label == mixup.label)
    ]
    narrow = sorted(pairs + classes, key=_excess, reverse=True)
    if everywhere and _excess(everywhere[0]) > 2 * sum(map(_excess, narrow[:2])):
        rate = _excess(everywhere[0]) / everywhere[0].trials
        return everywhere + [m for m in narrow if _excess(m) > 2 * rate * m.trials]
    return narrow


def _by_label(mixups: list[Mixup]) -> list[list[Mixup]]:
    groups: dict[int, list[Mixup]] = {}
    for mixup in mixups:
        groups.setdefault(mixup.label, []).append(mixup)
    return list(groups.values())


def _suspects(record: ExampleRecord, mixup: Mixup) -> Mask:
    """Those that the averages still take for the rival, and at least as many as there once were."""
    if mixup.label == UNKNOWN:  # The many examples that are merely hard have a lower loss.
        return np.asarray(record.suspicion >= np.sort(record.suspicion)[-mixup.hits :][0])
    leads = _leads(record, mixup.label, mixup.rival)
    return np.asarray((leads > 0) | (np.isfinite(leads) & (leads >= np.sort(leads)[-mixup.hits :][0])))


def _finding(evidence: Evidence, record: ExampleRecord, groups: list[list[Mixup]]) -> Weighed:
    first, held_out = groups[0][0], evidence.held_out.word
    labelled = "" if first.label == UNKNOWN else f" labelled {evidence.name_of(first.label)}"
    rival = "another class" if first.rival == UNKNOWN else evidence.name_of(first.rival)
    main = [mixup for group in groups for mixup in group if 2 * _excess(mixup) >= _excess(group[0])]
    others = [mixup.rival for mixup in main[1:] if mixup.label == first.label and mixup.rival != UNKNOWN]
    more = f"; {evidence.named(others)} also ranked above that label" if others else ""
    more += f"; and {len(groups) - 1:,} more labels have such mix-ups" if len(groups) > 1 else ""
    text = (
        f"{first.hits:,} of {first.trials:,} training examples{labelled} ({first.hits / first.trials:.0%}) looked more "
        f"like {rival} to the model, against {first.held_out_hits / first.held_out_trials:.0%} in {held_out}{more}."
    )
    classes = dict.fromkeys(label for mixup in main for label in mixup[:2] if label != UNKNOWN)
    examples = record.positions(np.any([_suspects(record, mixup) for group in groups for mixup in group], axis=0))
    advice = _ADVICE.format(held_out=held_out)
    share = 1.0 if first.label == UNKNOWN else evidence.shares[first.label]
    harm = float(share * _excess(first) / first.trials)
    return Finding("label_noise", text, advice, tuple(classes), "train", examples), harm


def label_noise(evidence: Evidence, course: Course, level: float) -> Iterator[Weighed]:
    """Test this measurement, add what it shows to `course`, and report all that has been found."""
    train, held_out = evidence.train.record, evidence.held_out.record
    if train is None or held_out is None:
        return
    still_there = (m for m in course.mixups if np.isin(m.witnesses, train.latest.identity).mean() >= 0.5)
    strongest: dict[tuple[int, int], Mixup] = {}
    compared = _comparable(train[~evidence.oversampled], held_out)
    for mixup in sorted([*still_there, *_mixups(evidence, *compared, level)], key=lambda m: m.p_value):
        strongest.setdefault((mixup.label, mixup.rival), mixup)
    course.mixups = list(strongest.values())[:_KEPT_MIXUPS]
    found = _by_label(_not_explained(_without_neighbours(train, course.mixups)))
    for groups in [*([group] for group in found[:OWN_FINDINGS]), found[OWN_FINDINGS:]]:
        if groups:
            yield _finding(evidence, train, groups)
