"""How many replicas the twin's capacity and the forecast call for."""

import math
from statistics import fmean
from typing import NamedTuple

from phasetune.controller.decide.demand import HISTORY_SECONDS, work
from phasetune.controller.decide.situation import Situation
from phasetune.controller.decide.state import Scaling, Study
from phasetune.tuner.forecast import forecast

TWIN_ERROR = 0.03
"""Capacities differ this much between studies of the same traffic."""
SCATTER_WEIGHT = 2.0
MISSED_WEIGHT, MOST_WIDENING = 15.0, 0.6
"""Narrow misses show that the margin is too thin for this traffic: each minute of them widens it by a quarter."""
ROOM_TO_SHRINK = 1.05
MOST_SLACK = 0.15
LOSS_ROOM = 0.1
"""Even steady traffic gets room for the loss of one replica, as far as this share of the load pays for it."""
UNSEEN_ROOM = 0.8
"""More room where the margin is most of the load and the history is short: the peaks may not have shown yet."""
BELOW_SATURATION = 0.92
MOST_RELIEF = 0.25
BACKLOG_SECONDS = 120.0
"""In which a queue is to be worked off."""


class Provision(NamedTuple):
    """Loads to provide for, in seconds of GPU work a second."""

    expected: float
    least: float
    """With half of the margin. A pool grows only when it cannot carry this, so that noise alone does not move it."""
    ample: float
    """With the whole margin."""
    safe: float
    """With room to spare. A pool shrinks only as far as this."""


def provision(situation: Situation, scaling: Scaling, study: Study) -> Provision:
    demand = scaling.demand
    loads = [(sample.time, sample.rate * work(study.profile, sample)) for sample in demand]
    outlook, headroom = forecast(loads, situation.view.startup_seconds, study.grain), situation.spec.headroom or 0.0
    scatter = SCATTER_WEIGHT * max(0.0, study.scatter - TWIN_ERROR) * outlook.expected
    margin = math.hypot(outlook.margin, scatter) * (1 + min(MISSED_WEIGHT * scaling.missed, MOST_WIDENING))
    margin = max(margin, headroom * outlook.expected)
    ample = outlook.expected + margin
    least = ample - min(margin / 2, MOST_SLACK * ample)
    if situation.verdict.status == "met":  # A shortfall within the twin's own error then needs no answer.
        least /= 1 + TWIN_ERROR
    if outlook.present > ample:  # A surge that the past did not prepare for.
        least = ample = outlook.present * (1 + headroom)
    unseen = max(0.0, 1 - (demand[-1].time - demand[0].time) / HISTORY_SECONDS)
    safe = ample * (ROOM_TO_SHRINK + UNSEEN_ROOM * unseen * (margin / ample) ** 1.5) if ample else 0.0
    with_loss = outlook.expected + min(study.current.capacity, LOSS_ROOM * outlook.expected)
    least, ample = max(least, with_loss), max(ample, with_loss)
    return Provision(outlook.expected, least, ample, max(safe, with_loss * (1 + TWIN_ERROR)))


def waiting(situation: Situation) -> float:
    """In engines. While the SLO holds, a queue there is one that capacity allows for."""
    queues = [waits[-1] for each in situation.seen.values() if (waits := each.gauge("waiting"))]
    return sum(queues) * (situation.verdict.status != "met")


def backlog(situation: Situation, loads: Provision, work_per_request: float) -> float:
    """The load that works the queues off.

    A new replica can take what waits in a router. It relieves an engine's queue only by taking arrivals from it.
    """
    each = work_per_request / BACKLOG_SECONDS
    return situation.view.router_waiting * each + min(waiting(situation) * each, MOST_RELIEF * loads.ample)


def saturated_rate(situation: Situation) -> float | None:
    """The requests a second that a replica can be given, where most have had a growing queue for a minute."""
    if situation.verdict.status != "broken":
        return None
    rates = [
        rate
        for each in situation.seen.values()
        if len(waits := each.gauge("waiting")) > 2 and 0 < waits[0] < waits[-1] and min(waits)
        if (rate := each.rate("first_tokens"))
    ]
    return BELOW_SATURATION * fmean(rates) if 2 * len(rates) > len(situation.seen) else None


def lowest_step(replicas: int, need: float) -> int:
    """Capacity was judged at another load, so a pool goes down in steps, and in smaller ones near its need."""
    return min(replicas - max(1, replicas // 4), max(math.ceil(1.5 * need), replicas // 2))
