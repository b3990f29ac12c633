"""A replica of several pods that each take requests, seen as one engine with all their ranks."""

from collections.abc import Sequence
from dataclasses import replace

from phasetune.observation import Interval, Observation, merged


def _added(own: Interval, other: Observation) -> Interval:
    """The pods are scraped at different moments, so the other's nearest interval counts, at its rate."""
    near = min(other.intervals, key=lambda each: abs((each.end or 0.0) - (own.end or 0.0)))
    share = own.seconds / near.seconds if own.seconds and near.seconds else 1.0
    gauges, counters = dict(own.gauges), dict(own.counters)
    for name, value in near.gauges.items():
        gauges[name] = (sum if name in ("running", "waiting") else max)((gauges.get(name, 0.0), value))
    for name, grown in near.counters.items():
        counters[name] = counters.get(name, 0.0) + share * grown
    return replace(own, gauges=gauges, counters=counters)


def as_one(members: Sequence[Observation]) -> Observation:
    """The leader comes first. What is wrong with one pod is wrong with the replica."""
    leader, *workers = members
    if not workers:
        return leader
    whole, intervals = merged(members), leader.intervals
    for worker in workers:
        intervals = [_added(each, worker) for each in intervals] if worker.intervals else []
    lives = [each.live for each in members if each.live]
    worst = max(lives, key=lambda live: (not live.active, live.stalled, live.knobs), default=None)
    ranks = sum(each.engine.ranks for each in members if each.engine)
    return replace(
        whole,
        name=leader.name,
        problem=next((f"{each.name}: {each.problem}" for each in members if each.problem), None),
        engine=whole.engine and replace(whole.engine, ranks=ranks),
        live=worst if len(lives) == len(members) else None,
        intervals=intervals,
    )
