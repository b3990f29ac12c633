"""Stage 1: the GPU time that arrives each second, so that long prompts and long answers weigh what they cost."""

from collections.abc import Sequence

from phasetune.analysis.economics import pool_rate
from phasetune.controller.decide.fleet import Stage
from phasetune.controller.decide.situation import RECENT_SECONDS, Situation, context_tokens
from phasetune.controller.decide.state import Demand
from phasetune.observation import Observation, merged
from phasetune.tuner.cost.step import StepCost
from phasetune.tuner.twin.workload import hit_rate

HISTORY_SECONDS = 7200.0
BACKLOG_SECONDS = 120.0
"""In which a router's queue is to be worked off."""


def measure(situation: Situation, history: Sequence[Demand]) -> Demand | None:
    """The last minute. It counts arrivals, refused ones too: the rate of finished requests flattens under overload."""
    engines = list(situation.seen.values())
    if not situation.watched_seconds or pool_rate(engines, "arrivals") is None:
        return None
    whole = merged(Observation(intervals=each.intervals) for each in engines)
    # Replicas that cannot be seen are taken to get as much as the others.
    rate = (whole.total("arrivals") or 0) / situation.watched_seconds * len(situation.ready) / len(engines)
    time, started, finished = round(situation.now), whole.total("first_tokens") or 0, whole.total("finished") or 0
    if not started and history:
        return history[-1]._replace(time=time, rate=round(rate, 3))
    prompt = (whole.total("prompt_tokens") or 0) / max(started, 1)
    answered = sum(lengths.total for each in engines if (lengths := each.histograms.get("output_length")))
    # Long answers finish late, so a shift towards them shows first in the tokens being generated.
    output = max(answered / max(finished, 1), (whole.total("output_tokens") or 0) / max(started, finished, 1), 1.0)
    cached = prompt * hit_rate(whole)
    return Demand(time, round(rate, 3), round(prompt), round(cached), round(output, 1), context_tokens(engines))


def recorded(situation: Situation, history: Sequence[Demand], present: Demand | None) -> tuple[Demand, ...]:
    """One sample a minute. Lengths are kept and not loads, so that a new twin prices the past anew."""
    kept = tuple(each for each in history if 0 <= round(situation.now) - each.time < HISTORY_SECONDS)
    since = situation.now - kept[-1].time if kept else situation.watched_seconds
    # Ticks and scrapes do not fall on the minute.
    return (*kept, present) if present and since >= 0.9 * RECENT_SECONDS else kept


def demand(situation: Situation, present: Demand, cost: StepCost) -> Stage:
    """What waits in an engine was counted when it arrived, and no new replica can take it over."""
    waiting, work = situation.view.router_waiting, present.work(cost)
    reason = f"{present.rate:.3g} requests/s of {work:.3g} GPU-seconds each"
    reason += f", and {waiting:.0f} that wait in the router" * bool(waiting)
    return Stage("demand", (present.rate + waiting / BACKLOG_SECONDS) * work, reason)
