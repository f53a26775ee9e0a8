"""Plants problems in Fashion-MNIST, and counts how often one training run with `ClassGapMonitor()` names them.

"planted" has four problems in long-tailed data: a white corner on one class's training images, a quarter of one class
labelled as another, a class of 30 examples, and 100 training images in validation. "unplanted" has none. "ranking"
gives 10% of the examples a random other label, and compares `suspicion` with cleanlab, if that is installed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import lightning
import numpy as np
import torch
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from common import data
from common.options import Count, Run, main
from common.small_runs import Sliced, as_it_is
from lightning_bounds import ClassGapMonitor, Finding

Model = Literal["mlp", "cnn"]
Study = Literal["planted", "unplanted", "ranking"]

CLASSES = 10
LONG_TAIL = (800, 680, 580, 490, 420, 350, 300, 250, 220, 180)
RARE_EXAMPLES, COPIES, VALIDATION_PER_CLASS, BATCH_SIZE = 30, 100, 200, 64
FAULTS = ("label_noise", "shift", "leakage")


class Images(Dataset[tuple[Tensor, int]]):
    """Follows torchvision's convention of a `transform`."""

    def __init__(self, images: Tensor, labels: Tensor, transform: Callable[[Tensor], Tensor]) -> None:
        self.data, self.targets, self.transform = images, labels.tolist(), transform

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.data[index]), self.targets[index]


def unchanged(image: Tensor) -> Tensor:
    return image


def cropped_and_flipped(image: Tensor) -> Tensor:
    choice = int(torch.randint(50, ()))
    top, left = divmod(choice // 2, 5)
    image = nn.functional.pad(image, (2, 2, 2, 2))[:, top : top + 28, left : left + 28]
    return image.flip(2) if choice % 2 else image


class SmallClassifier(lightning.LightningModule):
    def __init__(self, model: Model) -> None:
        super().__init__()
        if model == "mlp":
            layers = [nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128)]
        else:
            layers = [nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 4, 2, 1), nn.ReLU()]
            layers += [nn.Flatten(), nn.Linear(16 * 7 * 7, 128)]
        self.net = nn.Sequential(*layers, nn.ReLU(), nn.Linear(128, CLASSES))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.training_step(batch, batch_idx)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-3, fused=True)


@dataclass
class Problem:
    """The two splits as images and labels, and the classes and positions of what was planted."""

    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    marked: int | None = None
    flipped: tuple[int, int] | None = None  # The wrong label and the right one.
    rare: int | None = None
    wrong_labels: tuple[int, ...] = ()
    copies: tuple[int, ...] = ()


def drawn(images: Tensor, labels: Tensor, sizes: list[int]) -> Problem:
    """Disjoint random splits, with these class sizes in training and equal ones in validation."""
    members = [rows[torch.randperm(len(rows))] for label in range(CLASSES) for rows in torch.where(labels == label)]
    train = torch.cat([rows[:size] for rows, size in zip(members, sizes, strict=True)])
    validation = torch.cat([rows[-VALIDATION_PER_CLASS:] for rows in members])
    train, validation = (rows[torch.randperm(len(rows))] for rows in (train, validation))
    return Problem((images[train], labels[train]), (images[validation], labels[validation]))


def unplanted(images: Tensor, labels: Tensor) -> Problem:
    return drawn(images, labels, [LONG_TAIL[rank] for rank in torch.randperm(CLASSES)])


def planted(images: Tensor, labels: Tensor) -> Problem:
    """The classes' sizes and roles are drawn independently."""
    marked, wrong, right, rare = torch.randperm(CLASSES)[:4].tolist()
    sizes = [LONG_TAIL[rank] for rank in torch.randperm(CLASSES - 1)]
    problem = drawn(images, labels, [*sizes[:rare], RARE_EXAMPLES, *sizes[rare:]])
    (images, labels), (held_out_images, held_out_labels) = problem.train, problem.validation
    originals, copies = torch.where((labels != marked) & (labels != right))[0][:COPIES], torch.arange(COPIES) * 7
    held_out_images[copies], held_out_labels[copies] = images[originals], labels[originals]
    images[labels == marked, :, :5, :5] = 1.0
    flips = torch.where(labels == right)[0][::4]
    labels[flips] = wrong
    found = tuple(flips.tolist()), tuple(copies.tolist())
    return Problem(problem.train, problem.validation, marked, (wrong, right), rare, *found)


def with_random_labels(images: Tensor, labels: Tensor, per_class: int) -> Problem:
    problem = drawn(images, labels, [per_class] * CLASSES)
    labels, count = problem.train[1], per_class * CLASSES // 10
    labels[:count] = (labels[:count] + torch.randint(1, CLASSES, (count,))) % CLASSES
    problem.wrong_labels = tuple(range(count))
    return problem


def loader(model: Model, images: Tensor, labels: Tensor, *, is_training: bool) -> DataLoader[Any]:
    size = BATCH_SIZE if is_training else 500
    if model == "mlp":
        return DataLoader(Sliced(images, labels), size, shuffle=is_training, collate_fn=as_it_is)
    dataset = Images(images, labels, cropped_and_flipped if is_training else unchanged)
    return DataLoader(dataset, size, shuffle=is_training)


def monitored(run: Run, model: Model, problem: Problem, epochs: int, *others: lightning.Callback) -> ClassGapMonitor:
    monitor = ClassGapMonitor(summary=False)
    loaders = loader(model, *problem.train, is_training=True), loader(model, *problem.validation, is_training=False)
    run.trainer(max_epochs=epochs, callbacks=[monitor, *others]).fit(SmallClassifier(model), *loaders)
    return monitor


