"""Stage 5: one ordered list of clamps. A later one overrules those before it."""

from typing import NamedTuple

from phasetune.controller.decide.fleet import Stage, Trouble
from phasetune.controller.decide.schedules import scheduled_minimum
from phasetune.controller.decide.situation import RECENT_SECONDS, Situation
from phasetune.controller.decide.state import PoolState, Scaling

MOST_GROWTH = 3
"""One wrong estimate must not multiply or empty the pool before a changed one has been measured."""


class Clamp(NamedTuple):
    reason: str
    least: int = 0
    most: int | None = None


def missing_pods(situation: Situation, scaling: Scaling) -> Trouble | None:
    """Why replicas that were asked for do not come."""
    view, missing = situation.view, situation.view.desired - len(situation.ready)
    if missing <= 0:
        return None
    if view.blocked:
        return view.blocked
    if view.unschedulable:
        return Trouble("OutOfGpus", f"{view.unschedulable} replica(s) stay Pending for lack of GPUs")
    waited = situation.now - (scaling.short_since or situation.now)
    if view.stuck or waited > view.startup_seconds + RECENT_SECONDS:
        return Trouble("PodsLate", f"{missing} replica(s) are not ready after the usual {view.startup_seconds:.0f} s")
    return None


def brake(situation: Situation, state: PoolState) -> str | None:
    """Why the count may not go down now, not even for the sake of the other pool."""
    return safety_brake(situation) or ("a trial is running" if state.trial is not None else None)


def safety_brake(situation: Situation) -> str | None:
    """The reasons that no budget overrules."""
    reasons = [
        (situation.pause is not None, "scale-down is paused"),
        (situation.blind is not None, situation.blind.message if situation.blind else ""),
        (situation.view.rolling, "a rollout is under way"),
        (situation.keeps_replicas is not None, situation.keeps_replicas.message if situation.keeps_replicas else ""),
    ]
    return next((reason for applies, reason in reasons if applies), None)


def pace_clamps(situation: Situation, state: PoolState, needed_now: int) -> list[Clamp]:
    """`needed_now` carries the arrivals of the last minutes, with no forecast and no backlog."""
    desired, ready, scaling = situation.view.desired, len(situation.ready), state.scaling
    clamps = [Clamp("the most in one step", (desired + 1) // 2, max(desired, MOST_GROWTH * max(ready, 2)))]
    trouble = missing_pods(situation, scaling)
    changed_at = max(scaling.changed_at, scaling.ready_changed_at, state.knobs_changed_at)
    if (ready < desired and not trouble) or situation.now - changed_at < RECENT_SECONDS:
        clamps.append(Clamp("the last change has yet to show", desired))
    if situation.verdict.status == "broken":
        clamps.append(Clamp("the SLO is broken", desired))
    if trouble:  # One pod goes on waiting, for a cluster autoscaler to see.
        clamps.append(Clamp(f"no more than the arrivals need, as {trouble.message}", most=max(ready + 1, needed_now)))
    if reason := brake(situation, state):
        clamps.append(Clamp(reason, desired))
    return clamps


def user_clamps(situation: Situation, scaling: Scaling) -> list[Clamp]:
    (low, high), now = situation.replica_bounds, situation.now
    scheduled = scheduled_minimum(situation.spec, situation.pool.name, now, situation.view.startup_seconds)
    return [
        Clamp("a manual scale-up holds for an hour", scaling.manual_floor * (now < scaling.manual_until)),
        Clamp("a schedule raises the minimum", scheduled),
        Clamp("the pool's minimum", low),
        Clamp("the pool's maximum", most=high),
    ]


def limit(replicas: int, clamps: list[Clamp]) -> Stage:
    reason = ""
    for clamp in clamps:
        clamped = max(clamp.least, replicas if clamp.most is None else min(replicas, clamp.most))
        replicas, reason = clamped, reason if clamped == replicas else clamp.reason
    return Stage("limit", replicas, reason)
