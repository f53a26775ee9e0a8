"""`lightning-bounds report`: a page from the folder of one run, or a comparison of several."""

from collections.abc import Sequence
from pathlib import Path

from lightning_bounds.dashboard.report.comparison import render_comparison
from lightning_bounds.dashboard.report.page import render_page
from lightning_bounds.reporting.files import read_runs, save_page
from lightning_bounds.reporting.spreadsheet import as_csv
from lightning_bounds.reporting.tidy import tidy

DEFAULT_OUTPUT = Path("report.html")


def run(
    folders: Sequence[Path], output: Path | None = None, table: Path | None = None, show_images: bool = True
) -> None:
    """Write the page, and print its path.

    Args:
        folders: The folders of runs, folders of such folders, or history files.
        output: The page to write; by default `report.html` in the working folder.
        table: A CSV file to write the runs' histories to, as `history_table` gives them.
        show_images: Whether the page shows the pictures of findings' examples.
    """
    runs = [results if show_images else results.without_pictures() for results in read_runs(folders)]
    page = render_page(runs[0]) if len(runs) == 1 else render_comparison(runs)
    print(f"Report: {save_page(page, output or DEFAULT_OUTPUT).absolute()}")
    if table is not None:
        columns = tidy(runs)
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        print(f"Table: {save_page(as_csv([columns, *rows]), table).absolute()}")
