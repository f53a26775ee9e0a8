"""What do the path quantities cost after capture, in forward passes of one example?"""

from typing import Any

import torch
import torchvision

from common.options import Count, Run, main
from common.timing import ratio, seconds
from lightning_bounds import PathGraph


def measure(name: str, repeats: int) -> dict[str, Any]:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = torchvision.models.get_model(name).eval().to(device)
    example = torch.randn(1, 3, 224, 224, device=device)
    forward = torch.no_grad()(lambda: model(example))
    graph = PathGraph(model, example)
    return {
        "model": name,
        "path-norm": ratio(graph.log10_norm, forward, repeats),
        "capture (s)": seconds(lambda: PathGraph(model, example)),
    }


def benchmark(run: Run, networks: tuple[str, ...] = ("resnet18", "resnet50"), repeats: Count = 30) -> None:
    """What to time.

    Args:
        networks: Names of torchvision classifiers.
        repeats: Pairs of timings per model.
    """
    run.report("speed", [measure(name, repeats) for name in run.track(networks, "Timing")])


if __name__ == "__main__":
    main(benchmark)
