import html
import math
import random

import pytest
from tensorboard.plugin_util import markdown_to_safe_html

from lightning_bounds.dashboard.findings import findings
from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.wording import as_markdown_text, power_of_ten


def gaps(**classes):
    record = {"class_gap/overall": 0.03, "class_gap/outliers": 0}
    for name, gap in classes.items():
        record |= {f"class_gap_error{end}/{name}": gap + d for end, d in (("", 0), ("_low", -0.1), ("_high", 0.1))}
    return record


def both_bounds(by_paths, in_l2):
    uppers = {"lipschitz/log10_upper": by_paths, "lipschitz_l2/log10_upper": in_l2}
    growth = {"lipschitz_log10_growth/path": by_paths, "lipschitz_l2_log10_growth/spectral": in_l2}
    return uppers | growth | {"lipschitz/log10_measured": 1.0, "lipschitz_l2/log10_measured": 0.0}


@pytest.mark.parametrize(
    ("record", "said", "not_said"),
    [
        (
            gaps(cat=0.3, dog=0.2) | {"class_gap_outlier/dog": 1},
            "explains: dog (+20.0%, 95% interval +10.0%",
            "cat",
        ),
        (gaps(cat=0.05, dog=-0.3) | {"class_gap_outlier/dog": -1}, "no gap is above", "dog"),
        (gaps(cat=0.0) | {"class_gap_probe/augmented": 1}, "reads low", "probe_size"),
        ({"lipschitz/log10_upper": 2.0, "lipschitz/log10_measured": 1.0}, "at most 10 times too high", "vacuous"),
        (
            {"lipschitz/log10_upper_on_box": 40.0, "lipschitz/log10_measured": 1.0}
            | {"lipschitz_log10_growth/a": 1.0, "lipschitz_log10_growth/b": 39.0},
            "likely vacuous. It grows most in b, a",
            "path_norm_penalty",
        ),
        (
            {"lipschitz/log10_upper_on_box": 2.0, "lipschitz/log10_measured": 1.0},
            "no larger than the data's",
            "No slope",
        ),
        (both_bounds(9.0, 5.0), "It grows most in spectral", "No slope"),
        (both_bounds(4.0, 5.0), "It grows most in path", "l2"),
        (gaps(cat=0.0) | {"class_gap/reweighted": 0.0}, "different class frequencies", "Regularise"),
        ({"certified/accuracy": 0.0}, "is vacuous", "correct"),
        ({"certified/accuracy": 0.66666}, "66.6%", "vacuous"),
        ({"pac_bayes/error_upper": 1.0}, "vacuous", "weak"),
        ({"pac_bayes/error_upper": 0.11111, "pac_bayes/prior_error_upper": 0.2}, "at most 11.2%", "That is"),
    ],
)
def test_findings_follow_the_numbers(record, said, not_said):
    text = " ".join(f"{finding.text} {finding.advice}" for finding in findings([gaps(old=0.9), record]))
    assert said in text
    assert not_said not in text
    assert "old" not in text


def test_the_kind_of_a_note_and_not_its_words_makes_it_a_finding():
    notes = [Note(NoteKind.SCOPE, "a", "Skipped nothing."), Note(NoteKind.SKIPPED, "b", "Measuring failed.")]
    assert [(finding.kind, finding.text) for finding in findings([], notes)] == [("skipped", "Measuring failed.")]


def test_a_printed_bound_is_never_below_the_real_one():
    for exponent in (random.Random(seed).uniform(-9, 9) for seed in range(300)):
        text = power_of_ten(exponent).replace(",", "")
        assert 0 <= (float(text[3:]) if "^" in text else math.log10(float(text))) - exponent < 0.1


@pytest.mark.parametrize("name", ["<b>*x*</b> _y_ `z`", "[a](b) ![c](d) &amp; \\", "猫 | $x$ #1"])
def test_names_stay_text_in_markdown(name):
    shown = markdown_to_safe_html(f"A {as_markdown_text(name)}").removeprefix("<p>A ").removesuffix("</p>")
    assert "<" not in shown
    assert html.unescape(shown) == name
