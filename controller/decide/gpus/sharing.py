"""Shares a number of GPUs out, by giving up the replica that is worth least until the rest fit."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from phasetune.controller.decide.replicas.capacity import STEEPNESS

INCUMBENT = 1.25
"""A GPU changes hands only for this much more, since it serves nobody while it drains and starts."""


@dataclass(frozen=True)
class Ask:
    """Of one pool, in replicas."""

    size: int
    """In GPUs."""
    asked: int
    held: int
    least: int
    need: float = 0.0
    """For the forecast, unrounded."""
    needed: float = 0.0
    """For what arrives now. Replicas beyond it are spare."""
    braked: bool = False
    leaving: int = 0


@dataclass(frozen=True)
class Claim:
    """Of one SLO."""

    pools: Mapping[str, Ask]
    rate: float = 0.0
    """Requests a second."""
    moved: int = 0
    """1 if it has grown lately, and -1 if it has shrunk."""
    applies: bool = True
    """False if it only recommends."""
    group: str = ""
    priority: int = 0

    def gpus(self, replicas: Mapping[str, int]) -> int:
        return sum(count * self.pools[name].size for name, count in replicas.items())

    @property
    def asked(self) -> int:
        return sum(each.asked * each.size for each in self.pools.values())

    @property
    def held(self) -> int:
        return sum(each.held * each.size for each in self.pools.values())

    @property
    def in_use(self) -> int:
        """Starting and draining pods count."""
        return self.held + sum(each.leaving * each.size for each in self.pools.values())

    def frozen(self) -> "Claim":
        pools = {name: replace(each, asked=each.held, least=each.held) for name, each in self.pools.items()}
        return replace(self, pools=pools)


def _donor(claim: Claim, replicas: Mapping[str, int]) -> str | None:
    """The pool that is best off, so that a pair keeps its ratio. A braked one gives only what no other can."""

    def ease(name: str) -> tuple[bool, float]:
        ask = claim.pools[name]
        return replicas[name] > ask.held or not ask.braked, (replicas[name] - 1) / max(ask.need, 1e-9)

    return max((name for name, ask in claim.pools.items() if replicas[name] > ask.least), key=ease, default=None)


def _worth(claim: Claim, replicas: Mapping[str, int], pool: str) -> tuple[float, ...]:
    """Of that pool's last replica.

    Short of what it needs, a pool's queue grows without end and next to no request is within the SLO. So every needed
    replica is worth the SLO's requests per GPU, and one SLO gives up all that it can before the next gives up any.
    """
    ask, count, held = claim.pools[pool], replicas[pool], claim.gpus(replicas) <= claim.held
    needed = count <= max(1, math.ceil(ask.needed))
    per_gpu = claim.rate / sum(max(1, math.ceil(each.needed)) * each.size for each in claim.pools.values())
    chance = 1.0 if needed else min(1.0, ask.need / (count - 1)) ** STEEPNESS
    # Among equals, what was just won is not lost again, and what was just lost is not taken back.
    lately = max(claim.moved, 0) if held else min(claim.moved, 0)
    return claim.priority, lately, needed, per_gpu * chance * (INCUMBENT if held else 1.0)


def share_out(claims: Sequence[Claim], gpus: int, minimums: Mapping[str, int] | None = None) -> list[dict[str, int]]:
    """For each claim, the replicas by pool. `minimums` are GPUs by group, and go before the number."""
    granted = [{name: ask.asked for name, ask in claim.pools.items()} for claim in claims]
    by_group: Counter[str] = Counter()
    offers: list[tuple[tuple[float, ...], int, str]] = []

    def offer(index: int) -> None:
        if pool := _donor(claims[index], granted[index]):
            heapq.heappush(offers, (_worth(claims[index], granted[index], pool), index, pool))

    for index, claim in enumerate(claims):
        by_group[claim.group] += claim.asked
        offer(index)
    over, taken = by_group.total() - gpus, []
    while over > 0 and offers:
        _, index, pool = heapq.heappop(offers)
        size, group = claims[index].pools[pool].size, claims[index].group
        if by_group[group] - size >= (minimums or {}).get(group, 0):
            granted[index][pool] -= 1
            over, by_group[group] = over - size, by_group[group] - size
            taken.append((index, pool, size))
            offer(index)
    # A large replica may have freed more than was short.
    for index, pool, size in reversed(taken):
        if over + size <= 0:
            granted[index][pool] += 1
            over += size
    return granted
