"""The class names that a data set or a model declares."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import ConcatDataset, Subset

from lightning_bounds.errors import UserCodeError, users_code
from lightning_bounds.sampling.clean import underlying


def _attribute(owner: Any, name: str) -> Any:
    with suppress(UserCodeError), users_code(f"`{name}`"):
        return owner.get(name) if isinstance(owner, Mapping) else getattr(owner, name, None)
    return None


def _as_names(values: Any) -> tuple[str, ...] | None:
    if not isinstance(values, list | tuple | np.ndarray) or not np.iterable(values):
        return None
    names = [name[0] if isinstance(name, tuple) and name else name for name in values]  # ImageNet lists synonyms.
    return tuple(map(str, names)) if names and all(isinstance(name, str) for name in names) else None


def _passes_labels_on(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) in (Subset.__getitem__, ConcatDataset.__getitem__)


def _of_datasets(datasets: Iterable[Any]) -> list[tuple[str, ...]]:
    """The `classes` on which all agree, unless the labels may be other than the data's own."""
    found = set()
    for part in (part for dataset in datasets for part in underlying(dataset) if not _passes_labels_on(part)):
        names = _as_names(_attribute(part, "classes"))
        if _attribute(part, "target_transform") is not None or (isinstance(part, Subset | ConcatDataset) and not names):
            return []
        found.add(names)
    declared = [names for names in found if names is not None]
    return declared if len(declared) == 1 else []


def _of_mapping(id2label: Any) -> tuple[str, ...] | None:
    if isinstance(id2label, Mapping):
        by_text = {str(label): name for label, name in id2label.items()}  # JSON makes the keys strings.
        id2label = [by_text.get(str(label)) for label in range(len(by_text))]
    names = _as_names(id2label)
    return None if names is None or all(name == f"LABEL_{label}" for label, name in enumerate(names)) else names


def declared_names(datasets: Iterable[Any], model: nn.Module) -> list[Sequence[str]]:
    """The lists of names that may be the classes', best first. A pretrained model's may be those of other data."""
    owners: list[Any] = [model, _attribute(model, "config"), _attribute(model, "hparams")]
    for module in model.modules():
        owners += [vars(module), vars(module).get("config")]
    of_model = (_of_mapping(_attribute(owner, "id2label")) for owner in owners if owner is not None)
    return list(dict.fromkeys([*_of_datasets(datasets), *filter(None, of_model)]))
