"""Any file of requests. The format is told by the content, not the name."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from phasetune.errors import InputError
from phasetune.requests import Request
from phasetune.sources.files import read_lines, read_text
from phasetune.sources.results import is_result, result_requests
from phasetune.sources.spans import json_spans
from phasetune.sources.tables import Row, csv_rows, row_requests


@dataclass
class Trace:
    requests: list[Request] = field(default_factory=list)
    """In order of arrival."""
    notes: list[str] = field(default_factory=list)


def read_trace(path: Path, seen_spans: set[int] | None = None) -> Trace:
    """Spans whose keys are in `seen_spans` are duplicates. Share the set between files of one engine."""
    trace, lines, head = Trace(), read_lines(path), []
    for line in lines:
        head.append(line)
        if line.strip() and not line.startswith("#"):
            break
    if head and head[-1].lstrip().startswith(("{", "[")):
        documents = _documents(path, chain(head, lines), trace)
        rows = _route(documents, str(path), trace, set() if seen_spans is None else seen_spans)
    else:
        rows = csv_rows(chain(head, lines), str(path))
    tabular = row_requests(rows, str(path))
    trace.requests += tabular
    if not trace.requests and not trace.notes:
        raise InputError(f"{path}: holds no requests; a span file needs vLLM's llm_request spans")
    # Lengths break ties, so that the order of the rows never changes a result.
    trace.requests.sort(key=lambda request: (*request[:3], request.prefix_blocks))
    return trace


def _documents(path: Path, lines: Iterable[str], trace: Trace) -> Iterator[tuple[int, Any]]:
    read_any = False
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith("#"):
            continue
        try:
            document = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            if not read_any:
                yield from _indented_documents(path)
                return
            if line.endswith("\n"):
                raise InputError(f"{path}:{number}: not valid JSON: {getattr(error, 'msg', error)}") from None
            trace.notes.append(f"{path}:{number}: the last line is cut off, and was left out")
            return
        read_any = True
        yield number, document


def _indented_documents(path: Path) -> Iterator[tuple[int, Any]]:
    text, decoder, position, line = read_text(path), json.JSONDecoder(), 0, 1
    try:
        while position < len(text):
            start = position
            if text[position].isspace():
                position += 1
            else:
                document, position = decoder.raw_decode(text, position)
                yield line, document
            line += text.count("\n", start, position)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply")
        raise InputError(f"{path}:{getattr(error, 'lineno', line)}: not valid JSON: {cause}") from None


def _route(documents: Iterable[tuple[int, Any]], source: str, trace: Trace, seen: set[int]) -> Iterator[Row]:
    """Adds spans and benchmark results to the trace, and passes plain rows on."""
    duplicates = invalid = 0
    for line, value in documents:
        for document in value if isinstance(value, list) else [value]:
            if not isinstance(document, dict):
                raise InputError(f"{source}:{line}: expected a JSON object for each request")
            if "resourceSpans" in document:
                try:
                    spans = list(json_spans(document))
                except ValueError as error:
                    raise InputError(f"{source}:{line}: {error}") from None
                for key, request in spans:
                    if key in seen:
                        duplicates += 1
                    elif request is None:
                        invalid += 1
                    else:
                        seen.add(key)
                        trace.requests.append(request)
            elif is_result(document):
                trace.requests += result_requests(document, source)
            elif not document.keys() & {"resourceMetrics", "resourceLogs"}:
                yield line, document
    if duplicates:
        trace.notes.append(f"{source}: {duplicates} duplicate spans were counted once")
    if invalid:
        trace.notes.append(f"{source}: {invalid} spans lacked token counts or had impossible times, and were left out")
