"""Files as people save them: gzipped, with a byte-order mark, in UTF-16, with any line ending."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from phasetune.errors import InputError
from phasetune.slo import InferenceSLO
from phasetune.slofile import MAX_CHARACTERS, Resource, parse_resources, parse_slos

MAX_LINE_CHARACTERS = 256 << 20
MAX_DOCUMENT_CHARACTERS = 512 << 20


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            head = stream.peek(4)[:4]
            if head == b"PK\x03\x04":
                raise InputError(f"{path}: a zip archive or a spreadsheet; unpack it, or save it as CSV")
            wide = head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            # Other encodings differ from UTF-8 only in titles and comments, never in the figures.
            text = io.TextIOWrapper(stream, encoding="utf-16" if wide else "utf-8-sig", errors="replace")
            while line := text.readline(MAX_LINE_CHARACTERS):
                if "\0" in line or len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(f"{path}: not a text file, or it has a line longer than 256 MiB")
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}") from None


def joined(lines: Iterable[str], source: str, limit: int) -> str:
    text = io.StringIO()
    for line in lines:
        if text.tell() + text.write(line) > limit:
            raise InputError(f"{source}: larger than {limit >> 20} MiB, the limit for a file of its kind")
    return text.getvalue()


def read_text(path: Path, limit: int = MAX_DOCUMENT_CHARACTERS) -> str:
    return joined(read_lines(path), str(path), limit)


def write_text(path: Path, text: str) -> None:
    """Readers see the old content or the new, never a part."""
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror}") from None


def read_slos(path: Path) -> list[InferenceSLO]:
    return parse_slos(read_text(path, MAX_CHARACTERS), str(path))


def read_resources(path: Path) -> list[Resource]:
    return parse_resources(read_text(path, MAX_CHARACTERS), str(path))


def read_slo(path: Path, name: str | None = None) -> InferenceSLO:
    found = read_slos(path)
    chosen = [slo for slo in found if name in (None, slo.metadata.name)]
    if len(chosen) != 1:
        raise InputError(f"{path}: holds {', '.join(slo.metadata.name for slo in found)}; choose one with --name")
    return chosen[0]
