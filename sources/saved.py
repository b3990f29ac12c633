"""Saved scrapes and traces, as observations."""

import re
from itertools import islice, pairwise
from pathlib import Path

from phasetune.errors import InputError
from phasetune.observation import Observation, observe_requests
from phasetune.requests import Request
from phasetune.sources import cells
from phasetune.sources.deltas import Differ
from phasetune.sources.files import read_lines, read_text
from phasetune.sources.scrape import MAX_SCRAPE_BYTES, PREFIXES, parse_scrape
from phasetune.sources.traces import read_trace

TIMES_FILE = "times.txt"


def is_scrape(path: Path) -> bool:
    starts = ("# HELP ", "# TYPE ", "python_gc_", "process_", *PREFIXES)
    return any(line.startswith(starts) for line in islice(read_lines(path), 3))


def split_sources(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The scrapes and the traces among files and folders."""
    scrapes: list[Path] = []
    traces: list[Path] = []
    for path in paths:
        if not path.is_dir():
            (scrapes if is_scrape(path) else traces).append(path)
            continue
        inner = path / "scrapes" if (path / "scrapes").is_dir() else path
        files = sorted((f for f in inner.iterdir() if f.is_file() and not f.name.startswith(".")), key=_natural)
        found = [file for file in files if ".prom" in file.suffixes or is_scrape(file)]
        logs = sorted(file for file in path.iterdir() if ".jsonl" in file.suffixes)
        if not found and not logs:
            raise InputError(f"{path}: holds no saved scrapes and no .jsonl traces")
        scrapes += found
        traces += logs
    return scrapes, traces


def read_saved(paths: list[Path], interval: float | None, model: str | None, notes: list[str]) -> list[Observation]:
    """One for each engine. Scrapes in different folders, or traces of the same time, are different engines."""
    scrapes, traces = split_sources(paths)
    folders: dict[Path, list[Path]] = {}
    for path in scrapes:
        folders.setdefault(path.parent, []).append(path)
    seen: set[int] = set()
    logs: list[tuple[Path, list[Request]]] = []
    for path in traces:
        trace = read_trace(path, seen)
        notes += trace.notes
        same = next(
            (earlier for _, earlier in logs if len(folders) == 1 or not _concurrent(earlier, trace.requests)), None
        )
        if same is None:
            logs.append((path, trace.requests))
        else:
            same += trace.requests
    for (path, requests), (other_path, others) in pairwise(logs):
        # Client-side logs number their requests alike, but only a prefill engine answers all with one token.
        one_side = any(all(request.output_tokens == 1 for request in side) for side in (requests, others))
        if one_side and {request.id for request in requests if request.id} & {request.id for request in others}:
            raise InputError(f"{path} and {other_path} are two sides of the same requests; use --prefill and --decode")
    engines = [observe_requests(str(path), sorted(requests, key=lambda r: r.arrival)) for path, requests in logs]
    for index, (folder, files) in enumerate(folders.items()):
        if index == len(engines):
            engines.append(Observation(name=str(folder if len(files) > 1 else files[0])))
        engines[index].merge(read_scrapes(files, interval, model, notes))
    return engines


def _concurrent(first: list[Request], second: list[Request]) -> bool:
    """Rotated files of one engine overlap only at their ends."""
    spans = [(min(times), max(times)) for each in (first, second) if (times := [r.arrival for r in each if r.ttft])]
    if len(spans) < 2:
        return False
    (start, end), (other_start, other_end) = spans
    return min(end, other_end) - max(start, other_start) > min(end - start, other_end - other_start) / 2


def read_scrapes(paths: list[Path], interval: float | None, model: str | None, notes: list[str]) -> Observation:
    observation, differ, problems = Observation(), Differ(from_start=len(paths) == 1), []
    for path, time in _in_time_order(paths, interval):
        text = read_text(path, MAX_SCRAPE_BYTES)
        try:
            change = differ.advance(parse_scrape(text, model), time)
        except InputError as error:
            problems.append(f"{path}: {error}")
            continue
        observation.merge(change)
        observation.engine = change.engine
        if not text.endswith("\n"):
            notes.append(f"{path}: its last line may be cut off, and was left out")
    if not observation.intervals:
        raise InputError(problems[0] if problems else f"{paths[0]}: the scrapes come from different engines")
    notes += [f"left out {problem}" for problem in problems]
    if differ.restarts:
        notes.append(f"counters were reset {differ.restarts} time(s): the engine restarted, or files are out of order")
    return observation


def _natural(path: Path) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", path.name)]


def _in_time_order(paths: list[Path], interval: float | None) -> list[tuple[Path, float | None]]:
    times = [_time_of(path) for path in paths]
    timed = sorted((time, path) for time, path in zip(times, paths, strict=True) if time is not None)
    if len(timed) == len(paths):
        for (time, path), (next_time, next_path) in pairwise(timed):
            if time == next_time:
                raise InputError(f"{path} and {next_path} are from the same moment; give the scrapes of one engine")
        paths = [path for _, path in timed]
        if interval is None:
            return [(path, time) for time, path in timed]
    return [(path, None if interval is None else index * interval) for index, path in enumerate(paths)]


def _time_of(path: Path) -> float | None:
    """From a name like `0010s.prom`, or from a line like `idle 1798178427.5` in times.txt beside it."""
    if match := re.search(r"(?:^|[-_])(\d+(?:\.\d+)?)s\.", path.name):
        return float(match[1])
    listing = path.with_name(TIMES_FILE)
    if listing.is_file():
        for number, line in enumerate(read_lines(listing), 1):
            name, _, time = line.strip().partition(" ")
            if name and re.search(rf"(?:^|-){re.escape(name)}(?:\.|$)", path.name):
                try:
                    return cells.number(time)
                except ValueError as error:
                    raise InputError(f"{listing}:{number}: {error}") from None
    return None
