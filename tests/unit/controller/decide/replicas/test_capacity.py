from pytest import approx

from phasetune.controller.decide.state import Trial
from phasetune.knobs import Knobs
from tests.unit.controller.decide.replicas.played import Played


def test_one_missed_minute_changes_nothing_and_a_lasting_breach_brings_a_replica():
    pool = Played().play(30, 30).play(30, latency=1.3)
    assert pool.capacity == 0.8
    assert pool.play(30, latency=1.3).capacity == approx(0.55, rel=0.01)
    assert pool.limit == 6


def test_without_a_twin_a_tpot_breach_scales_up():
    assert Played(twin=None).play(30, 30, tpot=1.3).limit == 6


def test_a_breach_adds_nothing_more_while_its_replicas_have_not_come():
    pool = Played().play(30, 30, latency=1.3)
    pool.desired = pool.sizing.replicas
    assert pool.play(*[30] * 20, latency=1.3).limit == pool.desired == 6


def test_single_misses_lower_it_once_they_are_too_frequent():
    pool = Played().play(30, latency=1.3).play(*[30] * 10)
    assert 0.7 < pool.play(30, latency=1.3).capacity < 0.75


def test_a_saturated_pool_is_sized_on_what_it_serves():
    assert Played(twin=1.0).play(60, 60, served=0.5, waiting=500, latency=20).capacity <= 0.6


def test_overload_that_the_twin_foresaw_says_nothing_against_it():
    assert Played().play(45, 45, 45, waiting=50, latency=5).capacity == 0.8


def test_a_breach_that_outlasts_a_scale_up_is_not_held_against_the_new_pool():
    pool = Played().play(45, 45, waiting=50, latency=5)
    pool.ready = pool.desired = 9
    assert pool.play(45, waiting=5, latency=5).capacity == 0.8


def test_a_breach_on_idle_engines_brings_no_replica():
    assert Played(twin=None).play(*[1] * 5, latency=3, running=1).limit == 5


def test_room_that_is_measured_raises_it():
    assert Played(twin=0.5).play(*[30] * 20, latency=0.512).capacity == approx(0.75, rel=0.02)
    assert Played(twin=None).play(*[30] * 8, latency=0.3).limit == 4


def test_room_shows_although_the_budget_holds_itl_near_its_target():
    assert Played(twin=0.5).play(*[30] * 20, latency=0.512, itl=0.95).capacity == approx(0.75, rel=0.02)


def test_room_that_the_twin_comes_round_to_is_counted_once():
    pool = Played(twin=0.5).play(*[30] * 20, latency=0.512)
    assert pool.studied(0.75).play(30).capacity == approx(0.75)


def test_a_twin_that_stops_fitting_leaves_its_last_figure():
    assert Played().play(30).studied(3.0, fits=False).play(30).capacity == 0.8


def test_knobs_on_trial_hold_back_a_scale_up():
    pool, knobs = Played().studied(0.2, best=0.8), Knobs(1, 1)
    pool.state = pool.state.but(trial=Trial(replica="0", knobs=knobs, baseline=knobs, asked_at=0))
    assert pool.play(30).limit == 5


def test_an_slo_that_no_load_meets_keeps_the_count_and_a_stable_queue():
    assert Played(twin=0).play(*[10] * 20, itl=3).limit == 5
    assert Played(twin=0).play(60, itl=3).limit == 8
