"""One request, and the phases that its time is split into."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

PHASES = ("preparation", "queue", "prefill", "handover", "decode", "ttft", "tpot", "itl", "e2e")
PROMPT_CLASSES = {"short": 512, "medium": 2048, "long": 8192}
"""The most prompt tokens in each class; the rest is `very_long`."""
PROMPT_BOUNDS = tuple(2**power for power in range(8, 18))
"""Where an objective's range of prompt lengths can end. Sidecars keep TTFT for the prompts between each two."""


class Prompts(NamedTuple):
    """A range of prompt lengths. Zero leaves an end open."""

    above: int = 0
    up_to: int = 0

    def __str__(self) -> str:
        ends = [f"{word} {tokens}" for word, tokens in zip(("above", "up to"), self, strict=True) if tokens]
        return f"{' and '.join(ends)} tokens" if ends else ""

    def hold(self, tokens: Any) -> Any:
        """For one length or an array of them."""
        return (tokens > self.above) & (tokens <= (self.up_to or float("inf")))

    def series(self, phase: str) -> str:
        """Like `ttft_upto_4096`: the name of a phase's samples from these prompts."""
        return phase + f"_above_{self.above}" * bool(self.above) + f"_upto_{self.up_to}" * bool(self.up_to)


def parse_series(series: str) -> tuple[str, Prompts]:
    ends = dict(re.findall(r"_(above|upto)_(\d+)", series)) if "_" in series else {}
    return series.partition("_")[0], Prompts(int(ends.get("above", 0)), int(ends.get("upto", 0)))


def between(bounds: tuple[int, ...]) -> tuple[Prompts, ...]:
    return tuple(map(Prompts, (0, *bounds), (*bounds, 0)))


OCTAVES, CLASSES = between(PROMPT_BOUNDS), between(tuple(PROMPT_CLASSES.values()))
OCTAVE_SERIES = tuple(each.series("ttft") for each in OCTAVES)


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
