"""What a monitor concludes from its numbers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """One conclusion from a monitor's measurements, with its evidence and what to do about it.

    Args:
        kind: About the data: "label_noise", "shift", "leakage", "rare_class", "hard_class", "overfitting" or
            "underfitting". docs/findings.md lists the others, which are about bounds and skipped measurements.
        text: The evidence.
        advice: What fits that cause; empty if there is nothing to do.
        classes: The labels of the classes concerned. For a mix-up, the given label and then the likely one.
        split: Where the `examples` are: "train", "validation" or "test". None if the finding is about no split.
        examples: Positions in that split's data set, the most telling first. Empty where positions are not known.
    """

    kind: str
    text: str
    advice: str = ""
    classes: tuple[int, ...] = ()
    split: str | None = None
    examples: tuple[int, ...] = field(default=(), repr=False)
