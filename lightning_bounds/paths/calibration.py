"""Squared path sums that agree with the variances that BatchNorm has measured.

A unit's squared path sum is the variance that it would have if all its inputs were uncorrelated. Neighbouring pixels
and channels are not. A channel that averages them has far more variance than its sum says, BatchNorm divides by that
variance, and the channel's paths all but vanish from the path-norm, though it carries as much signal as any other.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.graph.nodes import evaluate
from lightning_bounds.graph.operators import named_arguments
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.domains.base import Reader
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.numbers.logarithms import in_logarithms
from lightning_bounds.program.steps import Affine


class _CalibratedSums(PathSums):
    """Squared path sums as logarithms. Shifts add no variance, so no path starts at one."""

    def affine(self, step: Affine, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Any:
        # A running variance only becomes an Affine step where it is in use.
        if (variance := named_arguments(step.origin).get("running_var")) is not None:
            positions = [0, *range(2, x.ndim)]
            mean = x.detach().logsumexp(positions, keepdim=True) - math.log(x.numel() / x.shape[1])
            measured = self.numbers.lift(evaluate([variance])[0].detach().view(mean.shape)) / 2
            x = x + (measured - mean.nan_to_num(neginf=0.0))
        return self.numbers.affine(x, scale, None)


def calibrated_output_sums(paths: CapturedPaths, magnitudes: Reader) -> Tensor:
    """The logarithms of the outputs' squared path sums, with each BatchNorm channel's set to its running variance.

    The factor that does so is a constant to the gradient. Call within `paths.computing()`.
    """
    paths.require_finite_weights()
    outputs = in_logarithms(paths.device, lambda numbers: paths.program.run(_CalibratedSums(numbers, magnitudes)), 2.0)
    return torch.cat([output.flatten() for output in outputs])
