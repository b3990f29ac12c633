"""Command-line sources into observations."""

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from phasetune.cli.common import labels
from phasetune.errors import InputError
from phasetune.exporters.client import Reader
from phasetune.observation import Observation
from phasetune.slo import Role
from phasetune.sources import cells
from phasetune.sources.deltas import Differ
from phasetune.sources.http import checked_url, fetch, is_url, new_client
from phasetune.sources.prometheus import read_range
from phasetune.sources.saved import read_saved
from phasetune.sources.scrape import parse_scrape
from phasetune.units import parse_duration


def by_role(sources: list[str] | None, prefill: list[str] | None, decode: list[str] | None) -> dict[Role, list[str]]:
    if sources and not prefill and not decode:
        return {"both": sources}
    if prefill and decode and not sources:
        return {"prefill": prefill, "decode": decode}
    raise InputError("give one pool's sources, or both --prefill SOURCE and --decode SOURCE")


def moment(text: str, flag: str) -> float:
    """`now`, how long ago, seconds since 1970, or a date and time."""
    if text == "now":
        return time.time()
    with contextlib.suppress(ValueError):
        return time.time() - parse_duration(text.removeprefix("-"))
    with contextlib.suppress(ValueError):
        return cells.number(text)
    try:
        return cells.moment(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}, or say how long ago, like 8h") from None


@dataclass
class Sources:
    interval: float | None = None
    model: str | None = None
    window: float = 300.0
    watch: float | None = None
    """For how long to watch URLs. Without it, an engine is counted from its start, and a sidecar over `window`."""
    notes: list[str] = field(default_factory=list)

    def read(self, pools: dict[Role, list[str]]) -> dict[Role, list[Observation]]:
        urls = dict.fromkeys(source for sources in pools.values() for source in sources if is_url(source))
        live = self._read_urls(list(urls)) if urls else {}
        return {
            role: [live[source] for source in dict.fromkeys(sources) if source in live]
            + read_saved([Path(s) for s in sources if s not in live], self.interval, self.model, self.notes)
            for role, sources in pools.items()
        }

    def _read_urls(self, urls: list[str]) -> dict[str, Observation]:
        client = new_client()
        readers = {url: Reader(checked_url(url), client, model=self.model, window=self.watch or 0.0) for url in urls}
        try:
            found = {url: reader.read(self.window) for url, reader in readers.items()}
            for observation in found.values():
                if observation.problem and not observation.span_count:
                    raise InputError(observation.problem)
            if self.watch:
                time.sleep(self.watch)
                return {url: reader.read(self.watch + 10 * bool(reader.direct)) for url, reader in readers.items()}
        finally:
            for reader in readers.values():
                reader.close()
        for url, reader in readers.items():
            if reader.direct:
                scrape = parse_scrape(fetch(client, f"{reader.url}/metrics").decode(errors="replace"), self.model)
                found[url] = Differ(from_start=True).advance(scrape, None)
                found[url].name = reader.name
                self.notes.append(f"{reader.name}: counted from the engine's start; --watch 30s shows the present")
        return found


def from_prometheus(
    url: str, start: str, end: str, pairs: list[str], roles: dict[Role, list[str]] | None, model: str | None
) -> dict[Role, list[Observation]]:
    times = moment(start, "--from"), moment(end, "--to")
    with httpx.Client() as client:
        return {
            role: read_range(client, checked_url(url), *times, labels(pairs + own), model)
            for role, own in (roles or {"both": []}).items()
        }
