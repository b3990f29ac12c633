"""A time range of the engines' own metrics, from a Prometheus server."""

import json
import math
import re
from collections import defaultdict

import httpx

from phasetune.errors import InputError
from phasetune.observation import Observation
from phasetune.sources.deltas import Differ
from phasetune.sources.dialects import DIALECTS
from phasetune.sources.http import fetch, without_password
from phasetune.sources.scrape import START_TIME, Sample, read_samples

MAX_STEPS = 120
MIN_STEP_SECONDS = 1.0
QUERY_SECONDS = 60.0


def matchers(labels: dict[str, str]) -> str:
    """Label values are quoted, so they cannot change the query."""
    for name in labels:
        if not re.fullmatch(r"[a-zA-Z_]\w*", name, re.ASCII):
            raise InputError(f"{name!r} is not a label name; write --label like namespace=chat")
    return ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())


def _engine_metrics() -> str:
    patterns = []
    for dialect in DIALECTS:
        names = {name for names in (dialect.gauges | dialect.counters | dialect.histograms).values() for name in names}
        names |= {"cache_config_info", "lora_requests_info", "max_total_num_tokens"}
        patterns.append(f"({'|'.join(dialect.prefixes)})({'|'.join(sorted(names))})(_total|_bucket|_sum)?")
    return "|".join(patterns)


def read_range(
    client: httpx.Client, url: str, start: float, end: float, labels: dict[str, str], model: str | None
) -> list[Observation]:
    """One observation for each scrape target. One instant is asked for at a time, to keep answers small."""
    if end <= start:
        raise InputError("the range ends before it starts; check --from and --to")
    steps = min(MAX_STEPS, math.ceil((end - start) / MIN_STEP_SECONDS))
    times = [start + (end - start) * index / steps for index in range(steps + 1)]
    query = f'{{__name__=~"{_engine_metrics()}|{START_TIME}", {matchers(labels)}}}'
    differs: dict[str, Differ] = {}
    observations: dict[str, Observation] = {}
    for time in times:
        for target, samples in _instant(client, url, query, time).items():
            try:
                scrape = read_samples(samples, model)
                # An engine born within the range did all its work within it.
                born = time > start and (scrape.started_at or 0) >= start
                change = differs.setdefault(target, Differ(from_start=born)).advance(scrape, time)
            except InputError:
                continue  # Not an engine, another model, or a scrape that Prometheus only half ingested.
            observations.setdefault(target, Observation(name=target)).merge(change)
    if not observations:
        raise InputError(f"{without_password(url)}: no engine metrics in that range; check --from, --to and --label")
    return list(observations.values())


def _instant(client: httpx.Client, url: str, query: str, time: float) -> dict[str, list[Sample]]:
    body = fetch(client, f"{url.rstrip('/')}/api/v1/query", {"query": query, "time": time}, QUERY_SECONDS)
    targets = defaultdict(list)
    try:
        for series in json.loads(body)["data"]["result"]:
            labels = series["metric"]
            target = "/".join(labels[name] for name in ("job", "namespace", "pod", "instance") if name in labels)
            targets[target].append(Sample(labels["__name__"], labels, float(series["value"][1])))
    except (ValueError, KeyError, TypeError, IndexError, RecursionError):
        raise InputError(f"{without_password(url)}: did not answer like Prometheus's query API") from None
    return targets
