"""A pytest plugin: an internal error fails its test, and so does a `MonitorWarning` that the test does not name.

A test names a warning with `pytest.warns(MonitorWarning, match=...)`, or with the marker `may_warn(pattern, ...)`.
Warning filters cannot do this, since a monitor never lets a warning end a run.
"""

import re
import warnings

import pytest

from lightning_bounds.errors import InternalError, MonitorWarning

IN_OTHER_PROCESSES = "internal error of lightning_bounds"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    bugs = []
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        patch.setattr(InternalError, "__init__", lambda self, *args: bugs.append(args[-1]))
        warnings.simplefilter("always", MonitorWarning)
        try:
            result = yield
        finally:
            if bugs and not item.get_closest_marker("provokes_internal_error"):
                pytest.fail(f"Internal error:\n{bugs[0]}", pytrace=False)
    named = [pattern for marker in item.iter_markers("may_warn") for pattern in marker.args]
    for warning in caught:
        if not issubclass(warning.category, MonitorWarning):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        elif not any(re.search(pattern, str(warning.message)) for pattern in named):
            pytest.fail(f"Unnamed warning: {warning.message}", pytrace=False)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_news = report.passed and report.when == "call" and not item.get_closest_marker("provokes_internal_error")
    if is_news and IN_OTHER_PROCESSES in report.capstderr:
        report.outcome, report.longrepr = "failed", "Another process had an internal error."
    return report
