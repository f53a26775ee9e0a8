"""How low a test error can be guaranteed, from the initialisation and from a prior trained on part of the data?"""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader

from common import data, models
from common.options import Count, RecipeError, Run, main
from lightning_bounds import ConfigurationError, PacBayesMonitor, snapshot_prior, split_for_prior

BATCH_SIZE = 128


def plain_cnn(shape: torch.Size, classes: int) -> nn.Module:
    """Without BatchNorm, whose statistics would have to stay the prior's."""
    channels, height, width = shape
    net = nn.Sequential(
        *(nn.Conv2d(channels, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), 128), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(128, classes),
    )
    return net.to(memory_format=torch.channels_last)


class OneCycle(models.Classifier):
    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters())
        steps = max(10, int(self.trainer.estimated_stepping_batches))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.learning_rate, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class PlainSGD(models.Classifier):
    """It stays nearer to where it began than Adam does, and the certificate pays for distance."""

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate, momentum=0.9)


@torch.no_grad()
def mistakes(module: models.Classifier, images: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([module.net.eval()(part).argmax(1) for part in images.split(BATCH_SIZE)]) != labels


def pac_bayes(
    run: Run,
    prior_share: float = 0.8,
    prior_epochs: Count = 8,
    epochs: Count = 3,
    delta: float = 0.05,
    dataset: data.DatasetName = "fashion-mnist",
    data_dir: Path = Path("data"),
    quick: bool = False,
) -> None:
    """What to train and certify. Trying several settings and keeping the best needs `delta` divided by their number.

    Args:
        prior_share: The share of the training data that the prior is trained on. The rest certifies.
        prior_epochs: The prior's passes over its share.
        epochs: Passes over the certifying examples, with a certificate after each.
        delta: For each row, the chance that any of its bounds is wrong.
        dataset: The data set.
        data_dir: Where data sets are kept.
        quick: Use the digits and one certificate per row.
    """
    splits = data.load("digits" if quick else dataset, data_dir)
    epochs, classes = 1 if quick else epochs, len(splits.class_names)
    images, labels = data.as_tensors(splits.test)
    try:
        prior_data, certify_data = split_for_prior(splits.train, prior_share=prior_share, seed=run.seed)
    except ConfigurationError as error:
        raise RecipeError(str(error)) from error
    rows: list[dict[str, Any]] = []
    by_class: list[dict[str, Any]] = []

    def certified(name: str, module: models.Classifier, examples: Any, **prior: Any) -> None:
        monitor = PacBayesMonitor(delta=delta, class_names=splits.class_names, summary=False, **prior)
        logger = TensorBoardLogger(run.output, name=name.replace(" ", "-"), default_hp_metric=False)
        trainer = run.trainer(max_epochs=epochs, callbacks=[monitor], logger=logger, limit_val_batches=0)
        trainer.fit(module, DataLoader(examples, BATCH_SIZE, shuffle=True))
        is_wrong, certificate = mistakes(monitor.certified_network(module), images, labels), monitor.certificate
        assert certificate is not None
        certificate.save(run.output / f"{name.replace(' ', '-')}.pt")
        rows.append(
            {
                "prior": name,
                "examples": certificate.examples,
                "certificate": certificate.error_upper,
                "prior's own": monitor.history[-1]["pac_bayes/prior_error_upper"],
                "best draw's": min(record["pac_bayes_draw_upper/error"] for record in monitor.history),
                "measured": certificate.error_measured,
                "test error": float(is_wrong.double().mean()),
                "trained test error": float(mistakes(module, images, labels).double().mean()),
            }
        )
        for index, class_name in enumerate(splits.class_names):
            upper, error = certificate.class_error_upper[index], is_wrong[labels == index].double().mean()
            by_class.append(
                {"prior": name, "class": class_name, "certificate": float(upper), "test error": float(error)}
            )

    net = plain_cnn(splits.shape, classes)
    module = OneCycle(net, 5e-3)
    run.trainer(max_epochs=prior_epochs, limit_val_batches=0).fit(
        module, DataLoader(prior_data, BATCH_SIZE, shuffle=True)
    )
    certified("part of the data", PlainSGD(net, 1e-3), certify_data, prior=snapshot_prior(module))
    certified("initialisation", PlainSGD(models.mlp(splits.shape, classes), 1e-2), splits.train)

    plot(rows, by_class, delta).savefig(run.output / "certificate.png")
    run.save_csv("classes", by_class)
    run.report("certificate", rows)


def plot(rows: list[dict[str, Any]], by_class: list[dict[str, Any]], delta: float) -> Figure:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), sharey=True), rows, strict=True):
        entries = [{**row, "class": "all classes"}, *(entry for entry in by_class if entry["prior"] == row["prior"])]
        places = range(len(entries))
        axes.barh(places, [entry["certificate"] for entry in entries], color="C1", label="certificate")
        axes.plot([entry["test error"] for entry in entries], places, "o", color="black", label="test error")
        axes.plot(row["prior's own"], 0, "|", color="C0", markersize=18, mew=3, label="the prior's own certificate")
        axes.set_yticks(places, [entry["class"] for entry in entries], parse_math=False)
        axes.set(title=f"Prior: {row['prior']}", xlabel=f"error, at {1 - delta:.0%} confidence", xlim=(0, 1))
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    main(pac_bayes)
