"""A study: fit the twin to a pool's latest evidence, and search it for better knobs. Slow, so it runs off the loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from phasetune.controller.decide.demand import measure, work
from phasetune.controller.decide.situation import Situation
from phasetune.controller.decide.state import Demand, Option, PoolState, Study
from phasetune.errors import InputError
from phasetune.knobs import Knobs
from phasetune.observation import Observation
from phasetune.slo import Objective, Pool
from phasetune.tuner.calibrate import calibrate, observed_traits
from phasetune.tuner.capacity import Ladder, tightened
from phasetune.tuner.evidence import Run, observed_workload
from phasetune.tuner.plan import DEFAULT_BUDGET, DEFAULT_CAP
from phasetune.tuner.predict import REACH_FACTOR
from phasetune.tuner.profile import Profile
from phasetune.tuner.search import Space, compromise, search
from phasetune.tuner.twin.simulate import longest_request, one_pool
from phasetune.tuner.verdict import mean_wait
from phasetune.tuner.workload import Workload, chained

EVIDENCE_SECONDS = 300.0
MIN_EVIDENCE_SECONDS = 50.0
MIN_REQUESTS = 50
REPLICAS_READ = (3, 48)
"""At least and at most: as many as it takes to fill a sample."""
REPLICAS_FITTED = 3
PERIOD_SECONDS, BREACH_PERIOD_SECONDS = 300.0, 120.0
DRIFT = 1.3
SAMPLE_REQUESTS = 2000
TRIALS = 18
AIM = 0.92
"""The search aims this far under each target, for noise that the twin lacks and for the way to the client."""
COMPROMISE_ROOM = 1.4
"""Chasing an objective that cannot be met must not leave the others on their edge, so they must hold at this load."""
MAX_FIT_ERROR = 0.3
BACKLOG_SECONDS = 5.0
UNKNOWN_KV_TOKENS = 10**7


@dataclass(frozen=True)
class StudyOrder:
    """What to study. The loop adds the observations."""

    pool: Pool
    identity: str
    goal: str
    objectives: tuple[Objective, ...]
    replicas: tuple[str, ...]
    seconds: float
    knobs: Knobs
    budget_floor: int
    ceiling: Knobs | None
    """The launch values, where knobs can move live."""
    scales: bool
    time: float


def order_study(situation: Situation, state: PoolState) -> StudyOrder | None:
    """A study is due every few minutes, and sooner on a breach, on drift or when the SLO has changed."""
    study, now, knobs = state.tuning.study, situation.now, situation.in_force()
    if state.trial or knobs is None or situation.view.rolling:
        return None
    since = now - state.study_asked_at
    if study is None or study.goal != situation.goal or study.current.knobs != knobs:
        due = since >= MIN_EVIDENCE_SECONDS / 2
    else:
        shape = work(study.profile, state.scaling.demand[-1]) / study.work_per_request if state.scaling.demand else 1
        urgent = situation.verdict.status == "broken" or not 1 / DRIFT < shape < DRIFT
        due = since >= (BREACH_PERIOD_SECONDS if urgent else PERIOD_SECONDS)
    seconds = min(EVIDENCE_SECONDS, now - state.knobs_changed_at)
    fit = [
        replica.name
        for replica in situation.ready
        if replica.current and replica.name in situation.seen and replica.name not in situation.hung
        if situation.knobs_of(replica) == knobs and situation.seen[replica.name].seconds >= MIN_EVIDENCE_SECONDS - 10
    ]
    if not due or not fit or seconds < MIN_EVIDENCE_SECONDS:
        return None
    live = situation.live(fit[0])
    each = seconds * (situation.service.front.total("finished") or 0) / situation.service.front.seconds
    wanted = min(max(math.ceil(SAMPLE_REQUESTS / max(each, 1)), REPLICAS_READ[0]), REPLICAS_READ[1])
    return StudyOrder(
        pool=situation.pool,
        identity=state.identity,
        goal=situation.goal,
        objectives=situation.objectives,
        replicas=tuple(fit[:wanted]),
        seconds=seconds,
        knobs=knobs,
        budget_floor=live.budget_floor if live else 1,
        ceiling=live.ceiling if live else None,
        scales=situation.scales,
        time=now,
    )


def run_study(order: StudyOrder, observations: Sequence[Observation]) -> Study:
    """Raises InputError where the evidence is too thin."""
    if any(each.engine and each.engine.ranks > 1 for each in observations):
        raise InputError("several engines share one endpoint, and the twin models one; scaling follows measurements")
    loads = [(each, load) for each in observations if not each.problem and (load := observed_workload(each)[0])]
    demand = measure([each for each, _ in loads], order.time, order.seconds + 60)
    if (
        demand is None
        or sum(len(load) for _, load in loads) < MIN_REQUESTS
        or not all(load.seconds for _, load in loads)
    ):
        raise InputError(f"fewer than {MIN_REQUESTS} requests to learn from")
    loads.sort(key=lambda pair: -len(pair[1]))
    busiest = loads[0][0]
    traits = observed_traits(busiest, (busiest.engine and busiest.engine.kv_tokens) or UNKNOWN_KV_TOKENS)
    # Step times are cheap to fit, and pooling them evens out the replicas.
    runs = [
        Run(each, order.knobs, windowed=True) for each, _ in loads[:REPLICAS_FITTED] if each is busiest or each.steps
    ]
    profile = calibrate(runs, traits, with_alternatives=False)
    fits = all(profile.fit_error.get(each.phase, 0.0) <= MAX_FIT_ERROR for each in order.objectives)
    # A replay starts on an empty engine, so it cannot show a backlog. Step times are not affected by one.
    fits = fits or (profile.evidence == ("live",) and mean_wait(busiest) > BACKLOG_SECONDS)
    workload = chained([load for _, load in loads])
    sample = workload.share(1, SAMPLE_REQUESTS)
    return _searched(order, profile, fits, sample, demand._replace(rate=workload.rate), len(workload))


def _space(order: StudyOrder, profile: Profile, fits: bool, sample: Workload) -> Space:
    now, ceiling = order.knobs, order.ceiling or Knobs(DEFAULT_BUDGET[1], DEFAULT_CAP[1])
    floor = order.budget_floor if profile.engine.chunked_prefill else max(order.budget_floor, longest_request(sample))
    # Move within what the evidence supports. A twin that does not fit supports only a small step.
    seen = max(now.token_budget, REACH_FACTOR * profile.reach.step_tokens if profile.reach else 0)
    budgets = (floor, seen) if fits else (max(floor, now.token_budget // 2), 2 * now.token_budget)
    caps = (1, 4 * now.batch_cap) if fits else (now.batch_cap // 2, 2 * now.batch_cap)

    def within(asked: tuple[int, int], supported: tuple[int, int], lowest: int, highest: int) -> tuple[int, int]:
        """The engine's limits beat the user's range, which beats the evidence's."""
        low, high = (min(max(min(max(end, asked[0]), asked[1]), lowest), highest) for end in supported)
        return low, max(low, high)

    pool = order.pool
    return Space(
        "both",
        within(pool.token_budget.bounds(DEFAULT_BUDGET[0], ceiling.token_budget), budgets, floor, ceiling.token_budget),
        within(pool.batch_cap.bounds(DEFAULT_CAP[0], ceiling.batch_cap), caps, 1, ceiling.batch_cap),
        tokens_per_decode=1 + profile.engine.draft_tokens,
    )


