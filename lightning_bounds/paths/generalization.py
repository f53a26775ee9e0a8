"""The path-norm generalization bounds, with the architecture's constants read from its graph."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import nn

from lightning_bounds.arguments import checked_number
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.layers import as_layer
from lightning_bounds.graph.nodes import Node
from lightning_bounds.paths.captured import LN_10, CapturedPaths
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.paths.logits import require_logits
from lightning_bounds.paths.margins import evaluate_examples, first_and_all
from lightning_bounds.paths.shapes import PerShape
from lightning_bounds.program.steps import Choice, Linear, Step


@dataclass(frozen=True)
class Architecture:
    """The constants of the bounds: D layers on the longest path, P = 1 with max-pooling, K its window, d_in, d_out."""

    depth: int
    pooling_kinds: int
    largest_window: int
    input_size: int
    output_size: int

    @classmethod
    def of(cls, paths: CapturedPaths) -> "Architecture":
        depths: dict[Step, int] = {}
        windows: dict[Node, int] = {}
        for step in paths.program.steps:
            is_layer = isinstance(step, Linear) and as_layer(step.origin) is not None
            depths[step] = max((depths[operand] for operand in step.operands), default=0) + is_layer
            if isinstance(step, Choice):  # One operator is one window, also a clamp between two tensors.
                windows[step.origin] = windows.get(step.origin, 1) + step.size - 1
        sizes = (
            sum(n.shape.numel() for n in ends) // paths.examples for ends in (paths.graph.sources, paths.graph.outputs)
        )
        return cls(max(depths.values()), int(bool(windows)), max(windows.values(), default=1), *sizes)

    def prefactor(self, examples: int, input_bound: float) -> float:
        """`4 max(1, B) C / sqrt(n)`, with `C^2 = D ln((3 + 2P) K) + ln((3 + 2P) / (1 + P) (d_in + 1) d_out)`."""
        kinds = 3 + 2 * self.pooling_kinds
        ends = kinds / (1 + self.pooling_kinds) * (self.input_size + 1) * self.output_size
        squared = self.depth * math.log(kinds * self.largest_window) + math.log(ends)
        return 4 * max(1.0, input_bound) * math.sqrt(squared / examples)


@dataclass(frozen=True)
class GeneralizationBounds:
    """The result of `generalization_bounds`. Diagnostics: the theorems fix the path-norm before seeing the data.

    The two values that divide by the margin are None if it is not positive.
    """

    log10_loss_gap: float
    log10_top1_error: float | None
    log10_l2_over_margin: float | None
    margin: float
    margin_error: float
    architecture: Architecture

    @property
    def loss_gap_is_vacuous(self) -> bool:
        """Whether it allows a gap as large as the cross-entropy of guessing."""
        return self.log10_loss_gap >= math.log10(math.log(max(2, self.architecture.output_size)))

    @property
    def top1_error_is_vacuous(self) -> bool:
        return self.log10_top1_error is None or self.log10_top1_error >= 0

    def __str__(self) -> str:
        def line(name: str, log10: float | None, is_vacuous: bool) -> str:
            if log10 is None:
                return f"{name}: no value, as the margin is not positive"
            return f"{name} <= 10^{log10:.2f}{': vacuous, it says nothing' if is_vacuous else ''}"

        lines = (
            line("cross-entropy gap", self.log10_loss_gap, self.loss_gap_is_vacuous),
            line("top-1 error", self.log10_top1_error, self.top1_error_is_vacuous),
        )
        return "\n".join([*lines, "Both are diagnostics, since the path-norm was chosen by training."])


def _with_path_norm(paths: CapturedPaths) -> CapturedPaths:
    paths.require(PathSums)
    require_logits(paths)
    return paths


def generalization_bounds(
    model: nn.Module, data: Iterable[Any], *, margin: float | None = None, input_bound: float | None = None
) -> GeneralizationBounds:
    """The two path-norm bounds on generalization, with the trained path-norm plugged in. Diagnostics.

    With `F = 4 max(1, B) C / sqrt(n)` from `Architecture.prefactor`, the cross-entropy gap is at most
    `F sqrt(2) ||Phi||_1`, and the top-1 error at most the share of margins up to gamma plus `2 F ||Phi||_1 / gamma`.
    If batches differ in an example's shape or in non-tensor arguments, in up to 100 ways, the path-norm and each
    constant are the largest among them.

    Args:
        model: A classifier that has a path-norm.
        data: The training set, which yields (inputs, targets) batches.
        margin: Gamma; by default the 10th percentile of the margins.
        input_bound: B, the largest absolute entry of an input; by default that of the data.

    Returns:
        Both bounds as log10, with the margin and constants that they used. Printing it says which are vacuous.

    >>> layer = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.ones_(layer.weight)
    >>> print(generalization_bounds(layer, [(torch.ones(4, 1), torch.ones(4))], margin=0.5))
    cross-entropy gap <= 10^0.68: vacuous, it says nothing
    top-1 error <= 10^1.13: vacuous, it says nothing
    Both are diagnostics, since the path-norm was chosen by training.
    """
    if margin is not None:
        margin = checked_number("margin", margin, above=0)
    if input_bound is not None:
        input_bound = checked_number("input_bound", input_bound)
    example_input, batches = first_and_all(data)
    network = Network(model)
    captures = PerShape(
        network, CapturedPaths(network, network.capture(example_input), to_logits=True), _with_path_norm
    )
    parts = (part for x, targets in batches for part in evaluate_examples(network, captures[x].graph, x, targets))
    margins, sizes = map(
        torch.cat, zip(*((p.leads.amin(1).cpu(), p.source_sizes.amax(1).cpu()) for p in parts), strict=True)
    )
    if input_bound is not None and not input_bound >= sizes.max():
        raise ValueError(f"`input_bound` is {input_bound!r}, but the data reach {sizes.max():.6g}.")
    constants = (astuple(Architecture.of(paths)) for paths in captures.results)
    architecture = Architecture(*map(max, zip(*constants, strict=True)))
    prefactor = architecture.prefactor(len(margins), float(sizes.max()) if input_bound is None else input_bound)
    log10_scale = math.log10(prefactor) + max(paths.log10_norm(1.0) for paths in captures.results)
    gamma = float(margins.quantile(0.1)) if margin is None else margin
    margin_error = float((margins <= gamma).double().mean())
    top1 = over_margin = None
    if gamma > 0:
        complexity = log10_scale + math.log10(2 / gamma)
        terms = torch.tensor(
            [complexity * LN_10, math.log(margin_error) if margin_error else -math.inf], dtype=torch.float64
        )
        top1 = float(terms.logsumexp(0)) / LN_10
        over_margin = max(paths.log10_norm(2.0) for paths in captures.results) - math.log10(gamma)
    return GeneralizationBounds(log10_scale + math.log10(2) / 2, top1, over_margin, gamma, margin_error, architecture)
