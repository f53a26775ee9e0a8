"""What a monitor's latest numbers say, in a few sentences for someone who has not read the papers."""

import math
from collections.abc import Iterable, Iterator

from lightning_bounds.dashboard.guarantee import guarantee_of
from lightning_bounds.dashboard.layer_findings import layer_findings
from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.records import (
    Record,
    Records,
    group_of,
    interval,
    lipschitz_bound,
    shown_name,
    worst_first,
)
from lightning_bounds.dashboard.wording import AUGMENTED, listed, percent_up, power_of_ten
from lightning_bounds.diagnosis.finding import Finding

# A Lipschitz bound this many powers of ten above the measured slope rarely certifies a useful radius.
_LOOSE = 2.0
_SLIGHT = 0.02
_HEADINGS = {
    **{kind.name.lower(): kind.value for kind in NoteKind},
    "class_gap": "Class gaps",
    "group_gap": "Groups",
    "lipschitz_bound": "Lipschitz bound",
    "error_bound": "Guarantee",
    "robust_gap_bound": "Bound on the robust gap",
    "pac_bayes": "PAC-Bayes certificate",
}


def heading(finding: Finding) -> str:
    """The finding's kind in words."""
    return _HEADINGS.get(finding.kind, finding.kind.replace("_", " ").capitalize())


def where_examples(finding: Finding) -> str:
    """A sentence with the first positions of the finding's examples."""
    return f"Positions in the {finding.split} set: {listed(list(map(str, finding.examples)))}."


def _with_interval(record: Record, group: str, name: str) -> str:
    ends = interval(record, group, name)
    margin = "" if ends is None else f", 95% interval {ends[0]:+.1%} to {ends[1]:+.1%}"
    shown = shown_name(record, name) if group.startswith("class") else name
    return f"{shown} ({record[f'{group}/{name}']:+.1%}{margin})"


def _class_gaps(record: Record) -> Iterator[Finding]:
    if not (ranked := worst_first(record)):
        return
    held_out = "Test" if record.get("stage") == "test" else "Validation"
    overall = f"{held_out} error minus training error is {record['class_gap/overall']:+.1%} overall."
    reweighted = record.get("class_gap/reweighted", record["class_gap/overall"])
    if abs(reweighted - record["class_gap/overall"]) > _SLIGHT / 2:
        overall += f" The splits have different class frequencies; with equal ones it would be {reweighted:+.1%}."
    outliers, worst = group_of(record, "class_gap_outlier"), _with_interval(record, "class_gap_error", ranked[0])
    if errors := group_of(record, "class_error_validation"):
        hardest = max(errors, key=errors.__getitem__)
        overall += (
            f" The highest {held_out.lower()} error is that of {shown_name(record, hardest)} ({errors[hardest]:.1%})."
        )
    if above := [name for name in ranked if outliers.get(name, 0) > 0]:
        names = listed([_with_interval(record, "class_gap_error", name) for name in above])
        yield Finding("class_gap", f"{overall} These classes have a larger gap than chance explains: {names}.")
    else:
        verdict = "Allowing for the number of classes, no gap is above the typical one beyond noise."
        if "class_gap/outliers" not in record:
            verdict = "Pixels or tokens give no measure of noise."
        yield Finding("class_gap", f"{overall} The largest gap is that of {worst}. {verdict}")
    if record.get("class_gap_probe/augmented"):
        yield Finding("reservation", AUGMENTED)
    if groups := worst_first(record, "group_gap"):
        yield Finding(
            "group_gap", f"The largest gap is that of {_with_interval(record, 'group_gap_error', groups[0])}."
        )


def _tightest_bound(record: Record) -> tuple[str, float, float] | None:
    """The keys' group, the bound and the measured slope, in the norms in which those two are closest."""
    bounds = {"lipschitz": lipschitz_bound(record), "lipschitz_l2": record.get("lipschitz_l2/log10_upper")}
    found = [
        (group, bound, record[f"{group}/log10_measured"])
        for group, bound in bounds.items()
        if bound is not None and f"{group}/log10_measured" in record
    ]
    return min(found, key=lambda pair: pair[1] - pair[2], default=None)


def _loss_gap(record: Record) -> Iterator[Finding]:
    def with_ends(key: str, name: str = "") -> str:
        low, high = (record.get(f"{key}_{end}{name}") for end in ("low", "high"))
        return f"{record[key + name]:+.3g}" + ("" if low is None else f" (95% interval {low:+.3g} to {high:+.3g})")

    if "loss_gap/overall" not in record:
        return
    text = (
        f"The loss is {record['loss_gap/train']:.3g} in training and {record['loss_gap/validation']:.3g} in "
        f"{'the test' if record.get('stage') == 'test' else 'validation'}, a gap of {with_ends('loss_gap/overall')}."
    )
    if "loss_gap/baseline" in record:
        text += f" Always predicting the mean gives {record['loss_gap/baseline']:.3g} in training."
    yield Finding("loss_gap", text)
    if groups := group_of(record, "group_gap_loss"):
        worst = max(groups, key=groups.__getitem__)
        yield Finding("group_gap", f"The largest gap is that of {worst}: {with_ends('group_gap_loss', f'/{worst}')}.")


