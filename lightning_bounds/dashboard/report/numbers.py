"""How the page writes a value. A bound is rounded outwards, so that it stays one."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal

from lightning_bounds.dashboard.keys import entry_of, is_headline, is_lower_bound, is_upper_bound, without_loader
from lightning_bounds.dashboard.wording import power_of_ten

_IN_PERCENT = ("error", "accuracy", "risk", "gap", "sparsity", "flipped_signs")
_NOT_IN_PERCENT = ("loss", "outliers", "examples", "looks", "radius")
_LOG10_OF = "log10 of "


@dataclass(frozen=True)
class Number:
    """A value with its key, which says how to write it and of which kind it is.

    `held_out` names its split. `when` is set if it is of older weights than those that it is shown under.
    """

    key: str
    value: float
    held_out: str = "validation"
    when: str = ""

    @property
    def kind(self) -> str:
        """A key that only another release knows is given the kind that claims least."""
        return "diagnostic" if (entry := entry_of(self.key)) is None else entry.kind

    @property
    def _quantity(self) -> str:
        """The key without its loader, and without the name of its class, which is the user's text."""
        key = without_loader(self.key)
        return key if is_headline(key) else key.partition("/")[0]

    @property
    def is_logarithm(self) -> bool:
        return "log10" in self._quantity

    @property
    def is_share(self) -> bool:
        has_word = any(word in self._quantity for word in _IN_PERCENT)
        return has_word and not self.is_logarithm and not any(word in self._quantity for word in _NOT_IN_PERCENT)

    @property
    def meaning(self) -> str:
        """What `text` stands for, which is never a logarithm."""
        text = "" if (entry := entry_of(self.key)) is None else entry.meaning.removeprefix(_LOG10_OF)
        text = text.replace("validation", self.held_out)
        return text[:1].upper() + text[1:]

    @property
    def relation(self) -> str:
        """The sign that goes before a bound."""
        return "" if self.kind != "bound" else "≥" if is_lower_bound(without_loader(self.key)) else "≤"

    @property
    def text(self) -> str:
        """
        >>> Number("pac_bayes/error_upper", 0.09601).text, Number("certified/accuracy", 0.8599).text
        ('9.7%', '85.9%')
        >>> Number("class_gap/overall", 0.02).text, Number("lipschitz/log10_upper", 1.5).text
        ('+2.0%', '31.7')
        """
        if not math.isfinite(self.value):
            return "0" if self.is_logarithm and self.value < 0 else str(self.value).replace("inf", "∞")
        if self.is_logarithm:
            return power_of_ten(self.value)
        key = without_loader(self.key)
        rounding = ROUND_CEILING if is_upper_bound(key) else ROUND_FLOOR if is_lower_bound(key) else ROUND_HALF_EVEN
        exact = Decimal(repr(float(self.value)))
        is_difference = "gap" in self._quantity and not key.endswith(
            ("/train", "/validation", "/baseline", "/outliers")
        )
        sign = "+" * is_difference
        if self.is_share:
            return f"{(100 * exact).scaleb(1).to_integral_value(rounding).scaleb(-1) + 0:{sign}.1f}%"
        if abs(self.value) >= 100 and abs(self.value) < 1e9:
            return f"{exact.to_integral_value(rounding):{sign},f}"
        return f"{float(Context(3, rounding).plus(exact)):{sign}.3g}"
