"""Lets one rank run a model that FSDP2 has sharded, whatever the other ranks are doing or failing at."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.engine.collectives import collectives
from lightning_bounds.graph.nodes import ModuleTensor, Node

Request = tuple[str, Any]


def sharded_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [] if fsdp is None else [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def prefetches(model: nn.Module) -> bool:
    """Whether a forward pass gathers other modules' weights on its own, which `WeightService` cannot foresee."""
    return any(map(torch_access.prefetches_forward, sharded_modules(model)))


class WeightService:
    """Gathers sharded weights on request.

    Gathering is a collective call, so a rank that needs weights first tells the others which. A rank that has finished
    its own work keeps answering such requests until a round comes in which nobody asks.
    """

    def __init__(self, model: nn.Module, gather: Callable[[Any], list[Any]]) -> None:
        self.modules = sharded_modules(model)
        self._model = model
        self._gather = gather
        self._running: list[int] = []
        self._shards: dict[tuple[nn.Module, str], Any] = {}

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Every rank enters this. Inside, each may run the model as often as it likes, but call no other collective."""
        if not self.modules:
            yield
            return
        self._reshard()
        self._shards = {
            (module, name): weight
            for module in self._model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if hasattr(weight, "full_tensor")
        }
        try:
            with ExitStack() as hooks:
                for module in self.modules:
                    # The backward pass prefetches by this list of past calls, so it must stay the same on all ranks.
                    calls = torch_access.forward_order(module)
                    hooks.callback(calls.__delitem__, slice(len(calls), None))
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
                yield
        finally:
            self._running.clear()
            while self._serve(None):
                pass
            self._reshard()

    def whole(self, stored: list[Node]) -> dict[Node, Tensor]:
        """These parameters and buffers in host memory, put together where they are sharded."""
        places = list(self._shards)
        weights = {}
        for node in stored:
            assert isinstance(node.function, ModuleTensor)
            place = node.function.owner, node.function.attribute
            if place in self._shards:
                request = "weight", places.index(place)
                weights[node] = self._serve(request)[request].cpu()
            else:
                weights[node] = node.function().detach().cpu()
        return weights

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._running.append(self.modules.index(module))
        self._serve(("module", self._running[-1]))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()

    def _serve(self, mine: Request | None) -> dict[Request, Any]:
        served = {}
        # The exchange is no part of the model, so whatever records the model's operators must not see it.
        with torch_access.without_dispatch_modes(), collectives(are_allowed=True):
            for kind, index in sorted(set(self._gather(mine)) - {None}):
                if kind == "weight":
                    served[kind, index] = list(self._shards.values())[index].detach().full_tensor()
                    continue
                served[kind, index] = module = self.modules[index]
                module.reshard()  # A rank that still held these weights would skip the collective.
                module.unshard()
                if index not in self._running:
                    module.reshard()
        return served

    def _reshard(self) -> None:
        for module in self.modules:
            module.reshard()
