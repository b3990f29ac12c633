import pytest

from phasetune.controller.decide.gpus.sharing import Ask, Claim, share_out


def claim(asked, held=1, needed=None, size=1, rate=10.0, least=1, **fields):
    ask = Ask(size, asked, held, least, need=asked - 0.2, needed=asked if needed is None else needed)
    return Claim({"main": ask}, rate, **fields)


ROWS = {
    "enough for all": (9, [claim(4), claim(5)], [4, 5]),
    "priority beats more requests": (6, [claim(4, priority=1), claim(4, rate=99)], [4, 2]),
    "a higher priority keeps even its spares": (6, [claim(4, needed=2, priority=1), claim(4)], [4, 2]),
    "spares go before needed replicas": (6, [claim(4, needed=2, rate=99), claim(4)], [2, 4]),
    "of spares, the least likely to be used": (9, [claim(6, needed=2), claim(4, needed=2, rate=99)], [5, 4]),
    "one is served whole, and not two by halves": (5, [claim(4, rate=11), claim(4)], [4, 1]),
    "requests count per GPU": (12, [claim(3, size=4, rate=20), claim(4)], [2, 4]),
    "what a large replica leaves over is used": (7, [claim(2, size=4, priority=1), claim(3)], [1, 3]),
    "a GPU stays for a little more": (5, [claim(4, rate=12), claim(4, held=4)], [1, 4]),
    "and moves for much more": (5, [claim(4, rate=14), claim(4, held=4)], [4, 1]),
    "what was just won stays": (5, [claim(4, rate=99), claim(4, held=4, moved=1)], [1, 4]),
    "what was just lost is not taken back": (5, [claim(4, rate=99, moved=-1), claim(4, held=4)], [1, 4]),
    "but a higher priority does not wait": (5, [claim(4, moved=-1, priority=1), claim(4, held=4, moved=1)], [4, 1]),
    "a frozen one keeps what it has": (5, [claim(4, priority=1), claim(1, held=3).frozen()], [2, 3]),
    "nobody goes below its least": (1, [claim(4, least=2), claim(4)], [2, 1]),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_split(name):
    gpus, claims, expected = ROWS[name]
    assert [each["main"] for each in share_out(claims, gpus)] == expected


def test_a_groups_minimum_goes_before_priority_and_is_lent_out_while_unused():
    top = claim(8, priority=9, group="top")
    assert share_out([top, claim(5, group="low")], 8, {"low": 3}) == [{"main": 5}, {"main": 3}]
    assert share_out([top, claim(1, group="low")], 8, {"low": 3}) == [{"main": 7}, {"main": 1}]


def test_a_pair_shrinks_in_its_ratio_and_may_change_it_while_short():
    pair = Claim({"prefill": Ask(1, 8, 2, 1, 8, 8), "decode": Ask(1, 4, 4, 1, 4, 4)}, 10.0)
    assert share_out([pair, claim(4, priority=1)], 10) == [{"prefill": 4, "decode": 2}, {"main": 4}]
