from tests.unit.controller.decide.replicas.played import Played


def test_up_at_once_and_down_only_after_four_start_ups():
    pool = Played()
    assert pool.play(50, waiting=1, latency=1.5).limit == 7
    assert Played().play(*[38] * 10, *[20] * 10).limit == 5
    assert Played().play(*[38] * 10, *[20] * 15).limit == 3


def test_nothing_goes_before_the_traffic_has_been_watched():
    pool = Played().play(*[20] * 4)
    assert (pool.limit, pool.play(20).limit) == (5, 3)


def test_a_small_share_of_a_large_pool_is_not_worth_a_change():
    assert Played(ready=20).play(*[144] * 6).limit == 20
    assert Played(ready=20).play(*[132] * 6).limit == 17


def test_a_replica_goes_only_with_a_little_room_left():
    assert [Played().play(*[rate] * 6).limit for rate in (31.5, 30.5)] == [5, 4]


def test_replicas_for_a_surge_that_did_not_come_are_not_kept():
    pool = Played().play(*[30] * 30, 35)
    pool.ready = pool.desired = pool.sizing.replicas
    assert (pool.desired, pool.play(30, 30, 30).stabilise) == (8, 5)
