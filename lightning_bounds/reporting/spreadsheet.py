"""CSV files in which users' text stays text when a spreadsheet opens them."""

import csv
import io
import unicodedata
from collections.abc import Iterable
from numbers import Number
from typing import Any


def _cell(value: Any) -> Any:
    """Numbers stay numbers, and anything else stays text, such as a class named "=1+1"."""
    if value is None or isinstance(value, Number):
        return value
    text = str(value)
    # Spreadsheets may skip white space before a formula, and some take full-width signs for the ordinary ones.
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula or text.startswith(("\t", "\r", "\n")) else text


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    """The rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()
