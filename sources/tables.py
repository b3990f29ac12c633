"""Traces with one row per request: Azure's CSV, Mooncake's JSON lines and engine request logs."""

import csv
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from phasetune.errors import InputError
from phasetune.requests import Request
from phasetune.sources import cells

_COLUMNS = {
    "arrival": ("timestamp", "arrivaltime", "arrival", "arrivedat", "time"),
    "prompt": ("contexttokens", "inputlength", "inputtoks", "prompttokens", "inputtokens", "numprefilltokens"),
    "output": ("generatedtokens", "outputlength", "outputtoks", "outputtokens", "completiontokens", "numdecodetokens"),
    "blocks": ("hashids",),
    "id": ("requestid",),
    "queued": ("queuedts",),
    "scheduled": ("scheduledts",),
    "first": ("firsttokents",),
    "last": ("lasttokents",),
    "ttft": ("ttft",),
    "e2e": ("e2e",),
    "failed": ("failed",),
}
_FIELDS = {spelling: field for field, spellings in _COLUMNS.items() for spelling in spellings}
_HEADER_WITHIN_LINES = 50
Row = tuple[int, dict[str, Any]]
"""A line number, and the cells by their column's name."""
T = TypeVar("T")


@functools.lru_cache(maxsize=512)
def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def csv_rows(lines: Iterable[str], source: str) -> Iterator[Row]:
    lines = iter(lines)
    header, delimiter, offset = _find_header(lines, source)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            line = offset + reader.line_num
            if not any(map(str.strip, row)) or row[0].startswith("#") or row == header:
                continue
            if any(map(str.strip, row[len(header) :])):
                raise InputError(f"{source}:{line}: {len(row)} cells under {len(header)} columns; quote or remove some")
            yield line, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise InputError(f"{source}:{offset + reader.line_num}: not valid CSV: {error}") from None


def _find_header(lines: Iterator[str], source: str) -> tuple[list[str], str, int]:
    for number, line in zip(range(1, _HEADER_WITHIN_LINES), lines, strict=False):
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            fields = [field for name in header if (field := _FIELDS.get(_plain(name)))]
            if {"prompt", "output"} <= set(fields):
                if len(set(fields)) < len(fields):
                    raise InputError(f"{source}:{number}: two columns give the same thing; keep one")
                return header, delimiter, number
    raise InputError(
        f"{source}:1: not a trace: found no header like TIMESTAMP,ContextTokens,GeneratedTokens, and it is not JSON"
    )


def row_requests(rows: Iterable[Row], source: str) -> list[Request]:
    rows = iter(rows)
    first = next(rows, None)
    if first is None:
        return []
    # Mooncake's timestamps are milliseconds.
    unit = 1e-3 if {"inputlength", "timestamp"} <= set(map(_plain, first[1])) else 1.0
    table = [
        (
            line,
            {
                field: cell
                for name, cell in row.items()
                if (field := _FIELDS.get(_plain(name))) and not cells.blank(cell)
            },
        )
        for line, row in chain([first], rows)
    ]
    arrivals = _arrivals(table, unit, source)
    return [_request(row, arrival, source) for row, arrival in zip(table, arrivals, strict=True)]


def _cell(row: Row, field: str, convert: Callable[[Any], T], source: str) -> T:
    line, values = row
    if field not in values:
        raise InputError(f"{source}:{line}: no {field} value; it goes by {', '.join(_COLUMNS[field][:3])}")
    try:
        return convert(values[field])
    except (ValueError, TypeError) as error:
        raise InputError(f"{source}:{line}: {field}: {error}") from None


def _arrivals(table: list[Row], unit: float, source: str) -> list[float]:
    """A request log's timings start at `queued_ts`, so that is its arrival, moved onto the wall clock."""
    queued = {at: _cell(row, "queued", cells.number, source) for at, row in enumerate(table) if "queued" in row[1]}
    if len(queued) == len(table) and not all("arrival" in values for _, values in table):
        return list(queued.values())
    stated = _times(table, unit, source)
    offset = max((stated[at] - time for at, time in queued.items()), default=0)
    return [queued[at] + offset if at in queued else time for at, time in enumerate(stated)]


def _times(table: list[Row], unit: float, source: str) -> list[float]:
    try:
        cells.number(table[0][1].get("arrival"))
    except ValueError:
        texts = [_cell(row, "arrival", str, source) for row in table]
        orders = {cells.day_order(text) for text in texts} - {None}
        # Only differences between times matter, so within one day the order of day and month does not.
        if len(orders) > 1 or (not orders and len({cells.unsettled_date(text) for text in texts} - {None}) > 1):
            raise InputError(
                f"{source}:{table[0][0]}: cannot tell day from month in {texts[0]!r}; write dates like 2025-03-01"
            ) from None
        return [_cell(row, "arrival", lambda cell: cells.moment(str(cell), True in orders), source) for row in table]
    values = [_cell(row, "arrival", cells.number, source) for row in table]
    unit = cells.seconds_per_unit(values, unit)
    return [value * unit for value in values]


def _blocks(cell: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", cell) if isinstance(cell, str) else cell))


def _request(row: Row, arrival: float, source: str) -> Request:
    line, values = row
    request = Request(
        arrival,
        max(1, _cell(row, "prompt", cells.count, source)),
        max(1, _cell(row, "output", cells.count, source)),
        id=str(values.get("id", "")),
        failed=str(values.get("failed")).lower() == "true",
        prefix_blocks=_cell(row, "blocks", _blocks, source) if "blocks" in values else (),
    )
    stamps = ("queued", "scheduled", "first", "last")
    if all(stamp in values for stamp in stamps):
        queued, scheduled, first, last = times = [_cell(row, stamp, cells.number, source) for stamp in stamps]
        if times != sorted(times):
            raise InputError(f"{source}:{line}: queued_ts, scheduled_ts, first_token_ts and last_token_ts must rise")
        return request._replace(
            ttft=first - queued,
            queue=scheduled - queued,
            prefill=first - scheduled,
            decode=last - first,
            e2e=last - queued,
        )
    if "ttft" in values and "e2e" in values:
        ttft, e2e = (_cell(row, phase, cells.number, source) for phase in ("ttft", "e2e"))
        if not 0 <= ttft <= e2e:
            raise InputError(f"{source}:{line}: ttft must lie between 0 and e2e, both in seconds")
        return request._replace(ttft=ttft, decode=e2e - ttft, e2e=e2e)
    return request
