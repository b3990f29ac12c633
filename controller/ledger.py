"""What each SLO last claimed, for the others under its budget. It lives in the leader's memory."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from phasetune.budget import GPUBudget, SloName
from phasetune.controller.decide.gpus.budget import Standing
from phasetune.controller.decide.gpus.sharing import Claim

STALE_SECONDS = 90.0


@dataclass
class Ledger:
    budgets: Sequence[GPUBudget] = ()
    """The oldest first, which gets an SLO that several name."""
    members: dict[SloName, GPUBudget] = field(default_factory=dict)
    claims: dict[SloName, tuple[float, Claim]] = field(default_factory=dict)
    stale_seconds: float = STALE_SECONDS

    def follow(self, budgets: Sequence[GPUBudget], slos: Collection[SloName]) -> None:
        covered = ((slo, next((each for each in budgets if each.spec.group_of(slo)), None)) for slo in slos)
        self.budgets, self.members = budgets, {slo: budget for slo, budget in covered if budget}
        self.claims = {slo: self.claims[slo] for slo in slos if slo in self.claims}

    def _latest(self, slo: SloName, now: float) -> Claim | None:
        """An SLO whose loop is stuck would not give up what it is asked to, nor take what it is granted."""
        time, claim = self.claims.get(slo, (now, None))
        return claim.frozen() if claim and now - time > self.stale_seconds else claim

    def standing(self, own: SloName, now: float) -> Standing | None:
        if (budget := self.members.get(own)) is None:
            return None
        others = {slo: self._latest(slo, now) for slo, each in self.members.items() if each is budget and slo != own}
        return Standing(budget.metadata.name, budget.spec, own, others)