def _lipschitz(record: Record) -> Iterator[Finding]:
    if tightest := _tightest_bound(record):
        group, bound, measured = tightest
        where = "No" if f"{group}/log10_upper" in record else "For inputs no larger than the data's, no"
        slope = "l2 slope" if group == "lipschitz_l2" else "slope"
        text = f"{where} {slope} exceeds {power_of_ten(bound)}, and the steepest found is {power_of_ten(measured)}."
        if bound - measured < _LOOSE:
            yield Finding(
                "lipschitz_bound", f"{text} The bound is at most {power_of_ten(bound - measured)} times too high."
            )
        else:
            growth = group_of(record, f"{group}_log10_growth")
            layers = listed(sorted(growth, key=lambda name: -growth[name])[:3])
            yield Finding(
                "lipschitz_bound",
                f"{text} The bound is true but {power_of_ten(bound - measured)} times higher, so likely vacuous."
                + (f" It grows most in {layers}." if layers else ""),
                "Follow the measured slope."
                + " `path_norm_penalty` lowers the bound." * ("path_norm/log10_l1" in record),
            )
    if (certified := record.get("certified/accuracy")) is not None:
        clean = record.get("certified/clean_accuracy")
        text = f"{math.floor(1000 * certified) / 1000:.1%} of the examples are certified for the network run in float32"
        if (attacked := record.get("certified/attacked_accuracy")) is not None:
            text += f", {attacked:.1%} withstand an attack"
        text += "." if clean is None else f", and {clean:.1%} correct."
        is_vacuous = certified == 0
        advice = "Lower `certified_radius`, or train with `certified_loss` or `path_norm_penalty`." * is_vacuous
        yield Finding("certified_accuracy", text + " The certificate is vacuous." * is_vacuous, advice)


def _guarantee(record: Record) -> Iterator[Finding]:
    if (guarantee := guarantee_of(record)) is not None:
        worst = max(guarantee.class_upper, key=guarantee.class_upper.__getitem__)
        highest = f"{shown_name(record, worst)} ({percent_up(guarantee.class_upper[worst])})"
        yield Finding("error_bound", f"{guarantee.statement} The highest bound of a class is that of {highest}.")


def _certificate(record: Record) -> Iterator[Finding]:
    if (bound := record.get("pac_bayes/error_upper")) is None:
        return
    text, prior = (
        f"The certified network's true error is at most {percent_up(bound)}.",
        record.get("pac_bayes/prior_error_upper"),
    )
    if prior is not None:
        text += f" The prior alone gives {percent_up(prior)}."
    if bound < 0.5:
        yield Finding("pac_bayes", text)
    else:
        verdict = "vacuous" if bound > 0.99 else "weak"
        yield Finding("pac_bayes", f"{text} That is {verdict}.", "Train the prior on a part of the data.")


def _robustness(record: Record) -> Iterator[Finding]:
    if (risk := record.get("robust/validation_risk")) is not None:
        text = f"Under attack the held-out error is at least {risk:.1%}."
        if (gap := record.get("robust/gap")) is not None:
            natural = record["robust/natural_gap"]
            text += f" The gap to the training error is {gap:+.1%} under attack and {natural:+.1%} without."
        yield Finding("robustness", text)


def _robust_gap_bound(record: Record) -> Iterator[Finding]:
    if (gap := record.get("robust/gap_upper")) is not None:
        held_out = "test" if record.get("stage") == "test" else "validation"
        text = f"Under any attack, the {held_out} error minus the training error is at most {percent_up(gap)}."
        if (true_gap := record.get("error_bound/robust_gap_upper")) is not None:
            text += f" With the true error in place of the first, it is at most {percent_up(true_gap)}."
        yield Finding("robust_gap_bound", text)


def findings(history: Records, notes: Iterable[Note] = (), diagnosed: Iterable[Finding] = ()) -> list[Finding]:
    """Those `diagnosed` in the data, then the `notes` that bear on what to trust, then what the last record shows."""
    readers = (_class_gaps, _loss_gap, _lipschitz, _guarantee, _certificate, _robustness, _robust_gap_bound)
    found = [finding for record in history[-1:] for read in readers for finding in read(record)]
    repeated = (note for note in notes if note.kind.is_finding)
    noted = (Finding(note.kind.name.lower(), note.text, note.advice) for note in repeated)
    return list(dict.fromkeys([*diagnosed, *noted, *found, *layer_findings(history)]))
