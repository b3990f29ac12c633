"""Whether measurements meet the objectives: met, broken, or not known from this evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from phasetune.analysis.pairs import Service
from phasetune.distributions import Distribution, Estimate
from phasetune.observation import Observation
from phasetune.slo import Objective
from phasetune.units import format_duration

Status = Literal["met", "broken", "unknown"]
WAITING_PHASES = ("ttft", "e2e", "queue")
MAX_UNBOUNDED_WAIT_SECONDS = 2.0
"""The mean wait allowed when no objective covers the queue. A low cap would otherwise meet any TPOT objective."""
HUNG_SECONDS = 30.0
MIN_SAMPLES = 5


@dataclass(frozen=True)
class Check:
    objective: Objective
    status: Status
    estimate: Estimate | None = None
    count: float = 0
    note: str = ""

    @property
    def ratio(self) -> float:
        """Above 1 the objective is missed."""
        ratio = self.estimate.value / self.objective.target if self.estimate else 0.0
        return max(ratio, 1.001) if self.status == "broken" else ratio

    def __str__(self) -> str:
        seen = format_duration(self.estimate.value) if self.estimate else "not measured"
        note = f" ({self.note})" if self.note else ""
        return f"{self.objective.name} {seen} against {format_duration(self.objective.target)}{note}"


@dataclass(frozen=True)
class Verdict:
    status: Status
    checks: tuple[Check, ...]
    faults: tuple[str, ...] = ()
    """What breaks the SLO although no objective may show it."""

    @property
    def worst(self) -> Check | None:
        return max(self.checks, key=lambda check: check.ratio, default=None)

    def __str__(self) -> str:
        telling = [str(check) for check in self.checks if check.status == self.status]
        return "; ".join([*telling, *self.faults])


def bounds_the_queue(objectives: Sequence[Objective]) -> bool:
    return any(objective.phase in WAITING_PHASES for objective in objectives)


def check(objective: Objective, distribution: Distribution | None, missed_share: float = 0.0) -> Check:
    """A request that was refused, failed or abandoned counts as slower than any other."""
    quantile = objective.quantile / max(1e-9, 1 - (0.0 if objective.phase == "itl" else missed_share))
    estimate = distribution.quantile(min(quantile, 1.0)) if distribution else None
    count = distribution.count if distribution else 0
    if quantile > 1:
        return Check(objective, "broken", estimate, count, f"{missed_share:.0%} of requests were refused or cut short")
    if distribution is None or estimate is None:
        return Check(objective, "unknown")
    low, high = (estimate.value, estimate.value) if estimate.precise else (estimate.low, estimate.high)
    if count < 1 / (1 - objective.quantile) - 1e-6:
        if count >= MIN_SAMPLES and distribution.quantile(0.5).low > objective.target:
            return Check(objective, "broken", estimate, count)
        return Check(objective, "unknown", estimate, count, f"only {count:.0f} samples")
    if high is not None and high <= objective.target:
        return Check(objective, "met", estimate, count)
    if low >= objective.target:
        return Check(objective, "broken", estimate, count)
    return Check(objective, "unknown", estimate, count, "the target lies inside a histogram bucket")


def missed_share(service: Service) -> float:
    sides = (service.front, service.back) if service.split else (service.front,)
    missed = sum(side.total(counter) or 0 for side in sides for counter in ("refused", "aborted", "abandoned"))
    missed = missed or sum(request.failed for request in service.requests)
    served = max((service.back.total("finished") or 0) - (service.back.total("aborted") or 0), service.back.span_count)
    return missed / (missed + served) if missed and missed + served >= MIN_SAMPLES else 0.0


def hung_seconds(engine: Observation) -> float:
    """For how long, up to now, the engine has held requests without producing a token."""
    seconds = 0.0
    for interval in reversed(engine.intervals):
        busy = interval.gauges.get("running", 0) + interval.gauges.get("waiting", 0)
        if not busy or interval.counters.get("output_tokens", 1) or interval.counters.get("prompt_tokens"):
            break
        seconds += interval.seconds or 0.0
    return seconds


def mean_wait(engine: Observation) -> float:
    """Also by Little's law, because requests that still wait are in no histogram."""
    queue, waiting, rate = engine.distribution("queue"), engine.gauge("waiting"), engine.rate("admitted")
    recent = waiting[len(waiting) // 2 :]
    return max(queue.mean if queue else 0.0, sum(recent) / len(recent) / rate if recent and rate else 0.0)


def judge(objectives: Sequence[Objective], service: Service) -> Verdict:
    faults = [
        f"{engine.name} has held requests for {format_duration(seconds)} without a token"
        for engine in service.engines
        if (seconds := hung_seconds(engine)) >= HUNG_SECONDS
    ]
    if objectives and not bounds_the_queue(objectives):
        wait = sum(sum(map(mean_wait, pool)) / len(pool) for pool in service.pools.values() if pool)
        if wait > MAX_UNBOUNDED_WAIT_SECONDS:
            faults.append(f"requests wait {format_duration(wait)} on average in a queue that no objective covers")
    return verdict_of(objectives, service.phases, missed_share(service), faults)


def verdict_of(
    objectives: Sequence[Objective], phases: Mapping[str, Distribution], missed: float = 0.0, faults: Sequence[str] = ()
) -> Verdict:
    checks = tuple(check(objective, phases.get(objective.phase), missed) for objective in objectives)
    statuses = {each.status for each in checks}
    status: Status = "broken" if faults or "broken" in statuses else "met" if statuses == {"met"} else "unknown"
    return Verdict(status, checks, tuple(faults))
