"""A model's parameters, buffers and plain attributes by name, and running it on other ones."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_bounds import torch_access
from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.inputs import host_copy, tensors_in
from lightning_bounds.graph.nodes import module_paths

Weights = dict[str, Tensor]
Model = TypeVar("Model", bound=nn.Module)

# Set by Lightning, and never replaced. Without `_trainer`, a DataModule's transfer hooks would not run.
_FRAMEWORK = ("_trainer", "_fabric", "_compiler_ctx", "_current_")


def _slots(model: nn.Module) -> list[tuple[str, Tensor, Any, str]]:
    """Each parameter and buffer with its name, its table and its key there. Tied ones share their first name."""
    names: dict[int, str] = {}
    return [
        (names.setdefault(id(tensor), f"{path}.{key}".lstrip(".")), tensor, table, key)
        for module, path in module_paths(model).items()
        for table in (torch_access.parameter_table(module), torch_access.buffer_table(module))
        for key, tensor in table.items()
        if tensor is not None
    ]


def weights_of(model: nn.Module) -> Weights:
    """The parameters and buffers themselves, under names that `torch.compile` does not change."""
    return {name: tensor for name, tensor, _, _ in _slots(model)}


def attributes_of(model: nn.Module) -> dict[str, Any]:
    """Copies of the numbers, flags and tensors that the modules hold as plain attributes."""
    return {
        f"{path}.{key}": host_copy(value) if isinstance(value, Tensor) else value
        for module, path in module_paths(model).items()
        if not isinstance(module, Metric)
        for key, value in vars(module).items()
        if key != "training"
        and not key.startswith(_FRAMEWORK)
        and type(value) in (type(None), bool, int, float, Tensor)
    }


def _attribute_changes(model: nn.Module, attributes: Mapping[str, Any]) -> Iterator[tuple[Any, str, Any]]:
    """The table, key and new value of each plain attribute that `attributes` names."""
    device = next((tensor.device for tensor in model.parameters()), None)
    for module, path in module_paths(model).items():
        for key, own in vars(module).items():
            value = attributes.get(f"{path}.{key}", own)
            if value is not own and not key.startswith(_FRAMEWORK):
                if isinstance(value, Tensor):
                    value = value.to(own.device if isinstance(own, Tensor) else device, copy=True)
                    value = value.to(own.dtype) if isinstance(own, Tensor) and own.is_floating_point() else value
                yield vars(module), key, value


def require_same_layout(model: nn.Module, weights: Mapping[str, Tensor], owner: str) -> None:
    own = weights_of(model)
    reshaped = {n for n, t in own.items() if isinstance(t, nn.Parameter) and t.shape != weights.get(n, t).shape}
    if differing := sorted(own.keys() ^ weights.keys() | reshaped):
        raise CannotMeasureError(
            f"The model and {owner} differ in the names or shapes of {', '.join(differing[:6])}. Take the prior from "
            "the whole LightningModule, and prune, parametrize or grow the model before that, not after."
        )


@contextmanager
def substituted(model: nn.Module, weights: Mapping[str, Tensor], attributes: Mapping[str, Any]) -> Iterator[None]:
    """Temporarily give the model copies of `weights` and `attributes`. Its own tensors are never written to."""
    slots = _slots(model)
    copies = {name: weights[name].to(own.dtype).to(own.device, copy=True) for name, own, _, _ in slots}
    changes = [(table, key, copies[name]) for name, _, table, key in slots]
    changes += _attribute_changes(model, attributes)
    with ExitStack() as stack:
        for table, key, value in changes:
            stack.callback(table.__setitem__, key, table[key])
            table[key] = value
        yield


def copy_with(model: Model, weights: Mapping[str, Tensor], attributes: Mapping[str, Any]) -> Model:
    """A copy of the model in eval mode that holds `weights`, in their own dtype, and the plain `attributes`."""
    require_same_layout(model, weights, "the certified network")
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in tensors_in(vars(module)):
            if not value.is_leaf:  # Pruning and kept step outputs leave these, and `deepcopy` refuses them.
                memo[id(value)] = value.detach().clone()
    for name, own in weights_of(model).items():
        tensor = weights[name].to(own.device, copy=True)
        memo[id(own)] = nn.Parameter(tensor, own.requires_grad) if isinstance(own, nn.Parameter) else tensor
    twin = copy.deepcopy(model, memo)
    for table, key, value in list(_attribute_changes(twin, attributes)):
        table[key] = value
    for module in twin.modules():
        module.training = False  # As when it was certified. Overrides of `eval()` may change weights.
    return twin
