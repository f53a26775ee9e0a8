"""What do the correlations of all layers and pairs cost, in training steps and in memory?"""

from typing import Any, Literal

import torch
import torchvision
from torch import nn

from common.options import Count, RecipeError, Run, main
from common.timing import DEVICE, peak_bytes, ratio
from lightning_bounds import layer_correlations

TARGET_STEPS, TARGET_MEGABYTES = 0.5, 200


def speed(name: str, batch_size: int, image_size: int, repeats: int) -> dict[str, Any]:
    """The time includes capturing the model, which a monitor does at each measurement."""
    model = torchvision.models.get_model(name).to(DEVICE)
    images = torch.randn(batch_size, 3, image_size, image_size, device=DEVICE)
    labels = torch.zeros(batch_size, dtype=torch.long, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    pairs: list[int] = []

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def correlate() -> None:
        pairs.append(len(layer_correlations(model, images).pearson))

    steps = ratio(correlate, step, repeats)
    return {"model": name, "pairs": pairs[0], "training steps": steps, "target": TARGET_STEPS}


def memory(widths: tuple[int, ...]) -> dict[str, Any]:
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:])).to(DEVICE)
    peak = peak_bytes(lambda: layer_correlations(model, torch.zeros(1, widths[0], device=DEVICE)))
    return {
        "widths": "-".join(map(str, widths)),
        "weights (MB)": sum(weight.nbytes for weight in model.parameters()) / 1e6,
        "extra (MB)": peak / 1e6,
        "target": TARGET_MEGABYTES,
    }


def benchmark(
    run: Run,
    network: str = "resnet50",
    batch_size: Count = 16,
    units: Count = 16_384,
    classes: Count = 50_000,
    repeats: Count = 3,
    parts: tuple[Literal["speed", "memory"], ...] = ("speed", "memory"),
    quick: bool = False,
) -> None:
    """What to measure.

    Args:
        network: The torchvision classifier to time.
        batch_size: Images of 3x224x224 in a training step.
        units: The inputs and units of the wide layer.
        classes: The classes of the large head, which reads 2,048 features.
        repeats: Pairs of timings.
        parts: Which of the two tables to make.
        quick: Use tiny sizes, which say nothing about the targets.
    """
    if (network := network.lower()) not in torchvision.models.list_models(torchvision.models):
        raise RecipeError(f"torchvision has no classifier named {network!r}. Try resnet50.")
    if "speed" in parts:
        run.report("speed", [speed("squeezenet1_1", 2, 32, 1) if quick else speed(network, batch_size, 224, repeats)])
    if "memory" in parts:
        stacks = [(8, 64, 64, 4), (8, 16, 200)] if quick else [(512, units, units, 10), (512, 2048, classes)]
        run.report("memory", [memory(widths) for widths in run.track(stacks, "Measuring memory")])


if __name__ == "__main__":
    main(benchmark)
