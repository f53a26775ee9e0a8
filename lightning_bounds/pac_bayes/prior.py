"""The PAC-Bayes prior: a snapshot of the network that a certificate measures its distance from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UserCodeError, require_format, users_code
from lightning_bounds.graph.inputs import host_copy
from lightning_bounds.pac_bayes.examples import Fingerprints
from lightning_bounds.pac_bayes.weights import Weights, attributes_of, weights_of

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Prior:
    """A model's parameters, buffers and plain attributes at one time, and the examples that it had seen by then.

    The parameters named in `drawn` get noise. Everything else goes into the certified network as it is here.
    """

    weights: Weights
    drawn: tuple[str, ...]
    attributes: dict[str, Any]
    seen: tuple[Fingerprints, ...]

    @classmethod
    def of(cls, model: nn.Module, *, seen: Sequence[Fingerprints] = ()) -> "Prior":
        weights = weights_of(model)
        if any(map(nn.parameter.is_lazy, weights.values())):
            raise CannotMeasureError("The model has uninitialised lazy parameters. Run one batch through it first.")
        parameters = {name: t for name, t in weights.items() if isinstance(t, nn.Parameter)}
        drawn = tuple(name for name, t in parameters.items() if t.requires_grad and not t.is_complex())
        return cls({name: host_copy(t) for name, t in weights.items()}, drawn, attributes_of(model), tuple(seen))

    def is_like(self, other: "Prior") -> bool:
        """Whether both have the same weights, and list the same examples as seen."""
        mine, theirs = ([part.positions.tolist() for part in prior.seen] for prior in (self, other))
        return (mine, self.weights.keys()) == (theirs, other.weights.keys()) and all(
            torch.equal(own.to(other.weights[name]), other.weights[name]) for name, own in self.weights.items()
        )

    def state(self) -> dict[str, Any]:
        """Tensors and builtins only."""
        return {**vars(self), "format_version": FORMAT_VERSION, "seen": [dict(vars(part)) for part in self.seen]}

    @classmethod
    def from_state(cls, state: Any) -> "Prior":
        require_format(state, FORMAT_VERSION, "prior", "pass plain weights through `snapshot_prior` first")
        seen = tuple(Fingerprints(**part) for part in state["seen"])
        return cls(state["weights"], tuple(state["drawn"]), state["attributes"], seen)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `PacBayesMonitor(prior=path)` reads."""
        torch.save(self.state(), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Prior":
        try:
            with users_code("Reading the file"):  # A damaged file can make the unpickler raise almost anything.
                state = torch.load(path, map_location="cpu", weights_only=True)
        except UserCodeError as error:
            raise ConfigurationError(
                f"No prior could be read from {os.fspath(path)!r} ({type(error.__cause__).__name__}). Write one with "
                "`snapshot_prior(model).save(path)`."
            ) from error
        return cls.from_state(state)
