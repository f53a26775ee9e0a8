"""What TensorBoard gets beyond scalars: descriptions, the Custom Scalars layout, texts and figures."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from lightning_bounds.dashboard.findings import findings
from lightning_bounds.dashboard.keys import KINDS, entry_of, without_loader
from lightning_bounds.dashboard.layout import charted_tag, is_charted, layout
from lightning_bounds.dashboard.markdown import findings_as_markdown, verbatim
from lightning_bounds.dashboard.wording import as_markdown_text
from lightning_bounds.reporting.locality import is_local_folder, wandb_reads_tensorboard
from lightning_bounds.reporting.loggers import Sender, Update, calling_logger
from lightning_bounds.reporting.media import Images, MediaAdapter

# TensorBoard serves only a run's last layout, so all monitors of a logger add to one. Tags map to (prefix, key).
_LOGGED: WeakKeyDictionary[Any, dict[str, tuple[str, str]]] = WeakKeyDictionary()


class TensorBoardAdapter(MediaAdapter):
    """One monitor's access to one TensorBoardLogger, whose private members are read only here."""

    def __init__(self, logger: Any, sender: Sender) -> None:
        super().__init__(logger, sender)
        self._logger_prefix = f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""

    def is_local(self) -> bool:
        return is_local_folder(self.logger.log_dir) and not wandb_reads_tensorboard()

    def write(self, update: Update) -> None:
        written = self._introduce(update.scalars, update.keys, update.step)
        if update.scalars:
            self._log({tag: value for tag, value in update.scalars.items() if tag not in written}, update)
        notes = update.history.notes.values()
        if update.has_new_notes:
            self._write_text("notes", verbatim(note.text for note in notes), update.step)
        records, diagnosed = (update.history.records, update.history.diagnosed) if update.keys else ([], [])
        self._write_text("findings", findings_as_markdown(findings(records, notes, diagnosed)), update.step)

    def recover(self) -> None:
        """A writer that has failed raises at every later call, so the logger is made to open another file."""
        self.logger._experiment = None
        _LOGGED.pop(self.logger, None)

    def _introduce(self, values: Mapping[str, float], keys: Mapping[str, str], step: int) -> set[str]:
        """Lay out the tags that are new, and write their first value, which alone can carry a description.

        `keys` gives each tag's key. Returns the tags that were written.
        """
        from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_SCALAR, Summary, SummaryMetadata

        logged, own = _LOGGED.setdefault(self.logger, {}), self._logger_prefix
        for tag, value in values.items():
            if (copy := charted_tag(own + tag)) != own + tag and is_charted(without_loader(keys[tag])):
                with calling_logger():
                    self.logger.experiment.add_scalar(copy, value, step)
        if not (new := [tag for tag in keys if tag not in logged]):
            return set()
        for tag in new:
            key = without_loader(keys[tag])
            logged[tag] = own + tag.removesuffix(key), key
        charts = layout(logged.values())
        with calling_logger():
            self.logger.experiment.add_custom_scalars(charts)
        if type(self.logger).log_metrics.__qualname__ != "TensorBoardLogger.log_metrics":
            return set()  # A subclass may filter or rename what it is given.
        summary, written = Summary(), set()
        for tag in new:
            if tag in values and (entry := entry_of(keys[tag])) is not None:
                meaning = as_markdown_text(f"{entry.meaning[0].upper()}{entry.meaning[1:]}.")
                metadata = SummaryMetadata(
                    summary_description=f"{meaning}\n\n**{entry.kind.capitalize()}:** {KINDS[entry.kind]}.",
                    plugin_data=SummaryMetadata.PluginData(plugin_name="scalars"),
                    data_class=DATA_CLASS_SCALAR,
                )
                summary.value.add(tag=own + tag, simple_value=values[tag], metadata=metadata)
                written.add(tag)
        with calling_logger():
            self.logger.experiment._get_file_writer().add_summary(summary, step)
        return written

    def _write_text(self, kind: str, markdown: str, step: int) -> None:
        if markdown:
            with calling_logger():
                self.logger.experiment.add_text(self._logger_prefix + self._text_tag(kind), markdown, step)

    def _write_images(self, images: Images, step: int) -> None:
        with calling_logger():
            for tag, pixels in images.items():
                self.logger.experiment.add_image(self._logger_prefix + tag, pixels, step, dataformats="HWC")
