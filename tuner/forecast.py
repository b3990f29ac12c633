"""The load to expect one pod start-up from now, and the margin that this traffic calls for on top of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phasetune.tuner.twin.workload import Floats

MINUTE, HALF_MINUTE = 60.0, 30.0
LEVEL_SECONDS, LAG_SECONDS, USUAL_SECONDS, PEAK_SECONDS = 120.0, 260.0, 1500.0, 1800.0
"""Over which each estimate fades."""
MIN_TREND_SAMPLES, MIN_RAMP_SECONDS = 7, 180.0
CHANCE_WEIGHT, SWING_WEIGHT, LAG_WEIGHT = 3.5, 8.0, 4.8
"""Chance is over in a minute. A swing may go on for as long as pods take to start, and so weighs more."""
WEIGHED_AT_SECONDS = 180.0
"""The start-up time that SWING_WEIGHT is for."""
CHANCE_ROOM, CHANCE_DOUBT = 0.6, 2.0
"""Roughness up to chance times (room + doubt / sqrt(minutes seen)) is no sign of a swing."""
MOST_LAG = 0.07
"""Of the load. A larger error counts as this, so that one surge is not provided for long after."""
PRIOR_SAMPLES = 20
"""Traffic is taken to be steady with the weight of this many samples."""
OVER_PEAK, LEAST_ALLOWED = 1.3, 0.1
"""However wild the traffic, no more is provided for than this much over its peak, or this share over chance."""
# In otherwise smooth traffic, one sample this far above the level is believed at once, and taken to rise further.
SURGE_SPREADS, SURGE_SHARE, SURGE_GROWTH, SMOOTH = 6.5, 0.12, 0.4, 0.15
RAMP_SPREADS = 4.0
"""A ramp must have risen by this many times what chance does to a minute."""
TINY = 1e-9


class Trend(NamedTuple):
    seconds: float
    doubt: float
    """A slope counts only by how far it stands out from the noise, in standard errors."""
    most_growth: float


DRIFT, RAMP = Trend(220.0, 5.0, 0.5), Trend(75.0, 1.3, 0.3)
"""The first moves the expected load. The second is quicker to believe, and counts only once it outruns the margin."""


class Outlook(NamedTuple):
    expected: float
    margin: float
    present: float
    """The last minute's load, or where a ramp or a surge is heading."""


def forecast(history: Sequence[tuple[float, float]], ahead: float, grain: float) -> Outlook:
    """From a history of (time, load). A fall is never anticipated.

    `grain` is the mean square of a request's work over its mean, which says how much a minute's load varies by chance.
    """
    times, loads = np.array(history).T
    times = times - times[-1]
    minutes, levels = _trailing_mean(times, loads, 1.2 * HALF_MINUTE), _smoothed(times, loads, LEVEL_SECONDS)
    expectations = _carried_forward(levels, times, loads, DRIFT, ahead)
    # Swings are measured against the usual load, or a lull would pass for calm.
    scales = np.maximum(levels, _smoothed(times, loads, USUAL_SECONDS))
    expected, scale = float(expectations[-1]), float(scales[-1])
    if scale < TINY:
        return Outlook(0.0, 0.0, 0.0)
    chance = math.sqrt(grain * levels[-1] / MINUTE)
    roughness = _roughness(times, minutes, scales, chance / scale)
    explained = chance * (CHANCE_ROOM + CHANCE_DOUBT / math.sqrt(max(1, -times[0] / MINUTE - 1.5)))
    reach = (ahead + MINUTE) / (WEIGHED_AT_SECONDS + MINUTE)
    swing = math.sqrt(max(0, (roughness * scale) ** 2 - explained**2) * reach)
    lag = max(0, _shortfall(times, minutes, expectations, ahead + HALF_MINUTE) * expected - chance)
    peak = float((minutes * np.exp(times / PEAK_SECONDS)).max())
    allowed = max(OVER_PEAK * peak - expected - CHANCE_WEIGHT * chance, LEAST_ALLOWED * expected)
    margin = CHANCE_WEIGHT * chance + min(SWING_WEIGHT * swing + LAG_WEIGHT * lag, allowed)
    # In the first minutes the lengths of requests are still coming into view, and look like a rise.
    if roughness >= SMOOTH or -times[0] < MIN_RAMP_SECONDS:
        return Outlook(expected, margin, float(minutes[-1]))
    ramping = minutes[-1] > np.interp(-2 * MINUTE, times, levels) + RAMP_SPREADS * chance
    present = float((_carried_forward(minutes, times, loads, RAMP, ahead) if ramping else minutes)[-1])
    usual = float(np.interp(-HALF_MINUTE, times, expectations))
    alarm = max(usual + SURGE_SPREADS * max(roughness * scale, chance), usual * (1 + SURGE_SHARE), expected + margin)
    return Outlook(expected, margin, max(present, _surge(times, loads, ahead)) if loads[-1] > alarm else present)


