"""A time range of the engines' own metrics, from a Prometheus server."""

import contextlib
import json
import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, pairwise
from statistics import median
from typing import Any, NamedTuple

import httpx

from phasetune.errors import InputError
from phasetune.observation import Observation, merged
from phasetune.sources.deltas import Differ
from phasetune.sources.dialects import DIALECTS, HTTP_REQUESTS, LORA_INFO, SETTINGS, START_TIME
from phasetune.sources.http import RefusedError, fetch, without_password
from phasetune.sources.layout import Labels, Layout, Scrape, Series
from phasetune.sources.targets import Target, engines_of, target_labels

MAX_STEPS = 120
MIN_STEP_SECONDS = 1.0
QUERY_SECONDS = 60.0
STEPS_PER_QUERY = 1024
"""For one rank. An answer then stays near 5 MB."""
Timelines = dict[str, list[Observation]]
"""By engine, what happened from each scrape that was read to the next."""


def matchers(labels: Mapping[str, str]) -> str:
    """Values are quoted, so they cannot change the query."""
    for name in labels:
        if not re.fullmatch(r"[a-zA-Z_]\w*", name, re.ASCII):
            raise InputError(f"{name!r} is not a label name; write --label like namespace=chat")
    return ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())


def parse_matchers(texts: Iterable[str]) -> str:
    """From `pod=a`, `pod!=a`, `pod=~a.*` and `pod!~a.*`, with or without PromQL's quotes."""
    parts = []
    for text in texts:
        if not (found := re.fullmatch(r'(.*?)(=~|!~|!=|=)(?:"(.*)"|(.*))', text, re.DOTALL)):
            raise InputError(f"{text!r} is not a label; write it like namespace=chat or pod=~vllm-.*")
        parts.append(matchers({found[1]: found[3] or found[4] or ""}).replace("=", found[2], 1))
    return ", ".join(parts)


def _selector(names: Iterable[str], *conditions: str) -> str:
    return "{" + ", ".join([f'__name__=~"{"|".join(names)}"', *filter(None, conditions)]) + "}"


def _spelt(*wanted: str, suffix: str = "") -> list[str]:
    """Patterns for these quantities or metrics in every dialect."""
    patterns = []
    for dialect in DIALECTS:
        names = sorted({name for each in wanted for name in dialect.spellings.get(each, (each,))})
        patterns.append(f"({'|'.join(dialect.prefixes)})({'|'.join(names)}){suffix}")
    return patterns


_QUANTITIES = {quantity for dialect in DIALECTS for quantity in dialect.spellings}
_ENGINE_METRICS = _spelt(*_QUANTITIES, *SETTINGS, suffix="(_total|_bucket|_sum)?")


class _Column(NamedTuple):
    series: Series
    values: list[float | None]
    """One for each step that was asked for."""


class _Grid(NamedTuple):
    start: float
    step: float
    steps: range


@dataclass
class _Sightings:
    """When a target was really scraped. Asked for a later moment, Prometheus repeats the last sample."""

    target: Target
    selector: str = ""
    ranks: int = 0
    times: dict[int, float] = field(default_factory=dict)
    """By the first step that shows each scrape."""