def _searched(
    order: StudyOrder, profile: Profile, fits: bool, sample: Workload, demand: Demand, requests: int
) -> Study:
    space, per_request = _space(order, profile, fits, sample), work(profile, demand)
    exact = Ladder(profile, sample, order.objectives)
    aimed = Ladder(profile, sample, tightened(order.objectives, AIM))
    found = search(aimed, [space], TRIALS)
    if not found:
        aimed = exact
        found = search(exact, [space], TRIALS // 2)

    def option(knobs: Knobs) -> Option:
        ratios = {name: round(ratio, 3) for name, ratio in exact.at(one_pool(knobs), demand.rate).items()}
        return Option(knobs=knobs, capacity=round(aimed.capacity(one_pool(knobs)) * per_request, 5), ratios=ratios)

    best = found[0].layout if found else None
    if best is None or (not order.scales and max(exact.at(best, demand.rate).values()) > 1):
        # No replica will come to help, so what counts is the best for this load.
        best, _ = compromise(lambda layout: exact.at(layout, demand.rate * COMPROMISE_ROOM), [space], [1], TRIALS)
    current, chosen = option(order.knobs), option(best[0].knobs)
    if space.holds(order.knobs) and current.capacity > chosen.capacity and current.worst <= max(1, chosen.worst):
        chosen = current
    return Study(
        time=order.time,
        goal=order.goal,
        profile=profile,
        fits=fits,
        requests=requests,
        load=round(demand.rate * per_request, 5),
        work_per_request=per_request,
        current=current,
        best=chosen,
    )
