"""One Prometheus scrape of an engine, in phasetune's names."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from phasetune.distributions import Histogram
from phasetune.errors import InputError
from phasetune.observation import EngineInfo
from phasetune.sources.dialects import DIALECTS, ENGINE_LABELS, REPEATING_LABELS, Dialect

MAX_SCRAPE_BYTES = 32 << 20
START_TIME = "process_start_time_seconds"
PREFIXES = tuple(prefix for dialect in DIALECTS for prefix in dialect.prefixes)
EngineKey = tuple[str, ...]
_WANTED = (*PREFIXES, START_TIME)
_SUFFIX = re.compile(r"_(bucket|sum|count|total|created)$")


class Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


@dataclass
class Reading:
    """One engine's figures. Counters and histograms run from its start."""

    gauges: dict[str, float] = field(default_factory=dict)
    counters: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)


@dataclass(frozen=True)
class Scrape:
    info: EngineInfo
    engines: dict[EngineKey, Reading]
    started_at: float | None = None
    series: int = 0
    declared: frozenset[str] = frozenset()
    """Quantities that the engine announces, even those without a sample yet."""


def parse_scrape(text: str, model: str | None = None) -> Scrape:
    # A last line without its newline may have lost digits.
    lines = text[: text.rfind("\n") + 1].split("\n")
    announced = [line.split()[2] for line in lines if line.startswith("# TYPE ") and line[7:].strip()]
    # The last family may have lost its samples, so it does not count as announced and empty.
    return read_samples(_samples(lines), model, announced[:-1])


def _samples(lines: list[str]) -> Iterator[Sample]:
    for number, line in enumerate(lines, 1):
        if line.startswith(_WANTED):
            try:
                end = line.rfind("}") + 1 or len(line.split(maxsplit=1)[0])
                name, labels = _series(line[:end])
                yield Sample(name, labels, float(line[end:].split()[0]))
            except (ValueError, IndexError, StopIteration):
                raise InputError(f"line {number} is not a Prometheus sample: {line[:80]!r}") from None


@functools.lru_cache(maxsize=8192)
def _series(text: str) -> tuple[str, dict[str, str]]:
    """Labels are the slow part of a scrape, and the same every time."""
    sample = next(iter(text_string_to_metric_families(f"{text} 0\n"))).samples[0]
    return sample.name, sample.labels


@functools.lru_cache(maxsize=2048)
def _split(name: str) -> tuple[Dialect, str] | None:
    for dialect in DIALECTS:
        for prefix in dialect.prefixes:
            if name.startswith(prefix) and not name.startswith(f"{prefix}router_"):
                return dialect, name.removeprefix(prefix)
    return None


def read_samples(samples: Iterable[Sample], model: str | None = None, announced: Iterable[str] = ()) -> Scrape:
    by_name: dict[str, list[Sample]] = defaultdict(list)
    dialect, started_at, models = None, None, set()
    for sample in samples:
        if sample.name == START_TIME and math.isfinite(sample.value):
            started_at = sample.value
        elif found := _split(sample.name):
            dialect, labels = found[0], sample.labels
            models.add(labels.get("model_name"))
            if model in (None, labels.get("model_name", model)) and all(
                labels.get(label, "0") == "0" for label in REPEATING_LABELS
            ):
                by_name[found[1]].append(sample)
    if dialect is None:
        raise InputError("holds no vLLM or SGLang metrics; is it an engine's /metrics, and not a router's?")
    named = tuple(sorted(name for name in models if name))
    if model is not None and model not in named:
        raise InputError(f"serves no model {model!r}, only {', '.join(map(repr, named))}")
    engines = _readings(dialect, by_name)
    families = {_SUFFIX.sub("", found[1]) for name in announced if (found := _split(name))}
    spellings = dialect.gauges | dialect.counters | dialect.histograms
    sampled = {name for each in engines.values() for name in (*each.gauges, *each.counters, *each.histograms)}
    declared = sampled | {quantity for quantity, names in spellings.items() if families.intersection(names)}
    known = {name for names in spellings.values() for name in names}
    present = {_SUFFIX.sub("", name) for name in by_name if not name.startswith(dialect.passed_over)}
    kv_tokens, block_size, prefix_caching = _cache(by_name)
    info = EngineInfo(
        dialect=dialect.name,
        models=(model,) if model else named,
        ranks=max(1, sum("running" in reading.gauges for reading in engines.values())),
        kv_tokens=kv_tokens,
        block_size=block_size,
        prefix_caching=prefix_caching,
        missing=tuple(dialect.prefixes[0] + spellings[each][0] for each in dialect.expected if each not in declared),
        unknown=tuple(sorted(dialect.prefixes[0] + name for name in present - known)),
    )
    series = sum(len(found) for name, found in by_name.items() if _SUFFIX.sub("", name) in known)
    return Scrape(info, engines, started_at, series, frozenset(declared))


