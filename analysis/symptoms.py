"""The symptoms in one engine's telemetry that diagnosis reasons from."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from statistics import fmean, median
from typing import NamedTuple

from phasetune.analysis.blocking import with_estimated_queue
from phasetune.distributions import Distribution
from phasetune.observation import Observation, observe_requests
from phasetune.requests import Request

SAMPLES_FROM_SPANS = 200
# A batch that stays smaller is more likely a few prompts that fill the budget than a cap.
MIN_PLATEAU = 8
FULL_CACHE = 0.9


class Moment(NamedTuple):
    """One engine at one time."""

    running: float
    waiting: float
    kv_usage: float | None = None
    lora_blocked: bool = False
    deferred: float = 0
    held_tokens: float | None = None


def _moments_from_spans(requests: list[Request]) -> list[Moment]:
    timed = [r for r in requests if r.ttft is not None and r.queue is not None and r.prefill is not None]
    if len(timed) < 2:
        return []
    starts = sorted(
        (r.arrival + (r.ttft or 0) - (r.prefill or 0), r.prompt_tokens + r.output_tokens / 2) for r in timed
    )
    ends = sorted((r.finish, r.prompt_tokens + r.output_tokens / 2) for r in timed)
    queued = sorted(r.arrival + (r.preparation or 0) for r in timed)
    taken, freed = ([0.0, *accumulate(tokens for _, tokens in events)] for events in (starts, ends))
    moments = []
    for index in range(SAMPLES_FROM_SPANS):
        time = queued[0] + (starts[-1][0] - queued[0]) * (index + 0.5) / SAMPLES_FROM_SPANS
        started, ended = bisect_right(starts, (time,)), bisect_right(ends, (time,))
        waiting = max(0, bisect_right(queued, time) - started)
        moments.append(Moment(started - ended, waiting, held_tokens=taken[started] - freed[ended]))
    return moments


def _moments(engine: Observation) -> list[Moment]:
    ranks = engine.engine.ranks if engine.engine else 1  # An older sidecar adds its ranks up.
    intervals = engine.intervals
    sightings = [*((intervals[0].opening or {},) if intervals else ()), *(interval.gauges for interval in intervals)]
    return [
        Moment(
            g["running"] / ranks,
            g["waiting"] / ranks,
            g.get("kv_usage"),
            bool(g.get("lora_blocked")) or g.get("lora_adapters", 0) > g.get("lora_slots", 0),
            g.get("deferred", 0) / ranks,
        )
        for g in sightings
        if "running" in g and "waiting" in g
    ] or _moments_from_spans(engine.requests)


def _slack(cap: float) -> float:
    return max(1.0 if cap > 4 else 0.0, 0.03 * cap)


def _share_at(cap: float, queued: list[Moment]) -> float:
    return sum(m.waiting for m in queued if m.running >= cap - _slack(cap)) / sum(m.waiting for m in queued)


class Launch(NamedTuple):
    """What the user says that the engines were started with."""

    budget: int | None = None
    cap: int | None = None


def symptoms_of(engines: Sequence[Observation], launch: Launch) -> list["Symptoms"]:
    """One for each engine, or for each of its ranks."""
    found = []
    for engine in engines:
        for part in engine.parts:
            shares = bool(engine.ranks) and "ttft" not in part.histograms
            if shares:
                part = replace(part, histograms=engine.histograms | part.histograms, sketches=engine.sketches)
            elif part.requests and "queue" not in part.sketches and "queue" not in part.histograms:
                split = observe_requests(part.name, with_estimated_queue(part.requests))
                part = replace(part, requests=split.requests, sketches=split.sketches | part.sketches)
            found.append(Symptoms(part, launch, engine.name, shares))
    return found


@dataclass(frozen=True, eq=False)
class Symptoms:
    whole: Observation
    launch: Launch
    endpoint: str = ""
    """The name of the engine that this is a rank of, or else its own."""
    shares_latencies: bool = False
    """The latencies are those of all the endpoint's ranks together."""

    @property
    def name(self) -> str:
        return self.whole.name

    @property
    def dialect(self) -> str:
        return self.whole.engine.dialect if self.whole.engine else "vllm"

    @cached_property
    def phases(self) -> dict[str, Distribution]:
        return self.whole.phases()

    def at(self, quantity: str, q: float) -> float:
        found = self.whole.distribution(quantity)
        return found.quantile(q).value if found else 0.0

    def peak(self, gauge: str) -> float:
        return max(self.whole.gauge(gauge), default=0.0)

    def prompt_tokens(self, q: float) -> float:
        """Without lengths, their mean."""
        tokens, requests = self.whole.total("prompt_tokens"), self.whole.total("first_tokens")
        return self.at("prompt_length", q) or (tokens / requests if tokens and requests else 0.0)

    @property
    def budget(self) -> int | None:
        live = self.whole.live
        return live.knobs.token_budget if live and live.active else self.launch.budget

    @property
    def cap(self) -> int | None:
        live = self.whole.live
        return live.knobs.batch_cap if live and live.active else self.launch.cap

    @property
    def chunked(self) -> bool:
        """Whether chunked prefill is known to be on."""
        return bool(self.whole.live and self.whole.live.chunked_prefill)

    @cached_property
    def moments(self) -> list[Moment]:
        return _moments(self.whole)

    @cached_property
    def queued(self) -> list[Moment]:
        return [moment for moment in self.moments if moment.waiting > 0]

    @cached_property
    def mean_running(self) -> float:
        return fmean(moment.running for moment in self.queued or self.moments) if self.moments else 0.0

    @property
    def peak_running(self) -> float:
        return max((moment.running for moment in self.moments), default=0.0)

    @property
    def peak_waiting(self) -> float:
        return max((moment.waiting for moment in self.moments), default=0.0)

    @property
    def standing_queue(self) -> bool:
        """Requests wait most of the time, and not only behind a burst."""
        busy = [moment for moment in self.moments if moment.running]
        return bool(busy) and sum(moment.waiting >= 2 for moment in busy) >= 0.5 * len(busy)

    def _share_of_waiting(self, moments: list[Moment]) -> float:
        return sum(m.waiting for m in moments) / sum(m.waiting for m in self.queued) if self.queued else 0.0

    @staticmethod
    def plateau(moments: list[Moment], least: int = MIN_PLATEAU) -> float | None:
        """The batch that most waiting happened at, if it was never much larger. That is how an unknown cap shows."""
        queued = [moment for moment in moments if moment.waiting > 0]
        twice_alike = len(queued) == 2 and queued[0].running == queued[1].running >= MIN_PLATEAU
        if not (len(queued) > 2 or twice_alike) or median(moment.kv_usage or 0 for moment in queued) >= FULL_CACHE:
            return None
        cap = median(moment.running for moment in queued)
        highest = max(moment.running for moment in moments) - 2 * _slack(cap)
        return cap if _share_at(cap, queued) > 0.8 and cap >= max(least, highest) else None

    @cached_property
    def waiting_at_cap(self) -> float:
        """The share of all waiting that happened at the cap."""
        decoding = self.at("decode", 0.5) > 5 * self.at("prefill", 0.5) > 0 and self.waiting_on_lora < 0.5
        cap = self.cap or (self.waiting_on_kv <= 0.5 and self.plateau(self.moments, 1 if decoding else MIN_PLATEAU))
        return _share_at(cap, self.queued) if cap and self.queued else 0.0

    @property
    def shows_limits(self) -> bool:
        """Whether a cap or a full cache would have shown, had it held the queue."""
        if len(self.whole.gauge("kv_usage")) > 1:
            return len(self.queued) > (1 if self.cap else 2)
        return bool(self.cap) and any(moment.held_tokens for moment in self.queued)

    @property
    def waiting_deferred(self) -> float:
        return sum(m.deferred for m in self.queued) / sum(m.waiting for m in self.queued) if self.queued else 0.0

    @property
    def starts_none(self) -> bool:
        """Requests wait at the last few sightings, and none got a first token. A lone scrape shows it if none runs."""
        recent = self.whole.intervals[-3:]
        return bool(recent) and all(
            each.gauges.get("waiting")
            and (
                each.counters.get("first_tokens") == 0
                if each.opening or each.seconds
                else not each.gauges.get("running")
            )
            for each in recent
        )

    @property
    def waiting_on_kv(self) -> float:
        engine = self.whole.engine
        # The next prompt must fit whole, so with long prompts a cache is full before it reads 100%.
        prompt_share = self.at("prompt_length", 0.9) / engine.kv_tokens if engine and engine.kv_tokens else 0.0
        full = max(0.5, min(FULL_CACHE, 1 - prompt_share))
        return self._share_of_waiting([m for m in self.queued if (m.kv_usage or 0) >= full])

    @property
    def waiting_at_token_plateau(self) -> float:
        """From spans alone, a full cache shows as the same number of held tokens whenever requests wait."""
        held = [moment.held_tokens for moment in self.queued if moment.held_tokens]
        if len(held) < 10 or self.at("decode", 0.5) < 5 * self.at("prefill", 0.5):
            return 0.0
        level = median(held)
        if max(moment.held_tokens or 0 for moment in self.moments) > 1.25 * level:
            return 0.0
        return self._share_of_waiting([m for m in self.queued if abs((m.held_tokens or 0) / level - 1) < 0.08])

    @property
    def waiting_on_lora(self) -> float:
        return self._share_of_waiting([moment for moment in self.queued if moment.lora_blocked])

    @property
    def preemptions(self) -> float:
        return self.whole.total("preemptions") or 0.0

    @property
    def quiet_step(self) -> float:
        """The time of a step without prefill."""
        return self.at("itl", 0.25) or self.at("tpot", 0.05)

    @property
    def full_step(self) -> float:
        """The time of a step while requests wait."""
        busy = [i.counters for i in self.whole.intervals if i.gauges.get("waiting") and i.counters.get("gaps")]
        if busy:
            return sum(counters["gap_seconds"] for counters in busy) / sum(counters["gaps"] for counters in busy)
        return self.at("itl", 0.95) or self.at("tpot", 0.9)

    @property
    def step_tokens(self) -> float | None:
        """The budget, or else the tokens per step while requests wait."""
        if self.budget:
            return self.budget
        busy = [i for i in self.whole.intervals if i.gauges.get("waiting") and i.seconds]
        tokens = sum(i.counters.get("prompt_tokens", 0) + i.counters.get("output_tokens", 0) for i in busy)
        return tokens / sum(i.seconds or 0 for i in busy) * self.full_step if tokens and self.full_step else None

    def front_end(self, q: float) -> float:
        """Preparation, less the wait for the running step to end, which is the engine's."""
        step = self.at("itl", 0.99)
        if "preparation" in self.phases:
            return max(0.0, self.at("preparation", q) - (step or self.at("prefill", q)))
        if self.standing_queue or not {"ttft", "queue", "prefill"} <= self.phases.keys():
            return 0.0  # Under a backlog, TTFT and the other histograms count different requests.
        ttft, queue, prefill = (self.phases[phase].mean for phase in ("ttft", "queue", "prefill"))
        return max(0.0, ttft - queue - prefill - step / 2) / ttft * self.at("ttft", q) if ttft else 0.0
