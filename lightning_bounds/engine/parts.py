"""Names a part of a model that can be bounded, where the whole cannot. The part is tried before it is named."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import nn

from lightning_bounds.discovery.call import ModelCall
from lightning_bounds.discovery.submodule import network_of_part
from lightning_bounds.errors import CannotMeasureError, UnsupportedModelError, UnsupportedOperation
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.nodes import module_paths
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.domains.sensitivity import BoxSensitivities

# Each trial captures a part, so only the largest few are tried, and only once for a network.
MAX_TRIALS = 8
_ADVICE: WeakKeyDictionary[Network, str] = WeakKeyDictionary()


def _largest_boundable_part(call: ModelCall, obstacles: Iterable[UnsupportedOperation]) -> str | None:
    paths, blocked = module_paths(call.network.root), {f"{obstacle.module}." for obstacle in obstacles}
    sizes = {
        part: sum(weight.numel() for weight in part.parameters())
        for part, path in paths.items()
        # Bounds start after an embedding, so alone it leaves nothing to bound.
        if path and not isinstance(part, nn.Embedding) and not any(name.startswith(f"{path}.") for name in blocked)
    }
    for part in sorted(filter(sizes.get, sizes), key=lambda part: -sizes[part])[:MAX_TRIALS]:
        try:
            if found := network_of_part(call, part):
                network, example = found
                CapturedPaths(network, network.capture(example), to_logits=True).require(BoxSensitivities)
                return paths[part]
        except CannotMeasureError:
            continue
    return None


def with_boundable_part(error: UnsupportedModelError, call: ModelCall) -> UnsupportedModelError:
    """The refusal with the name of a `submodule` that works, or without advice if none was found."""
    if not call.is_inferred:
        return error  # With `batch_fn`, a `submodule` takes that function's inputs, which an inner part does not.
    if call.network not in _ADVICE:
        name = _largest_boundable_part(call, error.operations)
        _ADVICE[call.network] = f'A part of the model can be bounded: pass `submodule="{name}"`.' if name else ""
    return UnsupportedModelError(error.operations, advice=_ADVICE[call.network])
