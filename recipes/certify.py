"""How much can be certified against l-infinity attacks, with the path-norm penalty or `certified_loss`?"""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from matplotlib.figure import Figure
from torch import Tensor, nn

import lightning_bounds as lb
from common import data, models
from common.options import Count, Run, main
from lightning_bounds import (
    PathNormMonitor,
    certified_loss,
    certified_radii,
    path_norm_penalty,
    projected_gradient_attack,
)

PIXELS = (0, 1)


class Penalised(models.Classifier):
    def __init__(self, net: nn.Module, strength: float) -> None:
        super().__init__(net)
        self.strength = strength

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = super().training_step(batch, batch_idx)
        return loss + self.strength * path_norm_penalty(self.net, batch[0]) if self.strength else loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters(), lr=self.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs or 1)]


class Certified(Penalised):
    """Trains on `certified_loss`, with a radius that rises over the first 40% of the run."""

    def __init__(self, net: nn.Module, radius: float) -> None:
        super().__init__(net, 0.0)
        self.radius, self.learning_rate = radius, 2e-3

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        share = min(1.0, self.global_step / (0.4 * self.trainer.estimated_stepping_batches))
        return certified_loss(self.net, *batch, share * self.radius, input_range=PIXELS)


def build(model: str, shape: torch.Size, classes: int) -> nn.Module:
    if model == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(shape.numel(), 256), nn.ReLU(), nn.Linear(256, classes))
    convolutions = nn.Conv2d(shape[0], 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()
    features = 32 * (shape[1] // 4) * (shape[2] // 4)
    return nn.Sequential(*convolutions, nn.Linear(features, 100), nn.ReLU(), nn.Linear(100, classes))


def percent(flags: Tensor) -> float:
    return 100 * float(flags.double().mean())


def within_range(name: str, net: nn.Module, images: Tensor, labels: Tensor, radius: float) -> dict[str, Any]:
    """One row of the comparison, in which pixels stay in their range."""
    certified = partial(lb.certify, net.eval(), images, labels, radius, input_range=PIXELS)
    attacked = projected_gradient_attack(net, images, labels, radius, input_range=PIXELS, steps=20)
    return {
        "training": name,
        "clean (%)": percent(attacked.is_correct),
        "under attack (%)": percent(attacked.is_robust),
        "certified (%)": percent(certified().is_certified),
        "by intervals (%)": percent(certified(method="intervals").is_certified),
    }


def certify(
    run: Run,
    strengths: tuple[float, ...] = (0.0, 0.1, 0.2),
    radius: float = 2 / 255,
    epochs: Count = 20,
    dataset: data.DatasetName = "fashion-mnist",
    data_dir: Path = Path("data"),
    model: Literal["mlp", "cnn"] = "mlp",
) -> None:
    """What to train and certify.

    Args:
        strengths: Coefficients of the penalty; one network is trained for each, and one on `certified_loss`.
        radius: The attack's l-infinity radius, for pixels in [0, 1].
        epochs: Passes over the training data.
        dataset: The data set.
        data_dir: Where data sets are kept.
        model: One hidden layer of 256 units, or two convolutions of stride 2 and 100 dense units.
    """
    splits = data.load(dataset, data_dir)
    images, labels = data.as_tensors(splits.test)
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    rows: list[dict[str, Any]] = []
    compared = []
    for strength in strengths:
        torch.manual_seed(run.seed)
        net = build(model, splits.shape, len(splits.class_names))
        monitor = PathNormMonitor(
            certified_radius=radius, certified_effort=0, class_names=splits.class_names, summary=False
        )
        logger = TensorBoardLogger(run.output, name=f"penalty-{strength}", default_hp_metric=False)
        run.trainer(max_epochs=epochs, callbacks=[monitor], logger=logger).fit(
            Penalised(net, strength), *splits.loaders(128)
        )

        radii = certified_radii(net.eval(), images, labels)
        # The path bound lets pixels leave [0, 1], so the attack may too.
        attack = partial(projected_gradient_attack, net, images, labels, steps=20)
        shares = {
            "clean": net(images).argmax(1) == labels,
            "under attack": attack(radius).is_robust,
            "certified": radii > radius,
        }
        rows.append(
            {
                "penalty": strength,
                **{f"{name} (%)": percent(flags) for name, flags in shares.items()},
                "validation certified (%)": 100 * monitor.history[-1]["certified/accuracy"],
                "broken at own radius": int((~attack(radii).is_robust & (radii > 0)).sum()),
            }
        )
        compared.append(within_range(f"penalty {strength}", net, images, labels, radius))
        axes.plot(255 * radii.sort().values, torch.linspace(100, 0, len(radii)), label=f"penalty {strength}")
    if rows:
        axes.axvline(255 * radius, color="grey", linestyle=":")
        axes.set(
            xlabel="l-infinity radius, in 255ths", ylabel="certified test accuracy (%)", xlim=(0, 255 * 8 * radius)
        )
        axes.legend()
        figure.savefig(run.output / "certified.png")
        run.report("certified", rows)

    torch.manual_seed(run.seed)
    net = build(model, splits.shape, len(splits.class_names))
    trainer = run.trainer(max_epochs=epochs, logger=False, limit_val_batches=0)
    trainer.fit(Certified(net, radius), splits.loaders(128)[0])
    run.report("within_range", [*compared, within_range("certified_loss", net, images, labels, radius)])


if __name__ == "__main__":
    main(certify)
