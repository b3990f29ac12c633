"""What is kept of a new study. Each sees a few minutes of traffic, so it is weighed with those before it."""

import math

from phasetune.controller.decide.situation import Journal, Situation
from phasetune.controller.decide.state import PoolState, Study

WORTHWHILE_GAIN = 1.05
FULL_WEIGHT_REQUESTS = 3000
FADE, LEAST_FADE = 0.65, 0.9
"""Of the weight of all earlier studies, with each new one of full weight and with a thin one."""
SAME_MIX, SAME_CAPACITY = 1.5, 1.3
TRUSTED = 0.96


def gain(study: Study) -> float:
    return study.best.capacity / study.current.capacity if study.current.capacity else float(1e9 * study.best.capacity)


def promoted(study: Study) -> Study:
    """Of many settings the best was partly the luckiest, so not all of its gain is counted on until it is studied."""
    trusted = TRUSTED * math.exp(-study.scatter)
    capacity = max(min(study.current.capacity, study.best.capacity), round(trusted * study.best.capacity, 5))
    best = study.best.but(capacity=capacity)
    return study.but(current=best, best=best, confirmed=False, weight=min(study.weight, FULL_WEIGHT_REQUESTS))


def combined(last: Study | None, study: Study) -> Study:
    own = min(study.requests, FULL_WEIGHT_REQUESTS)
    if not last or last.goal != study.goal or last.current.knobs != study.current.knobs:
        return study.but(weight=own)
    collapsed = study.current.capacity < last.current.capacity / SAME_CAPACITY
    if last.fits and (collapsed or not study.fits) and not last.doubted:
        return last.but(doubted=True)
    budgets = [each.best.knobs.token_budget - each.current.knobs.token_budget for each in (last, study)]
    agreed = budgets[0] * budgets[1] >= 0 or all(each.best.knobs.pacing for each in (last, study))
    study = study.but(weight=own, confirmed=gain(last) >= WORTHWHILE_GAIN and agreed)
    if not (study.current.capacity and last.current.capacity and last.fits == study.fits):
        return study.but(scatter=last.scatter)
    fade = min(FADE ** (own / FULL_WEIGHT_REQUESTS), LEAST_FADE)
    if not 1 / SAME_MIX < study.work_per_request / last.work_per_request < SAME_MIX:
        # One study of other lengths may be a new mix or an odd few minutes, so it counts for no less than half.
        fade = min(fade, own / max(last.weight, 1))
    weight, surprise = own + fade * last.weight, math.log(study.current.capacity / last.current.capacity)
    share = own / weight
    factor = math.exp(-surprise * (1 - share))
    # A surprise tells of the traffic only as far as both sides of it were well founded.
    telling = min(share, 1 - share)
    scatter = math.sqrt((1 - telling) * last.scatter**2 + telling * surprise**2)
    if last.best.knobs == study.best.knobs and last.best.capacity and study.best.capacity:
        pooled = gain(study) ** share * gain(last) ** (1 - share)
        study = study.but(best=study.best.but(capacity=pooled * study.current.capacity))
    return study.scaled(factor).but(weight=round(weight), scatter=round(scatter, 4))


def adopt_study(situation: Situation, state: PoolState, new: Study, journal: Journal) -> PoolState:
    study = combined(state.tuning.study, new)
    if study.doubted:
        return state.but(tuning=state.tuning.but(study=study))
    terms = study.profile.cost.model_dump(by_alias=True, exclude={"stairs"})
    rates = [f"{option.capacity / study.work_per_request:.3g}" for option in (study.current, study.best)]
    journal.record(
        situation.pool.name,
        "study",
        f"a replica carries {rates[0]} requests/s with {study.current.knobs}, and at best {rates[1]} with "
        f"{study.best.knobs}; it gets {study.load / study.work_per_request:.3g}",
        level="+".join(study.profile.evidence),
        fitError=study.profile.fit_error,
        stepCost={name: float(f"{term:.3g}") for name, term in terms.items()},
    )
    return state.but(tuning=state.tuning.but(study=study))
