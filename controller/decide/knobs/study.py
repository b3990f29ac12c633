"""A study: fit the twin to a pool's latest evidence, and search it for better knobs. Slow, so it runs off the loop."""

from collections.abc import Sequence
from functools import cache
from statistics import harmonic_mean, median_low

import numpy as np

from phasetune.analysis.verdict import mean_wait
from phasetune.controller.decide.knobs.due import SAMPLE_REQUESTS, StudyRequest
from phasetune.controller.decide.situation import context_tokens
from phasetune.controller.decide.state import Demand, Option, Study
from phasetune.errors import InputError
from phasetune.knobs import Knobs
from phasetune.observation import Observation
from phasetune.tuner.cost.calibrate import calibrate, observed_traits
from phasetune.tuner.cost.evidence import Run, observed_workload, slowness
from phasetune.tuner.profile import EngineTraits, Profile
from phasetune.tuner.search.optimise import Space, compromise, pacing_for, search
from phasetune.tuner.search.order import order_worth
from phasetune.tuner.search.plan import DEFAULT_BUDGET, DEFAULT_CAP
from phasetune.tuner.twin.capacity import Ladder, gpu_seconds, tightened
from phasetune.tuner.twin.evening import evened
from phasetune.tuner.twin.predict import REACH_FACTOR
from phasetune.tuner.twin.simulate import Layout, longest_request, one_pool
from phasetune.tuner.twin.workload import Workload, chained

MIN_REQUESTS = 50
REPLICAS_FITTED = 3
WEIGHED_REQUESTS = 6000
"""The search ranks settings on a sample. The capacity that sizes the pool is taken on more, if there are more."""
TRIALS = 18
AIM = 0.96
"""The search aims this far under each target, for noise that the twin lacks and for the way to the client."""
COMPROMISE_ROOM = 1.4
"""Chasing an objective that cannot be met must not leave the others on their edge, so they must hold at this load."""
MAX_FIT_ERROR = 0.3
LEAST_BY_MINUTE = 0.5
"""Of the capacity on average. Where single minutes miss even on idle engines, no number of replicas ends that."""
ODD_PACE = 1.12
"""A replica this much slower or faster than the others is left out of the fit."""
BACKLOG_SECONDS = 5.0
UNKNOWN_KV_TOKENS = 10**7


def run_study(asked: StudyRequest, observations: Sequence[Observation]) -> Study:
    """Raises InputError where the evidence is too thin."""
    if any(each.engine and each.engine.ranks > 1 for each in observations):
        raise InputError("several engines share one endpoint, and the twin models one; scaling follows measurements")
    loads = [(each, load) for each in observations if not each.problem and (load := observed_workload(each)[0])]
    if sum(len(load) for _, load in loads) < MIN_REQUESTS or not all(e.seconds and load.seconds for e, load in loads):
        raise InputError(f"fewer than {MIN_REQUESTS} requests to learn from")
    loads.sort(key=lambda pair: -len(pair[1]))
    busiest = loads[0][0]
    traits = observed_traits(busiest, (busiest.engine and busiest.engine.kv_tokens) or UNKNOWN_KV_TOKENS)
    profile, slower = _fitted(asked, [each for each, _ in loads[:REPLICAS_FITTED]], traits)
    fits = all(profile.fit_error.get(each.phase, 0.0) <= MAX_FIT_ERROR for each in asked.objectives)
    # A replay starts on an empty engine, so it cannot show a backlog. Step times are not affected by one.
    patience = min([BACKLOG_SECONDS, *(each.target for each in asked.objectives if each.phase in ("ttft", "queue"))])
    behind = mean_wait(busiest) > patience and not fits
    fits = fits or (behind and profile.evidence == ("live",))
    own = [load for _, load in loads]
    works = [gpu_seconds(profile, load) for load in own]
    # The forecast provides for swings from minute to minute, so capacity must not allow for them a second time.
    even = evened(own, [_first_arrival(*pair) for pair in loads], works)
    context = context_tokens([each for each, _ in loads])
    study = _searched(asked, profile, fits, chained(own), chained(even), context).scaled(1 / slower)
    pooled = np.concatenate(works)
    study = study.but(grain=float(pooled @ pooled / pooled.sum()))
    # Behind a backlog the requests that finish are not those that arrive, so they count for little.
    return study.but(requests=MIN_REQUESTS) if behind else study


def _fitted(asked: StudyRequest, observations: list[Observation], traits: EngineTraits) -> tuple[Profile, float]:
    """The twin of a typical replica, and by what factor these replicas are slower than it on average."""

    def fit(engines: list[Observation]) -> Profile:
        runs = [Run(each, asked.knobs, windowed=True) for each in engines]
        return calibrate(runs, traits, with_alternatives=False, earlier=asked.cost)

    # Step times are cheap to fit, and pooling them evens out the replicas.
    engines = [each for each in observations if each is observations[0] or each.steps]
    profile = fit(engines)
    paces = [(pace, each) for each in engines if (pace := slowness(profile, each))]
    if len(paces) < 2:
        return profile, 1.0
    typical = median_low(pace for pace, _ in paces)
    alike = [each for pace, each in paces if 1 / ODD_PACE < pace / typical < ODD_PACE]
    if len(alike) == len(paces):
        return profile, 1.0
    return fit(alike), max(1.0, harmonic_mean([pace / typical for pace, _ in paces]))


