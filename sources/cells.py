"""Counts and times, as spreadsheets and locales spell them."""

import math
import re
from datetime import UTC, datetime
from typing import Any

from dateutil import parser

_GROUPED = re.compile(r"\d{1,3}(?:([,.' \u00a0\u202f\u2019])\d{3})(?:\1\d{3})*(?:[.,]0{1,2})?")
_DATE_FIRST = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-]\d{2,4}\b")
_DEFAULT = datetime(1, 1, 1)
_SPREADSHEET_DAYS = (36526, 73051)
"""The years 2000 to 2100, as spreadsheets count days."""


def blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in ("", "null", "none", "nan", "n/a", "na"))


def number(cell: Any) -> float:
    try:
        value = math.nan if isinstance(cell, bool) else float(cell.replace(",", ".") if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{cell!r} is not a number")
    return value


def count(cell: Any) -> int:
    """A number of tokens. It is whole, so `1.234` and `1,234` can only be grouped thousands."""
    if isinstance(cell, str) and not cell.isdecimal() and _GROUPED.fullmatch(cell.strip()):
        cell = re.sub(r"[.,]0{1,2}$|\D", "", cell.strip())
    value = number(cell)
    if not (0 <= value < 1e8 and value.is_integer()):
        raise ValueError(f"{cell!r} is not a whole number of tokens")
    return int(value)


def seconds_per_unit(values: list[float], otherwise: float) -> float:
    """Times since 1970 show their unit by their size; others have the unit that their format gives."""
    least, most = min(values), max(values)
    for size, unit in ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3), (1e9, 1.0)):
        if least > size:
            return unit
    in_days = _SPREADSHEET_DAYS[0] < least and most < _SPREADSHEET_DAYS[1] and 0 < most - least < 1 < len(values) / 10
    return 86400.0 if in_days else otherwise


def day_order(cell: str) -> bool | None:
    """Whether the day comes before the month, where this date settles it."""
    match = _DATE_FIRST.match(cell.strip())
    if not match or max(int(match[1]), int(match[2])) <= 12:
        return None
    return int(match[1]) > 12


def unsettled_date(cell: str) -> str | None:
    match = _DATE_FIRST.match(cell.strip())
    return match[0] if match else None


def moment(cell: str, day_first: bool = False) -> float:
    """Seconds since 1970. A time without a zone is UTC."""
    text = cell.strip()
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        try:
            parsed = parser.parse(text, dayfirst=day_first and bool(_DATE_FIRST.match(text)), default=_DEFAULT)
        except (ValueError, OverflowError):
            raise ValueError(f"{cell!r} is not a date and time; write it like 2025-03-01 18:15:46.68") from None
    if parsed.year == 1 or not re.search(r"\d:\d|T\d", text):
        raise ValueError(f"{cell!r} lacks the date or the time; write it like 2025-03-01 18:15:46.68")
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
