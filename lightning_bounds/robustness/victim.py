"""A classifier's logits on one batch, as a differentiable function of its first floating-point input."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_bounds.errors import CannotMeasureError, users_code
from lightning_bounds.graph.inputs import Arguments, cloned, example_count, map_leaves, tensors_in
from lightning_bounds.isolation.devices import differentiable_kernels
from lightning_bounds.targets.labels import class_logits


@contextmanager
def differentiating(model: nn.Module) -> Iterator[None]:
    """Allow gradients with respect to the inputs of a model in eval mode."""
    has_recurrence = any(isinstance(module, nn.RNNBase) for module in model.modules())
    with differentiable_kernels(has_recurrence=has_recurrence), ExitStack() as stack:
        # A training step around the attack must not find, in autocast's cache, weights that the attack has cast.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


class _LastActivation(TorchFunctionMode):
    """Remembers what went into the last softmax or sigmoid, and what came out, after any logarithm."""

    def __init__(self) -> None:
        super().__init__()
        self._logits: Tensor | None = None
        self._result: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd refuses the tables that a model has cached during a validation in inference mode.
        args = [a.clone() if isinstance(a, Tensor) and a.is_inference() else a for a in args]
        name, x = getattr(func, "__name__", ""), args[0] if args else (kwargs or {}).get("input")
        before = x.clone() if name == "sigmoid_" and x is not None else x
        result = func(*args, **(kwargs or {}))
        if name in ("softmax", "special_softmax", "sigmoid", "sigmoid_", "special_expit"):
            self._logits, self._result = before, result
        elif name in ("log", "log_") and x is self._result:
            self._result = result
        return result

    def logits_behind(self, scores: Tensor) -> Tensor | None:
        if self._logits is None or self._result is None or self._result.numel() != scores.numel():
            return None
        is_final = torch.equal(self._result.to(scores).flatten(), scores.flatten())
        return self._logits.reshape(scores.shape) if is_final else None


class Victim:
    """The classifier under attack. `are_probabilities` matters only if no softmax or sigmoid gave its scores."""

    def __init__(self, function: Callable[..., Any], inputs: Arguments, *, are_probabilities: bool = False) -> None:
        self._function, self._are_probabilities = function, are_probabilities
        self._inputs = cloned(inputs)
        source = next((tensor for tensor in tensors_in(self._inputs) if tensor.is_floating_point()), None)
        if source is None or source.ndim == 0 or len(source) != example_count(inputs):
            raise CannotMeasureError(
                "The attack needs a floating-point input with one row per example, and tokens or integer pixels "
                "cannot move. Attack the part of the model behind the embedding or conversion; a monitor takes its "
                "name as `submodule=`."
            )
        self.source = source

    def logits(self, points: Tensor, rows: Tensor) -> Tensor:
        """Logits (examples, classes) for these `rows` of the batch, with `points` in the place of their inputs."""
        if len(rows) == 1:  # `squeeze()` drops the batch dimension of a single example, which breaks many models.
            return self.logits(torch.cat([points, points]), rows.repeat(2))[:1]

        def pick(tensor: Tensor) -> Tensor:
            if tensor is self.source:
                return points.clone()  # The model may write into its input.
            return tensor[rows.to(tensor.device)] if tensor.shape[:1] == self.source.shape[:1] else tensor.clone()

        arguments = map_leaves(pick, self._inputs)
        with _LastActivation() as activation, users_code("The model"):
            scores = arguments.passed_to(self._function)
        if not isinstance(scores, Tensor):
            raise CannotMeasureError(
                f"The model returned a {type(scores).__name__}, not one tensor of scores. Pass a function that picks "
                "them; a monitor takes it as `output_fn=`."
            )
        logits = activation.logits_behind(scores)
        are_probabilities = self._are_probabilities and logits is None
        scores = scores if logits is None else logits
        class_logits(scores, len(rows), are_probabilities=are_probabilities)  # Refuses bad shapes and NaN.
        table: Tensor = scores.reshape(len(rows), -1).to(torch.promote_types(scores.dtype, torch.float32))
        if table.shape[1] == 1:
            table = torch.cat([1 - table if are_probabilities else torch.zeros_like(table), table], dim=1)
        return table.clamp(min=torch.finfo(table.dtype).tiny).log() if are_probabilities else table