def _first_arrival(observation: Observation, load: Workload) -> float:
    """A workload ends about when its observation does."""
    return max(interval.end or 0.0 for interval in observation.intervals) - load.seconds


def _space(asked: StudyRequest, profile: Profile, fits: bool, sample: Workload) -> Space:
    now, ceiling = asked.knobs, asked.ceiling or Knobs(DEFAULT_BUDGET[1], DEFAULT_CAP[1])
    floor = asked.budget_floor if profile.engine.chunked_prefill else max(asked.budget_floor, longest_request(sample))
    # Move within what the evidence supports. A twin that does not fit supports only a small step.
    seen = max(now.token_budget, REACH_FACTOR * profile.reach.step_tokens if profile.reach else 0)
    budgets = (floor, seen) if fits else (max(floor, now.token_budget // 2), 2 * now.token_budget)
    caps = (1, 4 * now.batch_cap) if fits else (now.batch_cap // 2, 2 * now.batch_cap)

    def within(ranged: tuple[int, int], supported: tuple[int, int], lowest: int, highest: int) -> tuple[int, int]:
        """The engine's limits beat the user's range, which beats the evidence's."""
        low, high = (min(max(min(max(end, ranged[0]), ranged[1]), lowest), highest) for end in supported)
        return low, max(low, high)

    pool = asked.pool
    return Space(
        "both",
        within(pool.token_budget.bounds(DEFAULT_BUDGET[0], ceiling.token_budget), budgets, floor, ceiling.token_budget),
        within(pool.batch_cap.bounds(DEFAULT_CAP[0], ceiling.batch_cap), caps, 1, ceiling.batch_cap),
        tokens_per_decode=1 + profile.engine.draft_tokens,
        pacing=pacing_for(profile, tightened(asked.objectives, AIM), asked.overtake_limit)
        if asked.paces and (fits or now.pacing)
        else None,
    )


def _searched(
    asked: StudyRequest, profile: Profile, fits: bool, seen: Workload, even: Workload, context: float
) -> Study:
    sample, steady = seen.share(1, SAMPLE_REQUESTS), even.share(1, SAMPLE_REQUESTS, mix_gaps=True)
    whole = even.share(1, min(max(len(even), SAMPLE_REQUESTS), WEIGHED_REQUESTS), mix_gaps=True)
    prompt, cached, output = (float(each.mean()) for each in (whole.prompt, whole.cached, whole.output))
    demand = Demand(asked.time, seen.rate, prompt, cached, output, context)
    space, per_request = _space(asked, profile, fits, sample), demand.work(profile.cost)
    exact = Ladder(profile, sample, asked.objectives)
    aims = tightened(asked.objectives, AIM)

    @cache
    def capacity(knobs: Knobs) -> float:
        near = asked.earlier.current.capacity / per_request if asked.earlier else 0.0
        pooled = Ladder(profile, whole, aims).capacity(one_pool(knobs), near=near)
        if not (pooled and asked.minute_requests):
            return pooled
        by_minute = Ladder(profile, whole, aims, asked.minute_requests).capacity(one_pool(knobs), near=pooled)
        return min(pooled, max(by_minute, LEAST_BY_MINUTE * pooled))

    def option(knobs: Knobs) -> Option:
        ratios = {name: round(ratio, 3) for name, ratio in exact.at(one_pool(knobs), demand.rate).items()}
        return Option(knobs=knobs, capacity=round(capacity(knobs) * per_request, 5), ratios=ratios)

    earlier = asked.earlier if fits and asked.earlier and space.holds(asked.earlier.best.knobs) else None
    if earlier and capacity(earlier.best.knobs):
        best: Layout | None = one_pool(earlier.best.knobs)
    else:
        earlier, found = None, search(Ladder(profile, steady, aims), [space], TRIALS)
        if not found:
            aims = list(asked.objectives)
            capacity.cache_clear()
            found = search(Ladder(profile, steady, aims), [space], TRIALS // 2)
        best = found[0].layout if found else None
    if best is None or (not asked.scales and max(exact.at(best, demand.rate).values()) > 1):
        # No replica will come to help, so what counts is the best for this load.
        best, _ = compromise(lambda layout: exact.at(layout, demand.rate * COMPROMISE_ROOM), [space], [1], TRIALS)
    current, chosen = option(asked.knobs), option(best[0].knobs)
    if space.holds(asked.knobs) and current.capacity > chosen.capacity and current.worst <= max(1, chosen.worst):
        chosen = current
    order = earlier.order if earlier else None
    if fits and asked.offered_limit and not earlier:
        order = order_worth(profile, steady, aims, chosen.knobs, space, asked.offered_limit)
    return Study(
        time=asked.time,
        goal=asked.goal,
        profile=profile,
        fits=fits,
        requests=len(seen),
        load=round(demand.rate * per_request, 5),
        work_per_request=per_request,
        current=current,
        best=chosen,
        searched_at=earlier.searched_at if earlier else asked.time,
        searched_work=earlier.searched_work if earlier else per_request,
        order=order,
    )
