"""Takes one pool through the five stages."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from phasetune.controller.decide.fleet import Stage
from phasetune.controller.decide.replicas.capacity import capacity, corrected, cost_of, with_twin
from phasetune.controller.decide.replicas.demand import demand, measure, recorded
from phasetune.controller.decide.replicas.forecast import Bound, forecast
from phasetune.controller.decide.replicas.limit import brake, limit, pace_clamps, user_clamps
from phasetune.controller.decide.replicas.stabilise import remembered, stabilise
from phasetune.controller.decide.situation import RECENT_SECONDS, Situation
from phasetune.controller.decide.state import Demand, PoolState, Recommendation

MOST_MADE_UP = 2


@dataclass(frozen=True)
class Sizing:
    stages: tuple[Stage, ...]
    need: float
    """In replicas and unrounded, for sharing out scarce GPUs."""
    needed: float
    """The same for what arrives now."""
    braked: bool
    uncapped: int
    """Before the user's limits."""
    advised: int | None
    """What would do with the advised knobs."""

    @property
    def replicas(self) -> int:
        return int(self.stages[-1].value)

    @property
    def reason(self) -> str:
        _, load, carried, stable, limited = self.stages
        why = f"{load.value:.3g} GPU-seconds/s ({load.reason}) at {carried.value:.3g} a replica; {stable.reason}"
        return f"{limited.reason}; {why}" if limited.reason else why

    def at_most(self, replicas: int, reason: str) -> "Sizing":
        capped = replace(self, stages=(*self.stages[:-1], Stage("limit", replicas, reason)))
        return capped if replicas < self.replicas else self


def observe(situation: Situation, state: PoolState) -> PoolState:
    """Brings up to date what the stages remember."""
    before, now, ready = state.scaling, situation.now, len(situation.ready)
    known = with_twin(before.capacity, state.tuning.study)
    if state.knobs_changed_at == now and known.twin != before.capacity.twin:
        known, before = known.but(correction=1.0, missed_at=0.0), before.but(window=())  # They were for other knobs.
    waiting_since = before.short_since if ready <= before.ready else None
    scaling = before.but(
        capacity=known,
        ready=ready,
        ready_changed_at=now if before.ready and ready != before.ready else before.ready_changed_at,
        short_since=(waiting_since or now) if ready < situation.view.desired else None,
    )
    scaling = scaling.but(demand=recorded(situation, before.demand, measure(situation, scaling.demand)))
    if scaling.demand and scaling.demand[-1:] != before.demand[-1:]:
        scaling = scaling.but(capacity=corrected(situation, state.but(scaling=scaling)))
    return state.but(scaling=scaling)


def _spare(situation: Situation) -> int:
    """Replicas that do not serve are made up for. An unready one counts only if a younger one shows that pods come."""
    youngest = max((place for place, each in enumerate(situation.view.replicas) if each.ready), default=0)
    passed_over = sum(not each.ready for each in situation.view.replicas[:youngest])
    broken = len(situation.hung) + min(situation.view.stuck, passed_over)
    return situation.pool.spare_replicas + min(broken, MOST_MADE_UP)


def size(situation: Situation, state: PoolState) -> tuple[Sizing, PoolState]:
    scaling, view, now = state.scaling, situation.view, situation.now
    cost, spare, study = cost_of(scaling.capacity), _spare(situation), state.tuning.study
    measured = measure(situation, scaling.demand)
    present = measured or Demand(now, 0, 0, 0, 1)
    past = [each for each in scaling.demand if each.time < now - RECENT_SECONDS / 2]
    minutes = [(each.time, each.load(cost)) for each in (*past, present)]

    asked = demand(situation, present, cost)
    grain = present.work(cost) * (study.grain / study.work_per_request if study else 1.0)
    settled, rising = forecast(minutes, view.startup_seconds, grain)
    headroom = situation.spec.headroom or 0.0
    arriving = (1 + headroom) * fmean(load for time, load in minutes if time > now - view.startup_seconds)
    if headroom:
        least = max(arriving, (1 + headroom) * present.load(cost))
        settled = max(settled, Bound(least, f"the SLO's headroom of {headroom:.0%}"))
    load = Stage("forecast", *max(settled, rising, Bound(asked.value, f"the demand of now: {asked.reason}")))
    carried = capacity(state)
    need, settled_need, needed_now = (
        each / (carried.value or math.inf) + spare for each in (load.value, settled.load, arriving)
    )
    needed = needed_now
    if not measured or scaling.capacity.twin == 0 or (load.value and not carried.value):
        need, needed = max(need, view.desired), max(needed, view.desired)
    # Pods that were asked for a rise that did not come are not kept for a whole window.
    window = remembered(scaling.window, Recommendation(round(now), round(settled_need, 2)), view.startup_seconds)
    stable = stabilise(need, window[0].replicas, view.desired, now - minutes[0][0] + RECENT_SECONDS)
    paces, limits = pace_clamps(situation, state, math.ceil(needed_now)), user_clamps(situation, scaling)
    limited = limit(int(stable.value), paces + limits)

    advised = None
    if state.advice and study and study.fits and study.best.capacity:
        advised = int(limit(math.ceil(load.value / study.best.capacity) + spare, limits).value)
    uncapped, braked = int(limit(int(stable.value), paces).value), brake(situation, state) is not None
    sizing = Sizing((asked, load, carried, stable, limited), need, needed, braked, uncapped, advised)
    return sizing, state.but(scaling=scaling.but(window=window))
