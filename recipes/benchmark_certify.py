"""How many examples does each method of `certify` prove, how fast, and how tight is the local Lipschitz bound?"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from common import data, models
from common.options import Count, Run, main
from lightning_bounds import certify, log10_local_lipschitz_bound
from lightning_bounds.graph.capture import Network
from lightning_bounds.local.examples import Examples
from lightning_bounds.local.slopes import local_slopes
from lightning_bounds.local.verifier import Method
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.robustness.threat import Threat

Name = Literal["mlp2", "mlp4", "cnn"]
PIXELS = (0, 1)
EPOCHS = {"mlp2": 20, "mlp4": 8, "cnn": 2}
# auto_LiRPA holds a whole batch's coefficients at once.
PEER_BATCH = {"mlp2": 1000, "mlp4": 20, "cnn": 10}


def build(name: Name, shape: torch.Size, classes: int) -> nn.Sequential:
    if name == "cnn":
        blocks = [
            (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
            for a, b in ((shape[0], 4), (4, 8))
        ]
        head = nn.Linear(8 * (shape[1] // 4) * (shape[2] // 4), 64), nn.ReLU(), nn.Linear(64, classes)
        return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), *head)
    widths = [shape.numel(), *[256] * (1 if name == "mlp2" else 3)]
    hidden = [layer for width in widths[:-1] for layer in (nn.Linear(width, 256), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, classes))


def by_peer(net: nn.Sequential, images: Tensor, labels: Tensor, radius: float, batch: int) -> Callable[[], Tensor]:
    """auto_LiRPA's CROWN, with its graph built beforehand, and on flat inputs for an MLP, which is much faster."""
    peer = import_module("auto_LiRPA")
    if isinstance(net[0], nn.Flatten):
        net, images = net[1:], images.flatten(1)
    bounded, rows = peer.BoundedModule(net, images[:1]), torch.eye(net(images[:1]).shape[1])

    @torch.no_grad()
    def certified(x: Tensor, y: Tensor) -> Any:
        margins = (rows[y, None] - rows)[rows[y] == 0].view(len(y), -1, len(rows))
        box = peer.PerturbationLpNorm(x_L=(x - radius).clamp(*PIXELS), x_U=(x + radius).clamp(*PIXELS))
        lower, _ = bounded.compute_bounds((peer.BoundedTensor(x, box),), C=margins, method="CROWN", bound_upper=False)
        return (lower > 0).all(1)

    return lambda: torch.cat(list(map(certified, images.split(batch), labels.split(batch))))


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result and its CPU seconds. A short call is repeated for a second, and gives the median."""
    seconds: list[float] = []
    while sum(seconds) < 1 and len(seconds) < 9:
        start = time.process_time()
        result = function()
        seconds.append(time.process_time() - start)
    return result, statistics.median(seconds)


def looseness(net: nn.Module, images: Tensor, radius: float) -> float:
    """The median of the local Lipschitz bound over the steepest slope that is found in the same ball."""
    network = Network(net)
    paths, inputs = CapturedPaths(network, network.capture(images)), network.arguments(images)
    examples = Examples.checked(paths, inputs, radius, Threat("linf", PIXELS, None, None))
    slopes = local_slopes(network.trace(inputs), paths.graph, examples, restarts=4)
    return float(10 ** (log10_local_lipschitz_bound(net, images, radius, input_range=PIXELS) - slopes).median())


def benchmark_certify(
    run: Run,
    networks: tuple[Name, ...] = ("mlp2", "mlp4", "cnn"),
    methods: tuple[Method, ...] = ("intervals", "linear", "splitting"),
    radius: float = 2 / 255,
    examples: Count = 1000,
    weights: Path | None = None,
    data_dir: Path = Path("data"),
    quick: bool = False,
) -> None:
    """What to certify. auto_LiRPA's CROWN runs beside `certify` if that package can be imported.

    Args:
        networks: MLPs with two and four linear layers, and a CNN with two max-pools.
        methods: The methods of `certify`.
        radius: The l-infinity radius, for pixels in [0, 1].
        examples: How many of the first test images; the CNN gets a fifth of them.
        weights: A folder with each network's `state_dict` as `<name>.pt`. By default they are trained here.
        data_dir: Where data sets are kept.
        quick: One MLP on the digits, to try the benchmark.
    """
    splits = data.load("digits" if quick else "fashion-mnist", data_dir)
    test, ratios = data.as_tensors(splits.test), []
    rows: list[dict[str, Any]] = []
    for name in ("mlp2",) if quick else networks:
        net = build(name, splits.shape, len(splits.class_names))
        if weights is None:
            trainer = run.trainer(max_epochs=2 if quick else EPOCHS[name], limit_val_batches=0)
            trainer.fit(models.Classifier(net), splits.loaders(128)[0])
        else:
            net.load_state_dict(torch.load(weights / f"{name}.pt", "cpu", weights_only=True))
        images, labels = (
            part[: 20 if quick else max(1, examples // 5) if name == "cnn" else examples] for part in test
        )
        ours = partial(certify, net.cpu().eval(), radius=radius, input_range=PIXELS)
        ours(images[:8], labels[:8])  # The first call also pays for imports.
        for method in methods:
            result, seconds = timed(partial(ours, images, labels, method=method))
            counts = {"certified": int(result.is_certified.sum()), "not broken": int((~result.is_broken).sum())}
            rows.append({"network": name, "method": method, **counts, "CPU ms each": 1000 * seconds / len(labels)})
        if util.find_spec("auto_LiRPA"):
            by_peer(net, images[:2], labels[:2], radius, 2)()
            flags, seconds = timed(by_peer(net, images, labels, radius, PEER_BATCH[name]))
            peer = {"method": "auto_LiRPA", "certified": int(flags.sum()), "not broken": ""}
            rows.append({"network": name, **peer, "CPU ms each": 1000 * seconds / len(labels)})
        ratios.append({"network": name, "bound over slope, median": looseness(net, images[:50], radius)})
    run.report("certified", rows)
    run.report("local_lipschitz", ratios)


if __name__ == "__main__":
    main(benchmark_certify)
