"""What the correlations say about the layers: at most one finding on aligned pairs and one on redundant units."""

from collections.abc import Iterator

from lightning_bounds.dashboard.records import Record, Records, group_of
from lightning_bounds.dashboard.wording import listed
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.diagnosis.significance import FALSE_ALARM_RATE, level_at


def aligned_pairs(history: Records) -> list[str]:
    """The pairs that the last record shows aligned beyond chance, the most aligned first.

    The false-alarm rate is shared out among the measurements of the record's stage, and evenly among the pairs.
    """
    if not history or not (p_values := group_of(last := history[-1], "cross_layer_alignment_p_value")):
        return []
    looks = sum("cross_layer/alignment" in record and record.get("stage") == last.get("stage") for record in history)
    level, values = level_at(max(1, looks)) / len(p_values), group_of(last, "cross_layer_alignment")
    return sorted((pair for pair, p_value in p_values.items() if p_value <= level), key=lambda pair: -values[pair])


def _aligned(history: Records) -> Iterator[Finding]:
    if pairs := aligned_pairs(history):
        values, spreads = (group_of(history[-1], f"cross_layer_alignment{end}") for end in ("", "_spread"))
        named = [f"{pair} ({values[pair]:.2f}, by chance 0 ± {spreads[pair]:.2g})" for pair in pairs]
        yield Finding(
            "aligned_layers",
            f"In {len(pairs):,} of {len(spreads):,} pairs, units with similar incoming weights have similar outgoing "
            f"ones beyond chance: {listed(named)}. That is usual in layers that have learnt, and no fault. Chance "
            f"alone raises this in under {FALSE_ALARM_RATE:.0%} of runs.",
        )


def _redundant(record: Record) -> Iterator[Finding]:
    examined, dead, duplicate = (group_of(record, f"units_{kind}") for kind in ("examined", "dead", "duplicate"))
    layers = sorted(examined, key=lambda layer: -(dead[layer] + duplicate[layer]) / examined[layer])
    if named := [
        f"{layer} ({dead[layer]:,.0f} dead and {duplicate[layer]:,.0f} near-duplicates in {examined[layer]:,.0f} units)"
        for layer in layers
    ]:
        yield Finding(
            "redundant_units",
            f"These layers could be narrower, judging by their weights: {listed(named)}.",
            "Try fewer units there, or less weight decay if you need them. `layer_correlations` lists the units.",
        )


def layer_findings(history: Records) -> list[Finding]:
    """About the last record."""
    return [*_redundant(history[-1]), *_aligned(history)] if history else []
