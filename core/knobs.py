"""The engine settings that phasetune moves, and what the live scheduler reports about them."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from phasetune.units import format_duration

OLD_SCHEDULER = "its scheduler or sidecar is of a release without pacing"
DEFAULT_AGEING = 0.03


@dataclass(frozen=True, order=True)
class Knobs:
    token_budget: int
    batch_cap: int
    step_time: float = 0.0
    """The seconds that a step may take while requests decode. Zero leaves it to the budget alone."""
    overtake_limit: float = 0.0
    """The shortest prompt goes first, but none is overtaken for longer than this. Zero keeps the order of arrival."""
    ageing: float = 0.0
    """The seconds of work left that a second of waiting makes up for."""

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"budget {self.token_budget}", f"cap {self.batch_cap}", self.pacing]))

    @property
    def pacing(self) -> str:
        """In words, and empty without any."""
        steps = [f"steps of {format_duration(self.step_time)}"] if self.step_time else []
        order = [f"shortest first for up to {format_duration(self.overtake_limit)}"] if self.overtake_limit else []
        return ", ".join(steps + order)

    def in_arrival_order(self) -> "Knobs":
        return Knobs(self.token_budget, self.batch_cap, self.step_time)

    def fixed(self) -> "Knobs":
        return Knobs(self.token_budget, self.batch_cap)

    def flags(self) -> str:
        return f"--max-num-batched-tokens {self.token_budget} --max-num-seqs {self.batch_cap}"

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"tokenBudget": self.token_budget, "batchCap": self.batch_cap}
        if self.step_time:
            document["stepTime"] = self.step_time
        if self.overtake_limit:
            document |= {"promptOrder": "shortest", "overtakeLimit": self.overtake_limit, "ageing": self.ageing}
        return document

    @classmethod
    def from_json(cls, document: Any) -> "Knobs | None":
        """None unless it sets budget and cap, and all its values are good."""
        if not isinstance(document, dict):
            return None
        fixed: list[Any] = [document.get(key) for key in ("tokenBudget", "batchCap")]
        pace = [document.get(key, 0.0) for key in ("stepTime", "overtakeLimit", "ageing")]
        good = all(type(value) is int and value > 0 for value in fixed)
        return cls(*fixed, *pace) if good and all(type(v) in (int, float) and 0 <= v <= 1e6 for v in pace) else None


def knob_file_text(knobs: Knobs | None) -> str:
    """What the live scheduler reads. None asks for the launch values. Only pacing takes version 2."""
    return json.dumps({"version": 2 if knobs and knobs.pacing else 1, **(knobs.to_json() if knobs else {})})


def parse_knob_file(text: str) -> Knobs | None:
    try:
        return Knobs.from_json(json.loads(text))
    except (ValueError, RecursionError):
        return None


class Step(NamedTuple):
    """One forward pass."""

    seconds: float
    tokens: int
    context_tokens: int
    """Cached tokens that its decodes read."""
    attention_pairs: float
    """Query-key pairs that its prefill chunks computed."""


@dataclass(frozen=True)
class LiveStatus:
    active: bool
    """False when the scheduler has stepped aside."""
    knobs: Knobs
    ceiling: Knobs
    budget_floor: int
    chunked_prefill: bool = True
    async_scheduling: bool = True
    stalled: bool = False
    """The watchdog went back to the launch values."""
    message: str = ""
    no_step_time: str = OLD_SCHEDULER
    no_order: str = OLD_SCHEDULER
    """Why it cannot pace its steps, and why it cannot reorder prompts. Empty where it can."""

    def understood(self, knobs: Knobs) -> Knobs:
        return knobs.fixed() if self.no_step_time else knobs.in_arrival_order() if self.no_order else knobs
