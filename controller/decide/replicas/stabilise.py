"""Stage 4: up at once, and down only to the highest recommendation of a window."""

import math

from phasetune.controller.decide.fleet import Stage
from phasetune.controller.decide.state import Recommendation

WINDOW_STARTUPS, LEAST_WINDOW_SECONDS = 4, 300.0
"""A replica is worth giving up only if it is not wanted back before its drain and its next start have paid."""
TOLERANCE = 0.1
"""A smaller share of the pool is not worth a change."""
ROOM_TO_SHRINK = 1.03
"""Or a need that hovers around a whole number would move the count to and fro."""

Window = tuple[Recommendation, ...]
"""Only those that no later one reaches, so the first is the highest."""


def remembered(window: Window, new: Recommendation, startup: float) -> Window:
    seconds = max(WINDOW_STARTUPS * startup, LEAST_WINDOW_SECONDS)
    return (*(each for each in window if 0 <= new.time - each.time < seconds and each.replicas > new.replicas), new)


def stabilise(need: float, recent_need: float, desired: int, watched_seconds: float) -> Stage:
    """The needs are those of the forecast and of the window's highest, in replicas."""
    replicas, reason = math.ceil(max(need, recent_need) * ROOM_TO_SHRINK), f"the forecast takes {need:.2f} replicas"
    if need > desired:
        return Stage("stabilise", math.ceil(need), reason)
    if recent_need > need:
        reason += f", and lately took {recent_need:.2f}"
    if replicas < desired and watched_seconds < LEAST_WINDOW_SECONDS:
        return Stage("stabilise", desired, f"{reason}; the traffic has been watched for only {watched_seconds:.0f} s")
    if desired * (1 - TOLERANCE) < replicas < desired:
        return Stage("stabilise", desired, f"{reason}; under {TOLERANCE:.0%} fewer is not worth a change")
    return Stage("stabilise", min(replicas, desired), reason)
