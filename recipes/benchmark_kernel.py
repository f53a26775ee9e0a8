"""How much faster and smaller is the blocked ReLU kernel than the same formula on whole matrices?"""

import math
from functools import partial

import torch
from torch import Tensor

from common.options import Count, Run, main
from common.timing import peak_bytes, ratio
from lightning_bounds import nngp_kernel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WEIGHT_VARIANCE, BIAS_VARIANCE = 1.9, 0.1


def on_whole_matrices(x1: Tensor, x2: Tensor, depth: int) -> Tensor:
    kernel = BIAS_VARIANCE + WEIGHT_VARIANCE * x1 @ x2.T / x1.shape[1]
    q1, q2 = (BIAS_VARIANCE + WEIGHT_VARIANCE * x.square().mean(1) for x in (x1, x2))
    for _ in range(depth):
        scale = torch.outer(q1.sqrt(), q2.sqrt())
        angle = (kernel / scale).clamp(-1, 1).acos()
        kernel = BIAS_VARIANCE + WEIGHT_VARIANCE / (2 * math.pi) * (scale * angle.sin() + (math.pi - angle) * kernel)
        q1, q2 = (BIAS_VARIANCE + WEIGHT_VARIANCE / 2 * q for q in (q1, q2))
    return kernel


def benchmark(
    run: Run,
    examples: Count = 5000,
    depth: Count = 20,
    double: bool = False,
    two_sets: bool = False,
    repeats: Count = 2,
    quick: bool = False,
) -> None:
    """What to time. The examples have 784 Gaussian features.

    Args:
        examples: Rows and columns of the kernel.
        depth: Hidden layers.
        double: Use float64 in place of float32.
        two_sets: Take the kernel between two different sets of examples, which is not symmetric.
        repeats: Pairs of timings.
        quick: A small kernel.
    """
    if quick:
        examples, depth, repeats = 100, 3, 1
    x1, x2 = torch.randn(2, examples, 784, dtype=torch.float64 if double else torch.float32, device=DEVICE)
    x2 = x2 if two_sets else x1
    variances = {"weight_variance": WEIGHT_VARIANCE, "bias_variance": BIAS_VARIANCE}
    blocked = partial(nngp_kernel, x1, x2, depth=depth, activation="relu", **variances)
    result_bytes, sample = examples**2 * x1.itemsize, slice(None, None, 10)
    few = min(depth, 2)  # Profiling is slow, and a further layer adds only a few numbers per example.
    row = {
        "speed-up": ratio(partial(on_whole_matrices, x1, x2, depth), blocked, repeats),
        "memory (results)": peak_bytes(partial(blocked, depth=few)) / result_bytes,
        "whole matrices' memory": peak_bytes(partial(on_whole_matrices, x1, x2, few)) / result_bytes,
        "relative difference": float((blocked()[sample] / on_whole_matrices(x1[sample], x2, depth) - 1).abs().max()),
    }
    run.report("kernel", [row])


if __name__ == "__main__":
    main(benchmark)
