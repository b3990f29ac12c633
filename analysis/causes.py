"""Why one engine, or one rank, misses an objective."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from phasetune.analysis.blocking import LARGER, blocking
from phasetune.analysis.symptoms import Symptoms
from phasetune.analysis.verdict import Verdict
from phasetune.slo import Objective
from phasetune.units import format_duration as took

# Beyond these a GPU is busy computing, and a higher budget or a larger batch adds little throughput.
EFFICIENT_BUDGET, EFFICIENT_BATCH = 1024, 192
# Up to this budget a step costs about as much as reading the weights, on any GPU.
WASTEFUL_BUDGET = 256
SHORT_PROMPT = 256
MOST_OF_THE_WAITING = 0.4

Reason = tuple[str, str]
Reasons = Iterator[Reason]
"""Causes with their evidence, the likeliest first."""


def backlog_of(engine: Symptoms) -> str:
    waiting = f"up to {engine.peak_waiting:.0f} requests wait" if engine.peak_waiting else "none wait"
    return f"{waiting} with {engine.mean_running:.0f} running"


def admission(engine: Symptoms) -> Reasons:
    """Limits that kept waiting requests out of the batch."""
    kv = "the KV cache is full" + (f", with {engine.preemptions:.0f} preemptions" if engine.preemptions else "")
    adapters, slots = engine.peak("lora_adapters"), engine.peak("lora_slots")
    limits = [
        (
            engine.waiting_at_cap,
            "batch-cap",
            f"the batch stands at {engine.cap or round(engine.peak_running)} requests",
        ),
        (engine.waiting_on_kv, "kv-cache-full", kv),
        (engine.waiting_on_lora, "lora-slots", f"up to {adapters:.0f} adapters want {slots:.0f} LoRA slots"),
    ]
    if not engine.waiting_at_cap:
        limits.append((engine.waiting_at_token_plateau, "kv-cache-full", "the batch holds the same number of tokens"))
    for share, cause, evidence in sorted(limits, key=lambda limit: -limit[0]):
        if share >= MOST_OF_THE_WAITING:
            yield cause, f"during {share:.0%} of the waiting, {evidence}"
    if engine.preemptions >= max(3, 0.02 * (engine.whole.total("finished") or 0)):
        yield "kv-cache-full", kv


class Case(NamedTuple):
    """What is true of the whole service."""

    verdict: Verdict
    split: bool


@dataclass(frozen=True)
class Examination:
    case: Case
    engine: Symptoms

    def first_token(self, objective: Objective) -> Reasons:
        engine, q = self.engine, objective.quantile
        parts = {"queue": engine.at("queue", q), "prefill": engine.at("prefill", q), "front end": engine.front_end(q)}
        if "queue" in engine.phases and "prefill" not in engine.phases:
            parts["prefill"] = max(0.0, engine.at("ttft", q) - parts["queue"])
        largest = max(parts.values())
        if not largest:  # This engine does not split TTFT.
            yield from self.waiting(objective) if engine.queued else self._prefilling(q)
            return
        for part in sorted((part for part in parts if parts[part] >= largest / 3), key=lambda part: -parts[part]):
            if part == "queue":
                yield from self.waiting(objective)
            elif part == "prefill":
                yield from self._blocked(objective)
                yield from self._prefilling(q)
            else:
                yield "front-end", f"{took(parts[part])} pass outside the engine's queue and prefill"

    def waiting(self, objective: Objective) -> Reasons:
        engine, q = self.engine, objective.quantile
        limits, blocked = list(admission(engine)), list(self._blocked(objective))
        if blocked and not engine.whole.gauge("waiting"):
            limits = []  # While one prompt takes every step, the batch stands still as if at a limit.
        # Steps are also small under a low cap, so their size alone does not blame the budget.
        starved = self._starved() and (engine.budget or engine.shows_limits)
        yield from blocked
        if self.case.split:
            # A prefill engine's batch is as many prompts as fill its budget, which is no plateau at a cap.
            yield from (limit for limit in limits if engine.cap or limit[0] != "batch-cap")
            yield "prefill-pool-short", backlog_of(engine)
        elif limits:
            if self._saturated():
                yield "overload", f"{backlog_of(engine)}, and the batch is already as large as decoding allows"
            yield from limits
        elif blocked:
            return
        elif engine.waiting_deferred >= MOST_OF_THE_WAITING:
            yield (
                "stuck-queue",
                f"{backlog_of(engine)}; the engine defers them, as it does for a KV transfer or a grammar",
            )
        elif engine.starts_none:
            yield "stuck-queue", f"{backlog_of(engine)}, and none is seen to start"
        elif starved and (engine.standing_queue or (engine.step_tokens or 0) <= WASTEFUL_BUDGET):
            yield "budget-starves-prefill", self._starvation()
        elif not engine.standing_queue and engine.at("prefill", q) >= engine.at("queue", q) / 3 > 0:
            yield "long-prompts", f"requests wait behind prompts of {engine.prompt_tokens(q):,.0f} tokens"
        elif not engine.queued:
            yield "queueing", "requests waited, but nothing here caught the queue to show which limit held them"
        elif self._saturated() or engine.shows_limits:
            yield "overload", f"{backlog_of(engine)}, and neither the cap nor the KV cache holds them back"
        else:
            yield "queueing", f"{backlog_of(engine)}; this evidence does not show which limit holds them"

    def _blocked(self, objective: Objective) -> Reasons:
        engine, wait = self.engine, self.engine.at("queue", objective.quantile)
        if engine.whole.requests:
            if found := blocking(engine.whole.requests, objective.target):
                blocker = f"{found.blocker.prompt_tokens:,} tokens that took {took(found.blocker.prefill or 0)}"
                yield (
                    "head-of-line-blocking",
                    f"{found.blocked} of {found.late} late requests waited behind far longer prompts, up to {blocker}",
                )
            return
        if not engine.whole.seconds or engine.standing_queue:
            return  # Over an engine's whole life, there is always some long prompt to blame.
        longest, usual = engine.at("prompt_length", 1.0), engine.at("prompt_length", 0.5)
        slowest, quick = engine.at("prefill", 1.0), engine.at("prefill", 0.5)
        explains = 2 * slowest >= engine.at("queue", 1.0) and wait > max(objective.target / 2, 2 * LARGER * quick)
        if explains and longest >= 2 * LARGER * usual > 0:
            few = f"a few of up to {longest:,.0f} tokens, which take up to {took(slowest)}"
            yield "head-of-line-blocking", f"prompts of about {usual:,.0f} tokens queue, beside {few}"

    def _prefilling(self, q: float) -> Reasons:
        engine, tokens = self.engine, self.engine.prompt_tokens(q)
        seconds = engine.at("prefill", q) or engine.at("ttft", q)
        if self._starved() and (engine.step_tokens or tokens) <= min(WASTEFUL_BUDGET, tokens / 4):
            yield "budget-starves-prefill", self._starvation()
        elif self._saturated() or (engine.standing_queue and self.case.split):
            yield "prefill-pool-short" if self.case.split else "overload", backlog_of(engine)
        elif tokens > (SHORT_PROMPT if "prefill" in engine.phases or "queue" in engine.phases else EFFICIENT_BUDGET):
            yield "long-prompts", f"prompts of {tokens:,.0f} tokens take {took(seconds)} to their first token"
        else:
            yield "unexplained", f"first tokens take {took(seconds)}, and neither a queue nor long prompts were seen"

    def decoding(self, objective: Objective) -> Reasons:
        engine, (phase, q, target, _) = self.engine, objective
        quiet, slow = engine.quiet_step, engine.at(phase, q)
        batch = f"a step without prefill takes {took(quiet)}, with {engine.mean_running:.0f} requests running"
        if self.case.split:
            yield "decode-pool-short" if engine.mean_running >= 4 else "slow-decode", batch
            return
        if self._saturated():
            yield "overload", backlog_of(engine)
        gaps = engine.phases[phase].count if phase in engine.phases else 0
        if engine.preemptions >= max(3, (1 - q) * gaps):
            yield "kv-cache-full", f"requests were preempted in mid-answer {engine.preemptions:.0f} times"
        if quiet > 0.9 * target or slow < 1.4 * quiet:
            yield "slow-decode", batch
        if slow >= 1.4 * quiet:
            budget = f" under a budget of {engine.budget}" if engine.budget else ""
            yield "prefill-stalls-decode", f"steps without prefill take {took(quiet)}; prompts stretch the rest{budget}"

    def _saturated(self) -> bool:
        """A queue stands while the batch is as large as makes sense."""
        checks = (check.objective for check in self.case.verdict.checks if check.objective.phase == "tpot")
        slow = any(self.engine.at("tpot", each.quantile) > each.target for each in checks)
        return self.engine.standing_queue and (slow or self.engine.mean_running >= EFFICIENT_BATCH)

    def _starved(self) -> bool:
        tokens, checks = self.engine.step_tokens, self.case.verdict.checks
        targets = [check.objective.target for check in checks if check.objective.phase in ("tpot", "itl")]
        has_time = 0 < self.engine.full_step < 0.6 * min(targets, default=0.06)
        return tokens is not None and (tokens <= WASTEFUL_BUDGET or (tokens <= EFFICIENT_BUDGET and has_time))

    def _starvation(self) -> str:
        engine = self.engine
        return (
            f"a step holds {engine.step_tokens:.0f} tokens, {engine.mean_running:.0f} of them decodes, "
            f"and takes only {took(engine.full_step)}"
        )
