"""Forecasts on made-up series, and the evening of a workload that goes with them."""

import numpy as np
import pytest

from phasetune.lab import traffic
from phasetune.tuner.forecast import forecast
from phasetune.tuner.workload import evened

TIMES = np.arange(0, 1800, 15.0)
NOISE = np.random.default_rng(0).normal(size=len(TIMES))


def outlook(loads, times=TIMES):
    return forecast(list(zip(1.7e9 + times, loads, strict=True)), 180, 300)


def test_noise_is_averaged_out_and_sets_the_spread():
    calm, wild = (outlook(10 + scale * NOISE) for scale in (0.2, 2))
    assert (calm.expected, wild.expected) == pytest.approx((10, 10), rel=0.05)
    assert calm.spread < 0.25 < 0.7 < wild.spread < 2


def test_a_rise_is_carried_forward_and_a_fall_is_not():
    assert outlook(10 + TIMES / 100 + 0.1 * NOISE).expected == pytest.approx(10 + (TIMES[-1] + 210) / 100, rel=0.03)
    assert outlook(28 - TIMES / 100 + 0.1 * NOISE).expected >= 28 - TIMES[-1] / 100


def test_a_surge_is_believed_at_its_first_sample():
    loads = 10 + 0.2 * NOISE
    assert outlook(loads).present < 11
    loads[-1] = 13
    assert outlook(loads).present > 15


def test_one_past_surge_is_not_provided_for_ever_after():
    loads = 10 + 0.2 * NOISE
    loads[30:36] = 30
    assert outlook(loads).spread < loads.std() / 2


@pytest.mark.parametrize("times", [[0.0], [0.0, 15.0], [0.0, 1700.0, 1715.0], TIMES])
def test_short_gappy_or_idle_histories_give_numbers(times):
    for level in (0, 4):
        found = outlook(np.full(len(times), float(level)), np.array(times))
        assert (found.expected, found.present) == pytest.approx((level, level), abs=1e-6)
        assert 0 <= found.spread <= 0.03 * level + 1e-6


def test_evening_takes_out_slow_swings_and_keeps_the_mean_rate():
    rng = np.random.default_rng(0)
    loads = [
        traffic.generated(traffic.arrivals(lambda time: 10 + 8 * np.sin(time / 48), 600, rng), rng) for _ in range(3)
    ]
    (even, *_) = evened(loads, [0, 0, 0], [np.ones(len(each)) for each in loads])
    before, after = (np.bincount((each.arrival // 60).astype(int))[:-1] for each in (loads[0], even))
    assert before.std() > 0.4 * before.mean()
    assert after.std() < 0.1 * after.mean()
    assert even.rate == pytest.approx(10, rel=0.05)
