"""Forecasts on made-up series, and the evening of a workload that goes with them."""

import numpy as np
import pytest

from phasetune.lab import traffic
from phasetune.tuner.forecast import forecast
from phasetune.tuner.twin.workload import evened

TIMES = np.arange(0, 1800, 15.0)
NOISE = np.random.default_rng(0).normal(size=len(TIMES))


GRAIN = 0.24
"""At a load of 10, a minute then varies by 0.2 by chance, as do the means of two samples with a spread of 0.28."""


def outlook(loads, times=TIMES, ahead=180, grain=GRAIN):
    return forecast(list(zip(1.7e9 + times, loads, strict=True)), ahead, grain)


def test_chance_gets_a_small_margin_and_a_swing_of_the_same_size_a_large_one():
    loads = 10 + 0.8 * NOISE
    chance, swing = outlook(loads, grain=8 * GRAIN), outlook(loads)
    assert (chance.expected, swing.expected) == pytest.approx((10, 10), rel=0.05)
    assert outlook(10 + 0.28 * NOISE).margin < 1 < chance.margin < 2.2 < swing.margin


def test_slower_pods_need_more_margin():
    loads = 10 + 0.45 * NOISE
    assert outlook(loads, ahead=20).margin < 0.85 * outlook(loads, ahead=600).margin


def test_a_rise_is_provided_for_and_a_fall_is_not_anticipated():
    rising = outlook(10 + TIMES / 100 + 0.1 * NOISE)
    assert rising.expected == pytest.approx(10 + (TIMES[-1] + 210) / 100, rel=0.03)
    falling = outlook(28 - TIMES / 100 + 0.1 * NOISE)
    assert falling.expected >= 28 - TIMES[-1] / 100
    assert falling.margin < 0.1 * falling.expected


def test_a_surge_is_believed_at_its_first_sample_but_not_in_the_first_minutes():
    loads = 10 + 0.2 * NOISE
    assert outlook(loads).present < 11
    loads[-1] = 13
    assert outlook(loads).present > 15
    assert outlook(loads[-5:], TIMES[:5]).present < 13


def test_a_day_of_chance_hardly_ever_passes_for_a_rise():
    ticks = 10 + 0.4 * np.random.default_rng(1).normal(size=2 * 24 * 120)
    loads = np.convolve(ticks, [0.5, 0.5], "valid")
    found = [outlook(loads[start : start + len(TIMES)]) for start in range(len(loads) - len(TIMES))]
    assert sum(each.present > 11 for each in found) <= 3


def test_a_ramp_is_believed_before_it_has_used_the_margin_twice():
    loads = 10 + 0.28 * NOISE
    loads[-8:] += np.linspace(0.2, 1.6, 8)
    assert outlook(loads).present > 13


def test_one_past_surge_is_not_provided_for_ever_after():
    loads = 10 + 0.2 * NOISE
    loads[30:70] = 20
    found = outlook(loads)
    assert found.expected + found.margin < 15


@pytest.mark.parametrize("since_last", [1, 16])
def test_bursts_are_provided_for_in_a_lull_too_and_no_more_than_they_need(since_last):
    found = outlook(np.where((np.arange(len(TIMES))[::-1] - since_last) % 20 < 5, 30.0, 0.5))
    assert 30 < found.expected + found.margin < 42


@pytest.mark.parametrize("times", [[0.0], [0.0, 15.0], [0.0, 1700.0, 1715.0], TIMES])
def test_short_gappy_or_idle_histories_give_numbers(times):
    for level in (0, 4):
        found = outlook(np.full(len(times), float(level)), np.array(times))
        assert (found.expected, found.present) == pytest.approx((level, level), abs=1e-6)
        assert 0 <= found.margin <= 0.15 * level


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
