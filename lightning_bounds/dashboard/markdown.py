"""Findings and notes as Markdown, in which the names of classes and modules stay plain text."""

import textwrap
from collections.abc import Iterable

from lightning_bounds.dashboard.findings import heading, where_examples
from lightning_bounds.dashboard.wording import as_markdown_text, as_markdown_with_code
from lightning_bounds.diagnosis.finding import Finding


def findings_as_markdown(found: Iterable[Finding]) -> str:
    return "\n\n".join(
        f"**{heading(finding)}.** {as_markdown_text(finding.text)}"
        + (f" *What to try:* {as_markdown_with_code(finding.advice)}" if finding.advice else "")
        + (f" {as_markdown_text(where_examples(finding))}" if finding.examples else "")
        for finding in found
    )


def _wrapped(text: str) -> str:
    return "\n".join(textwrap.fill(line, 110, break_on_hyphens=False) for line in text.splitlines())


def verbatim(texts: Iterable[str]) -> str:
    """Each text once, indented, which makes Markdown show it as it is."""
    return textwrap.indent("\n\n".join(map(_wrapped, dict.fromkeys(texts))), "    ")
