"""Class names, the images of findings, and the closing summary."""

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from lightning_bounds import BoundsMonitor, ClassGapMonitor, figures
from lightning_bounds.dashboard.gallery import displayable, gallery_figure
from lightning_bounds.engine import galleries
from lightning_bounds.reporting import media
from lightning_bounds.sampling.names import declared_names
from tests.helpers.harness import TRAIN, VAL, Classifier, blobs, fit, loaders, seed_all, training_state

NAMES = ["[red]cat", r"$\broken{", "<b>fox</b>"]


def having(owner, **attributes):
    vars(owner).update(attributes)
    return owner


def named(**attributes):
    return having(blobs(90, 1), **{"classes": NAMES, **attributes})


class Relabelled(Subset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], 0

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Config:
    def __init__(self, *names):
        self.id2label = {str(label): name for label, name in enumerate(names)}


@pytest.mark.parametrize(
    ("datasets", "model", "expected"),
    [
        ([Subset(ConcatDataset([named(), named()]), [0]), VAL], nn.ReLU(), [NAMES]),
        ([named(target_transform=abs), named()], nn.ReLU(), []),
        ([Relabelled(named(), [0])], nn.ReLU(), []),
        ([named(), named(classes=NAMES[::-1])], nn.ReLU(), []),
        ([named(classes=[0, 1, 2])], nn.ReLU(), []),
        ([TRAIN], having(nn.ReLU(), id2label={1: "b", 0: "a"}), [["a", "b"]]),
        ([named()], nn.Sequential(having(nn.ReLU(), config=Config("a", "b"))), [NAMES, ["a", "b"]]),
        ([TRAIN], having(nn.ReLU(), config=Config("LABEL_0", "LABEL_1")), []),
    ],
)
def test_names_are_taken_only_where_they_must_be_the_labels(datasets, model, expected):
    assert list(map(list, declared_names(datasets, model))) == expected


def test_found_names_are_shown_but_never_logged(capsys):
    fit(module := Classifier(), monitor := ClassGapMonitor(), data=loaders(named()), max_epochs=1)
    printed, record = capsys.readouterr().out, monitor.history[-1]
    assert all(name in printed for name in NAMES)
    assert any(name in finding.text for finding in monitor.findings for name in NAMES)
    assert not any(name in key for key in record for name in NAMES)
    (resumed := ClassGapMonitor()).load_state_dict(monitor.state_dict())
    assert {label.get_text() for label in figures.class_errors(resumed.history).axes[0].get_yticklabels()} == {*NAMES}
    for split, (inputs, labels) in (("train", TRAIN[:]), ("validation", VAL[:])):
        predictions = module.net.eval()(inputs).argmax(1)
        for label, other in ((a, b) for a in range(3) for b in range(3) if a != b):
            share = float((predictions[labels == label] == other).float().mean())
            assert record.get(f"class_confusion_{split}/{label} → {other}", 0) == pytest.approx(share)


@pytest.mark.parametrize(("classes", "given"), [(NAMES[:2], None), (NAMES, ["a", "b", "c"])])
def test_names_of_another_count_and_given_names_keep_found_ones_out(classes, given, capsys):
    fit(Classifier(), ClassGapMonitor(class_names=given), data=loaders(named(classes=classes)), max_epochs=1)
    assert NAMES[0] not in capsys.readouterr().out


@pytest.mark.parametrize("summary", [True, False])
def test_every_stage_ends_with_its_own_findings_before_a_few_numbers(summary, capsys):
    trainer = fit(module := Classifier(), BoundsMonitor(summary=summary), max_epochs=1)
    printed = [capsys.readouterr().out]
    for evaluate in (trainer.validate, trainer.test):
        evaluate(module, loaders()[1], verbose=False)
        printed.append(capsys.readouterr().out)
    assert summary or not any(printed)
    for text, split in zip(printed if summary else (), ("Validation", "Validation", "Test"), strict=False):
        assert text.index(f"Class gaps. {split} error") < text.index("class_gap/overall")
        assert "cross_layer/pearson" not in text


class Noisy(TensorDataset):
    """Each reading draws a random number, as an augmentation would."""

    classes = NAMES

    def __getitem__(self, index):
        torch.rand(())
        return super().__getitem__(index)


def test_a_findings_images_are_drawn_unless_private_and_leave_training_as_it_is(tmp_path, monkeypatch):
    images, labels = torch.randn(70, 3, 8, 8), torch.arange(70) % 3
    data = (
        DataLoader(Noisy(images[:40], labels[:40]), 20, shuffle=True),
        DataLoader(Noisy(images[37:], labels[37:]), 20),
    )
    drawn, reads, read, states = [], [], galleries._read, []
    monkeypatch.setattr(figures, "__all__", [])
    monkeypatch.setattr(media, "gallery_figure", lambda gallery: drawn.append(gallery) or gallery_figure(gallery))
    monkeypatch.setattr(galleries, "_read", lambda *args: reads.append(1) or read(*args))
    for monitors in ([], [ClassGapMonitor(show_images=False)], [ClassGapMonitor()]):
        assert not drawn + reads
        seed_all()
        module = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)))
        fit(module, *monitors, data=data, logger=TensorBoardLogger(tmp_path))
        states.append(training_state(module))
    assert states[0] == states[1] == states[2]
    leaked = [gallery for gallery in drawn if gallery.title.startswith("Leakage")][-1].pictures
    assert [picture.position for picture in leaked] == [0, 1, 2]
    for picture, image, label in zip(leaked, images[37:], labels[37:], strict=False):
        assert np.array_equal(picture.pixels, image.permute(1, 2, 0))
        assert (picture.label, picture.prediction) == (NAMES[label], NAMES[module.net(image[None]).argmax()])


def test_normalised_images_get_their_colours_back():
    images = np.random.default_rng(0).integers(0, 5, (4, 8, 8, 3)) / 4
    assert np.allclose(displayable(list((images - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.1])), images)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((1, 9, 12), (9, 12, 1)), ((9, 12, 4), (9, 12, 3)), ((9, 9), (9, 9, 1)), ((9, 12), None), ((64,), None)],
)
def test_images_are_known_by_their_shape(shape, expected):
    found = galleries.images_in({"label": torch.zeros(2), "x": torch.zeros(2, *shape)})
    assert expected == (None if found is None else found.shape[1:])
