"""Path-norms and Lipschitz bounds of a model, for one use or for many."""

from typing import Any

from torch import Tensor, nn

from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments, map_leaves
from lightning_bounds.graph.staleness import Structure
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.scores import magnitude_scores


class PathGraph:
    """A model captured once, for repeated use. Every method reads the model's current weights.

    The model is taken in eval mode and is never changed. If its modules, masks, parametrizations or plain
    attributes change, it is captured again.

    Args:
        model: Any module.
        example_input: A batch (a tensor, or a tuple or dict of arguments). Results hold for examples of its shape
            and type, with its non-tensor arguments.
        to_logits: Leave out a final softmax, log-softmax or sigmoid.

    >>> import torch
    >>> layer = nn.Linear(10, 1, bias=False)
    >>> graph = PathGraph(layer, torch.zeros(1, 10))
    >>> _ = nn.init.constant_(layer.weight, -10.0)
    >>> round(graph.log10_norm(), 6)
    2.0
    """

    def __init__(self, model: nn.Module, example_input: Any, *, to_logits: bool = False) -> None:
        self._network = Network(model)
        self._to_logits = to_logits
        self._capture(example_input)

    def _capture(self, example_input: Any) -> None:
        graph = self._network.capture(example_input)
        self._captured = CapturedPaths(self._network, graph, to_logits=self._to_logits)
        self._structure = Structure(self._network.root)

    def current(self) -> CapturedPaths:
        """Capture the model again if it has changed.

        Returns: The up-to-date capture.
        """
        if self._structure.has_changed() or not self._captured.graph.assumptions_hold():
            self._capture(self._example_for_current_weights())
        return self._captured

    def _example_for_current_weights(self) -> Arguments:
        example = self._captured.graph.batch
        weight = next((p for p in self._network.root.parameters() if p.is_floating_point()), None)
        if weight is None:
            return example
        return map_leaves(lambda x: x.to(weight if x.is_floating_point() else weight.device), example)  # type: ignore[no-any-return]

    def log10_norm(self, q: float = 1.0, *, r: float | None = None) -> float:
        """The path-norm of the current weights.

        Args:
            q, r: As for `log10_path_norm`.
        Returns: log10 of the norm.
        """
        return self.current().log10_norm(q, r=r)

    def log10_lipschitz_bound(self, *, input_bound: float | None = None) -> float:
        """The Lipschitz bound of the current weights.

        Args:
            input_bound: As for the function `log10_lipschitz_bound`.
        Returns: log10 of the bound.
        """
        return self.current().log10_lipschitz_bound(input_bound)

    def magnitude_scores(self, *, q: float = 1.0, calibrated: bool = False) -> dict[str, Tensor]:
        """The pruning scores of the current weights.

        Args:
            q, calibrated: As for `path_magnitude_scores`.
        Returns: Scores by weight, as `path_magnitude_scores` gives them.
        """
        return magnitude_scores(self.current(), q=q, calibrated=calibrated)


def log10_path_norm(model: nn.Module, example_input: Any, *, q: float = 1.0, r: float | None = None) -> float:
    """log10 of the l_q norm of the vector that lists, for every path, the product of its weights.

    A path runs from an input or a bias to an output, with BatchNorm folded first. For q = 1 the norm is a bound,
    `||f(x) - f(x')||_1 <= norm * ||x - x'||_inf`, and otherwise a diagnostic.

    Args:
        model: A module made of supported operators.
        example_input: A batch. The result holds for examples of its shape and type, with its non-tensor arguments.
        q: The order of the norm, above 0.
        r: For the mixed norm: the l_r norm over the outputs of each one's l_q path-norm. It may be infinite.

    Returns:
        log10 of the norm for one example, which is -inf if every path is 0.

    Raises:
        UnsupportedModelError: with every operation that has no path-norm.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(10, 1, bias=False), nn.ReLU6(), nn.Linear(1, 1, bias=False))
    >>> _ = [nn.init.ones_(weight) for weight in model.parameters()]
    >>> round(10 ** log10_path_norm(model, torch.zeros(1, 10)), 6)
    10.0
    """
    return PathGraph(model, example_input).log10_norm(q, r=r)


def log10_lipschitz_bound(model: nn.Module, example_input: Any, *, input_bound: float | None = None) -> float:
    """log10 of an L with `||f(x) - f(x')||_1 <= L * ||x - x'||_inf`. A bound, and at most the l1 path-norm.

    `x` is the first floating-point input, or the first embedding of a model on tokens; other inputs stay fixed.
    Products, softmax, attention and normalisation by the input's own statistics need `input_bound`.

    Args:
        model: A module made of supported operators.
        example_input: A batch. The result holds for examples of its shape and type, with its non-tensor arguments.
        input_bound: The largest absolute entry of any input that the bound covers, for models that need one.

    Returns:
        log10 L, for one example.

    Raises:
        UnsupportedModelError: with every operation that cannot be bounded.

    >>> import torch
    >>> model = nn.Sequential(nn.MaxPool1d(4), nn.Linear(1, 1))
    >>> _ = nn.init.constant_(model[1].weight, 100.0)
    >>> round(log10_lipschitz_bound(model, torch.zeros(1, 1, 4)), 6)
    2.0
    """
    return PathGraph(model, example_input).log10_lipschitz_bound(input_bound=input_bound)


def path_magnitude_scores(
    model: nn.Module, example_input: Any, *, q: float = 1.0, calibrated: bool = False
) -> dict[str, Tensor]:
    """For each weight of a linear layer or convolution, the share of the l1 path-norm that runs through it.

    Scores are `abs(w) * d||Phi||_1 / d abs(w)`, all divided by `||Phi||_1` to stay in range. Rescaling neurons leaves
    them unchanged. They give a bound: removing a set of weights moves the outputs, in eval mode, by at most
    `max(||x||_inf, 1) * ||Phi||_1` times the sum of their scores. A layer that computes its weight itself, as with
    weight standardisation, has none, and neither has a weight that is also used outside its layer.

    With `q=2` a score is the weight's share of the squared l2 path-norm. Rescaling leaves that unchanged too, and it
    prunes better, but it is a diagnostic and bounds nothing. `calibrated=True` prunes better still on networks with
    BatchNorm. It counts only the paths from the input, and scales those into each BatchNorm channel so that their
    squares add up to its running variance, on average over its positions.

    Args:
        model: A module that has a path-norm.
        example_input: A batch. The result holds for examples of its shape and type, with its non-tensor arguments.
        q: The order of the path-norm, at least 1.
        calibrated: Match the squared path sums to BatchNorm's running variances. It needs `q=2`.

    Returns:
        Scores in the shape of each weight, keyed `<module>.weight`, also after pruning.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(2, 1, bias=False))
    >>> model[0].weight.data = torch.tensor([[1.0, -3.0]])
    >>> path_magnitude_scores(model, torch.zeros(1, 2))["0.weight"].round(decimals=6).tolist()
    [[0.25, 0.75]]
    """
    return PathGraph(model, example_input).magnitude_scores(q=q, calibrated=calibrated)
