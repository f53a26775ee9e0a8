"""Do sparse, low-rank and orthogonal networks approach the same Gaussian process as they widen?"""

import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor
from torch.nn import functional

from common import data
from common.options import Count, Run, main
from lightning_bounds import convolutional_nngp_kernel, edge_of_chaos, init, nngp_kernel

BIAS_VARIANCE = 0.05
EXAMPLES = 6
OUTPUTS = 256  # The same at every width, or the distances would fall through sampling alone.
FLOOR = "the process itself"
DEPTHS = {"dense": 3, "convolutional": 2}
MEASURES = ("kernel error", "distance from Gaussian")


def low_rank_(tensor: Tensor, *, weight_variance: float) -> Tensor:
    return init.low_rank_(tensor, max(1, min(tensor.flatten(1).shape) // 4), weight_variance=weight_variance)


def cauchy_(tensor: Tensor, *, weight_variance: float) -> Tensor:
    """The control. Sums of Cauchy variables stay Cauchy, and this scale keeps them of one size at every width."""
    return tensor.cauchy_(sigma=weight_variance**0.5 / tensor[0].numel())


ENSEMBLES: dict[str, Callable[..., Tensor]] = {
    "Gaussian": init.normal_,
    "uniform": init.uniform_,
    "orthogonal": init.orthogonal_,
    "low rank (1/4)": low_rank_,
    "block sparse (1/4)": partial(init.block_sparse_, density=0.25),
    "Cauchy (control)": cauchy_,
}


def random_outputs(images: Tensor, kind: str, width: int, draw: Callable[..., Tensor], variance: float) -> Tensor:
    """One tanh network's outputs for each image. Its first layer is Gaussian."""
    x = images
    for layer in range(DEPTHS[kind] + 1):
        is_dense = kind == "dense" or layer == DEPTHS[kind]
        x = x.flatten(1) if is_dense else x
        units = width if layer < DEPTHS[kind] else OUTPUTS
        weight = torch.empty(units, x.shape[1], *(() if is_dense else (3, 3)))
        (draw if layer else init.normal_)(weight, weight_variance=variance)
        apply: Any = functional.linear if is_dense else partial(functional.conv2d, stride=2, padding=1)
        x = apply(x.tanh() if layer else x, weight, BIAS_VARIANCE**0.5 * torch.randn(units))
    return x


def distances(outputs: list[Tensor], kernel: Tensor) -> dict[str, float]:
    """The median relative error of one network's output covariance, and the Kolmogorov distance of one output's law."""
    errors = [float((y @ y.T / y.shape[1] - kernel).norm() / kernel.norm()) for y in outputs]
    standardised = torch.cat([y[0] for y in outputs]) / kernel[0, 0].sqrt()
    values = statistics.median(errors), float(stats.kstest(standardised.numpy(), "norm").statistic)
    return dict(zip(MEASURES, values, strict=True))


def plot(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 7), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey="row")
    for measure, pair in zip(MEASURES, panels, strict=True):
        for kind, axes in zip(DEPTHS, pair, strict=True):
            for name, marker in zip(ENSEMBLES, "os^vDx", strict=True):
                points = [(r["width"], r[measure]) for r in rows if (r["network"], r["ensemble"]) == (kind, name)]
                axes.loglog(*zip(*points, strict=True), marker=marker, label=name)
            (floor,) = (r[measure] for r in rows if (r["network"], r["ensemble"]) == (kind, FLOOR))
            axes.axhline(floor, color="grey", linestyle=":", label=f"{FLOOR} (sampling error)")
            axes.set(title=kind, xlabel="width, or channels", ylabel=measure)
            axes.label_outer()
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def converge(
    run: Run, widths: tuple[Count, ...] = (8, 16, 32, 64, 128, 256), draws: Count = 100, quick: bool = False
) -> None:
    """Which networks to draw. Their inputs are six standardised 8x8 digits.

    Args:
        widths: Units, or channels, of every hidden layer.
        draws: Networks for each ensemble and width.
        quick: Two small widths and a few draws.
    """
    if quick:
        widths, draws = (4, 64), 15
    images = data.as_tensors(data.load("digits").train)[0][:EXAMPLES]
    images = functional.layer_norm(images, images.shape[1:])
    variance = edge_of_chaos("tanh", BIAS_VARIANCE).weight_variance
    limit: dict[str, Any] = {"activation": "tanh", "weight_variance": variance, "bias_variance": BIAS_VARIANCE}
    kernels = {
        "dense": nngp_kernel(images, images, depth=DEPTHS["dense"], **limit),
        "convolutional": convolutional_nngp_kernel(images, images, depth=DEPTHS["convolutional"], stride=2, **limit),
    }
    rows = []
    for kind, name, width in run.track([(k, n, w) for k in kernels for n in ENSEMBLES for w in widths], "Drawing"):
        outputs = [random_outputs(images, kind, width, ENSEMBLES[name], variance) for _ in range(draws)]
        rows.append({"network": kind, "ensemble": name, "width": width, **distances(outputs, kernels[kind])})
    for kind, kernel in kernels.items():
        outputs = list(torch.linalg.cholesky(kernel) @ torch.randn(draws, EXAMPLES, OUTPUTS))
        rows.append({"network": kind, "ensemble": FLOOR, "width": math.inf, **distances(outputs, kernel)})
    plot(rows).savefig(run.output / "convergence.png")
    run.report("convergence", rows)


if __name__ == "__main__":
    main(converge)
