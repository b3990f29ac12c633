"""Whether a study's best knobs are worth changing to, and what to say where none meet the SLO."""

import math

from phasetune.controller.decide.knobs.due import SOLID_REQUESTS
from phasetune.controller.decide.knobs.learning import WORTHWHILE_GAIN, gain
from phasetune.controller.decide.situation import Situation
from phasetune.controller.decide.state import Option, Study
from phasetune.knobs import Knobs
from phasetune.slo import Pool
from phasetune.tuner.twin.capacity import STABLE_QUEUE, binding
from phasetune.units import format_duration

SLOW_TRIAL_RATE, SLOW_TRIAL_GAIN = 1.0, 1.15
"""Under this many requests a second on a replica, a trial holds scale-down for minutes and must promise more."""
SCATTERS_TO_GAIN = 2.0
SURE_GAIN = 1.3
"""One solid study that finds this much needs no second. A thinner one must find more."""
TIGHT = 0.15
"""With less room than this, better knobs are worth having even if they free no replica."""


def _predicted(situation: Situation, option: Option, name: str) -> str:
    target = next((each.target for each in situation.objectives if each.name == name), None)
    return f"{name} {format_duration(option.ratios[name] * target)}" if target else "a growing queue"


def unattainable(situation: Situation, study: Study, most_replicas: int) -> str | None:
    """Why no setting meets the SLO, with the best that can be had."""
    best, ready = study.best, max(1, len(situation.ready))
    if best.capacity and (best.worst <= 1 or study.load * ready / best.capacity <= most_replicas):
        return None
    limit = (
        f"with {most_replicas} replica(s)" if best.capacity or study.current.capacity else "with any number of replicas"
    )
    name = binding(best.ratios)
    nearest = _predicted(situation, best, name)
    return f"{name} cannot be met {limit}; the best to be had now is {nearest}, with {best.knobs}"


def in_range(pool: Pool, knobs: Knobs) -> bool:
    budgets, caps = pool.token_budget.bounds(1, 10**9), pool.batch_cap.bounds(1, 10**9)
    return budgets[0] <= knobs.token_budget <= budgets[1] and caps[0] <= knobs.batch_cap <= caps[1]


def why_change(situation: Situation, study: Study, needed_replicas: int) -> str | None:
    current, best = study.current, study.best
    if best.knobs == current.knobs:
        return None
    if not in_range(situation.pool, current.knobs):
        return (
            f"{current.knobs} is outside the range that the SLO allows" if best.worst <= max(1, current.worst) else None
        )
    name = binding(current.ratios)
    relief = f"the twin expects {_predicted(situation, best, name)} instead of {_predicted(situation, current, name)}"
    # Knobs that carry more on a larger fleet can still do harm on this one, most of all by hiding load in the queue.
    missed, missed_now = ({each for each, ratio in o.ratios.items() if ratio > 1} for o in (best, current))
    if missed - missed_now or best.ratios[STABLE_QUEUE] > max(1, current.ratios[STABLE_QUEUE]):
        return None
    if not best.capacity or (best.worst > 1 and not situation.scales):
        # Towards an SLO that cannot be met, only a large step is worth taking.
        return relief if missed < missed_now or best.worst <= current.worst / 2 else None
    if gain(study) < WORTHWHILE_GAIN:
        return None
    if current.worst > 1 and best.worst < current.worst and situation.verdict.status != "met":
        return relief
    # Knobs that are a little better for these minutes' traffic may be worse for the next, if it keeps changing.
    if gain(study) < math.exp(SCATTERS_TO_GAIN * study.scatter):
        return None
    if gain(study) < SLOW_TRIAL_GAIN and study.load / study.work_per_request < SLOW_TRIAL_RATE:
        return None
    tight = current.capacity < study.load * (1 + max(situation.spec.headroom or 0.0, TIGHT))
    could_shrink = situation.scales and situation.view.desired > (situation.pool.replicas.min or 1)
    sure = study.confirmed or gain(study) >= SURE_GAIN ** math.sqrt(max(1, SOLID_REQUESTS / study.requests))
    if sure and (tight or could_shrink or needed_replicas > situation.view.desired):
        return f"a replica would carry {gain(study) - 1:.0%} more load" if current.capacity else relief
    return None
