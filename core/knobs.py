"""The two engine settings that phasetune moves, and what the live scheduler reports about them."""

import json
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, order=True)
class Knobs:
    token_budget: int
    batch_cap: int

    def __str__(self) -> str:
        return f"budget {self.token_budget}, cap {self.batch_cap}"

    def flags(self) -> str:
        return f"--max-num-batched-tokens {self.token_budget} --max-num-seqs {self.batch_cap}"

    def to_json(self) -> dict[str, int]:
        return {"tokenBudget": self.token_budget, "batchCap": self.batch_cap}


def knob_file_text(knobs: Knobs | None) -> str:
    """What the live scheduler reads. None asks for the launch values."""
    return json.dumps({"version": 1, **(knobs.to_json() if knobs else {})})


def parse_knob_file(text: str) -> Knobs | None:
    """None unless the text sets both knobs."""
    try:
        asked = json.loads(text)
        values = asked["tokenBudget"], asked["batchCap"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return Knobs(*values) if all(type(value) is int and value > 0 for value in values) else None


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
