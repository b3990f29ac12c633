"""How the whole service stands against its SLO, over the SLO's window."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from phasetune.analysis.diagnosis import Finding, diagnose
from phasetune.analysis.economics import good_share, rates
from phasetune.analysis.pairs import Service
from phasetune.analysis.verdict import Verdict, judge, unserved_count
from phasetune.controller.decide.fleet import Fleet
from phasetune.distributions import QUANTILES, Distribution
from phasetune.observation import Observation
from phasetune.slo import Objective, Spec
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
    models: tuple[str, ...] = ()
    samples: dict[Objective, tuple[float, float]] = field(default_factory=dict)
    """Per second: all of the objective's samples, and those that missed its target."""


def _share_over(distribution: Distribution, limit: float) -> float:
    """Of a bucket that holds the limit, nothing counts: an alert must not rest on a guess."""
    low, high = 0.0, 1.0
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (low, middle) if distribution.quantile(middle).low >= limit else (middle, high)
    return 1 - high


def _samples(objective: Objective, service: Service, faulty: bool) -> tuple[float, float] | None:
    distribution, seconds = service.samples(objective), max((e.seconds for e in service.engines), default=0)
    unserved = 0.0 if objective.phase == "itl" else unserved_count(objective, service)
    if objective.ranged:  # The lengths of unserved requests are not known, so they are taken to be like the others'.
        unserved *= (distribution.count if distribution else 0.0) / max(service.front.span_count, 1.0)
    if not seconds or not (distribution or unserved or faulty):
        return None
    served, late = (distribution.count, _share_over(distribution, objective.target)) if distribution else (0.0, 0.0)
    rate = max(1.0, served + unserved) / seconds
    # A fault breaks the SLO whatever the served requests show, and the alerts must agree with the verdict.
    return rate, rate if faulty else (unserved + served * late) / seconds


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
    budget, cap = (launch.token_budget, launch.batch_cap) if launch else (None, None)
    verdict = judge(objectives, service)
    measured, good = rates(service), good_share(objectives, service)
    return Assessment(
        verdict=verdict,
        findings=diagnose(objectives, service, budget, cap, verdict),
        levels=service.levels,
        phases={
            phase: {format_percentile(q): distribution.quantile(q).value for q in QUANTILES}
            for phase, distribution in service.phases.items()
        },
        requests_per_second=measured.arrivals,
        output_tokens_per_second=measured.output_tokens,
        good_share=good.value if good else None,
        models=service.front.engine.models if service.front.engine else (),
        samples={each: found for each in objectives if (found := _samples(each, service, bool(verdict.faults)))},
    )