def of_kind(findings: list[Finding], kind: str, *classes: int | None) -> list[Finding]:
    return [finding for finding in findings if finding.kind == kind and set(classes) <= set(finding.classes)]


def planted_run(run: Run, model: Model, problem: Problem, epochs: int) -> dict[str, Any]:
    findings = monitored(run, model, problem, epochs).findings
    assert problem.flipped is not None
    noise, shifts = of_kind(findings, "label_noise", *problem.flipped), of_kind(findings, "shift", problem.marked)
    copies = {position for finding in of_kind(findings, "leakage") for position in finding.examples}
    listed, flips = set(noise[0].examples if noise else ()), set(problem.wrong_labels)
    return {
        "shift": bool(shifts),
        "label noise": bool(noise),
        "true class first": bool(noise) and noise[0].classes[:2] == problem.flipped,
        "rare class": bool(of_kind(findings, "rare_class", problem.rare)),
        "every copy": copies == set(problem.copies),
        "false finding": any(f.kind in ("shift", "label_noise") and f not in noise + shifts for f in findings),
        "listed that are flips": len(listed & flips) / len(listed) if listed else np.nan,
        "flips that are listed": len(listed & flips) / len(flips) if listed else np.nan,
    }


def unplanted_run(run: Run, model: Model, problem: Problem, epochs: int) -> dict[str, Any]:
    """A false alarm counts at whichever epoch it is raised."""
    kinds: set[str] = set()

    def look(trainer: Any, _: Any) -> None:
        kinds.update(finding.kind for finding in trainer.callbacks[0].findings)

    monitored(run, model, problem, epochs, lightning.pytorch.callbacks.LambdaCallback(on_validation_end=look))
    return {kind.replace("_", " "): kind in kinds for kind in FAULTS}


def cross_validated(model: Model, problem: Problem, epochs: int) -> Tensor:
    """Out-of-sample probabilities from five trainings like the monitored one, in a plain loop."""
    images, labels = problem.train
    probabilities = torch.zeros(len(labels), CLASSES)
    # Unshuffled, one fold would hold all wrong labels, and be the only one that is scored by a model of clean data.
    folds = StratifiedKFold(5, shuffle=True, random_state=int(torch.randint(1 << 31, ())))
    for seen, unseen in folds.split(labels, labels):
        module, batches = SmallClassifier(model), loader(model, images[seen], labels[seen], is_training=True)
        optimizer = module.configure_optimizers()
        for batch in (batch for _ in range(epochs) for batch in batches):
            optimizer.zero_grad()
            module.training_step(batch, 0).backward()
            optimizer.step()
        probabilities[unseen] = module.net(images[unseen]).detach().softmax(1)
    return probabilities


def ranking_run(run: Run, model: Model, problem: Problem, epochs: int) -> dict[str, Any]:
    """The average precision with which the wrong labels are ranked first."""
    monitor, labels = monitored(run, model, problem, epochs), problem.train[1].numpy()
    examples, is_wrong = monitor.examples("train"), np.isin(np.arange(len(labels)), problem.wrong_labels)
    row = {
        "memorised": float((examples["prediction"] == examples["label"])[is_wrong[examples["index"]]].mean()),
        "label noise": bool(of_kind(monitor.findings, "label_noise")),
        "suspicion": average_precision_score(is_wrong[examples["index"]], examples["suspicion"]),
    }
    if find_spec("cleanlab") is not None:
        from cleanlab.rank import get_label_quality_scores

        quality = get_label_quality_scores(labels, cross_validated(model, problem, epochs).numpy())
        row["cleanlab"] = average_precision_score(is_wrong, -quality)
    return row


def diagnose(
    run: Run,
    study: Study = "planted",
    models: tuple[Model, ...] = ("mlp", "cnn"),
    runs: Count = 20,
    epochs: Count = 12,
    per_class: Count = 300,
    data_dir: Path = Path("data"),
) -> None:
    """What to study.

    Args:
        study: What to plant.
        models: The MLP sees the images as they are, and the CNN trains on random crops and flips.
        runs: For each model. Each has its own seed, examples and classes.
        epochs: Of each training.
        per_class: The training examples of each class, for "ranking".
        data_dir: Where torchvision keeps Fashion-MNIST.
    """
    whole = data.load("fashion-mnist", data_dir).train.dataset
    assert isinstance(whole, TensorDataset)
    studies: dict[str, tuple[Callable[..., Problem], Callable[..., dict[str, Any]]]] = {
        "planted": (planted, planted_run),
        "unplanted": (unplanted, unplanted_run),
        "ranking": (partial(with_random_labels, per_class=per_class), ranking_run),
    }
    make, score = studies[study]

    def results(model: Model) -> Iterator[dict[str, Any]]:
        for number in range(runs):
            torch.manual_seed(seed := run.seed + number + runs * (model == "cnn"))
            yield {"model": model, "seed": seed, **score(run, model, make(*whole.tensors), epochs)}

    rows = {model: list(results(model)) for model in models}
    run.save_csv("runs", [row for model in models for row in rows[model]])
    run.report(study, [{"model": model, "runs": runs, **averaged(rows[model])} for model in models])


def averaged(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Counts of the yes-or-no results, and means of the others."""
    columns = {name: [row[name] for row in rows] for name in list(rows[0])[2:]}
    return {
        name: sum(values) if isinstance(values[0], bool) else float(np.ma.masked_invalid(values).mean() or np.nan)
        for name, values in columns.items()
    }


if __name__ == "__main__":
    main(diagnose)
