"""Fills the templates. Escaping is on and nothing is marked as safe, so users' text stays text."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_bounds.dashboard.guarantee import NOTE_SUBJECTS
from lightning_bounds.dashboard.keys import KINDS
from lightning_bounds.dashboard.notes import NoteKind
from lightning_bounds.dashboard.report.bounds import bounds, guarantees, headline_numbers
from lightning_bounds.dashboard.report.charts import chart
from lightning_bounds.dashboard.report.classes import tables
from lightning_bounds.dashboard.report.data import RunResults
from lightning_bounds.dashboard.report.findings import SKIPPED, cards
from lightning_bounds.dashboard.report.numbers import Number
from lightning_bounds.dashboard.report.overview import overview
from lightning_bounds.dashboard.report.views import View, views_of
from lightning_bounds.dashboard.wording import encodable

if TYPE_CHECKING:
    from jinja2 import Environment

T = TypeVar("T")
_LOSSES = ("loss_gap/validation", "loss_gap/train")


@dataclass(frozen=True)
class _Part:
    """What one view adds to a section. It is folded unless it is the newest of its prefix, or adds a topic."""

    view: View
    items: Sequence[Any]
    is_open: bool


def _section(
    views: Sequence[View], items_of: Callable[[View], Sequence[T]], topic_of: Callable[[T], Hashable] = lambda _: None
) -> list[_Part]:
    """A test does not hide what only training found. Older checkpoints stay folded, whatever they have."""
    parts, stages, topics = [], set[tuple[str, str]](), set[tuple[str, Hashable]]()
    for view in views:
        if items := items_of(view):
            own = {(view.prefix, topic_of(item)) for item in items} | {(view.prefix, None)}
            parts.append(_Part(view, items, (view.prefix, view.stage) not in stages and not own <= topics))
            stages.add((view.prefix, view.stage))
            topics |= own
    return parts


def _notes(views: Sequence[View], *kinds: NoteKind) -> list[tuple[Any, list[str]]]:
    """Each note once, with the titles of its views unless it is in all of them."""
    found: dict[str, tuple[Any, list[str]]] = {}
    for view in views:
        for note in view.notes(*kinds):
            found.setdefault(note.text, (note, []))[1].append(view.title)
    return [(note, titles if len(titles) < len(views) else []) for note, titles in found.values()]


def _losses(view: View) -> list[Any]:
    """A regression's two losses, and their chart."""
    numbers = [number for key in _LOSSES if (number := view.number(key))]
    return [(numbers, chart(view.course(numbers[0].key), _LOSSES))] if numbers else []


@cache
def _environment() -> "Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(KINDS=KINDS, Number=Number)
    return environment


def filled(template: str, **content: Any) -> str:
    """The template's text. A lone surrogate, as a file's name may hold, is spelled out, since UTF-8 has none."""
    return encodable(_environment().get_template(template).render(content))


def render_page(run: RunResults) -> str:
    """The report of one run, as one HTML document that refers to no other file."""
    views = views_of(run)
    measured = [view for view in views if view.values]
    return filled(
        "run.html",
        run=run,
        views=measured,
        overview=overview(measured),
        findings=_section(views, cards, lambda card: (card.heading, card.classes) if card.needs_attention else None),
        guarantees=_section(views, guarantees, lambda guarantee: guarantee.bound.number.key),
        tables=_section(views, tables),
        losses=_section(views, _losses),
        bounds=_section(views, bounds),
        numbers=_section(views, headline_numbers),
        skipped=_notes(views, *SKIPPED, NoteKind.OMISSION),
        scope=[each for each in _notes(views, NoteKind.SCOPE, NoteKind.COST) if each[0].subject not in NOTE_SUBJECTS],
    )
