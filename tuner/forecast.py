"""The load to provide for, one pod start-up from now."""

from collections.abc import Sequence

import numpy as np

LEVEL_SECONDS = 60.0
TREND_SECONDS = 300.0
# A slope counts only by how far it stands out from the noise, in standard errors.
TREND_DOUBT = 3.0
MOST_GROWTH = 1.5
# A sample this far above the level is no noise, and is believed at once.
JUMP = 1.6


def forecast(history: Sequence[tuple[float, float]], ahead: float) -> float:
    """The last minute's level, plus a rising trend carried forward. A falling one is not anticipated."""
    times, loads = np.array(history).T
    level = float(loads[times > times[-1] - LEVEL_SECONDS].mean())
    level = float(loads[-1]) if loads[-1] > JUMP * level else level
    recent = times > times[-1] - TREND_SECONDS
    if recent.sum() < 8:
        return level
    times, loads = times[recent] - times[recent].mean(), loads[recent]
    slope = float(times @ loads / (times @ times))
    error = float(np.std(loads - slope * times) / np.sqrt(times @ times))
    return min(level + max(0.0, slope - TREND_DOUBT * error) * ahead, MOST_GROWTH * level)
