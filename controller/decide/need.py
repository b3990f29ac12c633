"""How many replicas the twin's capacity and the forecast call for."""

import math
from typing import NamedTuple

from phasetune.controller.decide.demand import work
from phasetune.controller.decide.situation import Situation
from phasetune.controller.decide.state import Demand, Study
from phasetune.tuner.forecast import forecast

STABLE_SECONDS = 300.0
"""A scale-down provides for the highest need of this long: about what a replica's drain and next start would cost."""
SPREADS = 2.0
"""The margin over the expected load, in standard deviations of the forecast's errors."""
SAMPLING_SCATTER = 0.03
"""Capacities differ this much between studies of the same traffic. More than that is the traffic changing."""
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
    lately: float
    """The most that was ample in the last STABLE_SECONDS."""


def provision(situation: Situation, demand: tuple[Demand, ...], study: Study) -> Provision:
    loads = [(sample.time, sample.rate * work(study.profile, sample)) for sample in demand]
    outlook, headroom = forecast(loads, situation.view.startup_seconds, STABLE_SECONDS), situation.spec.headroom or 0.0
    scatter = max(0.0, study.scatter - SAMPLING_SCATTER) * outlook.expected
    margin = max(SPREADS * math.hypot(outlook.spread, scatter), headroom * outlook.expected)
    least, ample = outlook.expected + margin / 2, outlook.expected + margin
    if situation.verdict.status == "met":  # A shortfall within the twin's own error then needs no answer.
        least /= 1 + SAMPLING_SCATTER
    if outlook.present > ample:  # A surge that the past did not prepare for.
        least = ample = outlook.present * (1 + headroom)
    lately = max(ample, outlook.highest_expected + margin, outlook.highest_seen)
    return Provision(outlook.expected, least, ample, lately)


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


def lowest_step(replicas: int, need: float) -> int:
    """Capacity was judged at another load, so a pool goes down in steps, and in smaller ones near its need."""
    return min(replicas - max(1, replicas // 4), max(math.ceil(1.5 * need), replicas // 2))
