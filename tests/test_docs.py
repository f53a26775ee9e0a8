import re
from functools import partial
from pathlib import Path

import lightning
import pytest

import lightning_bounds
from lightning_bounds.dashboard.keys import KEYS
from tests.helpers.harness import Classifier, loaders

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLES = {
    f"{page.name} {number}": example
    for page, text in PAGES.items()
    for number, example in enumerate(re.findall(r"```python\n(.*?)```", text, re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_run(name, monkeypatch):
    monkeypatch.setattr(lightning, "Trainer", partial(lightning.Trainer, devices=1))
    readers_own = dict(
        zip(("L", "model", "train_loader", "val_loader"), (lightning, Classifier(), *loaders()), strict=True)
    )
    exec(EXAMPLES[name], {"__name__": "example", **readers_own})


def test_every_public_name_is_in_the_manual():
    assert [name for name in lightning_bounds.__all__ if name not in "".join(PAGES.values())] == []


def test_the_manual_lists_exactly_the_keys_that_exist():
    rows = re.findall(r"^\| `(\S+)`( ±)? \| (\w+) \|", PAGES[ROOT / "docs/keys.md"], re.M)
    documented = [
        (name.replace("/<", f"{end}/<") if "<" in name else name + end, kind)
        for name, has_interval, kind in rows
        for end in (("", "_low", "_high") if has_interval else ("",))
    ]
    assert sorted(documented) == sorted((key.name, key.kind) for key in KEYS)


def test_the_readme_lists_every_recipe():
    assert [file.name for file in ROOT.glob("recipes/*.py") if file.name not in PAGES[ROOT / "README.md"]] == []


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def figures_in(text):
    return set(re.findall(r"(?<![\w-])\d(?:[\d,./]*\d)?%?", re.sub(r"\]\(.*?\)", "", text)))


def test_each_figure_of_the_readme_stands_in_the_section_of_the_results_that_it_links_to():
    sections = {anchor_of(part.split("\n")[0]): part for part in PAGES[ROOT / "docs/results.md"].split("\n## ")}
    headlines = PAGES[ROOT / "README.md"].split("\n## Headline figures\n")[1].split("\n## ")[0]
    claims = [claim for claim in re.split(r"\n(?! )", headlines) if figures_in(claim)]
    assert len(claims) >= 5
    for claim in claims:
        (anchor,) = re.findall(r"docs/results.md#([\w-]+)", claim)
        assert figures_in(claim) <= figures_in(sections[anchor]), claim


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            assert not anchor or anchor in map(anchor_of, titles), (page.name, anchor)
