"""Dates as people write them, as numbers of calendar days."""

import re
from collections.abc import Iterator
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa

from pycox_dha._cli.cells import Cells
from pycox_dha._cli.reading import Chunk, TableFile
from pycox_dha._cli.roles import Roles

_TIME = r"(?=$|[T\s,])"
_YEAR_FIRST = rf"^(\d{{4}})[-/.](\d\d?)[-/.](\d\d?){_TIME}"
_YEAR_LAST = rf"^(\d\d?)[-/.](\d\d?)[-/.](\d{{4}}){_TIME}"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED = rf"(?:\w+, )?(?:\d\d?\.?[- /]?{_MONTH}[-, /]*|{_MONTH} \d\d?(?:st|nd|rd|th)?,? )\d{{4}}"
ANY_DATE = rf"{_YEAR_FIRST}|{_NAMED}|\d\d?[-/.](?:\d\d?|{_MONTH})[-/.]\d\d"
_OFFSET = r":\d\d(?:\.\d+)?\s?(?:[AP]M\s?)?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)$"
_LOCAL_TIME = r"[T\s,]+\d\d?:\d\d(?::\d\d(?:\.\d+)?)?\s?(?:[AP]M)?$"
_NO_OFFSET = r"(?:Z|UTC|GMT|[+-]00(?::?00)?)$"
_NEVER = re.compile(r"(?:\d\d?[-/. ]?(?:\d\d?[-/.]|[A-Za-z]+[-/. ]?))?(?:[29]999|4712)\b")
_MOST_KNOWN = 2**15


def as_text(day: float) -> str:
    """Return a number of days since 1970 as a date."""
    return str(np.datetime64(int(day), "D"))


def is_dateless(cells: Cells) -> np.ndarray:
    """Flag the gaps, and the dates such as 9999-12-31 that stand for one."""
    codes, texts = cells.distinct
    return cells.is_gap() | np.array([bool(_NEVER.match(text)) for text in texts])[codes]


