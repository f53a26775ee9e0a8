"""What the pages say, and that users' text stays text."""

import math
from dataclasses import replace

import numpy as np
import pytest

from lightning_bounds import Finding
from lightning_bounds.dashboard.keys import KEYS, is_lower_bound
from lightning_bounds.dashboard.report.charts import chart
from lightning_bounds.dashboard.report.comparison import render_comparison
from lightning_bounds.dashboard.report.data import HeldOutLosses, MonitorResults, RunResults, Snapshot
from lightning_bounds.dashboard.report.numbers import Number
from lightning_bounds.dashboard.report.page import render_page
from lightning_bounds.dashboard.report.views import views_of
from tests.helpers.reports import MARKUP, Page, results


def run_of(*snapshots, name="run"):
    return RunResults(name, [MonitorResults("BoundsMonitor", "", [], list(snapshots))])


def test_the_sections_come_in_order_and_each_has_its_own_content():
    sections = Page(render_page(results())).sections
    assert list(sections) == ["header", "findings", "guarantee", "classes", "bounds", "skipped", "details"]
    expected = {
        "findings": ["Hard class: cat0", "Evidence on cat.", "Advice on cat.", "RESERVATION of cat."],
        "guarantee": ["at most 40.1%", "does not cover the trained weights", "CONDITION of cat.", "50.0%, for cat0"],
        "classes": ["cat0 Hard class", "cat2", "Validation error measurement", "PAC-Bayes network bound"],
        "bounds": ["≤ 1,000 bound", "10 measurement", "100 times the measurement"],
        "skipped": ["SKIPPED of cat.", "OMISSION of cat.", "OUT_OF_MEMORY of cat.", "INTERNAL_ERROR of cat."],
        "details": ["SCOPE of cat.", "cross_layer/pearson 0.1 diagnostic"],
    }
    for section, phrases in expected.items():
        for phrase in phrases:
            assert [name for name, text in sections.items() if phrase in text][:1] == [section], phrase


@pytest.mark.parametrize("render", [render_page, lambda run: render_comparison([run, replace(run, name="other")])])
def test_users_text_adds_no_element_and_the_page_refers_to_no_other_file(render):
    plain, marked = (Page(render(results(text=text, name=text + "\udcff"))) for text in ("cat", MARKUP))
    assert [(tag, list(own)) for tag, own in marked.elements] == [(tag, list(own)) for tag, own in plain.elements]
    for section, text in plain.sections.items():
        assert marked.sections[section].replace(MARKUP, "cat") == text
    addresses = [own[name] for _, own in marked.elements for name in ("src", "href") if name in own]
    assert all(address.startswith(("data:", "#")) for address in addresses)


def shown_value(number):
    text = number.text.replace(",", "")
    value = 10 ** float(text[3:]) if text.startswith("10^") else float(text.rstrip("%")) / (100 if "%" in text else 1)
    return math.log10(value) if number.is_logarithm else value


@pytest.mark.parametrize("key", [key.name for key in KEYS if key.kind == "bound"])
def test_a_bound_is_rounded_outwards_and_not_far(key):
    for value in np.random.default_rng(0).random(50) * (12 if "log10" in key else 1):
        number = Number(key, float(value))
        excess = (shown_value(number) - value) * (-1 if is_lower_bound(key) else 1)
        assert 0 <= excess <= (0.1 if number.is_logarithm else 0.001)
        assert number.relation == ("≥" if is_lower_bound(key) else "≤")


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("class_error_validation/log10 loss", 0.25, "25.0%"),
        ("class_gap/overall", -0.0001, "+0.0%"),
        ("class_gap/outliers", 2.0, "2"),
        ("loader1_loss_gap/overall", 1234.5, "+1,234"),
        ("loss_gap/train", 0.012345, "0.0123"),
        ("lipschitz/log10_upper", -math.inf, "0"),
        ("lipschitz/log10_upper", math.inf, "∞"),
        ("lipschitz/box", 2.759, "2.75"),
    ],
)
def test_numbers_are_written_in_their_own_unit(key, value, text):
    assert Number(key, value).text == text


@pytest.mark.parametrize("value", [0.5, 0.0, math.inf, -math.inf, math.nan])
def test_every_headline_key_is_shown_with_its_kind(value):
    values = {key.name: value for key in KEYS if key.is_headline}
    records = [{"stage": "fit", "epoch": step, "step": step, **values} for step in (1, 2, 3)]
    run = RunResults("run", [MonitorResults("BoundsMonitor", "", records, [Snapshot("fit", 3, 3, values)])])
    details = Page(render_page(run)).sections["details"]
    for key in (key for key in KEYS if key.is_headline):
        number = Number(key.name, value)
        assert " ".join(f"{key.name} {number.relation} {number.text} {key.kind}".split()) in details


def test_a_class_has_one_row_whether_a_monitors_keys_hold_its_label_or_its_name():
    def monitor(name, values, has_named_keys):
        return MonitorResults(name, "", [], [Snapshot("fit", 0, 1, values)], ["1", "0"], has_named_keys)

    monitors = [monitor("a", {"first/0": 0.1}, True), monitor("b", {"second/0": 0.2}, False)]
    [view] = views_of(RunResults("run", monitors))
    assert (view.by_class("first"), view.by_class("second")) == ({"0": 0.1}, {"1": 0.2})


