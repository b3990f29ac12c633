"""Stage 2: the load to provide for one pod start-up from now. Its own past errors are the only margin."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phasetune.controller.decide.replicas.demand import HISTORY_SECONDS
from phasetune.controller.decide.situation import RECENT_SECONDS
from phasetune.tuner.twin.workload import Floats

MISSED_SHARE = 0.05
"""Of the minutes, weighted by their load and fading with age."""
FADE_SECONDS = 3600.0
MOST_WEIGHT = 3.0
"""In average minutes, so that one storm of retries does not set the peak for hours."""
UNSEEN = 1.5
"""A history holds few start-ups, so errors are taken to get this much larger than those seen."""
OVER_PEAK = 0.1
"""Wild traffic has errors as large as its peak, yet needs no more than this share on top of that peak."""
GOING_ON = 2.0
"""A rise is taken to go on by this many times what it has risen, and a surge to multiply the load by it."""
SURGE_CHANCES = 4.5
"""A jump is a surge only beyond this many times what chance does to a minute."""


class Bound(NamedTuple):
    load: float
    reason: str


def _quantile(values: Floats, weights: Floats, missed: float) -> float:
    return float(np.quantile(values, 1 - missed, weights=weights + 1e-9, method="inverted_cdf"))


def forecast(minutes: Sequence[tuple[float, float]], startup: float, grain: float) -> tuple[Bound, Bound]:
    """The load without and with a rise that is under way. `minutes` are times and loads, up to now.

    `grain` is the mean square of a request's work over its mean, from which follows what chance does to a minute.
    """
    times, loads = np.array(minutes).T
    times, lead = times - times[-1], startup + RECENT_SECONDS
    levels = (loads + np.interp(times - RECENT_SECONDS, times, loads)) / 2
    level, foreseen = float(levels[-1]), np.interp(times - lead, times, levels)
    errors = np.maximum(0, loads - foreseen)
    weights = np.minimum(loads, MOST_WEIGHT * loads.mean()) * np.exp(times / FADE_SECONDS)
    error = UNSEEN * _quantile(errors, weights, MISSED_SHARE)
    by_errors = Bound(level + error, f"the level of {level:.3g}, and {error:.3g} for errors over {lead:.0f} s")

    # What chance explains is no sign of more to come.
    chance, earlier = math.sqrt(grain * level / RECENT_SECONDS), times <= max(-lead, times[0] / 2)
    peak, earlier_peak = (_quantile(loads[rows], weights[rows], 2 * MISSED_SHARE) for rows in (slice(None), earlier))
    # The shorter the history, the likelier a jump that it has not shown. Such a jump starts from the usual load.
    unshown = math.sqrt(HISTORY_SECONDS / max(-times[0], HISTORY_SECONDS / 4)) - 1
    beyond = max(0.0, OVER_PEAK * peak - chance) + unshown * max(0.0, OVER_PEAK * float(loads.mean()) - chance)
    rise = GOING_ON * max(0.0, level - earlier_peak - chance)
    by_peak = Bound(peak + beyond, f"the peak of {peak:.3g}, and {beyond:.3g} beyond it")
    rising = min(by_errors, Bound(by_peak.load + rise, by_peak.reason + f", and {rise:.3g} for a rise" * bool(rise)))

    before, past = float(np.interp(-RECENT_SECONDS, times, levels)), times <= -RECENT_SECONDS
    if times[0] < -lead - RECENT_SECONDS:
        usual = UNSEEN * _quantile(errors[past], weights[past], MISSED_SHARE)
        if loads[-1] - before > max(UNSEEN * usual, SURGE_CHANCES * chance):
            rising = max(rising, Bound(GOING_ON * before, f"a surge from {before:.3g}, beyond all past errors"))
    return min(by_errors, by_peak), rising
