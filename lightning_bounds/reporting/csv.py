"""Writes to a CSVLogger in a way that can be taken back."""

import codecs
import locale
from contextlib import suppress
from pathlib import Path

from lightning_bounds.errors import UserCodeError
from lightning_bounds.reporting.loggers import LoggerAdapter, Update, calling_logger
from lightning_bounds.reporting.names import NameRules


class CsvAdapter(LoggerAdapter):
    """New columns make the logger rewrite its file in place, so a write that fails would take the user's rows along."""

    _before: tuple[list[str], bytes | int] | None = None

    def _name_rules(self) -> NameRules | None:
        """The logger writes in the locale's encoding, which on Windows lacks most scripts."""
        encoding = codecs.lookup(locale.getpreferredencoding(False)).name
        return None if encoding == "utf-8" else NameRules(f"csv {encoding}", encoding=encoding)

    def _log(self, scalars: dict[str, float], update: Update) -> None:
        with calling_logger():
            self.logger.save()
            table = self.logger.experiment
        file = Path(table.metrics_file_path)
        size = file.stat().st_size if file.is_file() else 0
        is_rewritten = size and not {*scalars, "epoch"} <= set(table.metrics_keys)
        self._before = list(table.metrics_keys), file.read_bytes() if is_rewritten else size
        try:
            super()._log(scalars, update)
        except UserCodeError:
            self.recover()
            raise
        finally:
            self._before = None

    def recover(self) -> None:
        """Drop the rows that failed, which every later save would try again, and undo a write of the monitor's."""
        table = self.logger.experiment
        table.metrics = []
        if self._before is not None:
            (table.metrics_keys, earlier), file = self._before, Path(table.metrics_file_path)
            with suppress(OSError), file.open("r+b") as stream:
                stream.truncate(stream.write(earlier) if isinstance(earlier, bytes) else earlier)
                if not earlier:
                    file.unlink()
