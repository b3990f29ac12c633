"""Demand on a pool, in seconds of GPU work a second, so that long prompts and long answers weigh what they cost."""

from collections.abc import Sequence
from statistics import median

from phasetune.analysis.economics import pool_rate
from phasetune.controller.decide.state import Demand
from phasetune.observation import Observation, merged
from phasetune.tuner.profile import Profile
from phasetune.tuner.twin.workload import hit_rate

SAMPLE_SECONDS, HISTORY_SECONDS = 30.0, 1800.0
CONTEXT_PRIOR_REQUESTS = 200
CONTEXT_FALL, CONTEXT_SECONDS = 0.95, 180.0


def _context_by_lengths(prompt: float, output: float) -> float:
    return prompt + output / 2


def work(profile: Profile, demand: Demand) -> float:
    """The GPU time that one average request adds to the steps it is in."""
    _, _, prompt, cached, output, context = demand
    cost, fresh = profile.cost, max(1.0, prompt - cached)
    return (
        cost.per_token * (fresh + output - 1)
        + cost.per_attention_pair * fresh * (prompt - fresh / 2)
        + cost.per_cached_token * (output - 1) * (context or _context_by_lengths(prompt, output))
    )


def context_tokens(engines: Sequence[Observation], earlier: float = 0.0) -> float:
    """Mean lengths do not tell it: a mix of long prompts and long answers reads far less than requests that are both.

    Where few requests were running, the `earlier` figure counts too.
    """
    gauges = [
        (interval.gauges["kv_usage"] * each.engine.kv_tokens, interval.gauges["running"])
        for each in engines
        if each.engine and each.engine.kv_tokens
        for interval in each.intervals
        if interval.gauges.get("kv_usage") and interval.gauges.get("running")
    ]
    prior = CONTEXT_PRIOR_REQUESTS * bool(earlier)
    held, running = sum(tokens for tokens, _ in gauges) + prior * earlier, sum(count for _, count in gauges) + prior
    return round(held / running) if running else 0.0


def measure(engines: Sequence[Observation], now: float, history: Sequence[Demand]) -> Demand | None:
    """Counts arrivals, refused ones too: the rate of finished requests flattens under overload."""
    latest = [
        Observation(engine=each.engine, intervals=[i for i in each.intervals if (i.end or 0) > now - SAMPLE_SECONDS])
        for each in engines
    ]
    longest = max((each.seconds for each in latest), default=0.0)
    if not longest or pool_rate(latest, "arrivals") is None:
        return None
    whole = merged(Observation(intervals=each.intervals) for each in engines)
    started, finished = whole.total("first_tokens") or 0, whole.total("finished") or 0
    lengths = [h for each in engines if (h := each.histograms.get("output_length"))]
    prompt = (whole.total("prompt_tokens") or 0) / started if started else 0.0
    output = sum(histogram.total for histogram in lengths) / finished if finished else 1.0
    # Long answers finish late, so a shift towards them shows first in the tokens being generated.
    output = max(output, (whole.total("output_tokens") or 0) / max(started, finished, 1), 1.0)
    rate = sum(each.total("arrivals") or 0 for each in latest) / longest
    context = context_tokens(latest, history[-1].context_tokens if history else 0.0)
    # Long answers take a while to fill the cache, so a context that falls behind the lengths is believed slowly.
    shares = [
        each.context_tokens / _context_by_lengths(each.prompt_tokens, each.output_tokens)
        for each in history
        if each.context_tokens and each.time > now - CONTEXT_SECONDS
    ]
    if shares:
        context = max(context, round(CONTEXT_FALL * min(1.0, median(shares)) * _context_by_lengths(prompt, output)))
    return Demand(
        round(now, 1), round(rate, 3), round(prompt), round(prompt * hit_rate(whole)), round(output, 1), context
    )
