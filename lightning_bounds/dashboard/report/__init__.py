"""The report: one HTML page for a run, or for a comparison of runs, made from plain data."""
