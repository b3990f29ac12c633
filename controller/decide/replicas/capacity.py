"""Stage 3: the load that one replica carries within the SLO: the twin's figure, times a measured correction."""

from statistics import fmean

from phasetune.controller.decide.fleet import Stage
from phasetune.controller.decide.replicas.forecast import MISSED_SHARE
from phasetune.controller.decide.situation import RECENT_SECONDS, Situation
from phasetune.controller.decide.state import Capacity, PoolState, Study
from phasetune.tuner.cost.step import StepCost

TYPICAL_COST = StepCost.of([0.002, 0.01, 5e-5, 5e-8, 1.5e-9])
"""Weighs requests against each other until a twin fits. Its scale cancels out."""
STABLE_LOAD = 0.8
"""What keeps a queue stable, for a pool that misses its SLO at any load."""
STEEPNESS = 3.0
"""Near capacity, latency grows about as this power of the load."""
LEARNING = 0.25
"""The share of what a single minute shows that is believed against the twin."""
MOST_SURPRISE = 2.0
"""One minute changes no figure by more than this factor."""
SHARED_BATCH = 2.0
"""With fewer requests than this on a replica, another replica would relieve nobody."""


def cost_of(capacity: Capacity) -> StepCost:
    return capacity.cost or TYPICAL_COST


def with_twin(capacity: Capacity, study: Study | None) -> Capacity:
    """A twin that stops fitting leaves its last figure, and measurements go on from there."""
    if not study or not study.fits:
        return capacity
    twin, correction = study.current.capacity, 1.0
    if capacity.twin and twin:
        # Where the twin has come round to the room that was measured, that must not count twice.
        correction = min(capacity.correction, max(1.0, capacity.carried / twin))
    return capacity.but(cost=study.profile.cost.but(stairs=()), twin=twin, correction=correction)


def _curable(situation: Situation) -> bool:
    """Whether the last minute was a breach that load explains."""
    held = situation.waiting + sum(fmean(each.gauge("running") or [0]) for each in situation.seen.values())
    slow = max(situation.latency_ratios.values(), default=0) > 1 and held >= SHARED_BATCH * len(situation.seen)
    crowded = situation.waiting >= len(situation.seen) or bool(situation.service.front.total("refused"))
    return situation.verdict.status == "broken" and (slow or crowded)


def corrected(situation: Situation, state: PoolState) -> Capacity:
    """Learns from the minute that was just recorded. A breach lowers the capacity, and so needs no path of its own."""
    scaling, known, now = state.scaling, state.scaling.capacity, situation.now
    # Latency is known only when a request ends, so it tells of the load and the fleet of that whole time.
    since = now - RECENT_SECONDS - situation.longest_request
    if situation.blind or state.trial or max(scaling.ready_changed_at, state.knobs_changed_at) > since:
        return known
    loads = [each.load(cost_of(known)) / len(situation.ready) for each in scaling.demand if each.time > since]
    carried, ratios, good_minutes = known.carried, situation.latency_ratios, (now - known.missed_at) / RECENT_SECONDS
    if known.twin == 0 or not max(loads):
        return known
    # Half of the minutes that may miss are the forecast's to spend.
    overspent = good_minutes < 2 / MISSED_SHARE
    if _curable(situation):
        arrivals, started = (situation.service.front.total(name) or 0.0 for name in ("arrivals", "first_tokens"))
        served = max(loads) * min(1.0, started / max(arrivals, 1.0))
        # Behind a backlog latency has no bound, and says only that the load was too high.
        shown = served / min(max([1.0, *ratios.values()]), MOST_SURPRISE) ** (1 / STEEPNESS)
        shown = max(shown, (carried or loads[-1]) / MOST_SURPRISE)
        if not carried:
            carried = shown
        elif served < carried and overspent:
            carried += (shown - carried) * (1.0 if round(good_minutes) <= 1 else LEARNING)
        known = known.but(missed_at=now)
    elif situation.verdict.status != "broken" and 0 < max(ratios.values(), default=0) <= 1 and not overspent:
        # The budget sets ITL whatever the load, so it hides the room that the others show.
        worst = max([ratio for phase, ratio in ratios.items() if phase != "itl"] or ratios.values())
        carried += max(0.0, min(loads) / worst ** (1 / STEEPNESS) - carried) * (LEARNING if known.twin else 1.0)
    return known.but(correction=carried / (known.twin or 1.0))


def capacity(state: PoolState) -> Stage:
    """Zero while nothing is known."""
    known, study = state.scaling.capacity, state.tuning.study
    if state.trial and study and study.fits and study.best.capacity > known.carried:
        return Stage("capacity", study.best.capacity, "with the knobs on trial, which come sooner than new pods")
    if known.twin:
        return Stage("capacity", known.carried, f"the twin's {known.twin:.3g} x {known.correction:.2f} as measured")
    if known.twin == 0:
        return Stage("capacity", STABLE_LOAD, "these knobs miss the SLO at any load, so only the queue is kept stable")
    return Stage("capacity", known.carried, "as measured; no twin fits" if known.carried else "not measured yet")
