"""What measurements have shown a pool to need, whatever the twin says. It is remembered for a while."""

import math

from phasetune.controller.decide.demand import work
from phasetune.controller.decide.need import ROOM_TO_SHRINK, provision
from phasetune.controller.decide.orders import EVIDENCE_SECONDS, SOLID_REQUESTS
from phasetune.controller.decide.situation import RECENT_SECONDS, Situation
from phasetune.controller.decide.state import PoolState, Scaling
from phasetune.controller.decide.trial import SAMPLES_TO_JUDGE, enough

BREACH_FLOOR_SECONDS = 1800.0
REGRET_SECONDS, WARY_SECONDS, WARY_ROOM = 1800.0, 3600.0, 1.05
"""After a scale-down is taken back within the first time, the next ones need this much room for the second."""
NEAR_MISS, BACKLOG_RATIO = 0.9, 3.0
"""Of an objective's target."""
SURPRISE = 1.15
"""Of what the twin predicted."""
NARROW_MISS, MISSED_SECONDS = 1.6, 3600.0
KEEPING_UP = 1.2
BUSY = 0.6
"""Of the pool's capacity."""


def _recent_load(state: PoolState) -> float:
    """The last minute's, in the unit of capacity; zero without a twin."""
    study, samples = state.tuning.study, state.scaling.demand[-3:]
    return sum(each.rate * work(study.profile, each) for each in samples) / len(samples) if study and samples else 0.0


def missed(situation: Situation, before: float, seconds: float) -> float:
    """Overload is left out: no margin that is worth its cost would have covered it."""
    worst = max((check.ratio for check in situation.verdict.checks), default=0.0)
    narrowly = situation.verdict.status == "broken" and 1 < worst < NARROW_MISS
    return round(before + (narrowly - before) * min(seconds, RECENT_SECONDS) / MISSED_SECONDS, 6)


def _settled(situation: Situation, state: PoolState) -> bool:
    """Whether the last minute shows the knobs and the replicas of now."""
    return not state.trial and situation.now - max(state.knobs_changed_at, state.scaling.grew_at) >= RECENT_SECONDS


def strained(situation: Situation, state: PoolState) -> bool:
    """Whether the last minute was near or over a target, and the twin did not foresee that."""
    study, ready = state.tuning.study, len(situation.ready)
    if not study or not _settled(situation, state):
        return False
    surprising = any(
        check.ratio > max(NEAR_MISS, SURPRISE * study.current.ratios.get(check.objective.name, math.inf))
        and enough(check, SAMPLES_TO_JUDGE)
        for check in situation.verdict.checks
    )
    # In a pool that is half idle, plainly overloaded or working off a backlog, the cause is another.
    busy = BUSY * ready * study.current.capacity < _recent_load(state) <= ready * study.current.capacity
    return surprising and busy and not any(check.ratio > BACKLOG_RATIO for check in situation.verdict.checks)


def heed_strain(situation: Situation, state: PoolState) -> PoolState:
    """A strained pool has no replica to give."""
    if not strained(situation, state):
        return state
    floor = max(len(situation.ready), breach_floor(situation, state))
    return state.but(scaling=_with_floor(state.scaling, floor, _recent_load(state), situation.now))


def heed_proof(situation: Situation, state: PoolState) -> PoolState:
    """A study of the first few minutes, or of few requests, gives way to a load that the pool is seen to carry."""
    study, demand = state.tuning.study, state.scaling.demand
    if not (study and study.current.capacity and demand and situation.ready and _settled(situation, state)):
        return state
    # At the start of a surge the SLO still looks met, but requests come faster than they finish.
    finished, arrivals = (situation.service.front.total(name) or 0.0 for name in ("finished", "arrivals"))
    served = _recent_load(state) * min(1.0, KEEPING_UP * finished / max(arrivals, 1.0))
    carried = served / len(situation.ready) / study.current.capacity
    thin = study.time - demand[0].time < EVIDENCE_SECONDS or study.weight < SOLID_REQUESTS
    if not thin or situation.blind or situation.verdict.status != "met" or carried <= 1:
        return state
    return state.but(tuning=state.tuning.but(study=study.scaled(carried)))


def _with_floor(scaling: Scaling, replicas: int, load: float, now: float) -> Scaling:
    return scaling.but(floor=replicas, floor_until=now + BREACH_FLOOR_SECONDS, floor_load=round(load, 5))


def breach_floor(situation: Situation, state: PoolState) -> int:
    """What a breach showed to be needed, less in proportion if the load or its cost has fallen since."""
    scaling, study = state.scaling, state.tuning.study
    if situation.now >= scaling.floor_until:
        return 0
    share = 1.0
    if study and scaling.demand and scaling.floor_load:
        share = min(1.0, ROOM_TO_SHRINK * provision(situation, scaling, study).expected / scaling.floor_load)
    return min(math.ceil(scaling.floor * share), situation.view.desired)


def carried_out(situation: Situation, state: PoolState, replicas: int, for_breach: bool) -> Scaling:
    """What is remembered of a change of the count."""
    before, now = state.scaling, situation.now
    scaling = before.but(asked=replicas, replaced=situation.view.desired, changed_at=now, acted_at=now)
    if replicas < situation.view.desired:
        return scaling
    if before.raised_at < before.acted_at > now - REGRET_SECONDS:
        scaling = scaling.but(wary_until=now + WARY_SECONDS)
    if for_breach:
        scaling = _with_floor(scaling, replicas, _recent_load(state), now)
    return scaling.but(raised_at=now, equivalent=0)
