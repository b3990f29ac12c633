"""When a study is due, and of which replicas."""

import math
import zlib
from dataclasses import dataclass

from phasetune.controller.decide.situation import RECENT_SECONDS, Situation
from phasetune.controller.decide.state import PoolState, Study
from phasetune.knobs import Knobs
from phasetune.slo import Objective, Pool
from phasetune.tuner.cost.step import StepCost

EVIDENCE_SECONDS = 300.0
MIN_EVIDENCE_SECONDS = 50.0
REPLICAS_READ = (3, 48)
"""At least and at most: as many as it takes to fill a sample."""
PERIOD_SECONDS, BREACH_PERIOD_SECONDS = 300.0, 120.0
SEARCH_PERIOD_SECONDS = 1800.0
DRIFT, DRIFT_DOUBT = 1.25, 2.5
SOLID_REQUESTS = 1000
"""Studies of fewer in all are not built on: the next one searches again, and must agree unless something is broken."""
SAMPLE_REQUESTS = 2000


@dataclass(frozen=True)
class StudyRequest:
    """What to study. The loop adds the observations."""

    pool: Pool
    identity: str
    goal: str
    objectives: tuple[Objective, ...]
    replicas: tuple[str, ...]
    seconds: float
    knobs: Knobs
    budget_floor: int
    ceiling: Knobs | None
    """The launch values, where knobs can move live."""
    scales: bool
    time: float
    cost: StepCost | None = None
    """That of the last twin that fitted, to start from."""
    earlier: Study | None = None
    """The last study, if its best knobs still stand and need only be weighed again."""
    paces: bool = False
    overtake_limit: float = 0.0
    """Whether every replica says that it can pace, and the limit if they also can and may reorder."""
    offered_limit: float = 0.0
    """The limit to tell the worth of reordering with, where it is not managed and nothing is known against it."""
    minute_requests: float = 0.0
    """What the whole pool got in its busiest recent minute, if the capacity will size it."""


def due_study(situation: Situation, state: PoolState) -> StudyRequest | None:
    """A study is due every few minutes, and sooner on a breach, on drift or when the SLO has changed."""
    study, now, knobs = state.tuning.study, situation.now, situation.in_force()
    if state.trial or knobs is None or situation.view.rolling:
        return None
    since, earlier = now - state.study_asked_at, None
    if study is None or not situation.answered_by(study) or study.current.knobs != knobs:
        due = since >= MIN_EVIDENCE_SECONDS / 2
    else:
        last = state.scaling.demand[-1] if state.scaling.demand else None
        each = last.work(study.profile.cost) if last else study.work_per_request
        # Where few requests come and some are very long, a minute's mean differs by chance.
        arrivals = RECENT_SECONDS * last.rate if last else 0.0
        drift = DRIFT + DRIFT_DOUBT * math.sqrt(study.grain / study.work_per_request / max(1.0, arrivals))
        broken, sound = situation.verdict.status == "broken", study.fits and study.weight >= SOLID_REQUESTS
        # A first study rests on one minute, which is short for long requests.
        young = not sound and now - (state.scaling.demand[0].time if last else now) < PERIOD_SECONDS
        urgent = broken or young or study.doubted or _drifted(each, study.work_per_request, drift)
        due = min(since, now - state.knobs_changed_at) >= (BREACH_PERIOD_SECONDS if urgent else PERIOD_SECONDS)
        stale = now - study.searched_at >= (PERIOD_SECONDS if broken else SEARCH_PERIOD_SECONDS)
        earlier = (
            study
            if sound and study.current.capacity and not stale and not _drifted(each, study.searched_work, drift)
            else None
        )
    seconds = min(EVIDENCE_SECONDS, now - state.knobs_changed_at)
    fit = [
        replica.name
        for replica in situation.ready
        if replica.current and replica.name in situation.seen and replica.name not in situation.hung
        if situation.knobs_of(replica) == knobs and situation.seen[replica.name].seconds >= MIN_EVIDENCE_SECONDS - 10
    ]
    if not due or not fit or seconds < MIN_EVIDENCE_SECONDS:
        return None
    # Studies start at varying replicas, so that a slow one counts for its share of the pool.
    turn = zlib.crc32(str(int(now)).encode()) % len(fit)
    fit = fit[turn:] + fit[:turn]
    live = situation.live(fit[0])
    statuses = [status for replica in situation.ready if (status := situation.live(replica.name))]
    reorders = situation.pool.role == "both" and not any(each.no_order for each in statuses)
    each = seconds * (situation.service.front.total("finished") or 0) / situation.service.front.seconds
    wanted = min(max(math.ceil(SAMPLE_REQUESTS / max(each, 1)), REPLICAS_READ[0]), REPLICAS_READ[1])
    rates = [minute.rate for minute in state.scaling.demand if now - minute.time < EVIDENCE_SECONDS]
    return StudyRequest(
        pool=situation.pool,
        identity=state.identity,
        goal=situation.goal,
        objectives=situation.objectives,
        replicas=tuple(fit[:wanted]),
        seconds=seconds,
        knobs=knobs,
        budget_floor=live.budget_floor if live else 1,
        ceiling=live.ceiling if live else None,
        scales=situation.scales,
        time=now,
        cost=study.profile.cost if study and study.fits else None,
        earlier=earlier,
        paces=bool(live) and not any(each.no_step_time for each in statuses),
        overtake_limit=situation.overtake_limit * bool(live and reorders),
        offered_limit=situation.spec.longest_overtaking * (reorders and not situation.overtake_limit),
        minute_requests=RECENT_SECONDS * max(rates, default=0.0) * situation.scales,
    )


def _drifted(work_now: float, work_then: float, factor: float) -> bool:
    return not work_then / factor < work_now < work_then * factor
