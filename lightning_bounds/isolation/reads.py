"""Reports which attributes and parameters running code reads, so that only those need to be saved."""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, nn

from lightning_bounds import torch_access
from lightning_bounds.isolation.origins import is_library

_IS_IMMUTABLE, _IS_HEAP_TYPE = 1 << 8, 1 << 9
_LAYERS = "torch.nn.modules."
# Code here passes tensors on to its caller: `__getattr__`, `parameters()`, `ParameterList`.
_PASSING_ON = (_LAYERS + "module", _LAYERS + "container")
_NEVER_WRITING = frozenset(_LAYERS + name for name in ("linear", "conv", "batchnorm", "normalization", "activation"))


def can_be_watched(kind: type) -> bool:
    """Whether the class is written in Python, so that it can be given a `__getattribute__`."""
    return kind.__flags__ & (_IS_IMMUTABLE | _IS_HEAP_TYPE) == _IS_HEAP_TYPE


class AttributeWatch:
    """Calls `report(owner, name)` before each attribute of a watched object is read.

    The object's class has an extra `__getattribute__` for as long as any of its instances is watched.
    """

    def __init__(self, report: Callable[[Any, str], None]) -> None:
        self._report = report
        self._watched = Counter[int]()
        self._classes = Counter[type]()
        self._own_methods: dict[type, Any] = {}
        self._lock = threading.RLock()

    def start(self, owner: Any) -> Callable[[], None]:
        """Watch `owner`, and return the function that ends this."""
        kind = type(owner)
        with self._lock:
            if kind not in self._classes:
                self._own_methods[kind] = vars(kind).get("__getattribute__")
                type.__setattr__(kind, "__getattribute__", self._reporting(kind))
            self._classes[kind] += 1
            self._watched[id(owner)] += 1
        return lambda: self._stop(owner, kind)

    def _reporting(self, kind: type) -> Callable[[Any, str], Any]:
        read: Any = getattr(kind.__getattribute__, "without_report", kind.__getattribute__)
        watched, report = self._watched, self._report

        def read_and_report(owner: Any, name: str) -> Any:
            if name not in _UNREPORTED and id(owner) in watched:
                report(owner, name)
            elif name == "__dict__" and not is_library(sys._getframe(1).f_globals.get("__name__")):
                for held in list(read(owner, name)) if id(owner) in watched else ():
                    report(owner, held)
            return read(owner, name)

        read_and_report.without_report = read  # type: ignore[attr-defined]
        return read_and_report

    def _stop(self, owner: Any, kind: type) -> None:
        with self._lock:
            _count_down(self._watched, id(owner))
            if _count_down(self._classes, kind):
                if (own := self._own_methods.pop(kind)) is None:
                    type.__delattr__(kind, "__getattribute__")
                else:
                    type.__setattr__(kind, "__getattribute__", own)


_UNREPORTED = torch_access.MODULE_INTERNALS | {"__dict__", "__class__"}


def _count_down(counts: Counter[Any], key: Any) -> bool:
    """Whether that was the last."""
    counts[key] -= 1
    return counts[key] == 0 and counts.pop(key) == 0


def is_stock_layer(module: nn.Module) -> bool:
    """Whether the module runs the `forward` of one of torch's own layers."""
    origin = str(getattr(getattr(type(module), "forward", None), "__module__", ""))
    return origin.startswith(_LAYERS) and origin not in _PASSING_ON


class WatchedTable(dict[str, Any]):
    """A copy of a module's table of parameters or buffers, which reports each that is handed to code that may write.

    Torch's own layers write to nothing in eval mode, except an embedding with `max_norm`. This package never writes
    to a parameter, but its replay of a captured graph updates running statistics where the model did.
    """

    __slots__ = ("_module", "_originals", "_report")

    def __init__(self, table: dict[str, Any], module: nn.Module, report: Callable[[Tensor], None]) -> None:
        super().__init__(table)
        self._originals, self._module, self._report = dict(table), module, report

    def __getitem__(self, name: str) -> Any:
        tensor = dict.__getitem__(self, name)
        # The usual case comes first, for speed: a layer reads its own weight through `Module.__getattr__`.
        if sys._getframe(2).f_globals.get("__name__") in _NEVER_WRITING and not self._module.training:
            return tensor
        if self._may_be_written(sys._getframe(1), trusts_us=issubclass(type(tensor), nn.Parameter)):
            self._hand_out(name)
        return tensor

    def get(self, name: str, default: Any = None) -> Any:
        self._hand_out(name)
        return super().get(name, default)

    def items(self) -> Any:
        self._hand_out_all(sys._getframe(1))
        return super().items()

    def values(self) -> Any:
        self._hand_out_all(sys._getframe(1))
        return super().values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _hand_out_all(self, frame: FrameType) -> None:
        if self._may_be_written(frame, trusts_us=True):
            for name in self:
                self._hand_out(name)

    def _hand_out(self, name: str) -> None:
        tensor = self._originals.get(name)
        if tensor is super().get(name) and tensor is not None:
            self._report(tensor)

    def _may_be_written(self, frame: FrameType, *, trusts_us: bool) -> bool:
        while (reader := frame.f_globals.get("__name__", "")) in _PASSING_ON and frame.f_back is not None:
            frame = frame.f_back
        if reader.startswith(_LAYERS):
            attributes = self._module.__dict__
            return bool(attributes.get("training")) or attributes.get("max_norm") is not None
        return not (trusts_us and reader.startswith("lightning_bounds."))
