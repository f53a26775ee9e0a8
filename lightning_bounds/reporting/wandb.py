"""What Weights & Biases gets: the figures as images, the findings and notes as tables, and the report as a panel."""

import io
from typing import Any

from lightning_bounds.dashboard.findings import findings, heading, where_examples
from lightning_bounds.dashboard.report.data import RunResults
from lightning_bounds.reporting.history import History
from lightning_bounds.reporting.loggers import calling_logger
from lightning_bounds.reporting.media import Images, MediaAdapter
from lightning_bounds.reporting.names import NameRules

_RULES = NameRules("wandb", ignores_case=True)


class WandbAdapter(MediaAdapter):
    """One monitor's access to one WandbLogger. It is never local, since an offline run is there to be uploaded."""

    def _name_rules(self) -> NameRules:
        return _RULES

    def _write_texts(self, history: History, step: int) -> None:
        notes = history.notes.values()
        found = [
            [heading(finding), finding.text, finding.advice, where_examples(finding) if finding.examples else ""]
            for finding in findings(history.records, notes, history.diagnosed)
        ]
        noted = [[note.kind.value, note.text] for note in notes]
        with calling_logger():
            import wandb

            if wandb.__version__.startswith("0.19.") and self.logger.experiment.offline:
                return  # For a table it may ask its server all the same, and retry without end.
            tables: dict[str, Any] = {
                self._text_tag("findings"): wandb.Table(
                    ["Finding", "What was found", "What to try", "Examples"], found
                ),
                self._text_tag("notes"): wandb.Table(["Kind", "Note"], noted),
            }
            self.logger.log_metrics(tables, step=step)

    def _write_images(self, images: Images, step: int) -> None:
        with calling_logger():
            import wandb

            self.logger.log_metrics({tag: wandb.Image(pixels) for tag, pixels in images.items()}, step=step)

    def publish(self, results: RunResults) -> None:
        from lightning_bounds.dashboard.report.page import render_page

        page = io.StringIO(render_page(results))
        with calling_logger():
            import wandb

            # W&B would inject a style sheet from its own server.
            self.logger.log_metrics({"bounds_report": wandb.Html(page, inject=False)})
