"""How the whole service stands against its SLO, over the SLO's window."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from phasetune.controller.decide.fleet import Fleet
from phasetune.distributions import QUANTILES
from phasetune.observation import Observation
from phasetune.slo import Spec
from phasetune.tuner.diagnosis import Finding, diagnose
from phasetune.tuner.economics import good_share, rates
from phasetune.tuner.pairs import Service
from phasetune.tuner.verdict import Verdict, judge
from phasetune.units import format_percentile


@dataclass(frozen=True)
class Assessment:
    verdict: Verdict
    findings: list[Finding]
    levels: list[str]
    phases: dict[str, dict[str, float]] = field(default_factory=dict)
    """Seconds, by phase and percentile."""
    requests_per_second: float | None = None
    output_tokens_per_second: float | None = None
    good_share: float | None = None


def assess(spec: Spec, fleet: Fleet, window: Mapping[str, Observation]) -> Assessment:
    views = [(pool.role, fleet.pools[pool.name].replicas if pool.name in fleet.pools else ()) for pool in spec.pools]
    service = Service(
        {
            role: [window[r.name] for r in replicas if r.name in window and not window[r.name].problem]
            for role, replicas in views
        }
    )
    objectives = spec.objectives.all()
    launch = next((replica.launch for replica in views[0][1] if replica.launch), None) if len(views) == 1 else None
    measured, good = rates(service), good_share(objectives, service)
    return Assessment(
        verdict=judge(objectives, service),
        findings=diagnose(
            objectives, service, launch.token_budget if launch else None, launch.batch_cap if launch else None
        ),
        levels=service.levels,
        phases={
            phase: {format_percentile(q): distribution.quantile(q).value for q in QUANTILES}
            for phase, distribution in service.phases.items()
        },
        requests_per_second=measured.arrivals,
        output_tokens_per_second=measured.output_tokens,
        good_share=good.value if good else None,
    )
