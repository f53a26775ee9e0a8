"""Users' text stays text when a spreadsheet opens a CSV file."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.loggers import CSVLogger

from common.options import Run
from lightning_bounds import BoundsMonitor
from tests.released.training import fit

FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", "\n=1", "\tcat", "  =1", "\uff1d1+1", "-1", Path("=1")]


def cells_in(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def saved(folder, *rows):
    Run(output=folder).save_csv("table", rows)
    return cells_in(folder / "table.csv")


@pytest.mark.parametrize("text", FORMULAS)
def test_a_formula_is_text_in_cells_and_headers(text, tmp_path):
    assert saved(tmp_path, {str(text): text}) == [[f"'{text}"], [f"'{text}"]]


@pytest.mark.parametrize("text", ["T-shirt", "a=b", "a,=1", 'a",=1', "a\n=1", "a\r=1", "'tis", "猫", ""])
def test_other_text_is_kept_in_one_cell(text, tmp_path):
    assert saved(tmp_path, {"class": text, "gap": 1}) == [["class", "gap"], [text, "1"]]


@pytest.mark.parametrize("number", [-1, -0.25, -1e-30, -math.inf, np.float32(-0.5), np.float64(-0.1), np.int64(-3)])
def test_negative_numbers_stay_numbers(number, tmp_path):
    assert float(saved(tmp_path, {"gap": number})[1][0]) == number


def test_rows_may_have_different_columns(tmp_path):
    assert saved(tmp_path, {"=a": 1}, {"'=a": 2, "b": None}) == [["'=a", "'=a", "b"], ["1", "", ""], ["", "2", ""]]


def test_no_name_starts_a_cell_in_lightnings_own_file(tmp_path):
    names = ["=1+1", "a,=1", "\r@SUM(A1)"]
    monitor = BoundsMonitor(class_names=names, group_by=2, group_names=["+1", "-1"], certified_radius=0.01)
    trainer = fit(monitor, logger=CSVLogger(tmp_path), max_epochs=1)
    header = cells_in(Path(trainer.logger.log_dir, "metrics.csv"))[0]
    assert {"class_gap_error/=1+1", "certified_accuracy/a,=1", "group_gap_error/+1"} <= set(header)
    assert all(cell[0].isalpha() for cell in header)
