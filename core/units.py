"""Durations and percentiles, as people write and read them."""

import math
import re

from phasetune.errors import InputError

MAX_SPELLING = 64
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_PART = r"(\d+(?:\.\d+)?|\.\d+) ?(us|µs|ms|s|m|h|d)"


def parse_duration(text: object) -> float:
    """Seconds in `250ms`, `0.25s` or `1m30s`."""
    spelled = str(text).strip()
    if len(spelled) > MAX_SPELLING:
        raise InputError(f"{spelled[:MAX_SPELLING]!r}... is not a duration; write it like 250ms, 1.5s or 5m")
    if re.fullmatch(r"\d*\.?\d+", spelled):
        raise InputError(f"{spelled} has no unit; write {spelled}ms or {spelled}s")
    if not re.fullmatch(f"(?:{_PART})+", spelled):
        raise InputError(f"{spelled!r} is not a duration; write it like 250ms, 1.5s or 5m")
    seconds = round(sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, spelled)), 9)
    if not 0 < seconds < math.inf:
        raise InputError(f"{spelled} must be longer than zero")
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{round(seconds * 1000, 3):.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"


def parse_percentile(text: object) -> float:
    """The quantile that `p95` or `p99.9` names."""
    match = re.fullmatch(r"p(\d{1,2}(?:\.\d{1,4})?)", str(text))
    if not match or float(match[1]) == 0:
        raise InputError(f"{text!r} is not a percentile; write one between p0 and p100, like p95 or p99.9")
    return round(float(match[1]) / 100, 6)


def format_percentile(quantile: float) -> str:
    return f"p{quantile * 100:g}"
