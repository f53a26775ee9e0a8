"""Results to make pages from, a run whose finding has pictures, and a reader of pages."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import Finding
from lightning_bounds.dashboard.notes import Note, NoteKind
from lightning_bounds.dashboard.report.data import HeldOutLosses, MonitorResults, RunResults, Snapshot, Thumbnail
from tests.helpers.harness import Classifier

MARKUP = "</script><b id=\"planted\" title='x'>{{ 7 * 7 }} &amp; 猫</b>"
IMAGES = torch.rand(70, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def leaking_loaders():
    """The first three validation images are training's last."""
    labels = torch.arange(70) % 3
    return [DataLoader(TensorDataset(IMAGES[rows], labels[rows]), 20) for rows in (slice(40), slice(37, 70))]


def image_classifier():
    return Classifier(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)))


def results(classes=3, text="cat", name="run", seed=0, errors=0.2, per_class=20, **hyperparameters):
    """A classifier's run, with `text` wherever a user's own text can stand."""
    rng, names = np.random.default_rng(seed), [f"{text}{label}" for label in range(classes)]
    wrong = rng.random((classes, per_class)) < errors
    values = {"class_gap/outliers": 0.0, "class_gap/overall": 0.02, "class_error/worst": float(wrong.mean(1).max())}
    values |= {"lipschitz/log10_upper": 3.0, "lipschitz/log10_measured": 1.0, "cross_layer/pearson": 0.1}
    values |= {"pac_bayes/error_upper": 0.40001, "pac_bayes/error_measured": 0.2, "group_gap_error/" + text: 0.1}
    for tag, error in zip(names, wrong.mean(1).tolist(), strict=True):
        values |= {f"class_error_validation/{tag}": error, f"class_examples_validation/{tag}": float(per_class)}
        values |= {
            f"class_gap_error{end}/{tag}": error - 0.2 + by for end, by in (("", 0), ("_low", -0.1), ("_high", 0.1))
        }
    values[f"pac_bayes_error_upper/{names[0]}"] = 0.5
    Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "png")
    snapshot = Snapshot(
        *("fit", 1, 12, values),
        [Finding("hard_class", f"Evidence on {text}.", f"Advice on {text}.", (0,), "validation", (4, 5))],
        [Note(kind, text, f"{kind.name} of {text}.") for kind in NoteKind],
        [Thumbnail(0, 4, names[0], names[1], base64.b64encode(file.getvalue()).decode())],
        HeldOutLosses("same", np.repeat(range(classes), per_class).tolist(), wrong.flatten().astype(float).tolist()),
    )
    records = [{"stage": "fit", "epoch": epoch, "step": 6 * (epoch + 1), **values} for epoch in (0, 1)]
    monitor = MonitorResults("BoundsMonitor", "", records, [snapshot], names, has_named_keys=True)
    return RunResults(name, [monitor], {text: text, **hyperparameters})


class Page(HTMLParser):
    """A page's `elements` as (tag, attributes), and the text of each of its `sections` by id."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.sections, self._section = [], {}, None
        self.feed(html if isinstance(html, str) else html.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag in ("section", "header"):
            self.sections[section := dict(attrs).get("id", tag)] = ""
            self._section = section

    def handle_endtag(self, tag):
        self._section = None if tag in ("section", "header") else self._section

    def handle_data(self, data):
        if self._section:
            self.sections[self._section] = " ".join(f"{self.sections[self._section]} {data}".split())

    def pictures(self):
        sources = [attributes["src"].partition(",")[2] for tag, attributes in self.elements if tag == "img"]
        return [np.asarray(Image.open(io.BytesIO(base64.b64decode(source)))) for source in sources]
