"""Why objectives are missed, ranked by the objective that is missed worst."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from phasetune.analysis.pairs import Service
from phasetune.analysis.symptoms import Symptoms
from phasetune.analysis.verdict import HUNG_SECONDS, Check, Verdict, hung_seconds, judge
from phasetune.slo import Objective
from phasetune.units import format_duration as took

MIN_REQUESTS = 20
# Beyond these a GPU is busy computing, and a higher budget or a larger batch adds little throughput.
EFFICIENT_BUDGET, EFFICIENT_BATCH = 1024, 192
# Up to this budget a step costs about as much as reading the weights, on any GPU.
WASTEFUL_BUDGET = 256
SLOW_REPLICA_FACTOR = 1.3

NEXT_STEPS = {
    "prefill-stalls-decode": "Lower the token budget (--max-num-batched-tokens), to cut prompts into smaller chunks.",
    "batch-cap": "Raise the batch cap (--max-num-seqs); add a replica if TPOT has no room for a larger batch.",
    "kv-cache-full": "Give the KV cache room (--kv-cache-dtype fp8, --gpu-memory-utilization), or add a replica.",
    "budget-starves-prefill": "Raise the token budget (--max-num-batched-tokens); steps have time to spare.",
    "long-prompts": "Shorten or cache the prompts, raise tensor parallelism, or give long prompts their own SLO.",
    "slow-decode": "Decode fewer requests per replica, or use a faster GPU, quantisation or speculation.",
    "front-end": "Give the API server more CPU or more processes (--api-server-count).",
    "lora-slots": "Raise --max-loras, or route each adapter to fewer replicas.",
    "slow-replica": "Check its GPU for throttling and its node for neighbours, then replace the pod.",
    "prefill-pool-short": "Add a prefill replica, or move one over from the decode pool.",
    "decode-pool-short": "Add a decode replica; if that pool is idle, check the KV transfer link.",
    "overload": "Add replicas or shed load; no knob adds enough capacity.",
    "healthy": "Nothing to fix. `phasetune plan` tells whether fewer GPUs would do.",
    "too-little-data": "Look at a longer or busier stretch, or send spans for the phases that are missing.",
}


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    advice: str = ""

    @property
    def next(self) -> str:
        return self.advice or NEXT_STEPS[self.cause]


Reasons = Iterator[tuple[str, str]]
"""Causes with their evidence, the likeliest first."""


def diagnose(
    objectives: Sequence[Objective], service: Service, budget: int | None = None, cap: int | None = None
) -> list[Finding]:
    """Without objectives, a queue of over a second and gaps of five times the usual count as trouble."""
    front, back = Symptoms(service.entry, budget, cap), Symptoms(service.exit, budget, cap)
    if not objectives:
        objectives = [Objective("queue", 0.95, 1.0)]
        objectives += [Objective("itl", 0.99, 5 * usual)] if (usual := back.at("itl", 0.5)) else []
    verdict = judge(objectives, service)
    case = _Case(service, verdict, front, back)
    found: dict[str, str] = {}
    for cause, evidence in case.reasons():
        found.setdefault(cause, evidence)
    if found:
        return [Finding(cause, evidence) for cause, evidence in found.items()]
    requests = max((service.phases[p].count for p in ("ttft", "e2e") if p in service.phases), default=0)
    if requests < MIN_REQUESTS or not any(check.estimate for check in verdict.checks):
        return [Finding("too-little-data", f"{requests:.0f} requests were seen; {verdict}")]
    unjudged = " and ".join(check.objective.name for check in verdict.checks if check.status == "unknown")
    advice = (
        f"Nothing seen is wrong, but this evidence cannot judge {unjudged}: add scrapes, spans or the live scheduler."
    )
    return [Finding("healthy", "; ".join(map(str, verdict.checks)), advice if unjudged else "")]


@dataclass(frozen=True)
class _Case:
    service: Service
    verdict: Verdict
    front: Symptoms
    back: Symptoms

    def reasons(self) -> Reasons:
        for engine in self.service.engines:
            if (seconds := hung_seconds(engine)) >= HUNG_SECONDS:
                yield "slow-replica", f"{engine.name} has held requests for {took(seconds)} without a token"
        missed = [c for c in self.verdict.checks if c.ratio > 1 and (c.status == "broken" or c.count >= MIN_REQUESTS)]
        if missed:
            yield from self._slow_replicas(self.back, "tpot")
            yield from self._slow_replicas(self.front, "prefill") if self.service.split else ()
        for check in sorted(missed, key=lambda check: -check.ratio):
            for cause, evidence in self._explain(check):
                yield cause, f"{check}: {evidence}"
        if self.verdict.faults and self.front.queued and self.front.whole.total("output_tokens") != 0:
            for cause, evidence in self._waiting(self.front, 0.95):
                yield cause, f"{self.verdict.faults[-1]}: {evidence}"

    def _explain(self, check: Check) -> Reasons:
        phase, q, _ = check.objective
        if check.status == "broken" and (check.estimate is None or check.estimate.value <= check.objective.target):
            yield "overload", "the requests that were served were on time"
        elif phase in ("tpot", "itl"):
            yield from self._decoding(phase, q, check.objective.target)
        elif phase == "queue":
            yield from self._waiting(self.front, q)
        elif phase == "e2e" and self.back.at("decode", q) > self.front.at("ttft", q):
            yield from self._decoding("tpot", q, self.back.at("tpot", q) / check.ratio)
        else:
            yield from self._first_token(q)

    def _slow_replicas(self, pool: Symptoms, phase: str) -> Reasons:
        paces = {}
        for engine in pool.engines:
            found = engine.distribution(phase) or engine.distribution("itl")
            if found and found.count >= 2 * MIN_REQUESTS:
                # Its fastest requests show the GPU; the rest also show which prompts it happened to get.
                fast = found.quantile(0.1)
                gaps = engine.distribution("itl")
                quiet = fast if fast.precise or not gaps else gaps.quantile(0.1)
                paces[engine.name] = quiet.value, found.count
        for name, (pace, served) in paces.items():
            others = [figures for other, figures in paces.items() if other != name]
            if not others:
                return
            usual, usually_served = map(median, zip(*others, strict=True))
            if pace > SLOW_REPLICA_FACTOR * usual and served <= 1.15 * usually_served:
                yield (
                    "slow-replica",
                    f"{name} takes {took(pace)} where its peers take {took(usual)}, under no more load",
                )

    def _first_token(self, q: float) -> Reasons:
        pool = self.front
        parts = {"queue": pool.at("queue", q), "prefill": pool.at("prefill", q), "front end": pool.front_end(q)}
        if self.service.split and "handover" in self.service.phases:
            parts["handover"] = self.service.phases["handover"].quantile(q).value
        largest = max(parts.values())
        if not largest:  # This engine does not split TTFT.
            yield from self._waiting(pool, q) if pool.queued else self._prefilling(q)
            return
        for part in sorted((part for part in parts if parts[part] >= largest / 3), key=lambda part: -parts[part]):
            if part == "queue":
                yield from self._waiting(pool, q)
            elif part == "prefill":
                yield from self._prefilling(q)
            elif part == "handover":
                yield "decode-pool-short", f"the hand-over takes {took(parts[part])}; {_backlog(self.back)}"
                yield from self._admission(self.back)
            else:
                yield "front-end", f"{took(parts[part])} pass outside the engine's queue and prefill"

    def _admission(self, pool: Symptoms) -> Reasons:
        """Limits that kept waiting requests out of the batch."""
        kv = f"the KV cache is full, with {pool.preemptions:.0f} preemptions"
        limits = [
            (pool.waiting_on_lora, "lora-slots", "every LoRA slot is taken by another adapter"),
            (pool.waiting_at_cap, "batch-cap", f"the batch stands at {pool.cap or round(pool.peak_running)} requests"),
            (pool.waiting_on_kv, "kv-cache-full", kv),
        ]
        if not pool.waiting_at_cap:
            limits.append((pool.waiting_at_token_plateau, "kv-cache-full", "the batch holds the same number of tokens"))
        for share, cause, evidence in sorted(limits, key=lambda limit: -limit[0]):
            if share >= 0.4:
                yield cause, f"during {share:.0%} of the waiting, {evidence}"
        if pool.preemptions >= max(3, 0.02 * (pool.whole.total("finished") or 0)):
            yield "kv-cache-full", kv

    def _waiting(self, pool: Symptoms, q: float) -> Reasons:
        limits = list(self._admission(pool))
        if self.service.split:
            # A prefill engine's batch is as many prompts as fill its budget, which is no plateau at a cap.
            yield from (limit for limit in limits if pool.cap or limit[0] != "batch-cap")
            yield "prefill-pool-short", _backlog(pool)
        elif limits:
            if self._saturated():
                yield "overload", f"{_backlog(pool)}, and the batch is already as large as decoding allows"
            yield from limits
        elif self._starved() and (pool.standing_queue or (pool.step_tokens or 0) <= WASTEFUL_BUDGET):
            yield "budget-starves-prefill", self._starvation()
        elif not pool.standing_queue and pool.at("prefill", q) >= pool.at("queue", q) / 3:
            yield "long-prompts", f"requests wait behind prompts of {pool.at('prompt_length', q):,.0f} tokens"
        elif not pool.queued:
            yield "overload", "requests queue at times, but no scrape caught the queue to show which limit held them"
        else:
            yield "overload", f"{_backlog(pool)}, and neither the cap nor the KV cache holds them back"

    def _prefilling(self, q: float) -> Reasons:
        pool, tokens = self.front, self.front.at("prompt_length", q)
        if self._starved() and (pool.step_tokens or tokens) <= min(WASTEFUL_BUDGET, tokens / 4):
            yield "budget-starves-prefill", self._starvation()
        elif self._saturated() or (pool.standing_queue and self.service.split):
            yield "prefill-pool-short" if self.service.split else "overload", _backlog(pool)
        else:
            yield "long-prompts", f"prompts of {tokens:,.0f} tokens take {took(pool.at('prefill', q))} to prefill"

    def _decoding(self, phase: str, q: float, target: float) -> Reasons:
        pool = self.back
        quiet, slow = pool.quiet_step, pool.at(phase, q)
        batch = f"a step without prefill takes {took(quiet)}, with {pool.mean_running:.0f} requests running"
        if self.service.split:
            yield "decode-pool-short" if pool.mean_running >= 4 else "slow-decode", batch
            return
        if self._saturated():
            yield "overload", _backlog(pool)
        gaps = pool.phases[phase].count if phase in pool.phases else 0
        if pool.preemptions >= max(3, (1 - q) * gaps):
            yield "kv-cache-full", f"requests were preempted in mid-answer {pool.preemptions:.0f} times"
        if quiet > 0.9 * target or slow < 1.4 * quiet:
            yield "slow-decode", batch
        if slow >= 1.4 * quiet:
            budget = f" under a budget of {pool.budget}" if pool.budget else ""
            yield "prefill-stalls-decode", f"steps without prefill take {took(quiet)}; prompts stretch the rest{budget}"

    def _saturated(self) -> bool:
        """A queue stands while the batch is as large as makes sense."""
        slow = any(check.objective.phase == "tpot" and check.ratio > 1 for check in self.verdict.checks)
        return self.front.standing_queue and (slow or self.front.mean_running >= EFFICIENT_BATCH)

    def _starved(self) -> bool:
        tokens = self.front.step_tokens
        targets = [check.objective.target for check in self.verdict.checks if check.objective.phase in ("tpot", "itl")]
        has_time = 0 < self.front.full_step < 0.6 * min(targets, default=0.06)
        return tokens is not None and (tokens <= WASTEFUL_BUDGET or (tokens <= EFFICIENT_BUDGET and has_time))

    def _starvation(self) -> str:
        pool = self.front
        return (
            f"a step holds {pool.step_tokens:.0f} tokens, {pool.mean_running:.0f} of them decodes, "
            f"and takes only {took(pool.full_step)}"
        )


def _backlog(pool: Symptoms) -> str:
    return f"up to {pool.peak_waiting:.0f} requests wait with {pool.mean_running:.0f} running"
