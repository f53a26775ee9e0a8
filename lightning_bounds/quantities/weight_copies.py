"""Moves a model's weights between its device and the host, in few transfers that each need little memory."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lightning_bounds.graph.capture import Graph
from lightning_bounds.graph.nodes import Node
from lightning_bounds.isolation.devices import HOST, is_host, moved_together

# One transfer carries this share of all the bytes, or a single larger tensor.
_SHARE_PER_TRANSFER = 1 / 8


def _transfers(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names in each transfer. Biases and statistics go first, so that they do not split up the matrices."""
    limit = _SHARE_PER_TRANSFER * sum(tensor.nbytes for tensor in tensors.values())
    transfers, size = [[name for name, tensor in tensors.items() if tensor.ndim < 2]], torch.inf
    for name, tensor in tensors.items():
        if tensor.ndim >= 2:
            if size + tensor.nbytes > limit:
                transfers.append([])
                size = 0
            transfers[-1].append(name)
            size += tensor.nbytes
    return transfers


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors in host memory. Those that are there already are not copied."""
    found = {name: tensor.detach().cpu() for name, tensor in tensors.items() if tensor.layout != torch.strided}
    with torch.inference_mode(False):
        for names in _transfers({name: tensor for name, tensor in tensors.items() if name not in found}):
            found.update(zip(names, moved_together([tensors[name] for name in names], HOST), strict=True))
    return {name: found[name] for name in tensors}


def kept(values: Mapping[str, Tensor], originals: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The result of `on_host(originals)`, made safe from later training steps."""
    with torch.inference_mode(False):
        return {name: value.clone() if is_host(originals[name].device) else value for name, value in values.items()}


class OnDevice(Mapping[Node, Tensor]):
    """Host copies of a graph's stored tensors, each on its original's device only around the time of its use."""

    def __init__(self, graph: Graph, copies: Mapping[str, Tensor]) -> None:
        self._names = {node: name for name, node in graph.stored.items() if name in copies}
        self._devices = {name: node.function().device for node, name in self._names.items()}
        self._copies = {name: copies[name] for name in self._devices}
        transfers = _transfers({name: copy for name, copy in self._copies.items() if copy.layout == torch.strided})
        self._companions = {name: names for names in transfers for name in names}
        self._vectors: dict[str, Tensor] = {}
        self._matrices: dict[str, Tensor] = {}

    def __getitem__(self, node: Node) -> Tensor:
        name = self._names[node]
        loaded = self._vectors if self._copies[name].ndim < 2 else self._matrices
        if name not in loaded:
            loaded.clear()
            device = self._devices[name]
            names = [other for other in self._companions.get(name, [name]) if self._devices[other] == device]
            loaded.update(zip(names, moved_together([self._copies[n] for n in names], device), strict=True))
        return loaded[name]

    def __contains__(self, node: object) -> bool:
        return node in self._names

    def __iter__(self) -> Iterator[Node]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
