"""What do the path quantities cost after capture, in forward passes of one example?"""

from typing import Any

import torch
import torchvision
from torch import nn

from common.options import Count, RecipeError, Run, main
from common.timing import DEVICE, peak_bytes, ratio, seconds
from lightning_bounds import PathGraph


def measure(name: str, repeats: int) -> dict[str, Any]:
    model = torchvision.models.get_model(name).eval().to(DEVICE)
    example = torch.randn(1, 3, 224, 224, device=DEVICE)
    forward = torch.no_grad()(lambda: model(example))
    graph = PathGraph(model, example)
    return {
        "model": name,
        "path-norm": ratio(graph.log10_norm, forward, repeats),
        "pruning scores": ratio(graph.magnitude_scores, forward, max(1, repeats // 4)),
        "Lipschitz bound": ratio(graph.log10_lipschitz_bound, forward, max(1, repeats // 10)),
        "norm's memory (weights)": peak_bytes(graph.log10_norm) / sum(weight.nbytes for weight in model.parameters()),
        "capture (s)": seconds(lambda: PathGraph(model, example)),
    }


def stack(depth: int) -> PathGraph:
    layers = (part for _ in range(depth) for part in (nn.Linear(256, 256), nn.ReLU()))
    return PathGraph(nn.Sequential(*layers).to(DEVICE), torch.zeros(1, 256, device=DEVICE))


def growth(depths: tuple[int, ...], repeats: int) -> list[dict[str, Any]]:
    """The time per layer, relative to the first depth's. It is 1 where time grows linearly."""
    first = stack(depths[0])
    return [
        {
            "layers": depth,
            "time per layer": ratio(stack(depth).log10_norm, first.log10_norm, repeats) * depths[0] / depth,
        }
        for depth in depths
    ]


def benchmark(
    run: Run,
    networks: tuple[str, ...] = ("resnet18", "resnet50", "vgg16", "densenet121", "resnet152"),
    depths: tuple[Count, ...] = (125, 250, 500, 1000),
    repeats: Count = 20,
) -> None:
    """What to time.

    Args:
        networks: Names of torchvision classifiers that have a path-norm.
        depths: Numbers of layers for a plain stack.
        repeats: Pairs of timings per model.
    """
    networks = tuple(map(str.lower, networks))
    if unknown := set(networks) - set(torchvision.models.list_models(torchvision.models)):
        raise RecipeError(f"torchvision has no classifier named {sorted(unknown)}. Try resnet18.")
    run.report("speed", [measure(name, repeats) for name in run.track(networks, "Timing")])
    run.report("depth", growth(depths, repeats))


if __name__ == "__main__":
    main(benchmark)
