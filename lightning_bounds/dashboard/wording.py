"""Small pieces of the sentences that users read."""

import math
import re
from collections.abc import Sequence

AUGMENTED = (
    "The training examples are augmented, so the training error is too high and the gap reads low. Pass the same "
    "examples without augmentation as `train_loader=`."
)


def listed(names: Sequence[str], limit: int = 5) -> str:
    """
    >>> listed(["a", "b", "c"], limit=2)
    'a, b and 1 more'
    """
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def percent_up(share: float) -> str:
    """A share in percent, rounded up so that a bound stays one.

    >>> percent_up(0.09501)
    '9.6%'
    """
    return f"{math.ceil(1000 * share) / 1000:.1%}"


def power_of_ten(exponent: float) -> str:
    """
    >>> power_of_ten(1.5), power_of_ten(3.5), power_of_ten(400)
    ('31.7', '3,170', '10^400.0')

    It rounds up, so that a bound stays one.
    """
    if abs(exponent) >= 6:
        return f"10^{math.ceil(10 * exponent) / 10:.1f}"
    unit = 10.0 ** (math.floor(exponent) - 2)
    return f"{math.ceil(10**exponent / unit) * unit:,.6g}"


def as_markdown_text(text: str) -> str:
    """Text that Markdown and HTML show as it is.

    >>> as_markdown_text("*a* <b>")
    '&#42;a&#42; &#60;b&#62;'
    """
    return re.sub(r"[^\w\s.,%:;/+'-]|_", lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def as_markdown_with_code(text: str) -> str:
    """Like `as_markdown_text`, except that names and simple arguments in backticks are shown as code.

    >>> as_markdown_with_code("*a* `b_c=1`")
    '&#42;a&#42; `b_c=1`'
    """
    parts = re.split(r"(`[\w.=]+`)", " ".join(text.split()))
    escaped = (part if number % 2 else as_markdown_text(f".{part}.")[1:-1] for number, part in enumerate(parts))
    return "".join(escaped)


def encodable(text: str) -> str:
    """Text that UTF-8 takes. A file's name among the hyperparameters may hold bytes that are no characters."""
    return text.encode(errors="backslashreplace").decode()
