import io
import sys

import pytest

from lightning_bounds import progress


@pytest.mark.parametrize(("is_wanted", "delay", "is_drawn"), [(True, 0, True), (True, 1e9, False), (False, 0, False)])
def test_only_slow_work_is_shown_and_only_if_wanted(is_wanted, delay, is_drawn, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    with progress.shown(is_wanted):
        assert list(progress.tracked("abc", "Spelling", 3)) == ["a", "b", "c"]
    assert ("Spelling" in capsys.readouterr().err) == is_drawn


def test_a_broken_terminal_loses_only_the_bar(monkeypatch):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", Full())
    with progress.shown(True):
        assert list(progress.tracked("abc", "Spelling")) == ["a", "b", "c"]
