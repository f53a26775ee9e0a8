"""What a certificate has to remember across measurements and resumes."""

from dataclasses import astuple, dataclass, field, replace
from typing import Any

from torch import Tensor

from lightning_bounds.engine.quantity import QuantityState, StoredState
from lightning_bounds.pac_bayes.certificate import Certificate
from lightning_bounds.pac_bayes.confidence import DeltaBudget
from lightning_bounds.pac_bayes.prior import Prior
from lightning_bounds.quantities.classes import FollowedClasses

# The fields that checkpoints hold as a list of one value.
_PLAIN = ("delta", "prior_error_upper", "examples", "labels", "few_labels", "reference")


@dataclass
class CertificateState(QuantityState):
    """The first rank's. All but `account`, `delta` and `followed` belongs to one prior."""

    account: DeltaBudget | None = None
    delta: float | None = None
    followed: FollowedClasses = field(default_factory=lambda: FollowedClasses("followed_classes"))
    prior: Prior | None = None
    is_unchecked: bool = False  # The prior is the initialisation, and has yet to show that it has learnt nothing.
    certificate: Certificate | None = None  # The best so far.
    prior_error_upper: float | None = None
    # As they were at first: checksums of the examples, their labels and the first few labels; those few's scores.
    examples: int | None = None
    labels: int | None = None
    few_labels: int | None = None
    reference: Tensor | None = None

    def stored(self) -> StoredState:
        single = {name: getattr(self, name) for name in _PLAIN}
        single |= {name: own.state() for name in ("prior", "certificate") if (own := getattr(self, name))}
        lists: dict[str, Any] = {name: [value] for name, value in single.items() if value is not None}
        lists |= {"account": list(astuple(self.account))} if self.account else {}
        return {**lists, **self.followed.stored(), **({"unchecked": []} if self.is_unchecked else {})}

    def restored(self, stored: StoredState) -> "CertificateState":
        return replace(
            CertificateState(**{name: stored[name][0] for name in _PLAIN if name in stored}),
            account=DeltaBudget(*stored["account"]) if "account" in stored else None,
            followed=self.followed.restored(stored),
            prior=next(map(Prior.from_state, stored.get("prior", ())), None),
            is_unchecked="unchecked" in stored,
            certificate=next(map(Certificate.from_state, stored.get("certificate", ())), None),
        )

    def resume_after(self, live: DeltaBudget | None) -> None:
        """Start a new leg of the account. The Tuner restores a state from before any training, which starts none."""
        if self.prior or self.account or live:
            accounts = live or DeltaBudget(), self.account or DeltaBudget()
            self.account = max(accounts, key=lambda account: account.resumes).resumed()
