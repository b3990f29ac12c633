"""Optuna's search for the setting that carries the most load per GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import optuna

from phasetune.knobs import Knobs
from phasetune.slo import Role
from phasetune.tuner.twin.capacity import Ladder
from phasetune.tuner.twin.simulate import Layout, PoolSetting

SPLITS = ((1, 6), (1, 4), (1, 3), (1, 2), (2, 3), (1, 1), (3, 2), (2, 1), (3, 1), (4, 1), (6, 1))
"""Prefill to decode replicas."""
SAMPLERS: dict[str, Callable[[int], optuna.samplers.BaseSampler]] = {
    "tpe": lambda seed: optuna.samplers.TPESampler(seed=seed),
    "nsga2": lambda seed: optuna.samplers.NSGAIISampler(seed=seed, population_size=12),
    "random": lambda seed: optuna.samplers.RandomSampler(seed=seed),
}
DEFAULT_SAMPLER = "tpe"
# A decode engine prefills only what was preempted, so its budget is not worth a dimension.
DECODE_BUDGET = 2048
EQUAL_CAPACITY = 0.985

optuna.logging.set_verbosity(optuna.logging.WARNING)


@dataclass(frozen=True)
class Space:
    role: Role
    budget: tuple[int, int]
    cap: tuple[int, int]
    gpus_per_replica: int = 1
    tokens_per_decode: int = 1

    def holds(self, knobs: Knobs) -> bool:
        return self.budget[0] <= knobs.token_budget <= self.budget[1] and self.cap[0] <= knobs.batch_cap <= self.cap[1]

    def knobs(self, budget: int, cap: int) -> Knobs:
        """The nearest round values in range. vLLM needs a budget of at least the cap."""
        budget = _round(budget, max(self.budget[0], min(self.cap[0], self.budget[1])), self.budget[1])
        return Knobs(budget, min(_round(cap, *self.cap), max(1, budget // self.tokens_per_decode)))

    def suggest(self, trial: optuna.Trial, paired: bool) -> Knobs:
        def pick(name: str, bounds: tuple[int, int]) -> int:
            return trial.suggest_int(f"{self.role} {name}", *bounds, log=True)

        if paired and self.role == "prefill":
            return self.knobs(pick("budget", self.budget), self.cap[1])
        if paired:
            return self.knobs(DECODE_BUDGET, pick("cap", self.cap))
        return self.knobs(pick("budget", self.budget), pick("cap", self.cap))


def _round(value: int, low: int, high: int) -> int:
    """To 16 steps between powers of two."""
    step = 1 << max(0, value.bit_length() - 5)
    return min(max(round(value / step) * step, low), high)


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    capacity: float
    """Requests a second per replica."""
    per_gpu: float


def _study(
    direction: Literal["minimize", "maximize"], sampler: str, seed: int, spaces: Sequence[Space]
) -> optuna.Study:
    study = optuna.create_study(direction=direction, sampler=SAMPLERS[sampler](seed))
    if sampler != "random" and len(spaces) == 1:
        # The best cap is often no cap, which a sampler rarely draws: start along that edge.
        (space,) = spaces
        low, high = space.budget
        for step in range(7):
            budget = round(low * (high / low) ** (step / 6))
            study.enqueue_trial({f"{space.role} budget": budget, f"{space.role} cap": space.cap[1]})
    return study


def _layout(trial: optuna.Trial, spaces: Sequence[Space], replicas: Sequence[int]) -> Layout:
    pairs = zip(spaces, replicas, strict=True)
    return tuple(PoolSetting(space.role, count, space.suggest(trial, len(spaces) > 1)) for space, count in pairs)


def search(
    ladder: Ladder, spaces: Sequence[Space], trials: int, seed: int = 0, sampler: str = DEFAULT_SAMPLER
) -> list[Candidate]:
    """Settings that meet the objectives at some load, the best first. Empty if there is none."""
    study = _study("maximize", sampler, seed, spaces)
    tried: dict[Layout, Candidate] = {}
    best = Candidate((), 0.0, 0.0)

    def evaluate(layout: Layout) -> Candidate:
        if layout not in tried:
            gpus = sum(pool.replicas * space.gpus_per_replica for pool, space in zip(layout, spaces, strict=True))
            per_replica = gpus / sum(pool.replicas for pool in layout)
            capacity = ladder.capacity(layout, best.per_gpu * per_replica)
            tried[layout] = Candidate(layout, capacity, capacity / per_replica)
        return tried[layout]

    for _ in range(trials):
        trial = study.ask()
        replicas = SPLITS[trial.suggest_int("split", 0, len(SPLITS) - 1)] if len(spaces) > 1 else (1,)
        candidate = evaluate(_layout(trial, spaces, replicas))
        trial.set_constraint("slo", 0.0 if candidate.capacity else max(ladder.idle(candidate.layout).values()) - 1)
        study.tell(trial, candidate.per_gpu)
        best = max(best, candidate, key=lambda each: each.per_gpu)
    if not best.capacity:
        return []
    # Where the cap makes no difference, the highest is safest: a low one turns the next burst into a queue.
    chosen, last = best, best.layout[-1]
    for factor in (1024, 4, 2):
        roomier = spaces[-1].knobs(last.knobs.token_budget, last.knobs.batch_cap * factor)
        candidate = evaluate((*best.layout[:-1], last._replace(knobs=roomier)))
        if candidate.per_gpu >= EQUAL_CAPACITY * best.per_gpu:
            chosen = candidate
            break
    others = sorted((each for each in tried.values() if each.capacity and each != chosen), key=lambda c: -c.per_gpu)
    return [chosen, *others]


def shortfall(found: dict[str, float]) -> float:
    """Orders settings that miss: first by the number of misses, then by the worst."""
    worst = max(found.values())
    return sum(ratio > 1 for ratio in found.values()) + worst / (1 + worst)


def compromise(
    judge: Callable[[Layout], dict[str, float]],
    spaces: Sequence[Space],
    replicas: Sequence[int],
    trials: int,
    seed: int = 0,
) -> tuple[Layout, dict[str, float]]:
    """The best that can be had from this many replicas, with its ratios."""
    study = _study("minimize", DEFAULT_SAMPLER, seed, spaces)
    tried: dict[Layout, dict[str, float]] = {}
    for _ in range(trials):
        trial = study.ask()
        layout = _layout(trial, spaces, replicas)
        if layout not in tried:
            tried[layout] = judge(layout)
        study.tell(trial, shortfall(tried[layout]))
    return min(tried.items(), key=lambda item: shortfall(item[1]))
