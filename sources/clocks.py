"""A trace's column of times into seconds. What the column leaves open is refused, with the flag that settles it."""

import re
from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetune.errors import InputError
from phasetune.sources import cells
from phasetune.sources.options import SECONDS_PER

Floats = NDArray[np.float64]
EPOCH_SECONDS = (1e9, 4.1e9)
"""The years 2001 to 2100."""
SPREADSHEET_DAYS = (36526, 73051)
MOST_REQUESTS_PER_SECOND = 500
UNIT_NAMES = {"ns": "nanoseconds", "us": "microseconds", "ms": "milliseconds", "s": "seconds", "d": "days"}
_ONE_GROUP = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_ROUNDED = re.compile(r"\d(?:[.,]\d{1,8})?e\+?(?:09|9|1\d)", re.IGNORECASE)
_ASK = "give the unit, like --time-unit s or --time-unit ms"


class Clock:
    """Reads the cells one by one, and then all of them together."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.dated: bool | None = None
        self.lines = array("I")
        self._grouped: tuple[int, str] | None = None
        """A cell like 1,233, so far without another that shows the mark to be a decimal one."""
        self._decimal = False
        self._days: dict[str, int] = {}
        self._day_of_row = array("H")

    def read(self, cell: Any, line: int) -> float:
        self.lines.append(line)
        if self.dated is None:
            self.dated = isinstance(cell, str) and not cells.is_number(cell)
        if self.dated:
            return self._date(str(cell))
        if isinstance(cell, str) and not cell.isdecimal():
            if _ROUNDED.fullmatch(cell := cell.strip()):
                raise ValueError(f"{cell!r} was rounded to a few digits, as spreadsheets do; export the times in full")
            if not self._decimal and _ONE_GROUP.fullmatch(cell):
                self._grouped = self._grouped or (line, cell)
            else:
                self._decimal = self._decimal or not cell.isdecimal()
        return cells.number(cell)

    def _date(self, text: str) -> float:
        """Month first, until the whole column has shown the order."""
        day = cells.day_and_month(text)
        if day or self._days:
            self._day_of_row.extend([0] * (len(self.lines) - 1 - len(self._day_of_row)))
            self._day_of_row.append(self._days.setdefault(day, len(self._days) + 1) if day else 0)
        return cells.moment(text)

    def seconds(self, values: Floats, stated: str | None, usual: str | None) -> tuple[Floats, str]:
        """`stated` is the user's or the header's unit, and `usual` the format's. Also says what was taken."""
        if self.dated:
            self._settle_day_order(values)
            self._refuse_strays(values, values >= EPOCH_SECONDS[0], "is decades before the others; it may be unset")
            return values, "times are dates"
        if (
            self._grouped
            and not self._decimal
            and ("," in self._grouped[1] or values.max() >= 100 > values[values % 1 > 0].max(initial=0))
        ):
            line, cell = self._grouped
            raise InputError(
                f"{self.source}:{line}: {cell!r} may have a decimal mark or a thousands separator; "
                "save the times without separators, and with a decimal point"
            )
        epoch = self._epoch_unit(values, stated)
        unit = stated or epoch or self._relative_unit(values, usual)
        values *= SECONDS_PER[unit]
        return values, f"times are {UNIT_NAMES[unit]}"

    def _epoch_unit(self, values: Floats, stated: str | None) -> str | None:
        """Times since 1970 show their unit by their size."""
        for unit in (stated,) if stated else ("s", "ms", "us", "ns"):
            low, high = (limit / SECONDS_PER[unit] for limit in EPOCH_SECONDS)
            inside = (low <= values) & (values <= high)
            # A clock that starts at zero also gets there in the end, but passes through the values just below.
            if inside.any() and not ((low / 100 < values) & (values < low)).any():
                self._refuse_strays(
                    values,
                    inside,
                    f"is not in {UNIT_NAMES[unit]} since 1970, like others; it is unset, or has another unit",
                )
                return unit
        return None

    def _refuse_strays(self, values: Floats, usual: NDArray[np.bool_], complaint: str) -> None:
        if usual.any() and not usual.all():
            row = int(np.argmin(usual))
            raise InputError(
                f"{self.source}:{self.lines[row]}: the time {values[row]:.15g} {complaint}; mend or remove the row"
            )

    def _relative_unit(self, values: Floats, usual: str | None) -> str:
        least, most, whole = values.min(), values.max(), bool((values == np.floor(values)).all())
        place = f"{self.source}:{self.lines[int(values.argmax())]}: the time {most:.15g}"
        if most >= EPOCH_SECONDS[0]:
            raise InputError(f"{place} is no time since 1970; write dates like 2025-03-01 18:15:46, or {_ASK}")
        if least == most or usual == "s":
            return usual or "s"
        if usual == "ms":
            if not whole or len(values) - 10 > MOST_REQUESTS_PER_SECOND * (most - least) / 1000:
                raise InputError(f"{place} looks like seconds, where Mooncake's are whole milliseconds; {_ASK}")
            return usual
        if whole:
            raise InputError(f"{place} may be seconds or milliseconds; {_ASK}")
        if SPREADSHEET_DAYS[0] < least and most < min(SPREADSHEET_DAYS[1], least + 366):
            raise InputError(
                f"{place} may be seconds or a spreadsheet's days; give the unit, as --time-unit s or --time-unit d"
            )
        return "s"

    def _settle_day_order(self, values: Floats) -> None:
        orders = {cells.day_order(day) for day in self._days} - {None}
        # Only differences between times matter, so within one day the order of day and month does not.
        if len(orders) > 1 or (not orders and len(self._days) > 1):
            raise InputError(
                f"{self.source}:{self.lines[0]}: cannot tell day from month in {next(iter(self._days))!r}; "
                "write dates like 2025-03-01"
            )
        if orders == {True}:
            shifts = [cells.moment(f"{day} 0:00", True) - cells.moment(f"{day} 0:00") for day in self._days]
            values += np.array([0.0, *shifts])[np.asarray(self._day_of_row)]


def too_coarse(arrival: Floats) -> bool:
    """Whether dates were cut to the minute, so that each minute's requests seem to come at once. They are in order."""
    if len(arrival) < 5 or arrival[0] < EPOCH_SECONDS[0] or np.abs((arrival[:10_000] + 30) % 60 - 30).max() > 0.01:
        return False
    return bool(np.mean(arrival[1:] == arrival[:-1]) > 0.25)
