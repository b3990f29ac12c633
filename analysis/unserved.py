"""The requests that no histogram holds: those that were turned away or cut short, and those that still wait."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from phasetune.observation import Interval, Observation
from phasetune.requests import Request

HUNG_SECONDS = 30.0
CLOSE_SECONDS = 120.0
"""Two sightings further apart may be of different requests, with an idle engine between them."""
FEW_WAITING = 4
_PROGRESS = ("output_tokens", "prompt_tokens", "gaps", "first_tokens", "computed_tokens")


class Lost(NamedTuple):
    refused: float = 0
    failed: float = 0
    abandoned: float = 0
    served: float = 0

    @property
    def total(self) -> float:
        return self.refused + self.failed + self.abandoned

    def __str__(self) -> str:
        kinds = {"were refused": self.refused, "failed": self.failed, "were abandoned by their clients": self.abandoned}
        parts = [(f"{count:,.0f}", what) for what, count in kinds.items() if count]
        parts[0] = f"{parts[0][0]} of {self.total + self.served:,.0f} requests", parts[0][1]
        return ", ".join(map(" ".join, parts))


def lost(sides: Sequence[Observation], requests: Sequence[Request]) -> Lost:
    """`sides` are the pools that a request passes, in order."""
    counts = dict.fromkeys(("refused", "failed", "errored", "aborted", "abandoned"), 0.0)
    for side in sides:
        for interval in side.intervals:
            for name in counts.keys() & interval.counters.keys():
                counts[name] += interval.counters[name]
    failed, abandoned = (
        counts["failed"] + counts["errored"],
        counts["aborted"] - counts["errored"] + counts["abandoned"],
    )
    if not any(counts.values()):
        failed = sum(request.failed for request in requests)
    back = sides[-1]
    served = max((back.total("finished") or 0) - (back.total("aborted") or 0), back.span_count)
    return Lost(counts["refused"], failed, abandoned, served)


class Silence(NamedTuple):
    """A stretch in which an engine held requests at every sighting, and made no progress."""

    end: float
    seconds: float
    intervals: int
    lasts: bool

    @property
    def hang(self) -> bool:
        return self.seconds >= HUNG_SECONDS and (self.intervals > 1 or self.seconds <= CLOSE_SECONDS)


def _held(gauges: dict[str, float]) -> float:
    return gauges.get("running", 0) + gauges.get("waiting", 0)


def _opening(intervals: list[Interval], index: int) -> dict[str, float]:
    """An older sidecar does not send it."""
    return intervals[index].opening or (intervals[index - 1].gauges if index else {})


def _silent(interval: Interval, opening: dict[str, float]) -> bool:
    progress = [interval.counters[name] for name in _PROGRESS if name in interval.counters]
    # A long prompt books no token until its last chunk, but fills the cache meanwhile.
    filling = interval.gauges.get("kv_usage", 0) > opening.get("kv_usage", 1) and interval.gauges.get("running")
    return bool(progress and not any(progress) and _held(opening) and _held(interval.gauges) and not filling)


def silences(engine: Observation) -> list[Silence]:
    found: list[Silence] = []
    intervals, last = engine.intervals, -2
    for index, interval in enumerate(intervals):
        if not interval.counters.get("output_tokens") and _silent(interval, _opening(intervals, index)):
            seconds, count = found.pop()[1:3] if last == index - 1 else (0.0, 0)
            lasts, last = index == len(intervals) - 1, index
            found.append(Silence(interval.end or 0.0, seconds + (interval.seconds or 0.0), count + 1, lasts))
    return found


def workers(engine: Observation) -> list[Observation]:
    """The ranks, if each shows its own progress. Otherwise the engine."""
    shown = engine.ranks and all(
        any(rank.total(name) is not None for name in _PROGRESS) for rank in engine.ranks.values()
    )
    return engine.parts if shown else [engine]


def hung_seconds(engine: Observation) -> float:
    """For how long, up to now, the engine or one of its ranks is shown to have held requests without a token."""
    found = (each for part in workers(engine) for each in silences(part))
    return max((each.seconds for each in found if each.lasts and each.hang), default=0.0)


class Backlog(NamedTuple):
    waiting: float = 0
    overdue: float = 0
    """Of those, the least number that have waited beyond the target."""
    unusual: bool = False
    """More wait than the engine starts within the target."""


def backlog(engine: Observation, target: float) -> Backlog:
    """At the last sighting. The few that wait a moment on any busy engine are neither overdue nor unusual."""
    intervals = engine.intervals
    gauges = intervals[-1].gauges if intervals else {}
    waiting, running = gauges.get("waiting", 0.0), gauges.get("running", 0.0)
    if not waiting:
        return Backlog()
    seconds, started, preempted, least, earlier = 0.0, 0.0, 0.0, waiting, None
    for index in reversed(range(len(intervals))):
        counters = intervals[index].counters
        seconds += intervals[index].seconds or 0.0
        started += counters.get("first_tokens", counters.get("finished", math.inf)) + counters.get("aborted", 0.0)
        preempted += counters.get("preemptions", 0.0)
        earlier = _opening(intervals, index).get("waiting")
        least = min(least, earlier or 0.0)
        if seconds >= max(target, 10.0):
            break
    if not seconds or started == math.inf:
        return Backlog(waiting, 0, not running or waiting > FEW_WAITING + 3 * math.sqrt(running))
    # By Little's law, this many wait if each waits as long as it may. Chance adds to that.
    usual = started / seconds * target
    usual += 3 * math.sqrt(usual) + FEW_WAITING
    left_over = least - started - preempted - running
    return Backlog(waiting, max(0.0, left_over, least - usual) if seconds >= target else 0.0, waiting > usual)


def queues(engine: Observation) -> list[Observation]:
    """The ranks, if they count their own requests, as vLLM's do. Otherwise the engine."""
    counted = engine.ranks and all(rank.total("finished") is not None for rank in engine.ranks.values())
    return engine.parts if counted else [engine]


def mean_wait(engine: Observation) -> float:
    """Also by Little's law, because requests that still wait are in no histogram."""
    queue, waiting, rate = engine.distribution("queue"), engine.gauge("waiting"), engine.rate("admitted")
    recent = waiting[len(waiting) // 2 :]
    standing = sum(recent) / len(recent) / rate if recent and rate else 0.0
    if rate == 0 and backlog(engine, HUNG_SECONDS).overdue:
        standing = HUNG_SECONDS
    return max(queue.mean if queue else 0.0, standing)
