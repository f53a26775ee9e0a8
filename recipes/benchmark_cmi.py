"""How fast is `class_cmi_bounds` beside a loop over scikit-learn, how much memory does it take, and is it linear?"""

import math
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.metrics import mutual_info_score
from torch import Tensor

from common import timing
from common.options import Count, RecipeError, Run, main
from lightning_bounds import class_cmi_bounds


def made_up(pairs: int, runs: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """A learner that guesses on a tenth of its training examples and on half of the others."""
    labels, masks = torch.randint(classes, (pairs, 2)), torch.randint(2, (runs, pairs))
    guesses = torch.rand(runs, pairs, 2) < torch.where(masks[..., None] == torch.arange(2), 0.1, 0.5)
    return torch.where(guesses, torch.randint(classes, guesses.shape), labels), labels, masks


def plain_loop(predictions: Tensor, labels: Tensor, masks: Tensor, classes: int) -> Tensor:
    """The three bounds. It visits only the classes that a pair holds, and computes no permuted baseline."""
    sums = np.zeros((3, classes))
    for predicted, true, bits in zip(predictions.transpose(0, 1).numpy(), labels.numpy(), masks.T.numpy(), strict=True):
        wrong = (predicted != true).astype(int)
        of_pair = [mutual_info_score(wrong @ [2, 1], bits), mutual_info_score(predicted @ [classes, 1], bits)]
        for label in set(true):
            terms = [mutual_info_score((wrong * (true == label)) @ [1, -1], bits), *of_pair]
            sums[:, label] += [math.sqrt(2 * term) for term in terms]
    return 2 * torch.from_numpy(sums) / labels.flatten().bincount(minlength=classes)


def peak_megabytes(function: Callable[[], object]) -> float:
    """The peak of NumPy's arrays plus that of torch's tensors."""
    tracemalloc.start()
    try:
        function()
        arrays = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return (arrays + timing.peak_bytes(function)) / 1e6


def benchmark_cmi(
    run: Run,
    pairs: Count = 25_000,
    runs: Count = 40,
    classes: Count = 100,
    loop_pairs: Count = 100,
    repeats: Count = 3,
    quick: bool = False,
) -> None:
    """What to time.

    Args:
        pairs: Pairs in the supersample. A quarter and four times as many are timed too.
        runs: Runs on it.
        classes: Classes.
        loop_pairs: The loop is timed on this many pairs, and scaled up.
        repeats: Back-to-back pairs of timings.
        quick: Tiny sizes instead.
    """
    if quick:
        pairs, runs, classes, loop_pairs, repeats = 400, 8, 5, 10, 1
    if runs < 2 or pairs < 4:
        raise RecipeError("At least 2 --runs and 4 --pairs are needed.")
    piece = made_up(loop_pairs, runs, classes)
    loop, fast = partial(plain_loop, *piece, classes), class_cmi_bounds(*piece, num_classes=classes)
    together = torch.stack([fast.delta_cmi_bound, fast.e_cmi_bound, fast.f_cmi_bound])
    torch.testing.assert_close(together, loop(), atol=1e-6, rtol=0, equal_nan=True)
    sizes = (pairs // 4, pairs, 4 * pairs)
    calls = {size: partial(class_cmi_bounds, *made_up(size, runs, classes)) for size in sizes}
    rows = [
        {
            "pairs": size,
            "seconds": min(timing.seconds(call) for _ in range(repeats)),
            "times faster": timing.ratio(loop, call, repeats) * size / loop_pairs,
            "relative time per pair": timing.ratio(call, calls[pairs], repeats) * pairs / size,
            "extra MB": peak_megabytes(call),
        }
        for size, call in calls.items()
    ]
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.loglog(sizes, [row["seconds"] * row["times faster"] for row in rows], "s-", label="loop, scaled from a slice")
    axes.loglog(sizes, [row["seconds"] for row in rows], "o-", label="class_cmi_bounds")
    axes.set(xlabel="pairs", ylabel="seconds", title=f"{runs} runs, {classes} classes")
    axes.legend()
    figure.savefig(run.output / "cmi.png")
    run.report("cmi", rows)


if __name__ == "__main__":
    main(benchmark_cmi)
