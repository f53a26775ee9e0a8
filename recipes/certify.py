"""How much of the test set can be certified against l-infinity attacks, with and without the path-norm penalty?"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from matplotlib.figure import Figure
from torch import Tensor, nn

from common import data, models
from common.options import Count, Run, main
from lightning_bounds import PathNormMonitor, certified_radii, path_norm_penalty, projected_gradient_attack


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


def certify(
    run: Run,
    strengths: tuple[float, ...] = (0.0, 0.1, 0.2),
    radius: float = 2 / 255,
    epochs: Count = 20,
    dataset: data.DatasetName = "fashion-mnist",
    data_dir: Path = Path("data"),
) -> None:
    """What to train and certify.

    Args:
        strengths: Coefficients of the penalty; one network is trained for each.
        radius: The attack's l-infinity radius, for pixels in [0, 1].
        epochs: Passes over the training data.
        dataset: The data set.
        data_dir: Where data sets are kept.
    """
    splits = data.load(dataset, data_dir)
    images, labels = data.as_tensors(splits.test)
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    rows: list[dict[str, Any]] = []
    for strength in strengths:
        torch.manual_seed(run.seed)
        classes = len(splits.class_names)
        net = nn.Sequential(nn.Flatten(), nn.Linear(splits.shape.numel(), 256), nn.ReLU(), nn.Linear(256, classes))
        monitor = PathNormMonitor(certified_radius=radius, class_names=splits.class_names, summary=False)
        logger = TensorBoardLogger(run.output, name=f"penalty-{strength}", default_hp_metric=False)
        run.trainer(max_epochs=epochs, callbacks=[monitor], logger=logger).fit(
            Penalised(net, strength), *splits.loaders(128)
        )

        radii = certified_radii(net.eval(), images, labels)
        # The certificate lets pixels leave [0, 1], so the attack may too.
        attack = partial(projected_gradient_attack, net, images, labels, steps=20)
        shares = {
            "clean": net(images).argmax(1) == labels,
            "under attack": attack(radius).is_robust,
            "certified": radii > radius,
        }
        rows.append(
            {
                "penalty": strength,
                **{f"{name} (%)": 100 * float(flags.double().mean()) for name, flags in shares.items()},
                "validation certified (%)": 100 * monitor.history[-1]["certified/accuracy"],
                "broken at own radius": int((~attack(radii).is_robust & (radii > 0)).sum()),
            }
        )
        axes.plot(255 * radii.sort().values, torch.linspace(100, 0, len(radii)), label=f"penalty {strength}")
    axes.axvline(255 * radius, color="grey", linestyle=":")
    axes.set(xlabel="l-infinity radius, in 255ths", ylabel="certified test accuracy (%)", xlim=(0, 255 * 8 * radius))
    axes.legend()
    figure.savefig(run.output / "certified.png")
    run.report("certified", rows)


if __name__ == "__main__":
    main(certify)
