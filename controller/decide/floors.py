"""What measurements have shown a pool to need, whatever the twin says. It is remembered for a while."""

import math

from phasetune.controller.decide.demand import work
from phasetune.controller.decide.need import provision
from phasetune.controller.decide.situation import RECENT_SECONDS, Situation
from phasetune.controller.decide.state import PoolState, Scaling
from phasetune.controller.decide.trial import SAMPLES_TO_JUDGE, enough

BREACH_FLOOR_SECONDS = 900.0
REGRET_SECONDS, WARY_SECONDS, WARY_ROOM = 1800.0, 3600.0, 1.05
"""After a scale-down is taken back within the first time, the next ones need this much room for the second."""
NEAR_MISS, BACKLOG_RATIO = 0.9, 3.0
"""Of an objective's target."""
SURPRISE = 1.15
"""Of what the twin predicted."""
BUSY = 0.6
"""Of the pool's capacity."""


def _recent_load(state: PoolState) -> float:
    """The last minute's, in the unit of capacity; zero without a twin."""
    study, samples = state.tuning.study, state.scaling.demand[-3:]
    return sum(each.rate * work(study.profile, each) for each in samples) / len(samples) if study and samples else 0.0


def heed_strain(situation: Situation, state: PoolState) -> PoolState:
    """A minute near or over a target that the twin did not foresee shows that the pool has no replica to give."""
    study, scaling, ready = state.tuning.study, state.scaling, len(situation.ready)
    if not study or state.trial or situation.now - max(state.knobs_changed_at, scaling.grew_at) < RECENT_SECONDS:
        return state
    load = _recent_load(state)
    strained = any(
        check.ratio > max(NEAR_MISS, SURPRISE * study.current.ratios.get(check.objective.name, math.inf))
        and enough(check, SAMPLES_TO_JUDGE)
        for check in situation.verdict.checks
    )
    # In a pool that is half idle, plainly overloaded or working off a backlog, the cause is another.
    busy = BUSY * ready * study.current.capacity < load <= ready * study.current.capacity
    if not strained or not busy or any(check.ratio > BACKLOG_RATIO for check in situation.verdict.checks):
        return state
    floor = max(ready, breach_floor(situation, state))
    return state.but(scaling=_with_floor(scaling, floor, load, situation.now))


def _with_floor(scaling: Scaling, replicas: int, load: float, now: float) -> Scaling:
    return scaling.but(floor=replicas, floor_until=now + BREACH_FLOOR_SECONDS, floor_load=round(load, 5))


def breach_floor(situation: Situation, state: PoolState) -> int:
    """What a breach showed to be needed, less in proportion if the load or its cost has fallen since."""
    scaling, study = state.scaling, state.tuning.study
    if situation.now >= scaling.floor_until:
        return 0
    share = 1.0
    if study and scaling.demand and scaling.floor_load:
        share = min(1.0, provision(situation, scaling.demand, study).lately / scaling.floor_load)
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
    return scaling.but(raised_at=now)
