"""What MLflow gets: metrics under names that it takes, and the figures, findings and report as artifacts."""

import os
from pathlib import Path
from urllib.parse import unquote

from lightning_bounds.dashboard.findings import findings
from lightning_bounds.dashboard.markdown import findings_as_markdown, verbatim
from lightning_bounds.dashboard.report.data import RunResults
from lightning_bounds.dashboard.wording import encodable
from lightning_bounds.reporting.files import PAGE
from lightning_bounds.reporting.history import History
from lightning_bounds.reporting.locality import is_local_folder
from lightning_bounds.reporting.loggers import Update, calling_logger
from lightning_bounds.reporting.media import Images, MediaAdapter
from lightning_bounds.reporting.names import NameRules, respelled, shortened

_FOLDER = "lightning_bounds"
_LONGEST_KEY = 250
# Lightning drops these before MLflow, which would take the letters of any script, sees a key.
_DROPPED = r"[^a-zA-Z0-9_/. -]"
_ARTIFACT_PATHS = NameRules("artifacts", _DROPPED, is_path=True)


class MlflowAdapter(MediaAdapter):
    """One monitor's access to one MLFlowLogger, whose private members are read only here."""

    def is_local(self) -> bool:
        with calling_logger():
            artifacts = self.logger.experiment.get_run(self.logger.run_id).info.artifact_uri
        return is_local_folder(artifacts)

    def _name_rules(self) -> NameRules:
        with calling_logger():
            uri = str(self.logger.experiment.tracking_uri)
        if uri.startswith(("sqlite:", "postgresql:", "postgresql+")):
            return NameRules("mlflow database", _DROPPED, is_path=True)
        folder = Path(unquote(self.logger.save_dir or uri))
        if os.name != "nt" and os.path.isdir(folder / ".trash") and not os.path.isdir(folder / ".TRASH"):
            return NameRules("mlflow files", _DROPPED, is_path=True, is_file=True)
        # A Mac's files ignore case. So does MySQL, and a server does not say where it keeps its metrics.
        return NameRules(
            "mlflow", _DROPPED, is_path=True, is_file=True, is_on_windows=os.name == "nt", ignores_case=True
        )

    def _tags(self, update: Update) -> dict[str, str]:
        room = _LONGEST_KEY - len(self.logger._prefix + self.logger.LOGGER_JOIN_CHAR if self.logger._prefix else "")
        return {tag: shortened(spelled, room) for tag, spelled in super()._tags(update).items()}

    def _image_prefix(self) -> str:
        """An artifact replaces the last one of its name, so each stage and prefix has a folder of its own."""
        prefix = self._sender.prefix
        folder = prefix.removesuffix("/")
        if prefix and _ARTIFACT_PATHS.kept(folder) != folder:
            folder = respelled(prefix)
        return "/".join(filter(None, (_FOLDER, self._sender.stage, folder))) + "/"

    def _write_texts(self, history: History, step: int) -> None:
        notes, title = history.notes.values(), self._name_rules().title
        pools = (names for pool, names in history.spellings.items() if pool.startswith(f"{title} <"))
        changed = [f'"{name}" is "{own}" in keys.' for names in pools for name, own in names.items() if own != name]
        texts = {
            "findings": findings_as_markdown(findings(history.records, notes, history.diagnosed)),
            "notes": verbatim([*(note.text for note in notes), *changed]),
        }
        for kind, text in texts.items():
            heading = f"# Epoch {history.records[-1]['epoch']}"
            self._write_file(f"{self._image_prefix()}{kind}/{self._sender.name}.md", f"{heading}\n\n{text}\n")

    def _write_images(self, images: Images, step: int) -> None:
        with calling_logger():
            for tag, pixels in images.items():
                self.logger.experiment.log_image(self.logger.run_id, pixels, f"{tag}.png")

    def publish(self, results: RunResults) -> None:
        from lightning_bounds.dashboard.report.page import render_page

        self._write_file(f"{_FOLDER}/{PAGE}", render_page(results))

    def _write_file(self, path: str, text: str) -> None:
        with calling_logger():
            self.logger.experiment.log_text(self.logger.run_id, encodable(text), path)
