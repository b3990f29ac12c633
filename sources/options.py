"""What the user says about a trace that the file itself leaves open."""

from typing import Literal, NamedTuple

TimeUnit = Literal["ns", "us", "ms", "s", "d"]
SECONDS_PER: dict[str, float] = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "d": 86400.0}


class TraceOptions(NamedTuple):
    time_unit: TimeUnit | None = None
    latency_unit: TimeUnit | None = None
    block_size: int | None = None
    run: int | None = None
    """Which of a file's several benchmarks, from 1."""


NO_OPTIONS = TraceOptions()