class Calendar:
    """Reads the dates of one file. A time of day counts only in finding the date in `zone`."""

    def __init__(self, file: TableFile, pattern: str | None, zone: str | None) -> None:
        self._file, self._pattern = file, pattern
        self._day_first: dict[str, bool] = {}
        self._known: dict[str, dict[str, float]] = {}
        try:
            self._zone = ZoneInfo(zone) if zone else None
        except (LookupError, ValueError, OSError) as error:
            raise ValueError(f"--time-zone {zone} is unknown. Try one like Asia/Tokyo.") from error

    def days(self, cells: Cells, required: bool = True) -> np.ndarray:
        """Return the days since 1970, with gaps as NaN unless a date is `required`."""
        (codes, texts), gaps = cells.distinct, is_dateless(cells)
        cells.refuse(gaps & required, ", but needs a date in every row.")
        # The chunks of a long file keep bringing the same few thousand dates.
        known = self._known.setdefault(cells.name, {"": np.nan})
        if len(known) > _MOST_KNOWN:
            known.clear()
        if new := [text for text in texts if text not in known]:
            known.update(zip(new, self._days(cells.name, pd.Series(new)), strict=True))
        days = np.where(gaps, np.nan, np.array([known[text] for text in texts])[codes])
        cells.refuse(
            np.isinf(days),
            ", which has a time zone. Give the --time-zone whose calendar counts, such as UTC.",
        )
        cells.refuse(
            np.isnan(days) & ~gaps,
            ", which is not a date, or is not written like the others. Write it like 2024-12-31, "
            "or give its --date-format. Format a spreadsheet's serial numbers as dates.",
        )
        return days

    def start_and_end(self, chunk: Chunk, roles: Roles) -> tuple[np.ndarray, np.ndarray]:
        """Return both in days, with NaN for no end."""
        start = self.days(chunk[str(roles.start)])
        if roles.end is None:
            return start, np.full(len(start), np.nan)
        end = self.days(chunk[roles.end], required=False)
        chunk[roles.end].refuse(end < start, f", which is before its start in {roles.start!r}.")
        return start, end

    def day_or_column(self, option: str, text: str, chunk: Chunk) -> np.ndarray:
        """Return the date that an `option` gives, shape (1,), or those of the column it names."""
        if text in chunk:
            return self.days(chunk[text])
        if not re.match(_YEAR_FIRST, text):
            raise ValueError(f"{option} {text} is neither a date like 2024-12-31 nor a column.")
        try:
            return self.days(Cells(option, pa.array([text]), np.zeros(1, int)))
        except ValueError as error:
            raise ValueError(f"{option} {text} is not a date like 2024-12-31.") from error

    def _days(self, name: str, texts: pd.Series) -> np.ndarray:
        """Return each text's day: NaN if it has none, and infinite if it depends on the zone."""
        stamps, has_offset = self._stamps(name, texts), texts.str.contains(_OFFSET)
        local = stamps.dt.tz_convert(self._zone or "UTC").dt.tz_localize(None)
        local = local.where(has_offset, stamps.dt.tz_localize(None))
        days = (local - pd.Timestamp(0)).dt.days.to_numpy(float)
        is_open = self._zone is None and has_offset & ~texts.str.contains(_NO_OFFSET)
        return np.where(is_open, np.inf, days)

    def _stamps(self, name: str, texts: pd.Series) -> pd.Series:
        """Return each text's instant, taking those without an offset as in UTC."""
        stamps = pd.Series(pd.NaT, texts.index, "datetime64[ns, UTC]")
        for written, pattern in self._readings(name, texts):
            if len(left := written[stamps.isna()[written.index]]):
                parsed = pd.to_datetime(left, format=pattern, utc=True, errors="coerce")
                stamps = stamps.fillna(parsed)
            if (stamps.notna() | texts.eq("")).all():
                break
        return stamps

    def _readings(self, name: str, texts: pd.Series) -> Iterator[tuple[pd.Series, str]]:
        """Yield texts with a format to try on them, the quickest first."""
        if self._pattern:
            yield texts, self._pattern
            # One format serves a file in which only some dates have a time of day.
            if day_pattern := re.sub(r"[T\s,]*%[HI].*", "", self._pattern):
                yield texts.str.replace(_LOCAL_TIME, "", regex=True), day_pattern
        elif texts.str.match(_YEAR_LAST).any():
            order = r"\3-\2-\1" if self._is_day_first(name) else r"\3-\1-\2"
            texts = texts.str.replace(_YEAR_LAST, order, regex=True)
        whole = texts[texts.str.match(rf"{_YEAR_FIRST}|(?:19|20)\d{{6}}$")]
        yield whole, "ISO8601"
        whole = whole.str.replace(r"^(\d{4})[/.](\d+)[/.]", r"\1-\2-", regex=True)
        # The lenient parser would swap a day and a month to make a date, and drop a zone's name.
        is_date = pd.to_datetime(
            whole.str.extract(r"([\d-]+)")[0], format="%Y-%m-%d", errors="coerce"
        )
        loose = pd.concat([whole[is_date.notna()], texts[texts.str.match(_NAMED, case=False)]])
        yield loose[~loose.str.contains(r":.*\b(?!UTC|GMT)[A-Z]{3,5}$")], "mixed"

    def _is_day_first(self, name: str) -> bool:
        """Settle the order by the first date in the whole column that has a day past 12."""
        if name not in self._day_first:
            self._day_first[name] = self._first_order(name)
        return self._day_first[name]

    def _first_order(self, name: str) -> bool:
        unsettled = None
        for chunk in self._file.chunks([name]):
            codes, texts = chunk[name].distinct
            first, second = texts.str.extract(_YEAR_LAST).astype(float).to_numpy()[codes, :2].T
            if (settles := (first > 12) != (second > 12)).any():
                return bool(first[settles][0] > 12)
            if unsettled is None and (differs := np.abs(first - second) > 0).any():
                unsettled = chunk[name], differs
        if unsettled:
            unsettled[0].refuse(
                unsettled[1],
                ", and no date in it shows whether the day or the month comes first. Give "
                "--date-format, such as %d/%m/%Y or %m/%d/%Y.",
            )
        return True
