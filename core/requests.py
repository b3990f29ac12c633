"""One request, and the phases that its time is split into."""

from collections.abc import Iterator
from typing import NamedTuple

PHASES = ("preparation", "queue", "prefill", "handover", "decode", "ttft", "tpot", "itl", "e2e")
PROMPT_CLASSES = {"short": 512, "medium": 2048, "long": 8192}
"""The most prompt tokens in each class; the rest is `very_long`."""


def phase_label(phase: str) -> str:
    return phase.upper() if phase in ("ttft", "tpot", "itl") else phase


def prompt_class(tokens: int) -> str:
    for name, most in PROMPT_CLASSES.items():
        if tokens <= most:
            return name
    return "very_long"


class Request(NamedTuple):
    """Times are seconds, and None where the source does not give them. Without timings a request is only load."""

    arrival: float
    prompt_tokens: int
    output_tokens: int
    ttft: float | None = None
    decode: float | None = None
    e2e: float | None = None
    preparation: float | None = None
    queue: float | None = None
    prefill: float | None = None
    handover: float | None = None
    id: str = ""
    failed: bool = False
    prefix_blocks: tuple[int, ...] = ()
    """Names of the prompt's successive 512-token blocks; equal names hold equal text."""

    @property
    def tpot(self) -> float | None:
        if self.decode is None or self.output_tokens < 2:
            return None
        return self.decode / (self.output_tokens - 1)

    @property
    def finish(self) -> float:
        return self.arrival + (self.e2e or 0.0)

    def timings(self) -> Iterator[tuple[str, float]]:
        for phase in ("ttft", "tpot", "decode", "e2e", "preparation", "queue", "prefill", "handover"):
            seconds = getattr(self, phase)
            if seconds is not None:
                yield phase, seconds