def _engine(sample: Sample) -> EngineKey:
    return tuple([sample.labels.get(label, "") for label in ENGINE_LABELS])


def _readings(dialect: Dialect, by_name: dict[str, list[Sample]]) -> dict[EngineKey, Reading]:
    engines: dict[EngineKey, Reading] = defaultdict(Reading)
    for quantity, names in (dialect.gauges | dialect.counters).items():
        counted = quantity in dialect.counters
        spelled = [name + suffix for name in names for suffix in (("_total", "") if counted else ("",))]
        label, values = dialect.only_where.get(quantity, ("", ("",)))
        for sample in next((by_name[name] for name in spelled if name in by_name), []):
            if 0 <= sample.value < math.inf and sample.labels.get(label, "") in values:
                reading = engines[_engine(sample)]
                figures = reading.counters if counted else reading.gauges
                figures[quantity] = figures.get(quantity, 0.0) + sample.value
    for quantity, names in dialect.histograms.items():
        if name := next((name for name in names if f"{name}_bucket" in by_name), None):
            for key, histogram in _histograms(by_name[f"{name}_bucket"], by_name.get(f"{name}_sum", [])):
                engines[key].histograms[quantity] = histogram
    if engines and "lora_requests_info" in by_name:
        next(iter(engines.values())).gauges["lora_blocked"] = _lora_blocked(by_name["lora_requests_info"])
    return dict(engines)


def _histograms(buckets: list[Sample], sums: list[Sample]) -> Iterator[tuple[EngineKey, Histogram]]:
    """A histogram that is incomplete, or holds NaN, is left out."""
    reached: dict[EngineKey, dict[float, float]] = defaultdict(lambda: defaultdict(float))
    totals: dict[EngineKey, float] = defaultdict(float)
    for sample in buckets:
        try:
            reached[_engine(sample)][float(sample.labels["le"])] += sample.value
        except (KeyError, ValueError):
            return
    for sample in sums:
        totals[_engine(sample)] += sample.value
    for key, cumulative in reached.items():
        edges = sorted(cumulative)
        counts = tuple(after - before for before, after in pairwise([0.0, *map(cumulative.__getitem__, edges)]))
        if edges[-1] == math.inf and key in totals and all(0 <= n < math.inf for n in (*counts, totals[key])):
            yield key, Histogram(tuple(edges[:-1]), counts, totals[key])


def _whole(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 16 else None


def _cache(by_name: dict[str, list[Sample]]) -> tuple[int | None, int | None, bool | None]:
    for sample in by_name.get("max_total_num_tokens", []):
        return (int(sample.value) if 0 < sample.value < math.inf else None), None, None
    for _, labels, _ in by_name.get("cache_config_info", []):
        block_size, blocks = _whole(labels.get("block_size")), _whole(labels.get("num_gpu_blocks"))
        # Models with Mamba layers resize their blocks after this metric is set.
        countable = not _whole(labels.get("mamba_block_size"))
        tokens = _whole(labels.get("kv_cache_size_tokens")) or (countable and (block_size or 0) * (blocks or 0))
        return tokens or None, block_size, labels.get("enable_prefix_caching") == "True"
    return None, None, None


def _lora_blocked(samples: list[Sample]) -> float:
    """1 when all adapter slots are taken and another adapter waits. Each sample's value is its time."""
    labels = max(samples, key=lambda sample: sample.value).labels
    running, waiting = (set(labels.get(f"{s}_lora_adapters", "").split(",")) - {""} for s in ("running", "waiting"))
    return float(len(running) >= (_whole(labels.get("max_lora")) or math.inf) and bool(waiting - running))
