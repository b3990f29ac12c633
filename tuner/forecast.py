"""The load to expect one pod start-up from now, and how far off such forecasts have lately been."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from phasetune.tuner.workload import Floats

MEMORIES = (45.0, 150.0, 600.0)
"""Seconds over which a level is averaged. Traffic that drifts is best followed closely, and noise is best ignored."""
TREND_SECONDS = 150.0
# A slope counts only by how far it stands out from the noise, in standard errors.
TREND_DOUBT = 2.0
MIN_TREND_SAMPLES = 7
MOST_GROWTH = 0.5
PRIOR_SPREAD, PRIOR_SAMPLES = 0.03, 8
"""What is assumed of the errors, as a share of the load, until enough of them have been seen."""
# Errors are cut off at this many times their median, so that one surge is not provided for long after.
OUTLIER = 3.7
# One sample this far above the expected load is no noise: it is believed at once, and taken to rise further.
SURGE_SPREADS, SURGE_SHARE, SURGE_GROWTH = 4.0, 0.15, 0.4
HALF_MINUTE = 30.0


class Outlook(NamedTuple):
    expected: float
    spread: float
    """The standard deviation of a minute's load around what was expected, judged by the errors on the high side."""
    present: float
    """The last minute's load, with a rising trend carried forward."""
    highest_expected: float
    highest_seen: float
    """Both over the `recent` seconds."""


def forecast(history: Sequence[tuple[float, float]], ahead: float, recent: float = 0.0) -> Outlook:
    """Tries each memory on the history of (time, load), and goes by the best. A fall is never anticipated."""
    times, loads = np.array(history).T
    times = times - times[-1]
    minutes, slopes = _trailing_mean(times, loads, 1.2 * HALF_MINUTE), _rising_slopes(times, loads)
    levels = [_smoothed(times, loads, memory) for memory in MEMORIES]

    def predictions(lead: float) -> list[Floats]:
        growth = np.minimum(slopes * (lead + MEMORIES[0]), MOST_GROWTH * levels[0])
        return [levels[0] + growth, *levels[1:]]

    # A short history is tested on a shorter lead, or it could not be tested at all.
    lead = min(ahead + HALF_MINUTE, max(HALF_MINUTE, -times[0] / 3))
    due = times + lead <= 0
    errors = [np.interp(times[due] + lead, times, minutes) - each[due] for each in predictions(lead)]
    best = int(np.argmin([each @ each for each in errors]))
    expected, latest = predictions(ahead + HALF_MINUTE)[best], times >= -recent
    level, spread = float(expected[-1]), _spread(errors[best], float(expected[-1]))
    present = minutes[-1] + min(slopes[-1] * (ahead + HALF_MINUTE), MOST_GROWTH * minutes[-1])
    if loads[-1] > level + max(SURGE_SPREADS * spread, SURGE_SHARE * level):
        rise = (loads[-1] - np.interp(-HALF_MINUTE, times, loads)) / HALF_MINUTE * ahead
        present = max(present, loads[-1] + min(max(rise, 0), SURGE_GROWTH * loads[-1]))
    return Outlook(level, spread, float(present), float(expected[latest].max()), float(minutes[latest].max()))


def _smoothed(times: Floats, values: Floats, memory: float) -> Floats:
    """At each time, the mean of the values so far, with weights that fade over `memory` seconds."""
    weights = np.exp(np.maximum(times / memory, -600))
    return np.asarray(np.cumsum(weights * values) / np.cumsum(weights))


def _trailing_mean(times: Floats, values: Floats, seconds: float) -> Floats:
    sums, first, last = np.cumsum([0.0, *values]), np.searchsorted(times, times - seconds), np.arange(len(times)) + 1
    return np.asarray((sums[last] - sums[first]) / (last - first))


def _rising_slopes(times: Floats, loads: Floats) -> Floats:
    time, load, squared_time, squared_load, product = (
        _smoothed(times, each, TREND_SECONDS) for each in (times, loads, times**2, loads**2, times * loads)
    )
    variance = np.maximum(squared_time - time**2, 1e-6)
    slopes = (product - time * load) / variance
    residual = np.maximum(squared_load - load**2 - slopes**2 * variance, 0)
    # Samples cover half a minute each, and overlap.
    independent = np.minimum(times - times[0], 2 * TREND_SECONDS) / HALF_MINUTE
    error = np.sqrt(residual / variance / np.maximum(independent - 2, 0.1))
    return np.asarray(np.maximum(0, slopes - TREND_DOUBT * error) * (np.arange(len(times)) >= MIN_TREND_SAMPLES - 1))


def _spread(errors: Floats, level: float) -> float:
    over = np.maximum(errors, 0)
    if len(errors) > PRIOR_SAMPLES:
        over = np.minimum(over, OUTLIER * np.median(np.abs(errors)))
    return float(np.sqrt((2 * over @ over + PRIOR_SAMPLES * (PRIOR_SPREAD * level) ** 2) / (len(over) + PRIOR_SAMPLES)))
