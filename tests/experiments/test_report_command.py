"""From history files to pages and tables."""

import csv
import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest

import lightning_bounds as lb
from lightning_bounds.dashboard.report.page import render_page
from lightning_bounds.experiments.command.report import run
from lightning_bounds.reporting import history_file
from lightning_bounds.reporting.files import HISTORY, read_runs, save_page
from tests.helpers.harness import FIXTURES
from tests.helpers.reports import MARKUP, Page, results

PAGE = Path("report.html")


def saved(folder, **options):
    return save_page(history_file.as_text(results(**options)), Path(folder, HISTORY)).parent


def test_the_file_is_strict_json_and_gives_back_what_was_written():
    written = results(text=MARKUP + "\udcff")
    written.monitors[0].records.append({"stage": "test", "epoch": 2, "step": 12, "path_norm/log10_l1": -math.inf})
    text = history_file.as_text(written)
    json.loads(text, parse_constant=pytest.fail)
    assert history_file.from_text(text.encode()) == written


def test_the_first_format_is_still_read():
    [first] = read_runs([FIXTURES / "report_history_v1.json"])
    page = Page(render_page(first))
    assert "3 of 33 validation examples" in page.sections["findings"]
    assert "Lipschitz constant" in page.sections["bounds"]
    assert page.pictures()
    assert [record["stage"] for record in first.monitors[0].records] == ["fit", "fit", "test"]


def test_one_folder_gives_its_page_with_or_without_pictures(capsys):
    run([folder := saved("logs/version_0"), folder / HISTORY])
    assert PAGE.read_text("utf-8") == render_page(replace(results(), name="logs/version_0"))
    assert capsys.readouterr().out == f"Report: {PAGE.absolute()}\n"
    assert Page(PAGE).pictures()
    run([folder], Path("new/page.html"), show_images=False)
    assert not Page(Path("new/page.html")).pictures()


def test_several_runs_are_compared_under_the_shortest_distinct_names():
    for folder in ("a/version_10", "a/version_9", "b/version_9"):
        saved(folder)
    run([Path("a")])
    assert "2 runs version_9, version_10" in Page(PAGE).sections["header"]
    run([Path("b/version_9"), Path("a/version_9")])
    assert "2 runs b/version_9, a/version_9" in Page(PAGE).sections["header"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: b"", "not complete JSON"),
        (lambda text: text[:500], "not complete JSON"),
        (lambda text: b"\x80\x04" + text, "not complete JSON"),
        (lambda text: b"[1]", "not a history file"),
        (lambda text: text.replace(b'"format_version":1', b'"format_version":2'), "has format 2.* Upgrade"),
        (lambda text: text.replace(b'"monitors"', b'"other"'), "`monitors` should be of type list"),
        (lambda text: text.replace(b'"epoch":[0,1]', b'"epoch":[0]'), "columns of one length"),
        (lambda text: text.replace(b'"step":[6,12]', b'"step":[6,null]'), "records.step` should be of type int"),
        (lambda text: text.replace(b'_upper":3.0', b'_upper":"3"'), "values.lipschitz/log10_upper` should be"),
        (lambda text: text.replace(b'"labels":[0,', b'"labels":['), "one class for each loss"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(damage, message):
    file = saved("bad") / HISTORY
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(lb.ConfigurationError, match=f"{re.escape(str(file))} cannot be read.*{message}"):
        run([saved("good"), file.parent])
    assert not PAGE.exists()


def test_what_is_missing_is_named():
    Path("empty").mkdir()
    for folder, message in (("nowhere", "nowhere does not exist"), ("empty", f"empty.{HISTORY} does not exist")):
        with pytest.raises(lb.ConfigurationError, match=message):
            run([Path(folder)])
    with pytest.raises(lb.ConfigurationError, match="empty is a folder"):
        run([saved("good")], Path("empty"))


def test_the_tidy_table_has_one_row_for_each_value():
    folders, records = [saved(name, text="a/b, 猫") for name in "xy"], results(text="a/b, 猫").monitors[0].records
    run(folders, table=Path("table.csv"))
    with open("table.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    table = lb.history_table(folders)
    assert [list(row.values()) for row in rows] == [list(map(str, row)) for row in zip(*table.values(), strict=True)]
    expected = [(r["step"], key, r[key]) for r in records for key in r if "/" in key]
    for own, copies in ((table, 2), (lb.history_table(records), 1), (lb.history_table("x"), 1)):
        assert list(zip(own["step"], own["key"], own["value"], strict=True)) == expected * copies
    described = {(row["run"], row["quantity"], row["item"], row["kind"]) for row in rows}
    assert {
        ("y", "pac_bayes_error_upper", "a/b, 猫0", "bound"),
        ("x", "cross_layer/pearson", "", "diagnostic"),
    } <= described
    assert lb.history_table([])["value"].shape == (0,)
    with pytest.raises(lb.ConfigurationError, match="a monitor's `history` or the folders"):
        lb.history_table(lb.BoundsMonitor())


def test_the_table_keeps_names_from_being_formulas():
    run([saved("=run", text="=1+"), saved("b")], table=Path("table.csv"))
    with open("table.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["run"] for row in rows} == {"'=run", "b"}
    assert {row["item"] for row in rows if "=" in row["item"]} == {"'=1+", "'=1+0", "'=1+1", "'=1+2"}
    assert min(float(row["value"]) for row in rows) < 0


def test_the_tidy_table_takes_the_history_of_an_audit():
    values = {"lipschitz/log10_upper": 3.0, "class_gap_error/cat": 0.1, "test_class_gap_error/cat": 0.2}
    table = lb.history_table(
        [
            {"checkpoint": "a.ckpt", "stage": "validate", "epoch": 4, "step": 50, **values},
            {"checkpoint": None, "stage": "test", "epoch": None, "step": None, "test_error_bound/upper": 0.3},
        ]
    )
    assert list(zip(*(table[name] for name in ("run", "stage", "step", "key", "kind", "value")), strict=True)) == [
        ("a.ckpt", "validate", 50, "lipschitz/log10_upper", "bound", 3.0),
        ("a.ckpt", "validate", 50, "class_gap_error/cat", "measurement", 0.1),
        ("a.ckpt", "test", 50, "class_gap_error/cat", "measurement", 0.2),
        ("", "test", -1, "error_bound/upper", "bound", 0.3),
    ]
