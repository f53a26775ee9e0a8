"""Pruning masks on a module in training, kept out of its checkpoints.

A saved module has its ordinary keys, with zeros for the pruned weights, so it loads without this package. A mask is
then recovered from those zeros and a short list of the zeros that were not pruned.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from lightning_bounds import torch_access
from lightning_bounds.graph.nodes import module_paths


def _places(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    return {
        f"{path}.{attribute}".lstrip("."): (module, attribute)
        for module, path in module_paths(model).items()
        for attribute, _ in module.named_parameters(recurse=False)
    }


def maskable(model: nn.Module) -> list[str]:
    """The parameters that are trained, and that no other module shares."""
    uses = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    weights = {name: getattr(*place) for name, place in _places(model).items()}
    return [name for name, weight in weights.items() if weight.requires_grad and uses[id(weight)] == 1]


def packed(masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Eight entries to a byte."""
    return {name: torch.from_numpy(np.packbits(mask.numpy())) for name, mask in masks.items()}


def _keeping_order(module: nn.Module, old: str, new: str, rename: Any) -> None:
    """torch's pruning moves a parameter to the end, and optimizers' saved state goes by position."""
    parameters = torch_access.parameter_table(module)
    order = [new if name == old else name for name in parameters]
    rename()
    for name in order:
        parameters[name] = parameters.pop(name)


def _save_plain(attribute: str, module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    state[prefix + attribute] = state.pop(f"{prefix}{attribute}_orig") * state.pop(f"{prefix}{attribute}_mask")


class Masks:
    def __init__(self) -> None:
        self._active: dict[str, tuple[nn.Module, str]] = {}
        self._kept_zeros: dict[str, Tensor] = {}
        self._hooks = ExitStack()

    def current(self) -> dict[str, Tensor]:
        return {name: getattr(module, f"{attribute}_mask").bool() for name, (module, attribute) in self._active.items()}

    def apply(self, model: nn.Module, masks: Mapping[str, Tensor]) -> None:
        places = _places(model)
        for name, mask in masks.items():
            if name not in self._active:
                module, attribute = self._active[name] = places[name]
                _keeping_order(module, attribute, f"{attribute}_orig", partial(prune.identity, module, attribute))
                self._hooks.enter_context(module.register_state_dict_post_hook(partial(_save_plain, attribute)))
            module, attribute = self._active[name]
            getattr(module, f"{attribute}_mask").copy_(mask)

    def apply_packed(self, model: nn.Module, masks: Mapping[str, Tensor]) -> None:
        places = {**_places(model), **self._active}
        for name, bits in masks.items():
            shape = getattr(*places[name]).shape
            self.apply(
                model, {name: torch.from_numpy(np.unpackbits(bits.cpu().numpy(), count=shape.numel())).view(shape)}
            )

    def kept_zeros(self) -> dict[str, Tensor]:
        """For each pruned tensor, the positions that are 0 without being masked."""
        for name, mask in self.current().items():
            module, attribute = self._active[name]
            self._kept_zeros[name] = (
                ((getattr(module, f"{attribute}_orig") == 0) & mask).flatten().nonzero().flatten().cpu()
            )
        return dict(self._kept_zeros)

    def expect(self, kept_zeros: Mapping[str, Tensor]) -> None:
        self._kept_zeros = dict(kept_zeros)

    def put_back(self, model: nn.Module) -> None:
        """Mask the zeros that an earlier `fit`, or the one that is being resumed, left."""
        places = _places(model)
        masks = {
            name: (getattr(*places[name]) != 0).contiguous() for name in self._kept_zeros.keys() - self._active.keys()
        }
        for name, mask in masks.items():
            mask.view(-1)[self._kept_zeros[name]] = True
        self.apply(model, dict(sorted(masks.items())))

    def load_weights(self, model: nn.Module, state: Mapping[str, Tensor]) -> None:
        """Load an unpruned state into the masked module."""
        with torch.no_grad():
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                if (source := state.get(name, state.get(name.removesuffix("_orig")))) is not None:
                    tensor.copy_(source)

    def make_permanent(self) -> None:
        self.kept_zeros()
        self._hooks.close()
        for module, attribute in self._active.values():
            _keeping_order(module, f"{attribute}_orig", attribute, partial(prune.remove, module, attribute))
        self._active.clear()