def _surge(times: Floats, loads: Floats, ahead: float) -> float:
    rise = (loads[-1] - np.interp(-HALF_MINUTE, times, loads)) / HALF_MINUTE * ahead
    return float(loads[-1] + min(max(rise, 0), SURGE_GROWTH * loads[-1]))


def _roughness(times: Floats, minutes: Floats, scales: Floats, prior: float) -> float:
    """The standard deviation of a minute's load, as a share, judged by its neighbours so that no trend counts."""
    known = (times - times[0] >= 2 * MINUTE + HALF_MINUTE) & (scales > TINY)
    before, earlier = (np.interp(times[known] - back, times, minutes) for back in (MINUTE, 2 * MINUTE))
    # The mean size of a second difference of normal noise. Unlike a variance, it is little moved by one step.
    bends = np.abs(minutes[known] - 2 * before + earlier) / scales[known] / math.sqrt(12 / math.pi)
    return float((bends.sum() + PRIOR_SAMPLES * prior) / (len(bends) + PRIOR_SAMPLES))


def _shortfall(times: Floats, minutes: Floats, expectations: Floats, lead: float) -> float:
    """By what share the forecasts that lately fell due were too low, as a standard deviation."""
    due = times - times[0] >= lead + MINUTE
    foreseen = np.maximum(np.interp(times[due] - lead, times, expectations), TINY)
    errors, weights = np.clip(minutes[due] / foreseen - 1, 0, MOST_LAG), np.exp(times[due] / LAG_SECONDS)
    return math.sqrt(2 * weights @ errors**2 / (weights.sum() + PRIOR_SAMPLES))


def _smoothed(times: Floats, values: Floats, memory: float) -> Floats:
    """At each time, the mean of the values so far, with weights that fade over `memory` seconds."""
    weights = np.exp(np.maximum(times / memory, -600))
    return np.asarray(np.cumsum(weights * values) / np.cumsum(weights))


def _trailing_mean(times: Floats, values: Floats, seconds: float) -> Floats:
    sums, first, last = np.cumsum([0.0, *values]), np.searchsorted(times, times - seconds), np.arange(len(times)) + 1
    return np.asarray((sums[last] - sums[first]) / (last - first))


def _carried_forward(levels: Floats, times: Floats, loads: Floats, trend: Trend, ahead: float) -> Floats:
    time, load, squared_time, squared_load, product = (
        _smoothed(times, each, trend.seconds) for each in (times, loads, times**2, loads**2, times * loads)
    )
    variance = np.maximum(squared_time - time**2, 1e-6)
    slopes = (product - time * load) / variance
    residual = np.maximum(squared_load - load**2 - slopes**2 * variance, 0)
    # Samples cover half a minute each, and overlap.
    independent = np.minimum(times - times[0], 2 * trend.seconds) / HALF_MINUTE
    error = np.sqrt(residual / variance / np.maximum(independent - 2, 0.1))
    rising = np.maximum(0, slopes - trend.doubt * error) * (np.arange(len(times)) >= MIN_TREND_SAMPLES - 1)
    # Levels trail the load, so the way to go is longer than `ahead`.
    return np.asarray(levels + np.minimum(rising * (ahead + HALF_MINUTE + LEVEL_SECONDS), trend.most_growth * levels))