@pytest.mark.parametrize(("kind", "is_open"), [("leakage", [True, True]), ("hard_class", [True, False])])
def test_a_test_does_not_fold_away_what_only_training_found(kind, is_open):
    training = Snapshot("fit", 1, 9, {"class_gap/overall": 0.1}, [Finding(kind, "In training.")], time="1")
    test = Snapshot("test", 1, 9, {"class_gap/overall": 0.2}, [Finding("hard_class", "In the test.")], time="2")
    page = Page(render_page(run_of(training, test)))
    assert ["open" in own for _, own in page.elements if own.get("class") == "view"] == is_open
    assert page.sections["findings"].index("In the test.") < page.sections["findings"].index("In training.")


def test_a_comparison_names_the_better_run_and_the_hyperparameters_that_differ():
    runs = [
        results(name=n, seed=s, errors=e, per_class=200, lr=lr)
        for n, s, e, lr in (("a", 0, 0.3, "1"), ("b", 1, 0.1, "2"), ("c", 2, 0.1, "2"))
    ]
    sections = Page(render_comparison(runs)).sections
    for phrase in ("b has a lower held-out error than a", "lr 2 against 1", "2 of 3 pairs", "6 of 9 comparisons"):
        assert phrase in sections["differences"]
    assert "McNemar's exact test" in sections["differences"]
    assert "lr 1 2 2 The same in all runs cat cat" in sections["settings"]


def test_a_comparison_takes_the_same_split_from_each_run_and_says_what_it_cannot_test():
    def snapshot(stage, loss, digest):
        outcomes = HeldOutLosses(digest, [], [loss, loss + 1] * 20)
        return Snapshot(stage, 0, 1, {"loss_gap/validation": loss + 0.5}, outcomes=outcomes, time=stage)

    tested = run_of(snapshot("fit", 1.0, "val"), snapshot("test", 7.0, "test"), name="a")
    others = run_of(snapshot("fit", 2.0, "val"), name="b"), run_of(snapshot("fit", 3.0, "other"), name="c")
    text = Page(render_comparison([tested, *others, run_of(name="d")])).sections["differences"]
    assert "a has a lower held-out loss than b : 1.5 against 2.5" in text
    assert "Not tested: a and c; a and d; b and c" in text


@pytest.mark.parametrize("outcomes", [None, HeldOutLosses("", [0], [0.0])])
def test_the_data_are_called_clean_only_where_examples_were_examined(outcomes):
    snapshot = Snapshot("fit", 0, 1, {"class_gap/outliers": 0.0}, [Finding("class_gap", "Small.")], outcomes=outcomes)
    assert ("No wrong labels" in Page(render_page(run_of(snapshot))).sections["findings"]) == bool(outcomes)


def test_a_bound_of_older_weights_says_so_wherever_it_stands():
    values = {"certified/accuracy": 0.5, "certified_accuracy/0": 0.5}
    older = Snapshot("fit", 1, 10, values, [Finding("certified_accuracy", "Half.")])
    run = RunResults(
        "run",
        [
            *run_of(Snapshot("fit", 2, 15, {"class_gap/overall": 0.1})).monitors,
            MonitorResults("Other", "", [], [older]),
        ],
    )
    sections = Page(render_page(run)).sections
    assert "epoch 2, step 15" in sections["header"]
    assert all("epoch 1, step 10" in sections[name] for name in ("findings", "classes", "bounds", "details"))
    assert "≥ 50.0% epoch 1, step 10" in Page(render_comparison([run, replace(run, name="b")])).sections["numbers"]


def test_further_held_out_loaders_get_columns_of_their_own():
    values = {
        "class_error_validation/0": 0.1,
        "loader2_class_error_validation/0": 0.3,
        "loader2_class_gap_error/0": 0.2,
    }
    classes = Page(render_page(run_of(Snapshot("fit", 0, 1, values)))).sections["classes"]
    assert classes.endswith("Error, loader 2 measurement Gap, loader 2 measurement class 0 10.0% 30.0% +20.0%")


def test_findings_about_layers_are_marked_as_diagnostics():
    found = [Finding("redundant_units", "Dead."), Finding("aligned_layers", "Alike.")]
    text = Page(render_page(run_of(Snapshot("fit", 0, 1, {"cross_layer/alignment": 0.5}, found)))).sections["findings"]
    assert text == "Findings Redundant units diagnostic Dead. Aligned layers diagnostic Alike."


def test_a_long_course_is_thinned_but_keeps_both_ends():
    [line] = chart([{"step": step, "signal/chi": float(step)} for step in range(1001)], ["signal/chi"]).lines
    points = line.points.split()
    assert (points[0], points[-1], len(points) <= 301) == ("0.0,100.0", "100.0,0.0", True)


def test_a_class_error_that_is_no_number_is_left_out_of_the_tests():
    runs = [results(name=name) for name in "ab"]
    [snapshot] = runs[1].monitors[0].snapshots
    snapshot.values["class_error_validation/cat0"] = math.nan
    runs[1].monitors[0].snapshots[0] = replace(snapshot, outcomes=None)
    assert "0 of 2 comparisons" in Page(render_comparison(runs)).sections["differences"]
