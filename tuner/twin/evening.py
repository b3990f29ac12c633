"""Takes the swings from minute to minute out of observed traffic, and leaves the quicker bursts in."""

from collections.abc import Sequence

import numpy as np

from phasetune.tuner.twin.workload import Floats, Workload

STEP_SECONDS, REACH_STEPS = 5.0, 4
"""The load around a request is that of this many steps to either side."""
EDGE = 3.0
"""Where the two sides differ by this factor, traffic switches on or off, and their mean is the load of neither."""
MIN_REQUESTS = 5


def evened(workloads: Sequence[Workload], starts: Sequence[float], weights: Sequence[Floats]) -> list[Workload]:
    """Stretches time so that the engines' joint load is even.

    `starts` are the times of their first arrivals, and `weights` what each request costs.
    """
    times = [each.arrival + start - min(starts) for each, start in zip(workloads, starts, strict=True)]
    edges = np.arange(0, max(each[-1] for each in times) + STEP_SECONDS + 1e-9, STEP_SECONDS)
    around = np.ones(2 * REACH_STEPS + 1)
    if len(edges) <= len(around):
        return list(workloads)
    cost = np.histogram(np.concatenate(times), edges, weights=np.concatenate(weights))[0]
    watched = np.sum([np.diff(np.clip(edges, each[0], each[-1])) for each in times], axis=0)
    near_cost, near_watched = (np.convolve(each, around, "same") for each in (cost, watched))
    speed = near_cost / np.maximum(near_watched, STEP_SECONDS) * watched.sum() / cost.sum()
    clock = np.cumsum([0.0, *(speed * STEP_SECONDS)])

    arrivals, side = np.histogram(np.concatenate(times), edges)[0], np.arange(len(around)) < REACH_STEPS
    before, after = (np.convolve(arrivals, each, "same") for each in (side, side[::-1]))
    smooth = (before < EDGE * after) & (after < EDGE * before)
    # At both ends the load around a request is only half known.
    smooth[:REACH_STEPS] = smooth[-REACH_STEPS:] = False
    kept = [smooth[(each // STEP_SECONDS).astype(int)] for each in times]
    if len(edges) < 6 * REACH_STEPS or max(rows.sum() for rows in kept) < MIN_REQUESTS:
        kept = [np.ones(len(each), bool) for each in times]
    gaps = [np.diff(np.interp(each, edges, clock), prepend=np.interp(each[0], edges, clock)) for each in times]
    parts = zip(workloads, gaps, kept, strict=True)
    return [each.picked(rows, np.cumsum(own[rows])) for each, own, rows in parts if rows.sum() > 1]
