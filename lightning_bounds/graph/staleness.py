"""Notices when a model's structure has changed since its capture."""

from typing import Any

from torch import nn

_PLAIN = (bool, int, float, str, tuple, type(None))
_INTERNALS = frozenset(vars(nn.Module()))


def _plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_plain, value))
    if isinstance(value, dict):
        return all(map(_plain, value.values()))
    return isinstance(value, _PLAIN) or (callable(value) and not isinstance(value, nn.Module))


class Structure:
    """A model's modules, hooks, tensor shapes and plain settings: all that a capture depends on but the weights."""

    def __init__(self, model: nn.Module) -> None:
        self._watched = [
            (module, [name for name, value in vars(module).items() if name not in _INTERNALS and _plain(value)])
            for module in model.modules()
        ]
        self._original = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._original

    def _read(self) -> list[Any]:
        state: list[Any] = []
        for module, names in self._watched:
            attributes = vars(module)
            state += (type(module), len(attributes), *module._modules.values())
            state += (*module._forward_pre_hooks, *module._forward_hooks, *module._parameters, *module._buffers)
            for name in names:
                value = attributes.get(name)
                state.append(repr(value) if isinstance(value, list | dict) else value)
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    state += (tensor.shape, tensor.dtype, tensor.device)
        return state
