"""The proofs that a monitor tries on each held-out example: paths, the l2 bound, then bounds around the example."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.graph.capture import Network
from lightning_bounds.graph.inputs import Arguments, take_examples
from lightning_bounds.local.examples import Examples
from lightning_bounds.local.verifier import Verifier
from lightning_bounds.paths.captured import CapturedPaths
from lightning_bounds.paths.certified import Certified
from lightning_bounds.paths.domains.norm import PathSums
from lightning_bounds.robustness.threat import Threat
from lightning_bounds.spectral.bound import L2Bound, l2_bound

# At `certified_effort=1`: the parts of one example's region, and one rank's work in a measurement, in entries touched.
PARTS = 32
WORK = 3 << 35


@dataclass
class Budget:
    """The work that is left in a measurement, and why some examples got less than the full search, if any did."""

    effort: float
    spent: int = 0
    shortened: str | None = None

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.effort * WORK


class Proofs:
    """What is tried after the path bound, for one shape of example. Each part is made when it is first needed."""

    def __init__(self, network: Network, paths: CapturedPaths, budget: Budget) -> None:
        self._network, self._paths, self._budget = network, paths, budget
        self._is_refused = False

    @cached_property
    def _l2(self) -> L2Bound | None:
        return None if self._paths.program.unsupported(PathSums) else l2_bound(self._paths)

    @cached_property
    def _verifier(self) -> Verifier:
        verifier = Verifier(self._network, self._paths, self._budget.effort, PARTS)
        # Splitting the first examples must not leave the last ones without a linear bound, which proves far more.
        verifier.splitting_allowance = self._budget.effort * WORK / 2
        return verifier

    def by_l2(self, evaluated: Certified, radius: float, reach: Tensor | None) -> Tensor:
        """On the host: whose margins withstand the l2 ball that holds the l-infinity one. `reach` replaces `radius`."""
        graph = self._paths.graph
        if self._l2 is None or not graph.sources:
            return torch.zeros(len(evaluated.labels), dtype=torch.bool, device="cpu")
        entries = graph.sources[0].shape.numel() // self._paths.examples
        is_each = reach is not None and reach.numel() == entries and graph.sources[0].name == "input"
        largest = radius if reach is None else float(reach.max())
        distance = float(reach.norm()) if reach is not None and is_each else largest * math.sqrt(entries)
        leads = evaluated.leads_beyond_rounding(graph).cpu()
        return (leads * (1 - 1e-9) > self._l2.log_margin_rates(evaluated.labels).exp() * distance).all(1)

    def around(self, inputs: Arguments, labels: Tensor, rows: Tensor, radius: float, threat: Threat) -> Tensor:
        """On the host, as two rows: which of these `rows` of a batch are certified, and which are broken."""
        found, budget, first = torch.zeros(2, len(rows), dtype=torch.bool, device="cpu"), self._budget, 0
        if not budget.effort:
            budget.shortened = "`certified_effort` is 0"
        while first < len(rows) and budget.effort and not self._is_refused:
            try:
                verifier, before = self._verifier, self._verifier.work
                some = slice(first, first + verifier.batch_size)
                examples = Examples.checked(self._paths, take_examples(inputs, rows[some].tolist()), radius, threat)
                if budget.is_spent:
                    budget.shortened = (
                        "the work that `certified_effort` allows ran out, and the rest got only intervals"
                    )
                verdicts = verifier.verdicts(
                    examples, labels.cpu()[rows[some]], "intervals" if budget.is_spent else "splitting"
                )
            except CannotMeasureError as refusal:
                self._is_refused, budget.shortened = True, f"there are no bounds around them. {refusal}".rstrip(".")
                break
            found[:, some], first = torch.stack([verdicts.is_certified, verdicts.is_broken]).cpu(), some.stop
            budget.spent += verifier.work - before
            if verdicts.note is not None:
                self._is_refused, budget.shortened = True, "the network is too large or too deep for bounds around them"
        return found