@dataclass
class Prometheus:
    client: httpx.Client
    url: str
    conditions: str = ""
    """Label matchers, as PromQL."""
    model: str | None = None
    notes: list[str] = field(default_factory=list)

    def timelines(self, start: float, end: float, steps: int) -> Timelines:
        """One engine is asked for at a time, to keep answers small."""
        if end <= start:
            raise InputError("the range ends before it starts; check --from and --to")
        steps = max(1, min(steps, math.ceil((end - start) / MIN_STEP_SECONDS)))
        # Prometheus counts whole milliseconds, and the last step must not fall short of the end.
        grid = _Grid(round(start, 3), math.ceil((end - start) / steps * 1000) / 1000, range(steps + 1))
        targets, found = self._targets(grid), {}
        for name, group in engines_of([each.target for each in targets]).items():
            copies = _without_repeats([targets[at] for at in group])
            if len(group) > 1:
                self._note("some engines are scraped more than once, by several jobs or servers; each counts once")
            scrapes = sorted((pair for each in copies for pair in self._scrapes(each, grid)), key=lambda pair: pair[0])
            if changes := list(_changes(scrapes, start)):
                found[name or "the engine"] = changes
        return found

    def _targets(self, grid: _Grid) -> list[_Sightings]:
        found: dict[str, _Sightings] = {}
        for names in (_spelt("running"), _spelt("output_tokens", suffix="(_total)?")):
            for column in self._query(f"timestamp({_selector(names, self.conditions)})", grid):
                labels = target_labels(column.series.labels)
                sightings = found.setdefault(repr(labels), _Sightings(Target(labels)))
                sightings.ranks += 1
                for step, (earlier, time) in enumerate(pairwise([None, *column.values])):
                    if time is not None and time != earlier:
                        sightings.times[step] = time
            if found:
                break
        absent = {name: "" for each in found.values() for name in each.target.labels}
        for each in found.values():
            each.selector = matchers(absent | each.target.labels)
            starts = self._query(_selector([START_TIME], each.selector), grid)
            each.target.starts = {value for column in starts for value in column.values if value is not None}
        return list(found.values())

    def _scrapes(self, sightings: _Sightings, grid: _Grid) -> Iterator[tuple[float, Scrape]]:
        # The process's own series carry no model or rank, so the user's matchers would lose them.
        queries = (
            _selector(_ENGINE_METRICS, sightings.selector, self.conditions),
            _selector([START_TIME, HTTP_REQUESTS], sightings.selector),
            f"topk(1, {_selector(_spelt(LORA_INFO), sightings.selector)})",
        )
        last, size = max(sightings.times), max(1, STEPS_PER_QUERY // sightings.ranks)
        for first in range(min(sightings.times), last + 1, size):
            part = grid._replace(steps=range(first, min(first + size, last + 1)))
            columns = [column for query in queries for column in self._query(query, part)]
            layout, layout_of = None, None
            for step, row in zip(part.steps, zip(*(column.values for column in columns), strict=True), strict=False):
                if step not in sightings.times:
                    continue
                present = [value is not None for value in row]
                if present != layout_of:
                    layout, layout_of = None, present
                    with contextlib.suppress(InputError):  # It serves another model.
                        layout = Layout([column.series for column in compress(columns, present)], self.model)
                if layout:
                    yield sightings.times[step], layout.read(list(compress(row, present)))

    def _query(self, query: str, grid: _Grid) -> list[_Column]:
        first, last = (round(grid.start + step * grid.step, 3) for step in (grid.steps[0], grid.steps[-1]))
        # The end is given with slack, so that rounding cannot cost the last step.
        asked: dict[str, str | float] = {"start": first, "end": last + 0.002, "step": f"{round(grid.step * 1000)}ms"}
        try:
            body = fetch(
                self.client, f"{self.url.rstrip('/')}/api/v1/query_range", asked | {"query": query}, QUERY_SECONDS
            )
        except RefusedError as error:
            raise InputError(f"{error}; check --label, --bearer-token-file and --org-id") from None
        try:
            answer = json.loads(body)
            for warning in answer.get("warnings") or ():
                self._note(f"Prometheus warns: {str(warning)[:300]}")
            return [_column(each["metric"], each["values"], first, grid) for each in answer["data"]["result"]]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{without_password(self.url)}: did not answer like Prometheus's query API") from None

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def _column(labels: Labels, points: list[Any], first: float, grid: _Grid) -> _Column:
    series = Series(labels.get("__name__", ""), labels)
    if len(points) == len(grid.steps):
        return _Column(series, [float(value) for _, value in points])
    values: list[float | None] = [None] * len(grid.steps)
    for time, value in points:
        # A query frontend may move the steps onto a grid of its own.
        values[min(max(round((time - first) / grid.step), 0), len(values) - 1)] = float(value)
    return _Column(series, values)


def _without_repeats(copies: list[_Sightings]) -> list[_Sightings]:
    """The copy with the most scrapes. The others only fill its gaps."""
    best, *others = sorted(copies, key=lambda each: -len(each.times))
    kept = sorted(best.times.values())
    usual = median([later - earlier for earlier, later in pairwise(kept)] or [0.0])
    for other in others:
        other.times = {
            step: time
            for step, time in other.times.items()
            if bisect_left(kept, time - 0.75 * usual - 1) == bisect_left(kept, time + 0.75 * usual + 1)
        }
        kept = sorted([*kept, *other.times.values()])
    return [best, *(other for other in others if other.times)]


def _changes(scrapes: Sequence[tuple[float, Scrape]], start: float) -> Iterator[Observation]:
    # An engine born within the range did all its work within it.
    differ = Differ(from_start=bool(scrapes) and scrapes[0][0] > start and (scrapes[0][1].started_at or 0) >= start)
    for time, scrape in scrapes:
        with contextlib.suppress(InputError):  # Prometheus ingested only half of it.
            yield differ.advance(scrape, time)


def nothing_found(url: str) -> InputError:
    return InputError(f"{without_password(url)}: no engine metrics in that range; check --from, --to and --label")


def read_range(
    client: httpx.Client,
    url: str,
    start: float,
    end: float,
    labels: dict[str, str],
    model: str | None,
    steps: int = MAX_STEPS,
) -> list[Observation]:
    """One observation for each engine."""
    if not (timelines := Prometheus(client, url, matchers(labels), model).timelines(start, end, steps)):
        raise nothing_found(url)
    return [merged(changes, name) for name, changes in timelines.items()]
