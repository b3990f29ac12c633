"""The symptoms in one pool's telemetry that diagnosis reasons from."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from statistics import fmean, median
from typing import NamedTuple

from phasetune.distributions import Distribution
from phasetune.observation import Observation, merged
from phasetune.requests import Request

SAMPLES_FROM_SPANS = 200
# A batch that stays smaller is more likely a few prompts that fill the budget than a cap.
MIN_PLATEAU = 8


class Moment(NamedTuple):
    """One engine at one time."""

    running: float
    waiting: float
    kv_usage: float | None = None
    lora_blocked: bool = False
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
    ranks = engine.engine.ranks if engine.engine else 1
    return [
        Moment(g["running"] / ranks, g["waiting"] / ranks, g.get("kv_usage"), bool(g.get("lora_blocked")))
        for g in (interval.gauges for interval in engine.intervals)
        if "running" in g and "waiting" in g
    ] or _moments_from_spans(engine.requests)


@dataclass(frozen=True)
class Symptoms:
    engines: Sequence[Observation]
    stated_budget: int | None = None
    stated_cap: int | None = None

    @cached_property
    def whole(self) -> Observation:
        return merged(self.engines)

    @cached_property
    def phases(self) -> dict[str, Distribution]:
        return self.whole.phases()

    def at(self, quantity: str, q: float) -> float:
        found = self.whole.distribution(quantity)
        return found.quantile(q).value if found else 0.0

    @property
    def budget(self) -> int | None:
        return next((e.live.knobs.token_budget for e in self.engines if e.live and e.live.active), self.stated_budget)

    @property
    def cap(self) -> int | None:
        return next((e.live.knobs.batch_cap for e in self.engines if e.live and e.live.active), self.stated_cap)

    @cached_property
    def moments(self) -> list[Moment]:
        return [moment for engine in self.engines for moment in _moments(engine)]

    @cached_property
    def queued(self) -> list[Moment]:
        return [moment for moment in self.moments if moment.waiting > 0]

    @property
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

    @property
    def waiting_at_cap(self) -> float:
        """The share of all waiting that happened at the cap. An unknown cap shows as a plateau."""
        if self.cap is None and (len(self.queued) < 3 or self.waiting_on_kv > 0.5):
            return 0.0
        cap = self.cap or median(moment.running for moment in self.queued)
        slack = max(1.0 if cap > 4 else 0.0, 0.03 * cap)
        share = self._share_of_waiting([m for m in self.queued if m.running >= cap - slack])
        return share if self.cap or (share > 0.8 and cap >= max(MIN_PLATEAU, self.peak_running - 2 * slack)) else 0.0

    @property
    def waiting_on_kv(self) -> float:
        engine = self.whole.engine
        # The next prompt must fit whole, so with long prompts a cache is full before it reads 100%.
        prompt_share = self.at("prompt_length", 0.9) / engine.kv_tokens if engine and engine.kv_tokens else 0.0
        full = max(0.5, min(0.9, 1 - prompt_share))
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
